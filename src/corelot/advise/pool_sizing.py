"""The size of one part of a pool over time: up at once, down slowly, by whole cores."""

import math
from dataclasses import dataclass

from msgspec import Struct

from corelot.advise.forecast import Forecast
from corelot.advise.usage import Usage

SHRINK_SECONDS = 10.0
_SHRINK_PARTS = 4  # One step gives up this part of the excess, and at least a core.
_ROOM_WHEN_DELAYED = 1.25


class PoolLoad(Struct, frozen=True, kw_only=True):
    """What the members ask and do, in CPUs."""

    requested: float = 0.0
    usage: Usage | None = None
    """Of those that were measured; None if none was."""
    unmeasured: float = 0.0
    """The requests of the others."""
    expected: float = 0.0
    """How far those that ramp up are below their requests."""


class SizeChange(Struct, frozen=True):
    """When and why a size last changed."""

    time: float
    before: int
    why: str


@dataclass
class PoolSizer:
    """Follows the load of one part of a pool, and proposes its size."""

    size: int
    change: SizeChange
    need: float = 0.0
    _forecast: Forecast | None = None
    _watched_since: float = 0.0
    _most_needed: float = 0.0

    @classmethod
    def starting(cls, now: float, load: PoolLoad) -> "PoolSizer":
        size = _cpus(load.requested)
        why = f"its members request {load.requested:.3g}"
        return cls(size, SizeChange(now, size, why), _watched_since=now)

    def propose(self, now: float, load: PoolLoad, core: int) -> tuple[int, str]:
        """Take in a sample. Return the size that it calls for, and why if that is another."""
        self.need, why = self._estimate(load)
        self._most_needed = max(self._most_needed, self.need)
        if _cpus(self.need) > self.size:
            self._watched_since, self._most_needed = now, self.need
            return _cpus(self.need, core), why
        if now - self._watched_since < SHRINK_SECONDS:
            return self.size, ""
        needed, self._watched_since, self._most_needed = self._most_needed, now, 0.0
        enough = _cpus(needed, core)
        step = max((self.size - enough) // _SHRINK_PARTS, core)
        size = min(max(_cpus(self.size - step, core), enough), self.size)
        return size, f"it needed at most {needed:.2f}"

    def propose_for_burst(self, now: float, core: int) -> tuple[int, str]:
        self._watched_since = now
        return _cpus(2 * self.size, core), "a burst filled it"

    def resize(self, now: float, size: int, why: str) -> None:
        if size != self.size:
            self.size, self.change = size, SizeChange(now, self.size, why)

    def _estimate(self, load: PoolLoad) -> tuple[float, str]:
        if (usage := load.usage) is None:
            return (
                load.unmeasured,
                f"there are no samples, and its members request {load.requested:.3g}",
            )
        forecast = self._forecast.after(usage.cpu) if self._forecast else Forecast.first(usage.cpu)
        self._forecast = forecast
        reasons = [
            (
                forecast.need,
                f"it used {usage.cpu:.2f}, with a margin of {forecast.need - usage.cpu:.2f}",
            ),
            (usage.cpu + load.expected, "new members count with their requests"),
        ]
        if usage.delayed:
            waited = f"it used {usage.cpu:.2f} and waited for {usage.wait:.2f}"
            reasons.append((usage.demand * _ROOM_WHEN_DELAYED, waited))
        need, why = max(reasons)
        return need + load.unmeasured, why


def _cpus(need: float, core: int = 1) -> int:
    # Sums of requests such as 0.1 come out a hair above the whole number that they make.
    return max(math.ceil(need / core - 1e-6), 1) * core
