"""One service, with the source of its latency and what the agent has seen of it."""

import asyncio
import math
import time
from collections import Counter, deque
from itertools import pairwise

from corelot.advise.interference.harm import Latencies, Reading, quantile_of
from corelot.advise.interference.service_monitor import RECENT_READINGS, ServiceMonitor
from corelot.advise.usage import Usage
from corelot.agent.client import Json
from corelot.agent.latency.source import LatencySource
from corelot.host.enforcer import Meter
from corelot.model.workload import LatencyTarget

_SHOWN_READINGS = 30


class WatchedService:
    """Keeps the recent latencies, and the monitor that judges them."""

    def __init__(self, source: LatencySource | None) -> None:
        self.source, self.target = source, source.target if source else None
        self.monitor = ServiceMonitor(
            source.target.quantile if source else None,
            is_probed=bool(source and source.target.probe),
        )
        self.is_awake = False
        """It ran during the last sample. The many that sleep cost nothing."""
        self._counted = self.since(Counter())
        self._history = deque([Counter[float]()], maxlen=_SHOWN_READINGS + 1)

    @property
    def has_source(self) -> bool:
        return bool(self.source and not self.source.problem)

    @property
    def problem(self) -> str:
        """Why its target is not what the agent goes by."""
        if not self.source:
            return ""
        return self.source.problem or "it has too few requests" * self.monitor.is_too_quiet

    def read(self, seconds: float, usage: Usage) -> Reading:
        """Return what it went through since the last call."""
        latencies = self.since(self._counted)
        self._counted += latencies
        self._history.append(latencies)
        return self.reading_of(seconds, usage, latencies)

    async def measure(self, meter: Meter, seconds: float) -> Reading | None:
        """Return what it goes through in one window of a trial."""
        if self.source:
            await self.source.refresh()
        began, counted = time.monotonic(), self.since(Counter())
        meter.read(began)
        await asyncio.sleep(seconds)
        usage = meter.read(ended := time.monotonic())
        if self.source:
            await self.source.refresh()
        return self.reading_of(ended - began, usage, self.since(counted)) if usage else None

    def since(self, earlier: Counter[float]) -> Counter[float]:
        return self.source.total - earlier if self.source else Counter()

    def reading_of(self, seconds: float, usage: Usage, latencies: Latencies) -> Reading:
        return Reading.of(seconds, usage, latencies, self.target.seconds if self.target else 0)

    def latency_entry(self) -> Json | None:
        """Times are in seconds. Each is the upper edge of a bucket, or twice the last edge."""
        if not self.target or not self.source:
            return None
        quantile, recent = self.target.quantile, Counter[float]()
        for latencies in list(self._history)[-RECENT_READINGS:]:
            recent.update(latencies)
        total = self.reading_of(0, Usage(), recent)
        last_edge = max(filter(math.isfinite, (*self.source.total, self.target.seconds)))

        def shown(latencies: Latencies) -> float | None:
            edge = quantile_of(latencies, quantile)
            return edge and round(edge if math.isfinite(edge) else 2 * last_edge, 6)

        return {
            "target": self.target.seconds,
            "quantile": quantile,
            "source": self.source.KIND,
            "current": shown(recent),
            "last_edge": round(last_edge, 6),
            "requests": total.requests,
            "slow": total.slow,
            "met": total.slow <= (1 - quantile) * total.requests + 1e-9 if total.requests else None,
            # A calm source is read only every other second.
            "history": [shown(first + second) for first, second in pairwise(self._history)],
            "problem": self.problem,
        }


def source_for(target: LatencyTarget) -> LatencySource:
    from corelot.agent.latency.histogram import HistogramSource  # Few agents need these.
    from corelot.agent.latency.probe import ProbeSource

    return ProbeSource(target) if target.probe else HistogramSource(target)
