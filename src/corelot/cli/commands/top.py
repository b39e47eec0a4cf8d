"""`corelot top`."""

import time
from collections import Counter
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live
from rich.segment import Segments
from rich.text import Text

from corelot.agent.client import Client, Json
from corelot.agent.home import Home
from corelot.cli.commands.status import current, status, status_view
from corelot.cli.keyboard import keyboard
from corelot.cli.output import OK, JsonFlag
from corelot.cli.views import terminal
from corelot.cli.views.machine import is_troubled
from corelot.model.errors import InputError


def top(*, interval: float = 1.0, json: JsonFlag = False) -> int:
    """Show what runs where, live, with trouble first. Outside a terminal it prints once.

    The arrow keys, j, k, Page Up, Page Down, Home and End scroll, and q quits.

    For example:

      corelot top --interval 5

    Parameters
    ----------
    interval
        Seconds between updates; 1 by default.
    """
    if not 0.1 <= interval <= 3600:
        raise InputError(f"--interval: {interval} is out of range; give 0.1 to 3600 seconds")
    console, client = terminal.console(), Client(Home.from_environment())
    if json or not console.is_terminal:
        return status(json=json)
    screen, due = _Screen(console), 0.0
    with (
        suppress(KeyboardInterrupt),
        keyboard() as read_keys,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            if time.monotonic() >= due:
                document, due = current(client), time.monotonic() + interval
            live.update(screen.draw(document), refresh=True)
            keys = read_keys(max(due - time.monotonic(), 0))
            if "q" in keys:
                break
            for key in keys:
                screen.scroll(key)
    return OK


class _Screen:
    """The lines of the status that fit the terminal, above one line that sums up all of it."""

    def __init__(self, console: Console) -> None:
        self._console, self._first, self._lines = console, 0, 0

    @property
    def _height(self) -> int:
        return max(self._console.height - 1, 1)

    def scroll(self, key: str) -> None:
        page, whole = self._height - 1, self._lines
        steps = {
            "down": 1,
            "up": -1,
            "page down": page,
            "page up": -page,
            "end": whole,
            "home": -whole,
        }
        self._first = max(min(self._first + steps.get(key, 0), self._lines - self._height), 0)

    def draw(self, document: Json) -> Group:
        view = status_view(document, trouble_first=True)
        lines = self._console.render_lines(view, pad=False, new_lines=True)
        self._lines = len(lines)
        self.scroll("")
        shown = lines[self._first : self._first + self._height]
        gap = [Text()] * (self._height - len(shown))
        position = f"lines {self._first + 1}-{self._first + len(shown)} of {len(lines)}"
        footer = f"q quits | {position} | {_summary(document)}"
        return Group(
            Segments(segment for line in shown for segment in line),
            *gap,
            Text(footer, "reverse", no_wrap=True, overflow="ellipsis", end=""),
        )


def _summary(document: Json) -> str:
    entries = document["placed"].values()
    counts = Counter("in trouble" if is_troubled(each) else each["state"] for each in entries)
    counts["queued"] = len(document["unplaced"])
    ordered = sorted(counts.items(), key=lambda each: each[0] not in ("in trouble", "queued"))
    return ", ".join(f"{count} {state}" for state, count in ordered if count) or "no instances"
