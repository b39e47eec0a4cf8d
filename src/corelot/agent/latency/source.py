"""What histograms and probes have in common."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import ClassVar

from corelot.advise.interference.harm import Latencies, slow_requests
from corelot.model.workload import LatencyTarget

TIMEOUT_SECONDS = 1.0
_CALM_AFTER_SECONDS = 10.0


async def next_multiple(seconds: float) -> None:
    """Sleep until the next multiple of this. All sources then wake together, which costs less."""
    await asyncio.sleep(seconds - time.monotonic() % seconds)


class LatencySource(ABC):
    """Counts the requests of one service. A failure only sets `problem`."""

    KIND: ClassVar[str]

    def __init__(self, target: LatencyTarget) -> None:
        self.target = target
        self.problem = ""
        """Why it has no figures now."""
        self.is_urgent = False
        """A trial or a throttle needs all the requests that it can get."""
        self.total: Counter[float] = Counter()
        """All requests so far, by the upper edge of their bucket. No count ever falls."""
        self._slow_at = -math.inf

    @property
    def is_calm(self) -> bool:
        """Its requests have lately been well within the target, so it can be read less often."""
        return not self.is_urgent and time.monotonic() - self._slow_at > _CALM_AFTER_SECONDS

    @property
    def urgent_request_factor(self) -> float:
        """How many times as many requests it will count once it is urgent."""
        return 1.0

    @abstractmethod
    async def run(self) -> None:
        """Keep counting, until this is cancelled."""

    @abstractmethod
    async def refresh(self) -> None:
        """Bring `total` up to this moment."""

    def _add(self, latencies: Latencies) -> None:
        self.total += Counter(latencies)
        allowed = (1 - self.target.quantile) * sum(latencies.values())
        if slow_requests(latencies, self.target.seconds) > allowed / 2:
            self._slow_at = time.monotonic()
