"""What a machine has allocated, and what it has left."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from corelot.allocate.allocatable import Allocatable
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.quantity import MILLI
from corelot.model.topology import Topology
from corelot.model.workload import (
    NUMA_EXCLUSIVE,
    QOS_DEDICATED,
    QOS_RECLAIMED,
    QOS_SHARED,
    Qos,
    Request,
)


class Allocation(
    Struct, frozen=True, kw_only=True, omit_defaults=True, rename={"numa_nodes": "nodes"}
):
    """The resources of one instance. The agent stores it, so its fields keep their names."""

    request: Request
    cpus: CpuSet = EMPTY
    """Its exclusive CPUs."""
    numa_nodes: NumaSet = EMPTY
    """The NUMA nodes that it is bound to."""
    millicores: dict[int, int] = {}
    """CPU due on each node: for dedicated work, and for shared work that is bound."""
    amounts: dict[int, dict[str, int]] = {}
    """Memory and devices due on each node, for bound work."""
    spills: bool = False
    """It is bound and states neither memory nor a policy, so it only prefers its nodes.

    False for as long as a process runs that was started with the policy `bind`: the kernel would
    shift that policy to another node if its cpuset grew.
    """

    @property
    def borrowed_nodes(self) -> NumaSet:
        """The NUMA nodes whose memory it uses because its own have none."""
        return self.memory_nodes - self.numa_nodes

    @property
    def memory_nodes(self) -> NumaSet:
        for node in self.amounts:
            if not self.numa_nodes.mask >> node & 1:
                return NumaSet.of(self.amounts)
        return self.numa_nodes


def may_spill(request: Request, nodes: NumaSet) -> bool:
    return bool(nodes.mask) and not request.memory and request.memory_policy is None


class SharedDemand(Struct, frozen=True):
    """Shared requests, summed."""

    millicores: int = 0
    members: int = 0

    @property
    def floor(self) -> int:
        """The CPUs that must stay open for them."""
        return -(-self.millicores // MILLI) or (1 if self.members > 0 else 0)

    def plus(self, millicores: int, sign: int = 1) -> SharedDemand:
        return SharedDemand(self.millicores + sign * millicores, self.members + sign)


class NumaFree(Struct, frozen=True):
    """What one NUMA node has left."""

    amounts: dict[str, int]
    demand: SharedDemand = SharedDemand()
    bound: int = 0
    """Instances that are bound to it."""
    closed: bool = False
    """One of them has it whole."""


class NodeState(Struct, frozen=True, eq=False):
    """A node's allocations, and the resources that they leave free."""

    allocatable: Allocatable
    allocations: Mapping[str, Allocation]
    unallocated: CpuSet
    """Eligible CPUs that nobody holds: the shared pools, and what dedicated work may take."""
    demand: SharedDemand
    amounts: dict[str, int]
    """What is left of each of the allocatable amounts."""
    numa_free: dict[int, NumaFree]
    lent: CpuSet = EMPTY
    """Exclusive CPUs whose idle time reclaimed work may use."""
    reclaimed: int = 0
    """The millicores that reclaimed work requests."""
    withheld: int = 0
    """The millicores of `reclaimable` that an advisor says are not to spare."""
    profiled: CpuSet = EMPTY
    """Exclusive CPUs whose holders name a power profile."""
    held_isolated: CpuSet = EMPTY
    """Exclusive CPUs that the kernel isolates. They were never open."""
    held: CpuSet = EMPTY
    """All exclusive CPUs, isolated or not."""

    @classmethod
    def empty(cls, allocatable: Allocatable) -> NodeState:
        cells = {node: NumaFree(cell.amounts) for node, cell in allocatable.numa.items()}
        demand = SharedDemand(allocatable.node_config.reserved_millicores)
        return cls(allocatable, {}, allocatable.eligible, demand, allocatable.amounts, cells)

    def with_allocation(self, name: str, allocation: Allocation) -> NodeState:
        state = self.without(name) if name in self.allocations else self
        return state._counting((allocation,), 1, {**state.allocations, name: allocation})

    def with_allocations(self, new: Mapping[str, Allocation]) -> NodeState:
        return self._counting(new.values(), 1, {**self.allocations, **new})

    def without(self, name: str) -> NodeState:
        return self.without_all((name,)) if name in self.allocations else self

    def without_all(self, names: Iterable[str]) -> NodeState:
        rest = dict(self.allocations)
        return self._counting([rest.pop(name) for name in names], -1, rest)

    @property
    def topology(self) -> Topology:
        return self.allocatable.topology

    @property
    def free_millicores(self) -> int:
        """What shared work could still request. It is negative on an overcommitted machine."""
        return self.unallocated.mask.bit_count() * MILLI - self.demand.millicores

    @property
    def reclaimable(self) -> CpuSet:
        """The CPUs that reclaimed work may run on."""
        usable = self.unallocated | self.lent
        # Idle priority means nothing between siblings: each has a run queue of its own.
        busy = (self.allocatable.eligible.mask & ~usable.mask) | self.held_isolated.mask
        return usable - self.topology.with_siblings(CpuSet(busy))

    @property
    def open_isolated(self) -> CpuSet:
        """Isolated CPUs that nobody holds, not even with their whole NUMA node."""
        allocatable = self.allocatable.among_isolated
        closed = NumaSet.of(node for node, room in self.numa_free.items() if room.closed)
        return allocatable.eligible - self.held_isolated - allocatable.cpus_on(closed)

    def free_millicores_on(self, node: int) -> int:
        cpus = self.allocatable.numa[node].cpus.mask & self.unallocated.mask
        return cpus.bit_count() * MILLI - self.numa_free[node].demand.millicores

    def among_isolated(self) -> NodeState:
        """Return the node state as work with `isolated` sees it, to decide with and not to add to.

        The isolated CPUs are the open ones, and no shared work has a claim on them.
        """
        return replace(
            self,
            allocatable=self.allocatable.among_isolated,
            unallocated=self.open_isolated,
            demand=SharedDemand(),
            numa_free={
                node: replace(room, demand=SharedDemand()) for node, room in self.numa_free.items()
            },
        )

    def spare_for(self, request: Request) -> int:
        """Return the most CPUs that a dedicated request can take from the shared pools."""
        demand = self.demand.plus(request.shared_millicores) if request.also_shares else self.demand
        return self.unallocated.mask.bit_count() - demand.floor

    def shares(self, request: Request) -> bool:
        """Tell whether a request runs in a shared pool."""
        if request.qos is QOS_SHARED:
            return True
        return request.qos is Qos.SYSTEM and not self.allocatable.reserved

    def kept_for(self, allocation: Allocation) -> CpuSet:
        """Return an allocation's CPUs, and any beside them that nobody may use.

        The two differ after hotplug, when a sibling comes back to a core that was allocated whole.
        """
        if allocation.request.numa is NUMA_EXCLUSIVE:
            return self.allocatable.cpus_on(allocation.numa_nodes)
        if allocation.request.whole_cores:
            eligible = self.allocatable.seen_by(allocation.request).eligible
            return self.topology.with_siblings(allocation.cpus) & eligible
        return allocation.cpus

    def _counting(
        self, allocations: Iterable[Allocation], sign: int, after: Mapping[str, Allocation]
    ) -> NodeState:
        open_cpus, amounts, cells = self.unallocated, self.amounts.copy(), self.numa_free
        millicores, members = self.demand.millicores, self.demand.members
        lent, reclaimed, profiled = self.lent, self.reclaimed, self.profiled
        isolated, held = self.held_isolated, self.held
        join, part = (
            (CpuSet.__or__, CpuSet.__sub__) if sign > 0 else (CpuSet.__sub__, CpuSet.__or__)
        )
        for allocation in allocations:
            request = allocation.request
            _subtract(amounts, request.amounts, sign)
            if request.qos is QOS_DEDICATED:
                kept = self.kept_for(allocation)
                held = join(held, kept)
                if request.explicit and request.explicit.isolated:
                    isolated = join(isolated, kept)
                else:
                    open_cpus = part(open_cpus, kept)
                if request.lend:
                    lent = join(lent, kept)
                if request.also_shares:
                    millicores += sign * request.shared_millicores
                    members += sign
                if request.power:
                    profiled = join(profiled, kept)
            elif request.qos is QOS_RECLAIMED:
                reclaimed += sign * request.millicores
            elif self.shares(request):
                millicores += sign * request.millicores
                members += sign
            if allocation.numa_nodes.mask:
                self._count_on_nodes(allocation, sign, amounts, cells := cells.copy())
        demand = SharedDemand(millicores, members)
        return NodeState(
            self.allocatable,
            after,
            open_cpus,
            demand,
            amounts,
            cells,
            lent,
            reclaimed,
            self.withheld,
            profiled,
            isolated,
            held,
        )

    def _count_on_nodes(
        self, allocation: Allocation, sign: int, machine: dict[str, int], cells: dict[int, NumaFree]
    ) -> None:
        request, own, due = allocation.request, allocation.numa_nodes, allocation.amounts
        is_exclusive = request.numa is NUMA_EXCLUSIVE
        if is_exclusive and request.rounds_up and not allocation.borrowed_nodes:
            _subtract(machine, self.allocatable.numa_amounts(request), -sign)
        is_one = own.mask.bit_count() == len(due) == 1 and own.mask.bit_length() - 1 in due
        for node in due if is_one else {*own, *due}:
            if (room := cells.get(node)) is None:
                continue
            amounts, demand, whole = room.amounts.copy(), room.demand, is_exclusive and node in own
            if whole and request.rounds_up:
                _subtract(machine, self.allocatable.numa[node].amounts, sign)
            elif node in due:
                _subtract(amounts, due[node], sign)
            if request.qos is QOS_SHARED and node in allocation.millicores:
                demand = demand.plus(allocation.millicores[node], sign)
            cells[node] = NumaFree(amounts, demand, room.bound + sign, whole and sign > 0)


def _subtract(left: dict[str, int], amounts: Mapping[str, int], sign: int) -> None:
    for name, amount in amounts.items():
        left[name] = left.get(name, 0) - sign * amount
