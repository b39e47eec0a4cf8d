"""How far to throttle the jobs that harm one service: the least that helps.

The throttle starts at its floor. That relieves the service at once, and shows how well it can do.
Then the jobs get more in steps, and less again whenever the harm returns.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from corelot.advise.interference.harm import Reading, Resource, Signal, exceeds, summed
from corelot.advise.interference.trial import Cause, Suspect
from corelot.model.quantity import KIB

FLOOR = 1 / 256  # Of a job's own rate. It never stops, since it may hold a lock.
_LEAST_RATE = {Resource.CPU: 0.02, Resource.DISK: 256.0 * KIB}
_FIRST_SHARE = 1 / 32
_FIRST_BASELINE_LIFE, _LONGEST_LIFE = 30, 900  # In readings.
_BASELINE_READINGS, _MOST_READINGS, _PATIENT_READINGS = 3, 30, 10
# Of the slow requests that the quantile allows: the most to aim for, and few enough to give more.
_AIM, _SAFE = 0.85, 0.7
# The same for stalls, in times those at the floor.
_STALL_AIM, _STALL_SAFE, _STALL_SLACK = 1.6, 1.4, 0.05
_USELESS = 0.85  # Of the harm that the trial saw.
_PRESSING = 0.5  # A job that uses less of its rate shows nothing about that rate.
_UNUSED_READINGS = 600


def rate_at(share: float, suspect: Suspect, own_rate: float) -> float:
    return max(share * own_rate, _LEAST_RATE[suspect.throttled_in])


@dataclass
class Throttle:
    """That of one job, for the sake of one service."""

    cause: Cause
    own_rate: float
    share: float = _FIRST_SHARE
    raises: int | None = None
    """Those since its last cut. None stands for no cut yet."""
    unused: int = 0
    """For how many readings the job has used little of its rate."""


class Throttles:
    """All of one service. Only one changes at a time, so that its effect can be told."""

    def __init__(self, allowed: float) -> None:
        """`allowed` is the share of requests that may be slow."""
        self._allowed = allowed
        self._turns: deque[Throttle] = deque()
        """The first is the one that is being adjusted."""
        self._since_change: deque[Reading] = deque(maxlen=_MOST_READINGS)
        self.baseline = Reading()
        """How the service fared when all were last at the floor."""
        self._is_at_floor = self._is_settling = False
        self._baseline_age, self._baseline_life = 0, _FIRST_BASELINE_LIFE

    def __iter__(self) -> Iterator[Throttle]:
        return iter(self._turns)

    def __len__(self) -> int:
        return len(self._turns)

    def share_of(self, throttle: Throttle) -> float:
        return FLOOR if self._is_at_floor else throttle.share

    def rates(self, *, at_floor: bool = False) -> dict[Suspect, float]:
        """In CPUs, or in bytes a second."""
        return {
            each.cause.suspect: rate_at(
                FLOOR if at_floor else self.share_of(each), each.cause.suspect, each.own_rate
            )
            for each in self
        }

    def add(self, causes: Iterable[Cause], own_rates: Mapping[Suspect, float]) -> None:
        self._turns += (Throttle(each, own_rates[each.suspect]) for each in causes)
        self._is_at_floor, self._baseline_life = True, _FIRST_BASELINE_LIFE
        self.baseline = Reading()
        self._changed()

    def keep_only(self, jobs: Collection[str]) -> None:
        self._turns = deque(
            each
            for each in self
            if each.cause.suspect.job in jobs and each.share < 1 and each.unused < _UNUSED_READINGS
        )

    def observe(self, reading: Reading, signal: Signal, used: Mapping[Suspect, float]) -> None:
        """`used` has the jobs' rates."""
        if self._is_settling or not self:  # This reading began before the last change.
            self._is_settling = False
            return
        for each, (suspect, rate) in zip(self, self.rates().items(), strict=True):
            each.unused = 0 if used.get(suspect, 0) >= _PRESSING * rate else each.unused + 1
        if self._is_at_floor:
            self._since_change.append(reading)
            self._learn_baseline(signal)
        elif self._turns[0].unused:
            self._turns.rotate(-1)
        else:
            self._since_change.append(reading)
            self._adjust(self._turns[0], signal)

    def _learn_baseline(self, signal: Signal) -> None:
        if len(self._since_change) < _BASELINE_READINGS:
            return
        self.baseline, self._baseline_age = summed(self._since_change), 0
        before = max(signal.harm(each.cause.free) for each in self)
        if before > 0 and signal.harm(self.baseline) >= _USELESS * before:
            self._turns.clear()
        self._is_at_floor = False
        self._changed()

    def _adjust(self, throttle: Throttle, signal: Signal) -> None:
        total, (aim, safe) = summed(self._since_change), self._bounds(signal)
        is_latency = signal is Signal.LATENCY
        is_over = exceeds(total, aim) if is_latency else signal.harm(total) > aim
        # A baseline that excuses a missed target must be shown to hold still.
        self._baseline_age += not is_latency or signal.harm(total) > self._allowed
        # One bad second can be anything's doing.
        if is_over and sum(signal.harm(each) > aim for each in self._since_change) >= 2:
            self._cut(throttle, min(max(math.sqrt(aim / signal.harm(total)), 0.25), 0.8))
        elif self._baseline_age > self._baseline_life:
            self._is_at_floor = True
            self._baseline_life = min(self._baseline_life * 3, _LONGEST_LIFE)
            self._changed()
        elif signal.harm(total) <= safe and self._has_seen_enough(throttle, total, signal):
            # It speeds up while all goes well, so a throttle that is no longer needed soon ends.
            if throttle.raises is None:
                throttle.share *= 1.5
            else:
                throttle.share *= 1 + min(0.05 * 1.5**throttle.raises, 0.5)
                throttle.raises += 1
            self._changed()

    def _cut(self, throttle: Throttle, factor: float) -> None:
        throttle.share, throttle.raises = max(throttle.share * factor, FLOOR), 0
        self._turns.rotate(-1)
        if all(each.share == FLOOR for each in self):  # The service has changed since its baseline.
            self._is_at_floor = True
            for each in self:
                each.share = _FIRST_SHARE / 4
        self._changed()

    def _bounds(self, signal: Signal) -> tuple[float, float]:
        """No throttle gets a service below the harm that it has at the floor."""
        if signal is Signal.STALLS:
            least = signal.harm(self.baseline)
            return least * _STALL_AIM + _STALL_SLACK, least * _STALL_SAFE + _STALL_SLACK
        slow, requests = self.baseline.slow, self.baseline.requests
        surely = max(slow - 1.5 * slow**0.5, 0) / (requests or 1)
        return max(self._allowed * _AIM, surely * 2), max(self._allowed * _SAFE, surely * 1.5)

    def _has_seen_enough(self, throttle: Throttle, total: Reading, signal: Signal) -> bool:
        if signal is Signal.LATENCY and len(self._since_change) < _PATIENT_READINGS:
            return total.requests * self._allowed >= (2 if throttle.raises is None else 4)
        return len(self._since_change) >= 2

    def _changed(self) -> None:
        self._is_settling = True
        self._since_change.clear()
