"""The built-in advisor. It remembers what it has seen, but reads no clock and no file."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from corelot.advise.fair_share import fair_shares
from corelot.advise.forecast import Forecast
from corelot.advise.noisy_neighbour import NoisyNeighbourDetector, pool_of
from corelot.advise.pool_load import PoolPart, SizingInput, loads
from corelot.advise.pool_sizing import PoolLoad, PoolSizer, SizeChange
from corelot.advise.usage import Sample
from corelot.allocate.pools.advice import Advice, Block
from corelot.model.quantity import MILLI
from corelot.model.workload import SHARE, Qos


class PoolSize(Struct, frozen=True):
    cpus: int
    need: float
    change: SizeChange


class Recommendation(Struct, frozen=True, kw_only=True):
    advice: Advice
    sizes: Mapping[PoolPart, PoolSize] = {}
    headroom: int = 0
    """The millicores that reclaimed work can expect to get."""


class Advisor:
    def __init__(self) -> None:
        self._gauges: dict[PoolPart, PoolSizer] = {}
        self._isolator = NoisyNeighbourDetector()
        self._moved: dict[str, str] = {}
        self._lenders: dict[str, Forecast] = {}
        self._unmanaged = Forecast.first(0.0)

    def advise(
        self, sizing_input: SizingInput, sample: Sample, withdrawn: Mapping[str, str] = {}
    ) -> Recommendation:
        """Take in a sample. `withdrawn` names the pools and instances that do not lend for now."""
        node_state, now = sizing_input.node_state, sample.time
        parts = self._isolate(sizing_input, sample)
        self._gauges = {
            part: self._gauges.get(part) or PoolSizer.starting(now, load)
            for part, load in parts.items()
        }
        core = node_state.allocatable.topology.threads_per_core
        proposals = {p: self._gauges[p].propose(now, load, core) for p, load in parts.items()}
        sizes = fair_shares(
            node_state, {part: size for part, (size, _) in proposals.items()}, parts
        )
        for part, size in sizes.items():
            gauge, (wanted, why) = self._gauges[part], proposals[part]
            gauge.resize(
                now, size, why if size > gauge.size or size == wanted else "others need CPUs"
            )
        members = {
            name: self._moved.get(name, allocation.request.pool)
            for name, allocation in node_state.allocations.items()
            if node_state.shares(allocation.request)
        }
        blocks = [Block(size=n, numa_node=p.numa_node, pools=(p.pool,)) for p, n in sizes.items()]
        return Recommendation(
            advice=Advice(blocks=tuple(blocks), members=members, partial=True),
            sizes={p: PoolSize(g.size, g.need, g.change) for p, g in self._gauges.items()},
            headroom=self._headroom(sizing_input, sample, parts, withdrawn),
        )

    def _isolate(self, sizing_input: SizingInput, sample: Sample) -> dict[PoolPart, PoolLoad]:
        """Move the offenders that there is room for, and return the loads that this leaves."""
        node_state, noisy_neighbours = sizing_input.node_state, self._isolator.noisy_neighbours
        self._isolator.observe(node_state, sample)
        moved: dict[str, str] = {}
        for name in (each for each in noisy_neighbours if each not in sizing_input.immovable):
            parts = loads(sizing_input, sample, trial := {**moved, name: pool_of(name)})
            sized = fair_shares(
                node_state, dict.fromkeys(parts, max(len(node_state.unallocated), 1)), parts
            )
            pools = pool_of(name), node_state.allocations[name].request.pool
            if all(part in sized for part in parts if part.pool in pools):
                moved = trial
        parts = loads(sizing_input, sample, moved)
        for name in sorted((moved.keys() ^ self._moved.keys()) & node_state.allocations.keys()):
            why = noisy_neighbours[name].why if name in moved else f"{name} is back from isolation"
            # What was learnt with the offender in the pool does not hold without it.
            for part in parts:
                if part.pool in (pool_of(name), node_state.allocations[name].request.pool):
                    gauge = PoolSizer.starting(sample.time, parts[part])
                    before = self._gauges[part].size if part in self._gauges else 0
                    gauge.change = replace(gauge.change, before=before, why=why)
                    self._gauges[part] = gauge
        self._moved = moved
        return parts

    def _headroom(
        self,
        sizing_input: SizingInput,
        sample: Sample,
        parts: Mapping[PoolPart, PoolLoad],
        withdrawn: Mapping[str, str],
    ) -> int:
        usable = sizing_input.node_state.reclaimable
        spare = float(len(usable))
        for part, gauge in self._gauges.items():
            lends = sizing_input.overlap and part.pool not in withdrawn
            spare -= gauge.need if lends else max(gauge.size, gauge.need)
        self._unmanaged = self._unmanaged.after(sample.unmanaged)
        if not parts.get(PoolPart(SHARE), PoolLoad()).usage:  # Or its need includes them.
            spare -= self._unmanaged.level
        before, self._lenders = self._lenders, {}
        for name, allocation in sizing_input.node_state.allocations.items():
            if allocation.request.qos is Qos.DEDICATED and (lent := len(allocation.cpus & usable)):
                need = float(lent)
                if usage := sample.instances.get(name):
                    old = before.get(name)
                    self._lenders[name] = old.after(usage.cpu) if old else Forecast.first(usage.cpu)
                    if name not in withdrawn:
                        need = min(need, self._lenders[name].need)
                spare -= need
        return max(round(spare * MILLI), 0)
