"""The history of events: lines of JSON in the home, which can be read without an agent."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from corelot.agent.home import Home
from corelot.agent.process.logs import older
from corelot.agent.state.events import Event, Kind
from corelot.host.cli_platform import cli_platform
from corelot.model.quantity import MIB

log = logging.getLogger(__name__)

_MOST_BYTES, _LONGEST_MESSAGE = 2 * MIB, 1000
# These can come every second. In a file of their own, they cannot push the others out.
_OF_LOAD = frozenset({Kind.POOL, Kind.LIMIT, Kind.PAUSE, Kind.RESUME})
_LOGGED_TOO = frozenset({Kind.APPLY, Kind.ROLLBACK, Kind.RESIZE, Kind.MOVE})


def append(home: Home, events: Iterable[Event]) -> None:
    """A history that cannot be written must not keep the agent from its work."""
    now = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    lines: dict[Path, list[str]] = {}
    for instance, kind, message, is_minor in events:
        entry = {
            "time": now,
            "instance": instance,
            "kind": kind,
            "message": message[:_LONGEST_MESSAGE],
        }
        path = home.load_events if kind in _OF_LOAD or is_minor else home.events
        lines.setdefault(path, []).append(json.dumps(entry) + "\n")
        if kind in _LOGGED_TOO and not is_minor:
            log.info("%s: %s: %s", instance or "the agent", kind, message)
    for path, written in lines.items():
        with suppress(OSError):
            _write(path, "".join(written).encode())


def _write(path: Path, data: bytes) -> None:
    with open(cli_platform.open_private(path, os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
        size = path.stat().st_size
        if file.write(data) < len(data):  # The disk is full, and half a line would spoil the next.
            file.truncate(size)
    if size + len(data) > _MOST_BYTES:
        path.replace(older(path))
