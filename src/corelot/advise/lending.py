"""When a shared pool or a dedicated instance stops lending its idle time, and for how long.

Some work waits whether batch runs or not, on its own threads for one. So what each instance
usually waits is learnt while no batch runs beside it, and only a rise counts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from corelot.advise.usage import Usage
from corelot.model.backoff import Backoff
from corelot.model.cpuset import CpuSet

HOLD, _FORGOTTEN_AFTER = Backoff(10.0, 160.0), 300.0
_STRIKES = 2
_RISE, _USUAL_GAIN = 2.0, 0.3
_SATURATED = 0.95
_BUSY, _OVERLOADED = 0.7, 1.25  # Steal time and other processes can keep its use below that.


class Lender(Struct, frozen=True):
    """A pool or a dedicated instance on whose CPUs batch may run."""

    cpus: CpuSet
    members: Mapping[str, Usage]


@dataclass
class _Withdrawal:
    why: str
    times: int
    until: float


@dataclass
class InterferenceDetector:
    """Learns how long each instance usually waits, and notices when batch makes it longer."""

    _usual: dict[str, float] = field(default_factory=dict)
    """Each instance's wait for each second of use."""
    _strikes: dict[str, int] = field(default_factory=dict)
    _withdrawals: dict[str, _Withdrawal] = field(default_factory=dict)

    def observe(
        self, now: float, lenders: Mapping[str, Lender], *, batch_on: CpuSet, batch_wants: bool
    ) -> dict[str, str]:
        """Return who does not lend now, and why. Batch ran on `batch_on` during the sample."""
        self._withdrawals = {
            name: each
            for name, each in self._withdrawals.items()
            if name in lenders and now < each.until + _FORGOTTEN_AFTER
        }
        strikes, self._strikes = self._strikes, {}
        withdrawn = {}
        usual, self._usual = self._usual, {}
        for name, lender in lenders.items():
            alone = lender.cpus.isdisjoint(batch_on)
            for member, usage in lender.members.items():
                if (learnt := _learn(usual.get(member), usage, alone=alone)) is not None:
                    self._usual[member] = learnt
            # A full lender has nothing to lend, for just as long as it is full.
            full = saturation(lender)
            why = full or ("" if alone else self._delay(lender))
            self._strikes[name] = strikes.get(name, 0) + 1 if why and batch_wants else 0
            if self._strikes[name] >= _STRIKES:
                if full:
                    withdrawn[name] = full
                else:
                    self._withdraw(name, why, now)
        return withdrawn | {
            n: each.why for n, each in self._withdrawals.items() if now < each.until
        }

    def _delay(self, lender: Lender) -> str:
        for name, usage in lender.members.items():
            if usage.delayed and _ratio(usage) > _RISE * self._usual.get(name, 0.0):
                return f"{name} used {usage.cpu:.2f} and waited for {usage.wait:.2f}"
        return ""

    def _withdraw(self, name: str, why: str, now: float) -> None:
        last = self._withdrawals.get(name)
        if last and now < last.until:  # Batch ran there between two pauses.
            return
        times = last.times + 1 if last else 1
        self._withdrawals[name] = _Withdrawal(why, times, now + HOLD.after(times))


def _ratio(usage: Usage) -> float:
    return usage.wait / max(usage.cpu, 1e-6)


def _learn(usual: float | None, usage: Usage, *, alone: bool) -> float | None:
    if not alone or not usage.cpu:
        return usual
    return _ratio(usage) if usual is None else usual + _USUAL_GAIN * (_ratio(usage) - usual)


def saturation(lender: Lender) -> str:
    """Say that a lender is full, if it is."""
    use, size = sum(usage.cpu for usage in lender.members.values()), len(lender.cpus)
    demand = sum(usage.demand for usage in lender.members.values())
    is_full = use >= _SATURATED * size or (use >= _BUSY * size and demand >= _OVERLOADED * size)
    return f"it used {use:.2f} of its {size}" if size and is_full else ""
