"""Where memory is short, and which reclaimed work has to give some up."""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from corelot.advise.usage import Sample
from corelot.allocate.node_state import NodeState
from corelot.allocate.placement import policy_of
from corelot.model.cpuset import EMPTY, NumaSet
from corelot.model.quantity import GIB, MIB
from corelot.model.workload import MemoryPolicy, Qos

_LEAST_SHARE, _MOST_FLOOR = 0.05, 4 * GIB
_REGAINED = 1.5  # Times the floor, so that the next allocation does not start it again.
_LEAST_HELD = MIB  # Any process has a few pages on any node.


class MemoryShortage(Struct, frozen=True):
    """Too little memory is available on the machine, or on some NUMA nodes together."""

    available: int
    floor: int
    numa_nodes: NumaSet = EMPTY
    """Empty for the machine."""

    @property
    def message(self) -> str:
        where = f" on NUMA node {self.numa_nodes}" if self.numa_nodes else ""
        available, floor = self.available // MIB, self.floor // MIB
        return f"memory is short{where}: {available:,}Mi are available, and {floor:,}Mi should be"

    def held_by(self, name: str, sample: Sample) -> int:
        if self.numa_nodes:
            return sum(sample.by_node.get(name, {}).get(node, 0) for node in self.numa_nodes)
        return sample.instances[name].memory if name in sample.instances else 0

    def concerns(self, name: str, sample: Sample) -> bool:
        """Tell whether to pause or evict this instance could help."""
        return not self.numa_nodes or self.held_by(name, sample) >= _LEAST_HELD


def relied_on(state: NodeState) -> list[NumaSet]:
    """Return the sets of NUMA nodes on which some work needs memory to be available.

    Any other node may fill up: unbound work spills from it, as does batch that only prefers it.
    """
    everywhere = state.allocatable.memory_nodes
    found = {
        each.memory_nodes & everywhere
        for each in state.allocations.values()
        if each.numa_nodes
        and (each.request.qos is not Qos.RECLAIMED or policy_of(each) != MemoryPolicy.PREFERRED)
    }
    return sorted(found - {EMPTY, everywhere}, key=lambda nodes: nodes.mask)


def short_nodes(state: NodeState, rooms: Mapping[int, tuple[int, int]]) -> list[MemoryShortage]:
    """`rooms` has the bytes that are available on each NUMA node, and of how many."""
    found = []
    for nodes in relied_on(state) if rooms else ():
        known = [node for node in nodes if node in rooms]
        # Huge pages are set aside, so a node that is mostly those is not short for that.
        huge = sum(sum(state.allocatable.numa[node].numa_node.hugepages.values()) for node in known)
        available, total = (sum(rooms[node][column] for node in known) for column in (0, 1))
        if available < (floor := _floor(total - huge)):
            found.append(MemoryShortage(available, floor, nodes))
    return found


def shortages(state: NodeState, sample: Sample) -> list[MemoryShortage]:
    """The machine's comes first, if it is short."""
    available, total = sample.memory or (0, 0)
    of_machine = [MemoryShortage(available, _floor(total))] if available < _floor(total) else []
    return of_machine + short_nodes(state, sample.numa_memory)


def victims_of(
    shortage: MemoryShortage, sample: Sample, priorities: Mapping[str, int], leaving: Iterable[str]
) -> Collection[str]:
    """Choose the least important, and of those the largest, until enough would be free.

    What is leaving may take its whole stop timeout, and nobody else goes for its memory meanwhile.
    """
    missing = shortage.floor * _REGAINED - shortage.available
    missing -= sum(shortage.held_by(name, sample) for name in leaving)
    held = {n: shortage.held_by(n, sample) for n in priorities if shortage.concerns(n, sample)}
    victims = []
    for name in sorted(held, key=lambda n: (priorities[n], -held[n], n)):
        if missing > 0:
            victims.append(name)
            missing -= held[name]
    return victims


def _floor(total: int) -> int:
    return min(round(total * _LEAST_SHARE), _MOST_FLOOR)
