"""Shrink before grow: the order in which CPUs pass from one owner to another. No I/O."""

from collections.abc import Mapping

from corelot.model.cpuset import CpuSet


def shrink_first(actual: Mapping[str, CpuSet], wanted: Mapping[str, CpuSet]) -> dict[str, CpuSet]:
    """Return the CPUs to give, in this order, before any owner gets all that it wants.

    After these writes no owner has a CPU that it is to lose, so the rest can follow in any order.
    An owner that only gains is not listed, and neither is one that wants no CPUs.

    An empty set is never given, since the system would refuse it or read it as every CPU. So an
    owner that keeps none of its CPUs moves in one step, once the others have shrunk. Only two
    such owners can overlap, and only until both have moved.
    """
    shrinking, moving = {}, {}
    for name, cpus in actual.items():
        if not (target := wanted.get(name)) or target == cpus:
            continue
        if not (kept := cpus & target):
            moving[name] = target
        elif kept != cpus:
            shrinking[name] = kept
    return shrinking | moving
