"""The built-in advisor. It remembers what it has seen, but reads no clock and no file."""

from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from corelot.advise.fair_share import fair_shares
from corelot.advise.forecast import Forecast
from corelot.advise.pool_load import PoolPart, SizingInput, loads
from corelot.advise.pool_sizing import PoolLoad, PoolSizer, SizeChange
from corelot.advise.runaways import Runaway, RunawayDetector, pool_of
from corelot.advise.usage import Sample
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import Advice, Block
from corelot.model.quantity import MILLI
from corelot.model.workload import SHARE, Qos


class PoolSize(Struct, frozen=True):
    """The size of one part of a pool, and how it came to that."""

    cpus: int
    need: float
    change: SizeChange


class Recommendation(Struct, frozen=True, kw_only=True):
    """What the advisor makes of one sample."""

    advice: Advice
    sizes: Mapping[PoolPart, PoolSize] = {}
    headroom: int = 0
    """The millicores that reclaimed work can expect to get."""
    runaways: frozenset[str] = frozenset()
    demoted: Mapping[str, str] = {}
    """The runaways that are to have idle priority for now, and why."""


class Advisor:
    """Sizes the shared pools from their use, and finds runaways."""

    def __init__(self) -> None:
        self._sizers: dict[PoolPart, PoolSizer] = {}
        self._detector = RunawayDetector()
        self._moved: dict[str, str] = {}
        self._parts: Mapping[PoolPart, PoolLoad] = {}
        self._lenders: dict[str, Forecast] = {}
        self._unmanaged = Forecast.first(0.0)

    def advise(
        self, given: SizingInput, sample: Sample, withdrawn: Mapping[str, str] = {}
    ) -> Recommendation:
        """Take in a sample. `withdrawn` names the pools and instances that do not lend for now."""
        state, now = given.node_state, sample.time
        self._detector.observe(state, sample, can_demote=given.can_demote)
        runaways = {n: e for n, e in self._detector.runaways.items() if n not in given.unmanaged}
        self._parts = parts = self._isolate(given, sample, {} if given.can_demote else runaways)
        self._sizers = {
            part: self._sizers.get(part) or PoolSizer.starting(now, load)
            for part, load in parts.items()
        }
        core = state.topology.threads_per_core
        proposals = {p: self._sizers[p].propose(now, load, core) for p, load in parts.items()}
        return replace(
            self._resize(state, now, proposals),
            headroom=self._headroom(given, sample, parts, withdrawn),
            runaways=frozenset(runaways),
            demoted={n: e.why for n, e in runaways.items() if given.can_demote and e.surplus > 0},
        )

    def grow(self, state: NodeState, now: float, full: Collection[PoolPart]) -> Recommendation:
        """Double the parts that have filled up since the last sample, whose work is unchanged."""
        core = state.topology.threads_per_core
        proposals = {
            part: sizer.propose_for_burst(now, core) if part in full else (sizer.size, "")
            for part, sizer in self._sizers.items()
        }
        return self._resize(state, now, proposals)

    def _resize(
        self, state: NodeState, now: float, proposals: Mapping[PoolPart, tuple[int, str]]
    ) -> Recommendation:
        sizes = fair_shares(state, {p: size for p, (size, _) in proposals.items()}, self._parts)
        for part, size in sizes.items():
            sizer, (wanted, why) = self._sizers[part], proposals[part]
            sizer.resize(
                now, size, why if size > sizer.size or size == wanted else "others need CPUs"
            )
        members = {
            name: self._moved.get(name, each.request.pool)
            for name, each in state.allocations.items()
            if state.shares(each.request)
        }
        blocks = [Block(size=n, numa_node=p.numa_node, pools=(p.pool,)) for p, n in sizes.items()]
        return Recommendation(
            advice=Advice(blocks=tuple(blocks), members=members, partial=True),
            sizes={
                p: PoolSize(each.size, each.need, each.change) for p, each in self._sizers.items()
            },
        )

    def _isolate(
        self, given: SizingInput, sample: Sample, runaways: Mapping[str, Runaway]
    ) -> dict[PoolPart, PoolLoad]:
        """Give a pool to each of these that there is room for, and return the loads after that."""
        state = given.node_state
        moved: dict[str, str] = {}
        for name in runaways:
            parts = loads(given, sample, trial := {**moved, name: pool_of(name)})
            sized = fair_shares(state, dict.fromkeys(parts, max(len(state.unallocated), 1)), parts)
            pools = pool_of(name), state.allocations[name].request.pool
            if all(part in sized for part in parts if part.pool in pools):
                moved = trial
        parts = loads(given, sample, moved)
        for name in sorted((moved.keys() ^ self._moved.keys()) & state.allocations.keys()):
            why = runaways[name].why if name in moved else f"{name} is back from isolation"
            # What was learnt with the runaway in the pool does not hold without it.
            for part in parts:
                if part.pool in (pool_of(name), state.allocations[name].request.pool):
                    sizer = PoolSizer.starting(sample.time, parts[part])
                    before = self._sizers[part].size if part in self._sizers else 0
                    sizer.change = replace(sizer.change, before=before, why=why)
                    self._sizers[part] = sizer
        self._moved = moved
        return parts

    def _headroom(
        self,
        given: SizingInput,
        sample: Sample,
        parts: Mapping[PoolPart, PoolLoad],
        withdrawn: Mapping[str, str],
    ) -> int:
        usable = given.node_state.reclaimable
        spare = float(len(usable))
        for part, sizer in self._sizers.items():
            lends = given.overlap and part.pool not in withdrawn
            spare -= sizer.need if lends else max(sizer.size, sizer.need)
        self._unmanaged = self._unmanaged.after(sample.unmanaged)
        if not parts.get(PoolPart(SHARE), PoolLoad()).usage:  # Or its need includes them.
            spare -= self._unmanaged.level
        before, self._lenders = self._lenders, {}
        for name, allocation in given.node_state.allocations.items():
            if allocation.request.qos is Qos.DEDICATED and (lent := len(allocation.cpus & usable)):
                need = float(lent)
                if usage := sample.instances.get(name):
                    old = before.get(name)
                    self._lenders[name] = old.after(usage.cpu) if old else Forecast.first(usage.cpu)
                    if name not in withdrawn:
                        need = min(need, self._lenders[name].need)
                spare -= need
        return max(round(spare * MILLI), 0)
