"""Keep what is not corelot's off some CPUs, and know where each belongs afterwards.

Most tasks had the same mask, so that one is remembered once, with the masks that stand for it. The
others are remembered one by one. A new thread belongs where its parent does, and a new interrupt
where the default does, for as long as it has their mask.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from msgspec import Struct

from corelot.model.cpuset import EMPTY, CpuSet


class OriginalMask(Struct, frozen=True):
    """The CPUs that one thread, interrupt or cgroup had before corelot changed them."""

    original: CpuSet
    masks: tuple[CpuSet, ...]
    """It holds while the mask is one of these: the last, or the one about to be written."""


class OriginalMasks(Struct, frozen=True, omit_defaults=True):
    """What it takes to restore all of one kind."""

    usual: tuple[tuple[CpuSet, CpuSet], ...] = ()
    """Pairs of a mask that was given, and the mask that most tasks had before."""
    exceptions: dict[str, OriginalMask] = {}

    def __bool__(self) -> bool:
        return bool(self.usual or self.exceptions)


class MaskChange(Struct, frozen=True):
    """A mask to write."""

    cpus: CpuSet
    home: bool
    """These are the CPUs that it had at first."""


def plan_masks(
    record: OriginalMasks,
    actual: Mapping[str, CpuSet],
    *,
    avoid: CpuSet,
    housekeeping: Callable[[str], CpuSet],
    offline: CpuSet = EMPTY,
    resets: Collection[CpuSet] = (),
    parents: Mapping[str, str] = {},
    presumed: Callable[[str, CpuSet], CpuSet] = lambda _, mask: mask,
) -> tuple[OriginalMasks, dict[str, MaskChange]]:
    """Return what to store, and then what to move. A mask left empty gets `housekeeping`.

    `resets` are masks that the kernel may give to anyone during the coming change of cpusets.
    `presumed` gives the original of a mask that the record does not know.
    """
    originals = _originals(record, actual, offline, parents, presumed)
    wanted = {
        key: original - avoid if original - avoid - offline else housekeeping(key) or original
        for key, original in originals.items()
    }
    moves = {
        k: MaskChange(cpus, cpus == originals[k]) for k, cpus in wanted.items() if cpus != actual[k]
    }
    # The kernel may drop offline CPUs from a mask that is written, and never add them again.
    given = {k: (cpus, cpus - offline) if k in moves else (cpus,) for k, cpus in wanted.items()}
    # A mask that is being left stays known for one round: a child may be born with it meanwhile.
    in_use = {mask - offline for mask in set(actual.values())}
    usual = {mask: was for mask, was in record.usual if mask - offline in in_use}
    for commonest, _ in Counter(originals.values()).most_common(1):
        theirs = (mask for key in actual if originals[key] == commonest for mask in given[key])
        usual |= dict.fromkeys((*theirs, *resets), commonest)
    pairs = sorted((pair for pair in usual.items() if pair[0] != pair[1]), key=lambda p: p[0].mask)
    original_of = _lookup(pairs, offline)
    masks = {key: tuple(dict.fromkeys((actual[key], *given[key], *resets))) for key in actual}

    def would_be_mistaken(key: str) -> bool:
        original, parent = originals[key], parents.get(key, "")
        if originals.get(parent, original) != original and {*masks[key]} & {*masks[parent]}:
            return True
        return any((original_of(mask) or mask) != original for mask in masks[key])

    exceptions = {k: OriginalMask(originals[k], masks[k]) for k in actual if would_be_mistaken(k)}
    return OriginalMasks(tuple(pairs), exceptions), moves


def _originals(
    record: OriginalMasks,
    actual: Mapping[str, CpuSet],
    offline: CpuSet,
    parents: Mapping[str, str],
    presumed: Callable[[str, CpuSet], CpuSet],
) -> dict[str, CpuSet]:
    original_of, found = _lookup(record.usual, offline), {}

    def is_known_by(key: str, mask: CpuSet) -> bool:
        own = record.exceptions.get(key)
        return own is not None and mask - offline in {each - offline for each in own.masks}

    for first in actual:
        children, key = [], first  # A chain of children that have kept their parent's mask.
        while key not in found:
            mask, parent = actual[key], parents.get(key, "")
            if is_known_by(key, mask):
                found[key] = record.exceptions[key].original
            elif is_known_by(parent, mask):
                found[key] = record.exceptions[parent].original
            elif actual.get(parent) == mask and parent not in children:
                children.append(key)
                key = parent
            else:
                found[key] = original_of(mask) or presumed(key, mask)
        found |= dict.fromkeys(children, found[key])
    return found


def _lookup(
    pairs: Collection[tuple[CpuSet, CpuSet]], offline: CpuSet
) -> Callable[[CpuSet], CpuSet]:
    """A mask that has lost only offline CPUs is still the one that was given."""
    table = {mask - offline: was for mask, was in pairs} | dict(pairs)
    return lambda mask: table.get(mask, EMPTY)
