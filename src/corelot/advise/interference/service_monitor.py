"""Follow one service: whether it suffers, who is to be tried for that, and who is throttled."""

from collections import deque
from collections.abc import Collection, Mapping

from corelot.advise.interference.harm import Reading, Signal, exceeds, summed
from corelot.advise.interference.throttle import Throttles
from corelot.advise.interference.trial import Limit, Suspect, Verdict
from corelot.advise.usage import NOTICEABLE_WAIT, TOLERATED_WAIT_PER_USE

RECENT_READINGS = 10
_LEAST_REQUESTS = 20  # In those readings. Fewer tell nothing of a tail.
_STRIKES = 3
_RISE = 1.5  # In times its usual stalls.
_USUAL_GAIN_UP, _USUAL_GAIN_DOWN = 0.05, 0.2
_SHORTEST_WINDOW, _LONGEST_WINDOW, _SLOW_PER_WINDOW = 0.2, 1.0, 3
# A suspect stays cleared for so many times as long as its trial took, of which it lost under half.
_CLEARED_TIMES_TRIAL, _LEAST_CLEARED_SECONDS = 30, 120.0
_REST_SECONDS = 10.0


class ServiceMonitor:
    """It remembers, but reads no clock and no file."""

    def __init__(self, quantile: float | None) -> None:
        """`quantile` is that of its latency target, if it has one."""
        self._allowed = 1 - quantile if quantile else 0.0
        self._readings: deque[Reading] = deque(maxlen=RECENT_READINGS)
        self._usual: float | None = None
        """Its stalls for each second of use, while no batch work runs. It can fall at any time."""
        self._harm_at_verdict, self._next_trial = 0.0, 0.0
        self.signal = Signal.STALLS
        self.throttles = Throttles(self._allowed)
        self.cleared: dict[Suspect, float] = {}
        """Until when each of those that a trial found harmless is not tried again."""

    @property
    def is_too_quiet(self) -> bool:
        is_known = len(self._readings) == RECENT_READINGS
        return is_known and summed(self._readings).requests < _LEAST_REQUESTS

    @property
    def suffers(self) -> bool:
        if self.signal is Signal.LATENCY:
            bad = sum(self.signal.harm(each) > self._allowed for each in self._readings)
            return bad >= _STRIKES and exceeds(summed(self._readings), self._allowed)
        last = list(self._readings)[-_STRIKES:]
        return len(last) == _STRIKES and all(map(self.is_stalled, last))

    @property
    def _throttles_suffice(self) -> bool:
        """It did well with the known causes at the floor, so those only need to be cut further."""
        baseline, is_latency = self.throttles.baseline, self.signal is Signal.LATENCY
        was_harmed = exceeds(baseline, self._allowed) if is_latency else self.is_stalled(baseline)
        return self.throttles.can_tighten and not was_harmed

    def is_stalled(self, reading: Reading) -> bool:
        is_unusual = Signal.STALLS.harm(reading) > max(
            TOLERATED_WAIT_PER_USE, _RISE * (self._usual or 0)
        )
        return is_unusual and sum(reading.stalls.values()) > NOTICEABLE_WAIT

    @property
    def window_seconds(self) -> float:
        """Long enough for a few slow requests."""
        if self.signal is Signal.STALLS:
            return _SHORTEST_WINDOW
        last = summed(list(self._readings)[-_STRIKES:])
        seconds = _SLOW_PER_WINDOW * last.seconds / (last.slow or 1)
        return min(max(seconds, _SHORTEST_WINDOW), _LONGEST_WINDOW)

    def observe(
        self,
        reading: Reading,
        used: Mapping[Suspect, float],
        *,
        jobs: Collection[str],
        has_source: bool,
    ) -> None:
        """`used` has the rates of the batch work that is busy, and `jobs` names all there is."""
        self._readings.append(reading)
        has_requests = summed(self._readings).requests >= _LEAST_REQUESTS
        self.signal = Signal.LATENCY if has_source and has_requests else Signal.STALLS
        stall, usual = Signal.STALLS.harm(reading), self._usual
        if reading.cpu and (not used or stall < (usual or 0)):
            gain = _USUAL_GAIN_DOWN if stall < (usual or 0) else _USUAL_GAIN_UP
            self._usual = stall if usual is None else usual + gain * (stall - usual)
        self.throttles.observe(reading, self.signal, used)
        self.throttles.keep_only(jobs)

    def suspects(self, now: float, used: Mapping[Suspect, float]) -> dict[Suspect, float]:
        """Return those that are due for a trial, with their rates."""
        if now < self._next_trial or not self.suffers or self._throttles_suffice:
            return {}
        is_worse = self.signal.harm(summed(self._readings)) > 3 * self._harm_at_verdict
        self.cleared = {s: end for s, end in self.cleared.items() if now < end and not is_worse}
        throttled = {suspect.job for suspect in self.throttles.own_rates}
        due = {suspect: rate for suspect, rate in used.items() if suspect.job not in throttled}
        # Those are at their floor during a trial, so only a pause can hold them back further.
        due |= {Suspect(job, Limit.PAUSE): 1.0 for job in sorted(throttled)}
        paused = {each.cause.suspect for each in self.throttles.restrictions()}
        return {s: rate for s, rate in due.items() if s not in self.cleared and s not in paused}

    def conclude(
        self,
        verdict: Verdict,
        rates: Mapping[Suspect, float],
        began: float,
        now: float,
        separable: Collection[str] = (),
    ) -> None:
        seconds = max((now - began) * _CLEARED_TIMES_TRIAL, _LEAST_CLEARED_SECONDS)
        self.cleared |= dict.fromkeys(verdict.cleared, now + seconds)
        beside_cleared = [verdict.unexplained] if verdict.causes else self._readings
        self._harm_at_verdict = max(self._allowed, *map(self.signal.harm, beside_cleared), 0.0)
        self._usual = Signal.STALLS.harm(verdict.unexplained)
        if verdict.causes:
            self.throttles.add(verdict.causes, rates, separable)
            self._readings.clear()
        self.rest(now)

    def rest(self, now: float) -> None:
        """Start no trial for a while."""
        self._next_trial = now + _REST_SECONDS
