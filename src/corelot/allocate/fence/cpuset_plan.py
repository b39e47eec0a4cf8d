"""Decide which CPUs the rest of the machine loses, and which cpusets keep it off them."""

from collections.abc import Mapping

from msgspec import Struct

from corelot.allocate.node_state import NodeState
from corelot.model.cpuset import EMPTY, CpuSet


class Fence(Struct, frozen=True):
    """Where all that corelot does not manage may not run."""

    avoid: CpuSet = EMPTY
    housekeeping: CpuSet = EMPTY
    """For whatever has only CPUs to avoid."""
    managed: Mapping[str, CpuSet] | None = None
    """Cgroups that corelot confines itself, and the CPUs that each needs. None uses no cpusets."""

    def opened_for(self, later: "Fence") -> "Fence":
        """Return this fence without the CPUs that the later one gives back to anyone."""
        if not later.avoid:
            return later
        if self.managed is None or later.managed is None:
            return self
        needed = {
            path: cpus | self.managed.get(path, EMPTY) for path, cpus in later.managed.items()
        }
        avoid = self.avoid & later.avoid
        if avoid == self.avoid and all(
            cpus & avoid <= self.managed.get(path, EMPTY) for path, cpus in needed.items()
        ):
            return self
        return Fence(avoid, self.housekeeping, {**self.managed, **needed})


def host_cpus(state: NodeState, dedicated: CpuSet, balanced: CpuSet) -> CpuSet:
    """Return the CPUs for the host. `balanced` are those that the kernel does not isolate.

    If all of them are dedicated the host keeps one, and a lent one if there is any.
    """
    free = state.unallocated | state.allocatable.reserved or balanced - dedicated
    return free or CpuSet.of(list(balanced & state.lent or balanced)[:1])


def plan_cpusets(
    own: Mapping[str, CpuSet], fence: Fence, *, everything: CpuSet, online: CpuSet
) -> dict[str, CpuSet]:
    """Return the cpusets to narrow, by path, as in `/system.slice`.

    `own` has the cgroups' cpusets from before corelot; an empty one stands for its parent's. One
    that holds a managed cgroup keeps what that needs, and its other children lose it instead.
    """
    managed, wanted, open_parents = fence.managed or {}, {}, {"": everything}
    for path in sorted(own):
        above = open_parents.get(path.rpartition("/")[0])
        if above is None or path in managed:
            continue
        if own[path] & online and own[path].isdisjoint(everything):  # Someone's partition.
            continue
        had = own[path] & above or above
        inside = (cpus for inner, cpus in managed.items() if inner.startswith(f"{path}/"))
        cpus = had - (fence.avoid - CpuSet.union(inside))
        if not cpus & online:  # The kernel would give it all of its parent's.
            continue
        if cpus != had:
            wanted[path] = cpus
        if cpus & fence.avoid:
            open_parents[path] = cpus
    return wanted
