"""The CPU quota that holds a job to a rate of buffered writes, which cgroup v1 cannot cap.

What a byte costs in CPU time can change thirtyfold within a second, since rewriting a cached page
is far cheaper than filling a new one. So the quota follows that cost, and a job that has written
too much waits until its rate has made up for it.
"""

from typing import NamedTuple

from corelot.model.quantity import MIB, MILLI

INTERVAL_SECONDS = 0.1
"""How often a job that is held to a rate needs a new quota."""

_LEAST_CPUS = 1 / MILLI
_LEAST_CPU_PER_BYTE = 5e-11  # No CPU copies faster.
_LEAST_SAMPLE = MIB  # Fewer bytes tell little of their cost.
_COMPUTING = 4 * _LEAST_SAMPLE  # A job that could have written so much, and has not, only computes.
_RISE_PER_INTERVAL, _MOST_INTERVALS = 1.2, 8  # The cost rises slowly, but a fall counts at once.
# In seconds at its rate. The second is bounded since a reaped child's bytes can be counted twice.
_TOLERATED_EXCESS, _MOST_EXCESS = 0.2, 10


class Counters(NamedTuple):
    """A job's totals at one moment."""

    time: float
    cpu: float
    written: int


class WriteQuota:
    """It remembers, but reads no clock and no file."""

    def __init__(self, cpu_per_byte: float, counters: Counters) -> None:
        self._cpu_per_byte = cpu_per_byte
        self._last = self._last_sample = counters
        self._rate: float | None = None
        self._excess = 0.0
        """The bytes that it has written beyond its rate."""

    def cpus(self, counters: Counters, rate: float | None) -> float | None:
        """Return the quota that keeps it to `rate` from now on. None stands for no limit."""
        self._count_excess(counters)
        self._learn_cost(counters)
        self._rate = rate
        if rate is None:
            return None
        is_over = self._excess > _TOLERATED_EXCESS * rate
        return _LEAST_CPUS if is_over else max(rate * self._cpu_per_byte, _LEAST_CPUS)

    def _count_excess(self, now: Counters) -> None:
        before, self._last, rate = self._last, now, self._rate or 0
        excess = max(now.written - before.written, 0) - rate * (now.time - before.time)
        self._excess = min(max(self._excess + excess, 0), _MOST_EXCESS * rate)

    def _learn_cost(self, now: Counters) -> None:
        seconds, cpu, written = (b - a for a, b in zip(self._last_sample, now, strict=True))
        if written >= _LEAST_SAMPLE and cpu > 0:
            cost = max(cpu / written, _LEAST_CPU_PER_BYTE)
        elif self._rate and seconds and cpu > _COMPUTING * self._cpu_per_byte:
            # It has turned to other work, so its quota rises until that is not in its way.
            cost = max(2 * cpu / seconds / self._rate, self._cpu_per_byte)
        elif 0 <= written < _LEAST_SAMPLE:
            return
        else:
            cost = self._cpu_per_byte
        intervals = min(seconds / INTERVAL_SECONDS, _MOST_INTERVALS)
        self._cpu_per_byte = min(cost, self._cpu_per_byte * _RISE_PER_INTERVAL**intervals)
        self._last_sample = now
