"""Notice that another program keeps undoing a setting, and leave it alone for a while."""

import time
from collections.abc import Callable

REPAIRS, BACKOFF_SECONDS = 4, 600.0

_FORGOTTEN_AFTER_SECONDS = 120.0


class ConflictBackoff:
    """Counts the repairs of each subject, and yields after too many in a row."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._repairs: dict[str, tuple[int, float]] = {}
        """How many there were in a row, and when the count lapses."""

    def repaired(self, subject: str) -> None:
        now = self._clock()
        self._repairs = {name: each for name, each in self._repairs.items() if each[1] > now}
        count = self._repairs.get(subject, (0, now))[0] + 1
        lasts = BACKOFF_SECONDS if count >= REPAIRS else _FORGOTTEN_AFTER_SECONDS
        self._repairs[subject] = count, now + lasts

    def forget(self, subject: str) -> None:
        self._repairs.pop(subject, None)

    def yielded(self) -> set[str]:
        """Return what is not to be repaired now."""
        now = self._clock()
        return {name for name, (n, end) in self._repairs.items() if n >= REPAIRS and end > now}


def conflict_message(what: str, suspects: list[str]) -> str:
    who = f" ({' or '.join(suspects)}?)" if suspects else ""
    return (
        f"another program{who} keeps rewriting {what}, "
        f"so corelot leaves that alone for {BACKOFF_SECONDS / 60:g} minutes"
    )
