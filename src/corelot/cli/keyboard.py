"""Single keys from the terminal, without Enter and without echo."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ReadKeys = Callable[[float], list[str]]
"""Waits up to so many seconds, and returns the names of the keys that were pressed."""

# As letters, in xterm's two modes, on Linux's console, and on Windows.
_SPELLINGS = {
    "q": ("q", "Q"),
    "up": ("k", "\x1b[A", "\x1bOA", "\xe0H"),
    "down": ("j", "\x1b[B", "\x1bOB", "\xe0P"),
    "page up": ("b", "\x1b[5~", "\xe0I"),
    "page down": (" ", "\x1b[6~", "\xe0Q"),
    "home": ("g", "\x1b[H", "\x1bOH", "\x1b[1~", "\xe0G"),
    "end": ("G", "\x1b[F", "\x1bOF", "\x1b[4~", "\xe0O"),
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_KEY = re.compile(r"\x1b[\[O][0-9;]*.|\xe0.|.")
_POLL_SECONDS = 0.05


@contextmanager
def keyboard() -> Iterator[ReadKeys]:
    if not sys.stdin.isatty():
        yield _no_keys
    elif sys.platform == "win32":
        import msvcrt

        def read_console(seconds: float) -> list[str]:
            deadline, typed = time.monotonic() + seconds, ""
            while not msvcrt.kbhit() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            while msvcrt.kbhit():
                typed += msvcrt.getwch()
            return _names(typed)

        yield read_console
    else:
        import select
        import termios
        import tty

        def read_terminal(seconds: float) -> list[str]:
            if not select.select([sys.stdin], [], [], seconds)[0]:
                return []
            # Nothing comes only once the terminal has hung up.
            return _names(os.read(sys.stdin.fileno(), 1024).decode(errors="replace") or "q")

        before = termios.tcgetattr(sys.stdin)
        try:
            tty.setcbreak(sys.stdin, termios.TCSANOW)
            yield read_terminal
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def _no_keys(seconds: float) -> list[str]:
    time.sleep(seconds)
    return []


def _names(typed: str) -> list[str]:
    return [_NAMES[key] for key in _KEY.findall(typed) if key in _NAMES]
