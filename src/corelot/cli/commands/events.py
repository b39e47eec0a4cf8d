"""`corelot events`. It reads the files, so it works without an agent and after `down`."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from json import loads
from typing import Annotated

from cyclopts import Parameter

from corelot.agent.client import Json
from corelot.agent.home import Home
from corelot.cli.log_reader import LogReader
from corelot.cli.output import OK, JsonFlag, complain, print_json
from corelot.formats.text import fields
from corelot.model.errors import InputError, escape_control_chars, suggest

_POLL_SECONDS = 0.2
_KEYS = "time", "instance", "kind", "message"


def events(
    name: str | None = None,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f")] = False,
    since: str | None = None,
    json: JsonFlag = False,
) -> int:
    """Print what the agent did, and why: each apply, move, limit, eviction and restart.

    For example:

      corelot events web --since 2h
      corelot events --follow

    Parameters
    ----------
    name
        A workload, or one instance such as web.1.
    follow
        Keep printing until Ctrl-C. With --json, each event is one line.
    since
        Only those of the last 10m, 2h or 3d, or from a time such as "2026-05-04 13:00".
    """
    history = History(Home.from_environment())
    earliest = datetime.min.replace(tzinfo=UTC) if since is None else _moment(since)

    def chosen(found: Iterable[Json]) -> list[Json]:
        return [
            e for e in found if is_about(e, name) and datetime.fromisoformat(e["time"]) >= earliest
        ]

    past = history.read()
    if name is not None and not any(is_about(each, name) for each in past):
        known = sorted({each["instance"].rpartition(".")[0] for each in past} - {""})
        advice = suggest(name, known) if known else "the history is empty"
        message = f"there are no events of {name[:60]!r}; {advice}"
        if not follow:
            raise InputError(message)
        complain(message)
    if json and not follow:
        print_json({"events": chosen(past)})
        return OK
    _print(chosen(past), json)
    with suppress(KeyboardInterrupt):
        while follow:
            time.sleep(_POLL_SECONDS)
            _print(chosen(history.read()), json)
    return OK


class History:
    """Each reading gives the events that have come since the last, oldest first."""

    def __init__(self, home: Home) -> None:
        self._rests = {LogReader(path): b"" for path in (home.events, home.load_events)}

    def read(self) -> list[Json]:
        found: list[Json] = []
        for reader, rest in self._rests.items():
            *lines, self._rests[reader] = (rest + b"".join(reader.appended())).split(b"\n")
            found += _parsed(lines)
        return sorted(found, key=lambda each: each["time"])


def is_about(event: Json, name: str | None) -> bool:
    return name in (None, event["instance"], event["instance"].rpartition(".")[0])


def line_of(event: Json) -> str:
    when = datetime.fromisoformat(event["time"]).astimezone().strftime("%Y-%m-%d %H:%M:%S")
    line = f"{when}  {event['instance'] or '-':<12}  {event['kind']:<8}  {event['message']}"
    return escape_control_chars(line)


def _parsed(lines: Iterable[bytes]) -> Iterator[Json]:
    for line in lines:
        with suppress(ValueError, TypeError, KeyError):  # A power cut can leave half a line.
            written = loads(line)
            event = {key: str(written[key]) for key in _KEYS}
            if datetime.fromisoformat(event["time"]).tzinfo:
                yield event


def _moment(written: str) -> datetime:
    with suppress(InputError, OverflowError):
        ago = written.strip().removeprefix("-").removesuffix(" ago")
        days = ago.endswith("d")
        seconds = fields.seconds(ago[:-1] + "h") * 24 if days else fields.seconds(ago)
        if not ago.isdigit():
            return datetime.now(UTC) - timedelta(seconds=seconds)
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(written.strip()).astimezone()
    raise InputError(
        f"--since: {written[:40]!r} is neither a duration nor a time; "
        "write one like 10m, 2h, 3d or '2026-05-04 13:00'"
    )


def _print(found: Iterable[Json], json: bool) -> None:
    for event in found:
        print_json(event) if json else print(line_of(event))
    sys.stdout.flush()
