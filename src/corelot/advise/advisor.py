"""The built-in advisor. It remembers what it has seen, but reads no clock and no file."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from corelot.advise.complete_advice import spelt_out
from corelot.advise.fair_share import ration
from corelot.advise.forecast import Forecast
from corelot.advise.noisy_neighbour import Isolator, pool_of
from corelot.advise.pool_load import Part, Situation, loads
from corelot.advise.pool_sizing import Change, Gauge, Load
from corelot.advise.usage import Sample
from corelot.allocate.pools.advice import Advice, Block
from corelot.model.quantity import MILLI
from corelot.model.workload import SHARE, Qos

__all__ = ["Advisor", "Situation", "Size", "Verdict", "spelt_out"]


class Size(Struct, frozen=True):
    cpus: int
    need: float
    change: Change


class Verdict(Struct, frozen=True, kw_only=True):
    advice: Advice
    sizes: Mapping[Part, Size] = {}
    headroom: int = 0
    """The millicores that reclaimed work can expect to get."""


class Advisor:
    def __init__(self) -> None:
        self._gauges: dict[Part, Gauge] = {}
        self._isolator = Isolator()
        self._moved: dict[str, str] = {}
        self._lenders: dict[str, Forecast] = {}
        self._unmanaged = Forecast.first(0.0)

    def advise(
        self, situation: Situation, sample: Sample, withdrawn: Mapping[str, str] = {}
    ) -> Verdict:
        """Take in a sample. `withdrawn` names the pools and instances that do not lend for now."""
        ledger, now = situation.ledger, sample.time
        parts = self._isolate(situation, sample)
        self._gauges = {
            part: self._gauges.get(part) or Gauge.starting(now, load)
            for part, load in parts.items()
        }
        core = ledger.capacity.topology.threads_per_core
        proposals = {p: self._gauges[p].propose(now, load, core) for p, load in parts.items()}
        sizes = ration(ledger, {part: size for part, (size, _) in proposals.items()}, parts)
        for part, size in sizes.items():
            gauge, (wanted, why) = self._gauges[part], proposals[part]
            gauge.resize(
                now, size, why if size > gauge.size or size == wanted else "others need CPUs"
            )
        members = {
            name: self._moved.get(name, grant.request.pool)
            for name, grant in ledger.grants.items()
            if ledger.shares(grant.request)
        }
        blocks = [Block(size=n, node=p.node, pools=(p.pool,)) for p, n in sizes.items()]
        return Verdict(
            advice=Advice(blocks=tuple(blocks), members=members, partial=True),
            sizes={p: Size(g.size, g.need, g.change) for p, g in self._gauges.items()},
            headroom=self._headroom(situation, sample, parts, withdrawn),
        )

    def _isolate(self, situation: Situation, sample: Sample) -> dict[Part, Load]:
        """Move the offenders that there is room for, and return the loads that this leaves."""
        ledger, offences = situation.ledger, self._isolator.offences
        self._isolator.observe(ledger, sample)
        moved: dict[str, str] = {}
        for name in (each for each in offences if each not in situation.immovable):
            parts = loads(situation, sample, trial := {**moved, name: pool_of(name)})
            sized = ration(ledger, dict.fromkeys(parts, max(len(ledger.open), 1)), parts)
            pools = pool_of(name), ledger.grants[name].request.pool
            if all(part in sized for part in parts if part.pool in pools):
                moved = trial
        parts = loads(situation, sample, moved)
        for name in sorted((moved.keys() ^ self._moved.keys()) & ledger.grants.keys()):
            why = offences[name].why if name in moved else f"{name} is back from isolation"
            # What was learnt with the offender in the pool does not hold without it.
            for part in parts:
                if part.pool in (pool_of(name), ledger.grants[name].request.pool):
                    gauge = Gauge.starting(sample.time, parts[part])
                    before = self._gauges[part].size if part in self._gauges else 0
                    gauge.change = replace(gauge.change, before=before, why=why)
                    self._gauges[part] = gauge
        self._moved = moved
        return parts

    def _headroom(
        self,
        situation: Situation,
        sample: Sample,
        parts: Mapping[Part, Load],
        withdrawn: Mapping[str, str],
    ) -> int:
        usable = situation.ledger.reclaimable
        spare = float(len(usable))
        for part, gauge in self._gauges.items():
            lends = situation.overlap and part.pool not in withdrawn
            spare -= gauge.need if lends else max(gauge.size, gauge.need)
        self._unmanaged = self._unmanaged.after(sample.unmanaged)
        if not parts.get(Part(SHARE), Load()).usage:  # Or its need includes them.
            spare -= self._unmanaged.level
        before, self._lenders = self._lenders, {}
        for name, grant in situation.ledger.grants.items():
            if grant.request.qos is Qos.DEDICATED and (lent := len(grant.cpus & usable)):
                need = float(lent)
                if usage := sample.instances.get(name):
                    old = before.get(name)
                    self._lenders[name] = old.after(usage.cpu) if old else Forecast.first(usage.cpu)
                    if name not in withdrawn:
                        need = min(need, self._lenders[name].need)
                spare -= need
        return max(round(spare * MILLI), 0)
