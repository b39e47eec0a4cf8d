"""Power profiles, and a node's `power` key, as our files write them."""

import re
from collections.abc import Mapping

from corelot.formats.config.schedule import read_periods, read_time_zone
from corelot.formats.text import fields, json_schema
from corelot.formats.text.fields import ConfigKey, FieldError, Value
from corelot.formats.text.json_schema import with_schema
from corelot.model.errors import InputError, suggest
from corelot.model.power import (
    IdleStates,
    PoolProfiles,
    PowerProfile,
    Schedule,
    Speed,
    UncoreLimits,
)
from corelot.model.topology import KHZ_PER_MHZ, PERFORMANCE, POWERSAVE, PREFERENCES

GOVERNORS = (PERFORMANCE, POWERSAVE, "schedutil", "ondemand", "conservative", "userspace")

_AMOUNT = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?([^0-9.,]*)")
_KHZ = {"khz": 1, "mhz": KHZ_PER_MHZ, "": KHZ_PER_MHZ, "ghz": KHZ_PER_MHZ**2}
_MICROSECONDS = {"us": 1, "\N{MICRO SIGN}s": 1, "\N{GREEK SMALL LETTER MU}s": 1, "ms": 1000}
# No CPU is outside these, and a speed in the wrong unit always is.
_SLOWEST_KHZ, _FASTEST_KHZ = 20 * KHZ_PER_MHZ, 20_000 * KHZ_PER_MHZ
_HIGHEST_PREFERENCE = 255


def read_profile(value: Value) -> PowerProfile:
    found = fields.fields(value, PROFILE_KEYS)
    fields.required(found, "name", "eco")
    idle = IdleStates(
        max_latency=found.pop("max_idle_latency", None), states=found.pop("idle_states", ())
    )
    return checked(PowerProfile(**found, idle=idle))


def checked(profile: PowerProfile) -> PowerProfile:
    """Refuse what no machine could do."""
    check_order(profile.min, profile.max, "max")
    if profile.governor == PERFORMANCE and profile.epp not in ("", PERFORMANCE):
        cause = f"the governor performance forbids the preference {profile.epp}; use powersave"
        raise FieldError(cause, "epp")
    return profile


def check_requested(name: str, profiles: Mapping[str, PowerProfile]) -> None:
    """Refuse a workload's `power` unless it names a profile that workloads can have."""
    if name not in profiles:
        raise FieldError(f"no profile is called {name!r}; {suggest(name, profiles)}", "power")
    if profiles[name].shared:
        raise FieldError(f"{name} has `shared: true`, so it is for pools; name another", "power")


def check_order(low: Speed | None, high: Speed | None, key: str) -> None:
    """A percentage and a frequency can be compared only on a machine."""
    alike = low and high and (low.percent is None) == (high.percent is None)
    if low and high and alike and (low.percent or low.khz) > (high.percent or high.khz):
        raise FieldError(f"{high} is below the minimum of {low}; swap them", key)


@with_schema(json_schema.amount("[kMG]Hz|%", "2.4GHz", "60%"))
def read_speed(value: Value) -> Speed:
    written = fields.text(value).strip()
    found = _AMOUNT.fullmatch(written.lower())
    if not found or found[2] not in (*_KHZ, "%"):
        raise InputError(f"{written[:40]!r} is not a speed; write one like 1200MHz, 2.4GHz or 60%")
    number = float(found[1])
    if found[2] != "%":
        return speed_in(number, found[2] or "mhz")
    if number > 100:
        raise InputError(f"{written} is beyond the hardware's range; write 0% to 100%")
    return Speed(percent=number)


def speed_in(number: float, unit: str) -> Speed:
    """Catch the wrong unit: the kernel takes any number, and silently clamps it."""
    if _SLOWEST_KHZ <= (khz := round(number * _KHZ[unit])) <= _FASTEST_KHZ:
        return Speed(khz=khz)
    spelt = {"khz": "kHz", "mhz": "MHz", "ghz": "GHz"}
    cause = f"no clock runs at {number:.12g} {spelt[unit]}"
    for other, name in spelt.items():
        if _SLOWEST_KHZ <= (meant := number * _KHZ[other]) <= _FASTEST_KHZ:
            proper = f"{meant / _KHZ[unit]:.12g}"
            raise InputError(f"{cause}; if that is {name}, write it as {proper} {spelt[unit]}")
    raise InputError(f"{cause}; check the unit")


@with_schema(json_schema.one_of(GOVERNORS))
def read_governor(value: Value) -> str:
    if (written := fields.text(value)) not in GOVERNORS:
        raise InputError(f"{written[:40]!r} is not a governor; {suggest(written, GOVERNORS)}")
    return written


@with_schema(
    json_schema.either(
        json_schema.one_of(PREFERENCES), {**json_schema.COUNT, "maximum": _HIGHEST_PREFERENCE}
    )
)
def read_preference(value: Value) -> str:
    written = fields.text(value)
    if re.fullmatch("[0-9]{1,3}", written) and int(written) <= _HIGHEST_PREFERENCE:
        return str(int(written))
    if written not in PREFERENCES:
        advice = suggest(written, PREFERENCES)
        raise InputError(f"{written[:40]!r} is not an energy preference; {advice}")
    return written


@with_schema(json_schema.map_of(fields.boolean))
def read_idle_states(value: Value) -> tuple[tuple[str, bool], ...]:
    if not isinstance(value, dict):
        raise InputError("say of each state whether it is allowed, as in {C1: true, C6: false}")
    return tuple(sorted(fields.map_of(fields.word, fields.boolean)(value).items()))


def check_distinct(limits: tuple[UncoreLimits, ...]) -> tuple[UncoreLimits, ...]:
    places = [(each.package, each.die) for each in limits]
    for position, place in enumerate(places):
        if place in places[:position]:
            raise FieldError("an earlier entry is for the same dies; keep one", position)
    return limits


@with_schema(json_schema.amount("|".join(_MICROSECONDS), "10us"))
def _latency(value: Value) -> int:
    written = fields.text(value).strip()
    found = _AMOUNT.fullmatch(written)
    if not found or (found[2] not in _MICROSECONDS and written != "0"):
        raise InputError(f"{written[:40]!r} is not a latency; write one like 10us or 1ms")
    return int(round(float(found[1]) * _MICROSECONDS.get(found[2], 1), 3))


_UNCORE_KEYS = {
    "package": ConfigKey(fields.count, "Only this package."),
    "die": ConfigKey(fields.count, "Only this die of the package."),
    "min": ConfigKey(
        read_speed, "The lowest clock speed, or a percentage of the hardware's range."
    ),
    "max": ConfigKey(
        read_speed, "The highest clock speed, or a percentage of the hardware's range."
    ),
}


@with_schema(json_schema.table("Uncore", _UNCORE_KEYS))
def _uncore_limits(value: Value) -> UncoreLimits:
    limits = UncoreLimits(**fields.fields(value, _UNCORE_KEYS))
    if limits.die is not None and limits.package is None:
        raise FieldError("dies are numbered within a package; add `package`", "die")
    check_order(limits.min, limits.max, "max")
    return limits


@with_schema(json_schema.either(_uncore_limits, json_schema.list_of(_uncore_limits)))
def _uncore(value: Value) -> tuple[UncoreLimits, ...]:
    if isinstance(value, list):
        return check_distinct(fields.list_of(_uncore_limits)(value))
    return (_uncore_limits(value),)


PROFILE_KEYS = {
    "name": ConfigKey(fields.name, "What workloads and pools call it."),
    "min": ConfigKey(
        read_speed, "The lowest clock speed, or a percentage of the hardware's range."
    ),
    "max": ConfigKey(
        read_speed, "The highest clock speed, or a percentage of the hardware's range."
    ),
    "governor": ConfigKey(read_governor, "The cpufreq governor."),
    "epp": ConfigKey(read_preference, "The energy preference: a word, or 0 to 255."),
    "max_idle_latency": ConfigKey(
        _latency, "Idle states that take longer to wake from are turned off."
    ),
    "idle_states": ConfigKey(
        read_idle_states, "Whether each is allowed, as {C1: true, C6: false}."
    ),
    "optional": ConfigKey(
        fields.boolean, "Work may run without it where a machine cannot honour it."
    ),
}
POOL_PROFILE_KEYS = {
    "share": ConfigKey(fields.name, "The profile of the shared pools."),
    "reclaim": ConfigKey(fields.name, "The profile of the CPUs that only reclaimed work has."),
    "reserve": ConfigKey(fields.name, "The profile of the reserved CPUs."),
    "uncore": ConfigKey(_uncore, "Limits for the clock of caches and memory controllers."),
    "schedule": ConfigKey(read_periods, "Other profiles for some times of the day."),
    "time_zone": ConfigKey(read_time_zone, "That of the schedule. By default the machine's."),
}


@with_schema(json_schema.table("Power of a machine", POOL_PROFILE_KEYS))
def read_pool_profiles(value: Value) -> PoolProfiles:
    if isinstance(value, str):
        raise InputError(f"say which CPUs get it, as in {{share: {value[:40]}}}")
    found = fields.fields(value, POOL_PROFILE_KEYS)
    periods, zone = found.pop("schedule", ()), found.pop("time_zone", "")
    if zone and not periods:
        raise FieldError("this is for a schedule; add `schedule`, or remove it", "time_zone")
    return PoolProfiles(
        **found, schedule=Schedule(periods=periods, time_zone=zone) if periods else None
    )
