"""Keep what is not corelot's off some CPUs, and know where each belongs afterwards.

Threads inherit a mask from their parent, and interrupts from a default. So what is remembered is
mostly masks: whoever has one that corelot gave gets back the one that it stood for.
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
    """Pairs of a mask that was given, and what most of those with it had before."""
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
    presumed: Callable[[str, CpuSet], CpuSet] = lambda _, mask: mask,
) -> tuple[OriginalMasks, dict[str, MaskChange]]:
    """Return what to store, and then what to move. A mask left empty gets `housekeeping`.

    `resets` are masks that the kernel may give to anyone during the coming change of cpusets.
    `presumed` gives the original of a mask that the record does not know.
    """
    known = _originals(record, actual, offline)
    originals = {key: known.get(key) or presumed(key, mask) for key, mask in actual.items()}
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
    counted = Counter((mask, originals[key]) for key in actual for mask in given[key])
    usual |= dict(pair for pair, _ in reversed(counted.most_common()))
    for commonest, _ in Counter(originals.values()).most_common(1):
        usual |= dict.fromkeys(resets, commonest)
    pairs = sorted((pair for pair in usual.items() if pair[0] != pair[1]), key=lambda p: p[0].mask)
    original_of = _lookup(pairs, offline)
    exceptions = {
        key: OriginalMask(original, masks)
        for key, original in originals.items()
        for masks in [tuple(dict.fromkeys((actual[key], *given[key], *resets)))]
        if any((original_of(mask) or mask) != original for mask in masks)
    }
    return OriginalMasks(tuple(pairs), exceptions), moves


def _originals(
    record: OriginalMasks, actual: Mapping[str, CpuSet], offline: CpuSet
) -> dict[str, CpuSet]:
    """Return the empty set for those that the record does not know."""
    original_of = _lookup(record.usual, offline)
    found = {key: original_of(mask) for key, mask in actual.items()}
    for key, own in record.exceptions.items():
        if key in actual and actual[key] - offline in {mask - offline for mask in own.masks}:
            found[key] = own.original
    return found


def _lookup(
    pairs: Collection[tuple[CpuSet, CpuSet]], offline: CpuSet
) -> Callable[[CpuSet], CpuSet]:
    """A mask that has lost only offline CPUs is still the one that was given."""
    table = {mask - offline: was for mask, was in pairs} | dict(pairs)
    return lambda mask: table.get(mask, EMPTY)
