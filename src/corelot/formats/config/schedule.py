"""Schedules of power profiles: times of day, time zones, and which period is in force."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta, tzinfo

from corelot.formats.text import fields, json_schema
from corelot.formats.text.fields import ConfigKey, FieldError, Value
from corelot.formats.text.json_schema import with_schema
from corelot.model.errors import InputError
from corelot.model.power import Period, Schedule

MAX_PERIODS = 100

_ZONE_ADVICE = "write a name like Europe/Berlin or UTC, and no offset"
_TIME = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?")


@with_schema({**json_schema.TEXT, "pattern": f"^{_TIME.pattern}$", "examples": ["08:00"]})
def read_time(value: Value) -> int:
    """Return the seconds after midnight."""
    if not (found := _TIME.fullmatch(written := fields.text(value).strip())):
        raise InputError(f'{written[:40]!r} is not a time of day; write "00:00" to "23:59"')
    hours, minutes, seconds = map(int, found.groups("0"))
    return hours * 3600 + minutes * 60 + seconds


@with_schema({**json_schema.TEXT, "examples": ["UTC", "Europe/Berlin"]})
def read_time_zone(value: Value) -> str:
    import difflib
    import zoneinfo

    try:
        _zone(name := fields.word(value))
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        known = {each.lower(): each for each in zoneinfo.available_timezones() - {"localtime"}}
        close = difflib.get_close_matches(name[:60].lower(), known, n=1, cutoff=0.8)
        advice = f"did you mean {known[close[0]]!r}?" if close else _ZONE_ADVICE
        raise InputError(f"{name[:60]!r} is not a time zone; {advice}") from None
    return name


def in_order(periods: Iterable[Period]) -> tuple[Period, ...]:
    by_time: dict[int, Period] = {}
    for position, period in enumerate(periods):
        if position == MAX_PERIODS:
            raise InputError(f"at most {MAX_PERIODS} periods are supported; list fewer")
        if by_time.setdefault(period.at, period) is not period:
            raise FieldError(f"an earlier entry starts at {period.time} too; keep one", position)
    if not by_time:
        raise InputError("it has no entry; add one, or remove this")
    return tuple(by_time[at] for at in sorted(by_time))


_PERIOD_KEYS = {
    "at": ConfigKey(read_time, "When it starts. It lasts until the next does."),
    "share": ConfigKey(fields.name, "The profile of the shared pools."),
    "reclaim": ConfigKey(fields.name, "The profile of the CPUs that only reclaimed work has."),
    "reserve": ConfigKey(fields.name, "The profile of the reserved CPUs."),
    "workloads": ConfigKey(
        fields.map_of(fields.name, fields.name), "Profiles of dedicated workloads, as {feed: eco}."
    ),
}


@with_schema(json_schema.table("Period", _PERIOD_KEYS, "at"))
def _period(value: Value) -> Period:
    found = fields.fields(value, _PERIOD_KEYS)
    fields.required(found, "at", '"08:00"')
    return Period(**{**found, "workloads": tuple(sorted(found.get("workloads", {}).items()))})


@with_schema({**json_schema.list_of(_period), "maxItems": MAX_PERIODS})
def read_periods(value: Value) -> tuple[Period, ...]:
    return in_order(fields.list_of(_period)(value))


def period_at(schedule: Schedule, timestamp: float) -> Period:
    """A start that summer time skips comes with the jump, and one that it repeats counts once."""
    now = datetime.fromtimestamp(timestamp, _zone(schedule.time_zone))
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0, fold=0)

    def has_begun(period: Period) -> bool:
        start = midnight + timedelta(seconds=period.at)
        return start <= now or (bool(now.fold) and start.timestamp() <= timestamp)

    return [schedule.periods[-1], *filter(has_begun, schedule.periods)][-1]


def _zone(name: str) -> tzinfo | None:
    from zoneinfo import ZoneInfo  # Few commands need it.

    return ZoneInfo(name) if name else None
