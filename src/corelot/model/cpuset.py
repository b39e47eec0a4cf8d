"""Sets of CPU or NUMA node ids, held as bit masks and written as Linux cpulists."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from corelot.model.errors import InputError

MAX_ID = 8191  # Linux can be built for at most 8192 CPUs.
MAX_LIST_LENGTH = 65_536  # Every id, each with a comma and a space, takes 48,042 characters.

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


class CpuSet:
    """An immutable set of small integers. Bit n of `mask` is set when n is a member."""

    __slots__ = ("mask",)

    def __init__(self, mask: int = 0) -> None:
        self.mask = mask

    @classmethod
    def of(cls, ids: Iterable[int]) -> CpuSet:
        mask = 0
        for member in ids:
            mask |= 1 << member
        return cls(mask)

    @classmethod
    def union(cls, sets: Iterable[CpuSet]) -> CpuSet:
        mask = 0
        for each in sets:
            mask |= each.mask
        return cls(mask)

    @classmethod
    def parse(cls, text: str) -> CpuSet:
        """Read a list such as `0-3,8`. Spaces may stand beside or in place of commas."""
        if len(text) > MAX_LIST_LENGTH:
            raise InputError(f"the list has over {MAX_LIST_LENGTH:,} characters; write ranges")
        mask = 0
        for part in "-".join(side.strip() for side in text.split("-")).replace(",", " ").split():
            found = _RANGE.fullmatch(part)
            if not found:
                raise InputError(f"{part[:40]!r} is not an id or a range; write a list like 0-3,8")
            low, high = int(found[1]), int(found[2] or found[1])
            if low > high:
                raise InputError(f"the range {part} runs backwards; write {high}-{low}")
            if high > MAX_ID:
                raise InputError(f"id {high} is too large; the highest is {MAX_ID}")
            mask |= (2 << high) - (1 << low)
        return cls(mask)

    @property
    def first(self) -> int:
        """The lowest member, or -1 for the empty set."""
        return (self.mask & -self.mask).bit_length() - 1

    def isdisjoint(self, other: CpuSet) -> bool:
        return not self.mask & other.mask

    def __and__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.mask & other.mask)

    def __or__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.mask | other.mask)

    def __sub__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.mask & ~other.mask)

    def __le__(self, other: CpuSet) -> bool:
        return not self.mask & ~other.mask

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CpuSet) and self.mask == other.mask

    def __hash__(self) -> int:
        return hash(self.mask)

    def __bool__(self) -> bool:
        return self.mask != 0

    def __len__(self) -> int:
        return self.mask.bit_count()

    def __contains__(self, member: int) -> bool:
        return member >= 0 and bool(self.mask >> member & 1)

    def __iter__(self) -> Iterator[int]:
        rest = self.mask
        while rest:
            lowest = rest & -rest
            yield lowest.bit_length() - 1
            rest ^= lowest

    def __str__(self) -> str:
        parts, rest = [], self.mask
        while rest:
            lowest = rest & -rest
            carried = rest + lowest  # The carry clears the lowest run and sets the bit above it.
            low, high = lowest.bit_length() - 1, (carried & -carried).bit_length() - 2
            parts.append(str(low) if low == high else f"{low}-{high}")
            rest &= carried
        return ",".join(parts)

    def __repr__(self) -> str:
        return f"CpuSet.parse({str(self)!r})"


NumaSet = CpuSet  # Linux writes sets of NUMA nodes the same way.

EMPTY = CpuSet()
