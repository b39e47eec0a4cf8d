"""What every node has left, as arrays.

These rule nodes out in bulk and say why. They never rule a node in: its own admission does that.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from corelot.allocate.node_state import Ledger
from corelot.allocate.power.admission import millicores_for, offered
from corelot.allocate.wording import reason_for
from corelot.auction import site_measures
from corelot.auction.filters import headroom
from corelot.model.quantity import MILLI
from corelot.model.refusal import Reason
from corelot.model.workload import NumaPolicy, Qos, Request, Site

Floats = NDArray[np.float64]
Measure = Callable[[Ledger], float | list[int]]


class _Gauge:
    """One measure of every node, read again only for the nodes that changed since."""

    def __init__(self, ledgers: Sequence[Ledger], changes: list[int], measure: Measure) -> None:
        self._ledgers, self._changes, self._measure = ledgers, changes, measure
        self._seen = len(changes)
        # Nodes last, so that each NUMA node's row is contiguous.
        self._values = np.array([measure(ledger) for ledger in ledgers], dtype=np.float64).T.copy()

    def read(self) -> Floats:
        if self._seen < len(self._changes):
            for node in set(self._changes[self._seen :]):
                self._values[..., node] = self._measure(self._ledgers[node])
            self._seen = len(self._changes)
        return self._values


class Room:
    def __init__(self, ledgers: Sequence[Ledger], changes: list[int]) -> None:
        """`changes` gets a node's position appended whenever its ledger is replaced."""
        self._ledgers, self._changes = ledgers, changes
        self._most_cells = max(len(ledger.cells) for ledger in ledgers)
        self._gauges: dict[object, _Gauge] = {}
        self._when_empty: dict[object, Floats] = {}

    def may_fit(self, request: Request) -> NDArray[np.bool_]:
        fits = np.ones(len(self._ledgers), dtype=np.bool_)
        for _, has, need in self._demands(request):
            fits &= has >= need
        if _chooses_nodes(request):
            fits &= self._numa_coverage(request) >= 1
        return fits

    def could_ever_fit(self, request: Request) -> NDArray[np.bool_]:
        """Return the nodes that have its device, and the amounts when they are empty."""
        fits = np.ones(len(self._ledgers), dtype=np.bool_)
        if request.site:
            fits &= self._passing(Reason.DEVICE, request) > 0
        for name, amount in request.amounts.items():
            fits &= self._read_empty(("amount", name), _amount(name)) >= float(amount)
        return fits

    def honouring(self, profile: str) -> NDArray[np.bool_]:
        """Return the nodes with any CPU that can have a power profile."""
        return (
            self._read_empty(
                (Reason.POWER, profile), lambda ledger: len(offered(ledger.capacity, profile).able)
            )
            > 0
        )

    def coverages(self, request: Request) -> Iterator[tuple[Reason, Floats]]:
        """Yield, in the order of admission's checks, the part of each need that each node has."""
        for reason, has, need in self._demands(request):
            yield reason, has / need
        if _chooses_nodes(request):
            yield Reason.NUMA, self._numa_coverage(request)

    def _demands(self, request: Request) -> Iterator[tuple[Reason, Floats, float]]:
        site, isolated = request.site, request.isolated
        if request.qos is Qos.RECLAIMED and request.millicores:
            yield Reason.HEADROOM, self._read(Reason.HEADROOM, _headroom), request.millicores
        if site:
            yield from self._for_the_site(request, site)
        if (profile := request.power) and not isolated:
            measure: Measure = partial(millicores_for, name=profile)
            yield Reason.POWER, self._read((Reason.POWER, profile), measure), request.millicores
        if request.qos is not Qos.RECLAIMED and not isolated:
            # Half a millicore stands for a request of none, which still needs an open CPU.
            measure = _for_vcpus if request.emulator else _CPU[request.qos]
            yield Reason.CPU, self._read(measure, measure), request.millicores or 0.5
        for name, amount in request.amounts.items():
            yield reason_for(name), self._read(("amount", name), _amount(name)), float(amount)
        if site and (site.near or site.numa_nodes):
            yield from self._on_its_nodes(request, site)

    def _for_the_site(self, request: Request, site: Site) -> Iterator[tuple[Reason, Floats, float]]:
        for reason in (Reason.DEVICE, Reason.NUMA):
            yield reason, self._passing(reason, request), 1
        if site.cpus:
            measure: Measure = partial(site_measures.has_named_cpus, request, site)
            yield Reason.CPU, self._read((site, request.whole_cores), measure), 1
        for profile in dict.fromkeys((request.power, "")) if site.isolated else ():
            measure = partial(site_measures.isolated_millicores, profile)
            has = self._read(("isolated", profile), measure)
            yield Reason.POWER if profile else Reason.CPU, has, request.millicores

    def _passing(self, reason: Reason, request: Request) -> Floats:
        measure = partial(site_measures.passes, reason, request)
        return self._read_empty((reason, request.site, request.numa), measure)

    def _on_its_nodes(self, request: Request, site: Site) -> Iterator[tuple[Reason, Floats, float]]:
        if request.qos is not Qos.RECLAIMED and request.millicores:
            measure: Measure = partial(site_measures.millicores_on_nodes, site)
            yield Reason.NUMA, self._read(site, measure), request.millicores
        for name, amount in request.numa_amounts.items():
            measure = partial(site_measures.amount_on_nodes, site, name)
            yield Reason.NUMA, self._read((site, name), measure), float(amount)

    def _numa_coverage(self, request: Request) -> Floats:
        """Judge the best NUMA node, or the best few where no single one could hold the request."""
        needs: list[tuple[object, Measure, int]] = [
            (("cell", name), self._padded(_cell_amounts(name)), amount)
            for name, amount in request.numa_amounts.items()
        ]
        if request.qos is not Qos.RECLAIMED and request.millicores:
            kind = request.whole_cores, request.numa
            needs.append((kind, self._padded(_cell_millicores(*kind)), request.millicores))
        if not needs:
            return np.ones(len(self._ledgers))
        usable = self._read_empty("usable", self._padded(_usable_cells))
        now = np.array([self._read(key, measure) for key, measure, _ in needs])
        empty = np.array([self._read_empty(key, measure) for key, measure, _ in needs]) * usable
        need = np.array([amount for *_, amount in needs], dtype=np.float64).reshape(-1, 1, 1)
        coverage: Floats = (now / need).min(axis=0).max(axis=0)
        if len(wide := np.flatnonzero((empty / need).min(axis=0).max(axis=0) < 1)):
            coverage[wide] = _wide_coverage(now[..., wide], empty[..., wide], need)
        return coverage

    def _read(self, key: object, measure: Measure) -> Floats:
        if key not in self._gauges:
            self._gauges[key] = _Gauge(self._ledgers, self._changes, measure)
        return self._gauges[key].read()

    def _read_empty(self, key: object, measure: Measure) -> Floats:
        if key not in self._when_empty:
            empties = [Ledger.empty(ledger.capacity) for ledger in self._ledgers]
            self._when_empty[key] = _Gauge(empties, [], measure).read()
        return self._when_empty[key]

    def _padded(self, measure: Callable[[Ledger], list[int]]) -> Measure:
        return lambda ledger: measure(ledger) + [0] * (self._most_cells - len(ledger.cells))


def _chooses_nodes(request: Request) -> bool:
    """Tell whether it is bound to whichever NUMA nodes have the room, and ordinary CPUs there."""
    return request.numa is not NumaPolicy.ANY and not request.site


def _wide_coverage(now: Floats, empty: Floats, need: Floats) -> Floats:
    """Sum the roomiest NUMA nodes. The axes are the resource, the NUMA node and the machine."""
    # Some set of this many holds it when empty, so admission allows no more. The last nodes are
    # tried first, because the first has the reservation.
    enough = (empty[:, ::-1].cumsum(axis=1) / need).min(axis=0) >= 1
    last = np.where(enough.any(axis=0), enough.argmax(axis=0), len(enough) - 1)
    best = np.sort(now.clip(min=0), axis=1)[:, ::-1].cumsum(axis=1) / need
    found: Floats = best[:, last, np.arange(len(last))].min(axis=0)
    return found


def _headroom(ledger: Ledger) -> int:
    return headroom(ledger) - ledger.reclaimed


def _for_shared(ledger: Ledger) -> float:
    return max(ledger.free_millicores, 0.5) if ledger.open else 0


def _for_vcpus(ledger: Ledger) -> int:
    return (len(ledger.open) - max(ledger.demand.floor, 1)) * MILLI


_CPU: dict[Qos, Measure] = {
    Qos.DEDICATED: lambda ledger: (len(ledger.open) - ledger.demand.floor) * MILLI,
    Qos.SHARED: _for_shared,
    Qos.SYSTEM: lambda ledger: np.inf if ledger.capacity.reserved else _for_shared(ledger),
}


def _amount(name: str) -> Measure:
    return lambda ledger: ledger.amounts.get(name, 0)


def _cell_amounts(name: str) -> Callable[[Ledger], list[int]]:
    return lambda ledger: [room.amounts.get(name, 0) for room in ledger.cells.values()]


def _cell_millicores(whole_cores: bool, policy: NumaPolicy) -> Callable[[Ledger], list[int]]:
    def measure(ledger: Ledger) -> list[int]:
        capacity, found = ledger.capacity, []
        usable = capacity.topology.whole_cores(ledger.open) if whole_cores else ledger.open
        for cell, room in zip(capacity.cells.values(), ledger.cells.values(), strict=True):
            free = (cell.cpus.mask & ledger.open.mask).bit_count() * MILLI - room.demand.millicores
            in_use = policy is NumaPolicy.EXCLUSIVE and (
                room.tenants or not cell.cpus <= ledger.open
            )
            found.append(
                0 if in_use else min(free, (cell.cpus.mask & usable.mask).bit_count() * MILLI)
            )
        return found

    return measure


def _usable_cells(ledger: Ledger) -> list[int]:
    capacity = ledger.capacity
    return [bool(cell.cpus) and n in capacity.memory_nodes for n, cell in capacity.cells.items()]
