"""Follow one service: whether it suffers, who is to be tried for that, and who is throttled."""

from collections import deque
from collections.abc import Collection, Mapping

from corelot.advise.interference.harm import Reading, Signal, exceeds, summed
from corelot.advise.interference.throttle import Throttles
from corelot.advise.interference.trial import Limit, Suspect, Verdict
from corelot.advise.usage import NOTICEABLE_WAIT, TOLERATED_WAIT_PER_USE

RECENT_READINGS = 10
_LEAST_REQUESTS = 20  # In those readings. Fewer tell nothing of a tail.
_LEAST_PROBES = 5  # Those are few only when each takes long, and a trial can ask for more.
_STRIKES = 3
_RISE = 1.5  # In times its usual stalls.
_USUAL_GAIN_UP, _USUAL_GAIN_DOWN = 0.05, 0.2
_SHORTEST_WINDOW, _LONGEST_WINDOW, _SLOW_PER_WINDOW = 0.2, 1.0, 3
# A suspect stays cleared for so many times as long as its trial took, of which it lost under half.
_CLEARED_TIMES_TRIAL, _LEAST_CLEARED_SECONDS = 30, 120.0
_REST_SECONDS = 10.0


class ServiceMonitor:
    """It remembers, but reads no clock and no file."""

    def __init__(self, quantile: float | None, *, is_probed: bool = False) -> None:
        """`quantile` is that of its latency target, if it has one."""
        self._allowed = 1 - quantile if quantile else 0.0
        self._least_requests = _LEAST_PROBES if is_probed else _LEAST_REQUESTS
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
        return is_known and summed(self._readings).requests < self._least_requests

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
        return self.throttles.can_tighten and not self._is_harmed(self.throttles.baseline)

    def _is_harmed(self, reading: Reading) -> bool:
        is_latency = self.signal is Signal.LATENCY
        return exceeds(reading, self._allowed) if is_latency else self.is_stalled(reading)

    def is_stalled(self, reading: Reading) -> bool:
        is_unusual = Signal.STALLS.harm(reading) > max(
            TOLERATED_WAIT_PER_USE, _RISE * (self._usual or 0)
        )
        return is_unusual and sum(reading.stalls.values()) > NOTICEABLE_WAIT

    def window_seconds(self, request_factor: float = 1.0) -> float:
        """Long enough for a few slow requests. A trial sees `request_factor` times as many."""
        if self.signal is Signal.STALLS:
            return _SHORTEST_WINDOW
        last = summed(list(self._readings)[-_STRIKES:])
        seconds = _SLOW_PER_WINDOW * last.seconds / (last.slow or 1) / request_factor
        return min(max(seconds, _SHORTEST_WINDOW), _LONGEST_WINDOW)

    def observe(self, reading: Reading, used: Mapping[Suspect, float], *, has_source: bool) -> None:
        """`used` has the rates of the batch work that is busy."""
        self._readings.append(reading)
        has_requests = summed(self._readings).requests >= self._least_requests
        self.signal = Signal.LATENCY if has_source and has_requests else Signal.STALLS
        stall, usual = Signal.STALLS.harm(reading), self._usual
        if reading.cpu and (not used or stall < (usual or 0)):
            gain = _USUAL_GAIN_DOWN if stall < (usual or 0) else _USUAL_GAIN_UP
            self._usual = stall if usual is None else usual + gain * (stall - usual)
        if self.throttles.observe(reading, self.signal, used):
            self._readings.clear()  # A trial now would take a throttled rate for the job's own.
        # A paused job runs in some of these readings.
        is_known = self.throttles.has_paused and len(self._readings) == RECENT_READINGS
        if is_known and not any(map(self._is_harmed, self._readings)):
            self.throttles.end_pauses()

    def keep_only(self, jobs: Collection[str], now: float) -> None:
        """Forget what trials found of any other job, and whatever has expired."""
        self.throttles.keep_only(jobs)
        self.cleared = {s: end for s, end in self.cleared.items() if now < end and s.job in jobs}

    def suspects(self, now: float, used: Mapping[Suspect, float]) -> dict[Suspect, float]:
        """Return those that are due for a trial, with their rates."""
        if not self.suffers or self._throttles_suffice:
            return {}
        is_worse = self.signal.harm(summed(self._readings)) > 3 * self._harm_at_verdict
        is_unprotected = is_worse and self.cleared and not self.throttles
        if now < self._next_trial and not is_unprotected:
            return {}
        if is_worse:
            self.cleared = {}
        # A trial pauses a throttled job only if no other limit on it helps.
        due = {**used, **{Suspect(job, Limit.PAUSE): 1.0 for job, _ in self.throttles.own_rates}}
        in_force = {each.cause.suspect for each in self.throttles.restrictions()}
        return {s: rate for s, rate in due.items() if s not in self.cleared and s not in in_force}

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
