"""What corelot found on the host before it changed that, so that any later agent can restore it."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")


class UndoJournal(Mapping[str, T]):
    """One feature's original values, by what they belong to. Record first, then change the host."""

    def __init__(
        self, originals: Mapping[str, T] = {}, store: Callable[[dict[str, T]], None] | None = None
    ) -> None:
        self._originals, self._store = dict(originals), store

    def __getitem__(self, key: str) -> T:
        return self._originals[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._originals)

    def __len__(self) -> int:
        return len(self._originals)

    def record(self, changes: Mapping[str, T | None]) -> None:
        """Store these originals, and forget those that are None. If it raises, nothing changed."""
        merged = {**self._originals, **changes}
        originals = {key: each for key, each in merged.items() if each is not None}
        if originals != self._originals:
            if self._store:
                self._store(originals)
            self._originals = originals
