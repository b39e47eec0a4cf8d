"""What a machine has promised, and what it has left."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from corelot.allocate.allocatable import Capacity
from corelot.model.cpuset import EMPTY, CpuSet, NodeSet
from corelot.model.quantity import MILLI, whole_cpus
from corelot.model.workload import NumaPolicy, Qos, Request


class Grant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The promise to one instance. The agent stores it, so its fields keep their names."""

    request: Request
    cpus: CpuSet = EMPTY
    """Its exclusive CPUs."""
    nodes: NodeSet = EMPTY
    """The NUMA nodes that it is bound to."""
    millicores: dict[int, int] = {}
    """CPU due on each node: for dedicated work, and for shared work that is bound."""
    amounts: dict[int, dict[str, int]] = {}
    """Memory due on each node, for bound work."""
    spills: bool = False
    """It is bound and states neither memory nor a policy, so it only prefers its nodes.

    False for as long as a process runs that was started with the policy `bind`: the kernel would
    shift that policy to another node if its cpuset grew.
    """


def may_spill(request: Request, nodes: NodeSet) -> bool:
    return bool(nodes.mask) and not request.memory and request.memory_policy is None


class Demand(Struct, frozen=True):
    """Shared requests, summed."""

    millicores: int = 0
    members: int = 0

    @property
    def floor(self) -> int:
        """The CPUs that must stay open for them."""
        return whole_cpus(self.millicores) or min(self.members, 1)

    def plus(self, millicores: int, sign: int = 1) -> Demand:
        return Demand(self.millicores + sign * millicores, self.members + sign)


class CellRoom(Struct, frozen=True):
    """What one NUMA node has left."""

    amounts: Mapping[str, int]
    demand: Demand = Demand()
    tenants: int = 0
    """Instances that are bound to it."""
    closed: bool = False
    """One of them has it whole."""


class Ledger(Struct, frozen=True, eq=False):
    capacity: Capacity
    grants: Mapping[str, Grant]
    open: CpuSet
    """Eligible CPUs that nobody holds: the shared pools, and what dedicated work may take."""
    demand: Demand
    amounts: Mapping[str, int]
    """What is left of each of the capacity's amounts."""
    cells: Mapping[int, CellRoom]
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
    def empty(cls, capacity: Capacity) -> Ledger:
        cells = {node: CellRoom(cell.amounts) for node, cell in capacity.cells.items()}
        demand = Demand(capacity.offer.reserved_millicores)
        return cls(capacity, {}, capacity.eligible, demand, capacity.amounts, cells)

    def with_grant(self, name: str, grant: Grant) -> Ledger:
        ledger = self.without(name) if name in self.grants else self
        return ledger._counting((grant,), 1, {**ledger.grants, name: grant})

    def with_grants(self, new: Mapping[str, Grant]) -> Ledger:
        return self._counting(new.values(), 1, {**self.grants, **new})

    def without(self, name: str) -> Ledger:
        return self.without_all((name,)) if name in self.grants else self

    def without_all(self, names: Iterable[str]) -> Ledger:
        rest = dict(self.grants)
        return self._counting([rest.pop(name) for name in names], -1, rest)

    @property
    def free_millicores(self) -> int:
        """What shared work could still request. It is negative on an overcommitted machine."""
        return self.open.mask.bit_count() * MILLI - self.demand.millicores

    @property
    def reclaimable(self) -> CpuSet:
        """The CPUs that reclaimed work may run on."""
        usable = self.open | self.lent
        # Idle priority means nothing between siblings: each has a run queue of its own.
        busy = (self.capacity.eligible.mask & ~usable.mask) | self.held_isolated.mask
        return usable - self.capacity.topology.with_siblings(CpuSet(busy))

    @property
    def open_isolated(self) -> CpuSet:
        """Isolated CPUs that nobody holds, not even with their whole NUMA node."""
        capacity = self.capacity.among_isolated
        closed = NodeSet.of(node for node, room in self.cells.items() if room.closed)
        return capacity.eligible - self.held_isolated - capacity.cpus_on(closed)

    def among_isolated(self) -> Ledger:
        """Return the ledger as work with `isolated` sees it, to decide with and not to add to.

        The isolated CPUs are the open ones, and no shared work has a claim on them.
        """
        return replace(
            self,
            capacity=self.capacity.among_isolated,
            open=self.open_isolated,
            demand=Demand(),
            cells={node: replace(room, demand=Demand()) for node, room in self.cells.items()},
        )

    def spare_for(self, request: Request) -> int:
        """Return the most CPUs that a dedicated request can take from the shared pools."""
        return len(self.open) - (self.demand.floor or request.emulator)

    def shares(self, request: Request) -> bool:
        """Tell whether a request runs in a shared pool."""
        if request.qos is Qos.SYSTEM:
            return not self.capacity.reserved
        return request.qos is Qos.SHARED

    def kept_for(self, grant: Grant) -> CpuSet:
        """Return a grant's CPUs, with any beside them that it does not use and others may not.

        The two differ after hotplug, when a sibling comes back to a core that was promised whole.
        """
        if grant.request.numa is NumaPolicy.EXCLUSIVE:
            return self.capacity.cpus_on(grant.nodes)
        if grant.request.whole_cores:
            eligible = self.capacity.seen_by(grant.request).eligible
            return self.capacity.topology.with_siblings(grant.cpus) & eligible
        return grant.cpus

    def _counting(self, grants: Iterable[Grant], sign: int, after: Mapping[str, Grant]) -> Ledger:
        open_cpus, amounts, cells = self.open, dict(self.amounts), self.cells
        millicores, members = self.demand.millicores, self.demand.members
        lent, reclaimed, profiled = self.lent, self.reclaimed, self.profiled
        isolated, held = self.held_isolated, self.held
        for grant in grants:
            request = grant.request
            _subtract(amounts, request.amounts, sign)
            if request.qos is Qos.DEDICATED:
                kept = self.kept_for(grant)
                held = held | kept if sign > 0 else held - kept
                if request.site and request.site.isolated:
                    isolated = isolated | kept if sign > 0 else isolated - kept
                else:
                    open_cpus = open_cpus - kept if sign > 0 else open_cpus | kept
                if request.lend:
                    lent = lent | kept if sign > 0 else lent - kept
                members += sign * request.emulator
                if request.power:
                    profiled = profiled | kept if sign > 0 else profiled - kept
            elif request.qos is Qos.RECLAIMED:
                reclaimed += sign * request.millicores
            elif self.shares(request):
                millicores += sign * request.millicores
                members += sign
            if grant.nodes.mask:
                self._count_on_nodes(grant, sign, amounts, cells := dict(cells))
        demand = Demand(millicores, members)
        return Ledger(
            self.capacity,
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
        self, grant: Grant, sign: int, machine: dict[str, int], cells: dict[int, CellRoom]
    ) -> None:
        request = grant.request
        whole = request.numa is NumaPolicy.EXCLUSIVE
        if whole:  # It pays for its nodes, not for what it asked.
            _subtract(machine, request.numa_amounts, -sign)
        for node in grant.nodes:
            if (room := cells.get(node)) is None:
                continue
            amounts, demand = dict(room.amounts), room.demand
            if whole:
                _subtract(machine, self.capacity.cells[node].amounts, sign)
            else:
                _subtract(amounts, grant.amounts.get(node, {}), sign)
            if request.qos is Qos.SHARED and node in grant.millicores:
                demand = demand.plus(grant.millicores[node], sign)
            cells[node] = CellRoom(amounts, demand, room.tenants + sign, whole and sign > 0)


def _subtract(left: dict[str, int], amounts: Mapping[str, int], sign: int) -> None:
    for name, amount in amounts.items():
        left[name] = left.get(name, 0) - sign * amount
