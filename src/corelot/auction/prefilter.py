"""What every node has left, as arrays.

These rule nodes out in bulk and say why. They never rule a node in: its own admission does that.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from corelot.allocate.explicit_placement import check_cpus, named_nodes, nodes_for
from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import millicores_for, offered
from corelot.allocate.refusal_text import reason_for
from corelot.auction.node_fit import headroom
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import MILLI
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import ExplicitPlacement, NumaPolicy, Qos, Request

Floats = NDArray[np.float64]
Measure = Callable[[NodeState], float | list[int]]

_FEW_NODES = 32


class _Gauge:
    """One measure of every node, read again only for the nodes that changed since."""

    def __init__(self, states: Sequence[NodeState], changes: list[int], measure: Measure) -> None:
        self._states, self._changes, self._measure = states, changes, measure
        self._seen = len(changes)
        # Nodes last, so that each NUMA node's row is contiguous.
        self._values = np.array([measure(each) for each in states], dtype=np.float64).T.copy()

    def read(self) -> Floats:
        if self._seen < len(self._changes):
            for node in set(self._changes[self._seen :]):
                self._values[..., node] = self._measure(self._states[node])
            self._seen = len(self._changes)
        return self._values


class ResourcePrefilter:
    """Tells which nodes plainly lack the room for a request."""

    def __init__(self, states: Sequence[NodeState], changes: list[int]) -> None:
        """`changes` gets a node's position appended whenever its node state is replaced."""
        self._states, self._changes = states, changes
        self._most_cells = max(len(each.numa_free) for each in states)
        self._knows_devices = any(each.allocatable.node_config.numa_resources for each in states)
        self._gauges: dict[object, _Gauge] = {}
        self._when_empty: dict[object, Floats] = {}
        self._roomiest: dict[object, Floats] = {}
        """What the best NUMA node of an empty node has, the best two, and so on."""

    def may_fit(self, request: Request) -> NDArray[np.bool_]:
        fits = np.ones(len(self._states), dtype=np.bool_)
        for _, has, need in self._demands(request):
            fits &= has >= need
        if _chooses_nodes(request):
            fits &= self._numa_coverage(request) >= 1
        return fits

    def could_ever_fit(self, request: Request) -> NDArray[np.bool_]:
        """Return the nodes that have its device, and the amounts when they are empty."""
        fits = np.ones(len(self._states), dtype=np.bool_)
        if request.explicit:
            fits &= self._passing(Reason.DEVICE, request) > 0
        for name, amount in request.amounts.items():
            fits &= self._amounts(name, empty=True) >= float(amount)
        return fits

    def with_profile(self, profile: str) -> NDArray[np.bool_]:
        """Return the nodes with any CPU that can have a power profile."""
        key = Reason.POWER, profile
        return self._read_empty(key, lambda each: len(offered(each.allocatable, profile).able)) > 0

    def fewest_numa_nodes(self, request: Request) -> NDArray[np.int64]:
        """Return a lower bound on how many NUMA nodes bound work would have on each node."""
        fewest = np.ones(len(self._states), dtype=np.int64)
        for key, measure, amount in self._numa_needs(request):
            if key not in self._roomiest:
                self._roomiest[key] = -np.sort(-self._read_empty(key, measure), axis=0).cumsum(
                    axis=0
                )
            np.maximum(fewest, (self._roomiest[key] < amount).sum(axis=0) + 1, out=fewest)
        return fewest

    def coverages(self, request: Request) -> Iterator[tuple[Reason, Floats]]:
        """Yield, in the order of admission's checks, the part of each need that each node has."""
        for reason, has, need in self._demands(request):
            yield reason, has / need
        if _chooses_nodes(request):
            yield Reason.NUMA, self._numa_coverage(request)

    def _demands(self, request: Request) -> Iterator[tuple[Reason, Floats, float]]:
        explicit, isolated = request.explicit, request.isolated
        if request.qos is Qos.RECLAIMED and request.millicores:
            yield Reason.HEADROOM, self._read(Reason.HEADROOM, _headroom), request.millicores
        if explicit:
            yield from self._for_explicit_placement(request, explicit)
        if (profile := request.power) and not isolated:
            measure: Measure = partial(millicores_for, name=profile)
            yield Reason.POWER, self._read((Reason.POWER, profile), measure), request.millicores
        if request.qos is not Qos.RECLAIMED and not isolated:
            # Half a millicore stands for a request of none, which still needs an open CPU.
            measure = _beside_share if request.also_shares else _CPU[request.qos]
            yield Reason.CPU, self._read(measure, measure), request.millicores or 0.5
        for name, amount in request.amounts.items():
            yield reason_for(name), self._amounts(name), float(amount)
        if explicit and (explicit.near or explicit.numa_nodes):
            yield from self._on_its_nodes(request, explicit)

    def _for_explicit_placement(
        self, request: Request, explicit: ExplicitPlacement
    ) -> Iterator[tuple[Reason, Floats, float]]:
        for reason in (Reason.DEVICE, Reason.NUMA):
            yield reason, self._passing(reason, request), 1
        if explicit.cpus:
            measure: Measure = partial(_has_named_cpus, request, explicit)
            yield Reason.CPU, self._read((explicit, request.whole_cores), measure), 1
        for profile in dict.fromkeys((request.power, "")) if explicit.isolated else ():
            measure = partial(_isolated_millicores, profile)
            has = self._read(("isolated", profile), measure)
            yield Reason.POWER if profile else Reason.CPU, has, request.millicores

    def _passing(self, reason: Reason, request: Request) -> Floats:
        measure = partial(_passes, reason, request)
        return self._read_empty((reason, request.explicit, request.numa), measure)

    def _on_its_nodes(
        self, request: Request, explicit: ExplicitPlacement
    ) -> Iterator[tuple[Reason, Floats, float]]:
        if request.qos is not Qos.RECLAIMED and request.millicores:
            measure: Measure = partial(_millicores_on_nodes, explicit)
            yield Reason.NUMA, self._read(explicit, measure), request.millicores
        for name, amount in request.numa_amounts.items():
            measure = partial(_amount_on_nodes, explicit, name)
            yield Reason.NUMA, self._read((explicit, name), measure), float(amount)

    def _numa_coverage(self, request: Request) -> Floats:
        """Judge the best NUMA node, or the best few where no single one could hold the request."""
        needs = self._numa_needs(request)
        if not needs or (request.resources and self._knows_devices):  # They may take more nodes.
            return np.ones(len(self._states))
        usable = self._read_empty("usable", self._padded(_usable_cells))
        now = np.array([self._read(key, measure) for key, measure, _ in needs])
        empty = np.array([self._read_empty(key, measure) for key, measure, _ in needs]) * usable
        need = np.array([amount for *_, amount in needs], dtype=np.float64).reshape(-1, 1, 1)
        coverage: Floats = (now / need).min(axis=0).max(axis=0)
        if len(wide := np.flatnonzero((empty / need).min(axis=0).max(axis=0) < 1)):
            coverage[wide] = _wide_coverage(now[..., wide], empty[..., wide], need)
        return coverage

    def _numa_needs(self, request: Request) -> list[tuple[object, Measure, int]]:
        needs: list[tuple[object, Measure, int]] = [
            (("cell", name), self._padded(_cell_amounts(name)), amount)
            for name, amount in request.numa_amounts.items()
        ]
        if request.qos is not Qos.RECLAIMED and request.millicores:
            kind = request.whole_cores, request.numa
            needs.append((kind, self._padded(_cell_millicores(*kind)), request.millicores))
        return needs

    def _amounts(self, name: str, *, empty: bool = False) -> Floats:
        """A fleet can have as many kinds of licence as nodes, and those get no gauge."""
        if len(nodes := self._offering.get(name, ())) > _FEW_NODES:
            return (self._read_empty if empty else self._read)(("amount", name), _amount(name))
        amounts, states = np.zeros(len(self._states)), self._states
        for node in nodes:
            amounts[node] = (states[node].allocatable if empty else states[node]).amounts[name]
        return amounts

    @cached_property
    def _offering(self) -> dict[str, list[int]]:
        nodes = defaultdict(list)
        for node, state in enumerate(self._states):
            for name in state.allocatable.amounts:
                nodes[name].append(node)
        return nodes

    def _read(self, key: object, measure: Measure) -> Floats:
        if key not in self._gauges:
            self._gauges[key] = _Gauge(self._states, self._changes, measure)
        return self._gauges[key].read()

    def _read_empty(self, key: object, measure: Measure) -> Floats:
        if key not in self._when_empty:
            empties = [NodeState.empty(each.allocatable) for each in self._states]
            self._when_empty[key] = _Gauge(empties, [], measure).read()
        return self._when_empty[key]

    def _padded(self, measure: Callable[[NodeState], list[int]]) -> Measure:
        return lambda state: measure(state) + [0] * (self._most_cells - len(state.numa_free))


def _chooses_nodes(request: Request) -> bool:
    """Tell whether it is bound to whichever NUMA nodes have the room, and ordinary CPUs there."""
    return request.numa is not NumaPolicy.ANY and not request.explicit


def _wide_coverage(now: Floats, empty: Floats, need: Floats) -> Floats:
    """Sum the roomiest NUMA nodes. The axes are the resource, the NUMA node and the machine."""
    # Some set of this many holds it when empty, so admission allows no more. The last nodes are
    # tried first, because the first has the reservation.
    enough = (empty[:, ::-1].cumsum(axis=1) / need).min(axis=0) >= 1
    last = np.where(enough.any(axis=0), enough.argmax(axis=0), len(enough) - 1)
    best = np.sort(now.clip(min=0), axis=1)[:, ::-1].cumsum(axis=1) / need
    found: Floats = best[:, last, np.arange(len(last))].min(axis=0)
    return found


def _headroom(state: NodeState) -> int:
    return headroom(state) - state.reclaimed


def _for_shared(state: NodeState) -> float:
    return max(state.free_millicores, 0.5) if state.unallocated else 0


def _beside_share(state: NodeState) -> int:
    return (len(state.unallocated) - max(state.demand.floor, 1)) * MILLI


_CPU: dict[Qos, Measure] = {
    Qos.DEDICATED: lambda state: (len(state.unallocated) - state.demand.floor) * MILLI,
    Qos.SHARED: _for_shared,
    Qos.SYSTEM: lambda state: np.inf if state.allocatable.reserved else _for_shared(state),
}


def _amount(name: str) -> Measure:
    return lambda state: state.amounts.get(name, 0)


def _cell_amounts(name: str) -> Callable[[NodeState], list[int]]:
    return lambda state: [room.amounts.get(name, 0) for room in state.numa_free.values()]


def _cell_millicores(whole_cores: bool, policy: NumaPolicy) -> Callable[[NodeState], list[int]]:
    def measure(state: NodeState) -> list[int]:
        free, found = state.unallocated, []
        usable = state.topology.whole_cores(free) if whole_cores else free
        for node, cell in state.allocatable.numa.items():
            is_whole = policy is NumaPolicy.EXCLUSIVE
            in_use = is_whole and (state.numa_free[node].bound or not cell.cpus <= free)
            most = (cell.cpus.mask & usable.mask).bit_count() * MILLI
            found.append(0 if in_use else min(state.free_millicores_on(node), most))
        return found

    return measure


def _usable_cells(state: NodeState) -> list[int]:
    allocatable = state.allocatable
    return [
        bool(cell.cpus) and n in allocatable.memory_nodes for n, cell in allocatable.numa.items()
    ]


def _passes(reason: Reason, request: Request, state: NodeState) -> bool:
    """Tell whether the machine has what it names at all, as far as one reason goes."""
    found = nodes_for(state.allocatable, request, EMPTY)
    return not isinstance(found, Refusal) or found.reason is not reason


def _has_named_cpus(request: Request, explicit: ExplicitPlacement, state: NodeState) -> bool:
    return check_cpus(state, request, explicit) is None


def _isolated_millicores(profile: str, state: NodeState) -> float:
    """With a power profile, return how much that leaves."""
    if profile:
        return millicores_for(state.among_isolated(), profile)
    return len(state.open_isolated) * MILLI


def _millicores_on_nodes(explicit: ExplicitPlacement, state: NodeState) -> float:
    if not (nodes := named_nodes(state.allocatable, explicit)):
        return float("inf")
    if explicit.isolated:
        return len(state.open_isolated & state.allocatable.among_isolated.cpus_on(nodes)) * MILLI
    return sum(max(state.free_millicores_on(node), 0) for node in state.numa_free if node in nodes)


def _amount_on_nodes(explicit: ExplicitPlacement, name: str, state: NodeState) -> float:
    """Nodes without memory borrow it."""
    if not (nodes := named_nodes(state.allocatable, explicit) & state.allocatable.memory_nodes):
        return float("inf")
    rooms = (room for node, room in state.numa_free.items() if node in nodes)
    return sum(max(room.amounts.get(name, 0), 0) for room in rooms)
