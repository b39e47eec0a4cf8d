"""What the readers share: parse numbers, ids and masks, and make groups of CPUs disjoint."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from corelot.model.cpuset import EMPTY, MAX_ID, CpuSet
from corelot.model.errors import InputError
from corelot.model.topology import NumaNode, ordered_groups

_NUMBER = re.compile(r"[0-9]{1,20}")
_MASK_WORD = re.compile(r"(?:0x)?([0-9a-fA-F]{0,8})")
_PCI_CLASS = re.compile(r"(?:0x)?([0-9a-fA-F]{4})(?:[0-9a-fA-F]{2})?")
_NAMESPACE = re.compile(r"(nvme[0-9]+)(?:c[0-9]+)?(n[0-9]+)")  # With multipath it has the `c`.
_BITS_PER_WORD = 32
_MOST_WORDS = 2 * (MAX_ID + 1) // _BITS_PER_WORD  # Leading zeros do no harm.


@contextmanager
def errors_at(place: str, remedy: str = "") -> Iterator[None]:
    """Put the place before the message of any InputError, and the remedy after it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}; {remedy}".removesuffix("; ")) from None


def parse_number(text: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise InputError(f"{text[:40]!r} is not a whole number")
    return int(text)


def parse_id(text: str) -> int:
    """Read the number of a CPU or a NUMA node."""
    number = parse_number(text)
    if number > MAX_ID:
        raise InputError(f"id {number} is above the highest, {MAX_ID}")
    return number


def parse_pci_class(text: str) -> int:
    """Read the base class and subclass, without the programming interface that may follow."""
    if not (found := _PCI_CLASS.fullmatch(text)):
        raise InputError(f"{text[:40]!r} is not a PCI class such as 0x020000")
    return int(found[1], 16)


def namespace_names(name: str) -> list[str]:
    """Return the drive and the block device of an NVMe namespace; nothing for another name."""
    found = _NAMESPACE.fullmatch(name)
    return [found[1], found[1] + found[2]] if found else []


def parse_mask(text: str) -> CpuSet:
    """Read 32-bit hexadecimal words, highest first. hwloc adds `0x` and leaves zeros blank."""
    if text.count(",") >= _MOST_WORDS:
        raise InputError(f"the mask has ids above the highest, {MAX_ID}")
    mask = 0
    for word in text.split(","):
        found = _MASK_WORD.fullmatch(word)
        if not found:
            raise InputError(f"{text[:40]!r} is not a mask such as ff,0000ffff")
        mask = mask << _BITS_PER_WORD | int(found[1] or "0", 16)
        if mask.bit_length() > MAX_ID + 1:
            raise InputError(f"the mask has ids above the highest, {MAX_ID}")
    return CpuSet(mask)


Key = TypeVar("Key", bound=Hashable)


def grouped_by(keys: Mapping[int, Key]) -> dict[Key, CpuSet]:
    """Given a key for each CPU, return the CPUs of each key."""
    members = defaultdict(list)
    for cpu, key in keys.items():
        members[key].append(cpu)
    return {key: CpuSet.of(cpus) for key, cpus in members.items()}


def merged(groups: Iterable[CpuSet]) -> tuple[CpuSet, ...]:
    """Join groups that share a CPU."""
    disjoint: list[CpuSet] = []
    seen = EMPTY
    for group in ordered_groups(groups):
        joined = group
        if not group.isdisjoint(seen):
            joined |= CpuSet.union(other for other in disjoint if not other.isdisjoint(group))
            disjoint = [other for other in disjoint if other.isdisjoint(group)]
        disjoint.append(joined)
        seen |= group
    return ordered_groups(disjoint)


def refuse_crossing(groups: Iterable[CpuSet], plural: str) -> None:
    """Groups may repeat or nest, as real ones do, but no two may overlap only in part."""
    smallest_around: dict[int, CpuSet] = {}
    for group in sorted(ordered_groups(groups), key=len, reverse=True):
        for cpu in group:
            other = smallest_around.get(cpu, group)
            if not group <= other:
                raise InputError(f"the {plural} with CPUs {other} and {group} overlap")
            smallest_around[cpu] = group


def covering_cores(cores: Iterable[CpuSet], cpus: CpuSet) -> tuple[CpuSet, ...]:
    """A CPU that is in no core is a core by itself."""
    known = merged(cores)
    return ordered_groups([*known, *(CpuSet.of([cpu]) for cpu in cpus - CpuSet.union(known))])


def covering_sockets(sockets: Iterable[CpuSet], cpus: CpuSet) -> tuple[CpuSet, ...]:
    """The CPUs that are in no socket share one."""
    known = merged(sockets)
    return ordered_groups([*known, cpus - CpuSet.union(known)])


def last_level(caches: Iterable[tuple[int, CpuSet]]) -> tuple[CpuSet, ...]:
    """Given each cache's level and CPUs, return the caches of the highest level."""
    used = [(level, cpus) for level, cpus in caches if cpus]
    highest = max((level for level, _ in used), default=0)
    return merged(cpus for level, cpus in used if level == highest)


def disjoint_nodes(nodes: Iterable[NumaNode]) -> tuple[NumaNode, ...]:
    """Leave each CPU in the first node that lists it, and order the nodes by id."""
    kept, taken = [], EMPTY
    for node in nodes:
        kept.append(replace(node, cpus=node.cpus - taken))
        taken |= node.cpus
    return tuple(sorted(kept, key=lambda node: node.id))
