"""How far to throttle the jobs that harm one service: the least that helps.

A throttle starts at its floor. That relieves the service at once, and shows how well it can do.
Then the job gets what should just be harmless, more in steps, and less whenever the harm returns.
"""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from corelot.advise.interference.harm import Reading, Resource, Signal, exceeds, summed
from corelot.advise.interference.trial import Cause, Limit, Suspect
from corelot.model.quantity import KIB

FLOOR = 1 / 512  # Of a job's own rate. It never stops, since it may hold a lock.
_LEAST_RATE = {Limit.CPU: 0.02, Limit.DISK: 256.0 * KIB, Limit.PAUSE: 0.0}
_BASELINE_READINGS = {Signal.LATENCY: 2, Signal.STALLS: 3}
_MOST_READINGS, _PATIENT_READINGS, _RECOVERY_READINGS = 30, 10, 7
_FIRST_LIFE, _FIRST_SEPARATION, _LONGEST_LIFE = 30, 120, 900  # In readings.
_AGING_WHILE_MISSED = 3  # A baseline that excuses a missed target is soon measured again.
_PAUSED_READINGS, _IDLE_READINGS, _UNUSED_READINGS = 300, 5, 600
# Of the slow requests that the quantile allows: the most to aim for, and few enough to give more.
_AIM, _SAFE = 0.85, 0.65
# The same for stalls, in times those at the floor.
_STALL_AIM, _STALL_SAFE, _STALL_SLACK = 1.3, 1.15, 0.03
# Stalls say less about the tail than requests do, so a throttle is eased more slowly on their word.
_FIRST_FACTOR = {Signal.LATENCY: 2.0, Signal.STALLS: 1.0}
_FIRST_STEP = {Signal.LATENCY: 0.4, Signal.STALLS: 0.15}
_USELESS = 0.85  # Of the harm that the trial saw.
# A service that stalls so much less than at the floor was hurt there by something that has passed,
# such as a disk that was still emptying its cache.
_OUTDATED = 0.7
_PRESSING = 0.4  # A job that uses less of its rate shows nothing about that rate.


def rate_at(share: float, suspect: Suspect, own_rate: float) -> float:
    return max(share * own_rate, _LEAST_RATE[suspect.limit])


class Restriction(NamedTuple):
    """What holds one job back now."""

    cause: Cause
    share: float
    """Of its own rate."""
    rate: float | None
    """The same in CPUs or in bytes a second, or None for all of it."""
    is_separated: bool
    """It is kept off the service's cores, or its caches."""


@dataclass(eq=False)
class _Throttle:
    cause: Cause
    own_rate: float
    can_separate: bool
    share: float = 0.0
    """It is 0 until the first baseline."""
    is_lifted: bool = False
    """It has no limit, to see whether it still needs one."""
    life: int = _FIRST_SEPARATION
    """The good readings after which a separation is lifted."""
    age: int = 0
    """The readings for which it has been separated only, or lifted."""
    raises: int | None = None
    """Those since its last cut. None stands for no cut yet."""
    unused: int = 0
    """For how many readings the job has used little of its rate."""

    @property
    def is_only_separated(self) -> bool:
        return self.share == 1 and not self.is_lifted

    def ease(self, first_step: float) -> None:
        """It speeds up while all goes well, so a throttle that is no longer needed soon ends."""
        step = first_step if self.raises is None else min(0.1 * 1.5**self.raises, 0.5)
        self.raises = None if self.raises is None else self.raises + 1
        self.share = min(self.share * (1 + step), 1.0)
        self.is_lifted = self.share == 1 and not self.can_separate

    def at(self, share: float) -> Restriction:
        rate = rate_at(share, self.cause.suspect, self.own_rate) if share < 1 else None
        return Restriction(self.cause, share, rate, self.can_separate and not self.is_lifted)


class Throttles:
    """All of one service. Only one changes at a time, so that its effect can be told."""

    def __init__(self, allowed: float) -> None:
        """`allowed` is the share of requests that may be slow."""
        self._allowed = allowed
        self._turns: deque[_Throttle] = deque()
        """The first is the next to change."""
        self._last_eased: _Throttle | None = None
        self._paused: dict[Cause, int] = {}
        """For how many readings each has been."""
        self._since_change: deque[Reading] = deque(maxlen=_MOST_READINGS)
        self.baseline = Reading()
        """How the service fared when all were last at the floor."""
        self._is_at_floor = self._is_settling = False
        self._baseline_age, self._baseline_life = 0, _FIRST_LIFE

    def __bool__(self) -> bool:
        return bool(self._turns or self._paused)

    @property
    def own_rates(self) -> dict[Suspect, float]:
        return {each.cause.suspect: each.own_rate for each in self._turns}

    @property
    def has_paused(self) -> bool:
        return bool(self._paused)

    @property
    def can_tighten(self) -> bool:
        return any(each.unused < _IDLE_READINGS for each in self._turns)

    def restrictions(self, *, at_floor: bool = False) -> Iterator[Restriction]:
        paused = {cause.suspect.job for cause in self._paused}
        for each in self._turns:
            is_least = at_floor or self._is_at_floor or each.cause.suspect.job in paused
            yield each.at(FLOOR if is_least else each.share)
        yield from (Restriction(cause, 0.0, 0.0, is_separated=False) for cause in self._paused)

    def add(
        self,
        causes: Collection[Cause],
        own_rates: Mapping[Suspect, float],
        separable: Collection[str] = (),
    ) -> None:
        """The `separable` jobs have CPUs that are farther from the service than others."""
        self._paused |= {each: 0 for each in causes if each.suspect.limit is Limit.PAUSE}
        if not (throttled := [each for each in causes if each not in self._paused]):
            return
        for each in self._turns:  # Those were set against harm that had another cause too.
            each.share, each.raises, each.is_lifted = 0.0, None, False
        for cause in throttled:
            job, limit = cause.suspect
            helps = limit is Limit.CPU and cause.resource in (Resource.CPU, Resource.CACHE)
            self._turns.append(
                _Throttle(cause, own_rates[cause.suspect], helps and job in separable)
            )
        self._is_at_floor, self._baseline_life = True, _FIRST_LIFE
        self.baseline = Reading()
        self._changed()

    def keep_only(self, jobs: Collection[str]) -> None:
        self._turns = deque(
            each
            for each in self._turns
            if each.cause.suspect.job in jobs and each.unused < _UNUSED_READINGS
        )
        self._paused = {
            cause: age
            for cause, age in self._paused.items()
            if cause.suspect.job in jobs and age < _PAUSED_READINGS
        }

    def end_pauses(self) -> None:
        self._paused = {}

    def observe(self, reading: Reading, signal: Signal, used: Mapping[Suspect, float]) -> bool:
        """`used` has the jobs' rates. Return whether a throttle has ended."""
        self._paused = {cause: age + 1 for cause, age in self._paused.items()}
        # A settling reading began before the last change, and pauses come and go.
        if self._is_settling or (self._paused and not self._is_at_floor) or not self._turns:
            self._is_settling = False
            return False
        before = list(self._turns)
        for each, now in zip(before, self.restrictions(), strict=True):
            is_pressing = used.get(each.cause.suspect, 0) > _PRESSING * (now.rate or 0)
            each.unused = 0 if is_pressing else each.unused + 1
        self._since_change.append(reading)
        if self._is_at_floor:
            self._learn_baseline(signal)
        elif pressing := [each for each in self._turns if not each.unused]:
            self._adjust(pressing, signal)
        else:
            self._since_change.pop()
        return any(each not in self._turns for each in before)

    def _learn_baseline(self, signal: Signal) -> None:
        readings, needed = list(self._since_change), _BASELINE_READINGS[signal]
        if len(readings) < needed or self._may_still_recover(readings, signal):
            return
        self.baseline, self._baseline_age = summed(readings[-needed:]), 0
        least, (_, safe) = signal.harm(self.baseline), self._bounds(signal)
        before = max(signal.harm(each.cause.free) for each in self._turns)
        if before > 0 and least >= _USELESS * before:
            self._turns.clear()
        # A job's harm is at most in proportion to its rate.
        harmless = _FIRST_FACTOR[signal] * max(safe - least, safe / 8) / max(before - least, safe)
        harmless /= sum(not each.can_separate for each in self._turns) or 1
        for each in (each for each in self._turns if not each.share):
            each.share = 1.0 if each.can_separate else min(max(harmless, 2 * FLOOR), 0.5)
        self._is_at_floor = False
        self._changed()

    def _may_still_recover(self, readings: list[Reading], signal: Signal) -> bool:
        """A disk goes on emptying its cache for some seconds after a job has had its full rate."""
        last = summed(readings[-_BASELINE_READINGS[signal] :])
        is_missed = signal is Signal.LATENCY and exceeds(last, self._allowed)
        is_first = not all(each.share for each in self._turns)
        return is_missed and is_first and len(readings) < _RECOVERY_READINGS

    def _adjust(self, pressing: list[_Throttle], signal: Signal) -> None:
        total, is_latency = summed(self._since_change), signal is Signal.LATENCY
        harm = signal.harm(total)
        self._revise_baseline(total, signal)
        aim, safe = self._bounds(signal)
        rated = [each for each in pressing if each.share < 1]
        eased = [each for each in pressing if each is self._last_eased]
        suspect = [*eased, *(each for each in rated if each.share > FLOOR), *pressing][0]
        # One bad second can be anything's doing. A quota costs a separated job much, so it waits.
        strikes, aim = (4, aim * 1.25) if suspect.is_only_separated else (2, aim)
        is_over = exceeds(total, aim) if is_latency else harm > aim
        if is_over and sum(signal.harm(each) > aim for each in self._since_change) >= strikes:
            self._cut(suspect, min(max(aim / harm, 0.4), 0.8))
        elif self._baseline_age > self._baseline_life and rated:
            self._is_at_floor = True
            self._baseline_life = min(self._baseline_life * 3, _LONGEST_LIFE)
            self._changed()
        elif rated and harm <= safe and self._has_seen_enough(rated[0], total, signal):
            rated[0].ease(_FIRST_STEP[signal])
            self._changed(rated[0])
        elif not is_over:
            self._lift_in_time([each for each in pressing if each.share == 1])

    def _revise_baseline(self, total: Reading, signal: Signal) -> None:
        """Lower it, or age it so that it is measured again."""
        harm, at_floor = signal.harm(total), signal.harm(self.baseline)
        if signal is Signal.STALLS:
            is_outdated = harm + _STALL_SLACK < _OUTDATED * at_floor
            self._baseline_age += 1 + is_outdated * _FIRST_LIFE // 2
        elif harm > self._allowed:
            self._baseline_age += _AGING_WHILE_MISSED
        elif harm < at_floor and len(self._since_change) >= _BASELINE_READINGS[signal]:
            self.baseline = total  # It would do no worse than this at the floor.

    def _lift_in_time(self, unrated: list[_Throttle]) -> None:
        for each in unrated:
            each.age += 1
            if each.is_lifted and each.age >= _PATIENT_READINGS:
                self._turns.remove(each)
            elif not each.is_lifted and each.age >= each.life:
                each.is_lifted, each.age, each.life = True, 0, min(each.life * 3, _LONGEST_LIFE)
                self._changed(each)
                return

    def _cut(self, throttle: _Throttle, factor: float) -> None:
        if not (throttle.is_lifted and throttle.can_separate):
            throttle.share, throttle.raises = max(throttle.share * factor, FLOOR), 0
        throttle.is_lifted, throttle.age = False, 0
        self._move_to_end(throttle)
        if all(each.share == FLOOR for each in self._turns):  # The service has changed since.
            self._is_at_floor = True
            for each in self._turns:
                each.share = 0.0
        self._changed()

    def _bounds(self, signal: Signal) -> tuple[float, float]:
        """No throttle gets a service below the harm that it has at the floor."""
        if signal is Signal.STALLS:
            least = signal.harm(self.baseline)
            return least * _STALL_AIM + _STALL_SLACK, least * _STALL_SAFE + _STALL_SLACK
        slow, requests = self.baseline.slow, self.baseline.requests
        surely = max(slow - 1.5 * slow**0.5, 0) / (requests or 1)
        return max(self._allowed * _AIM, surely * 2), max(self._allowed * _SAFE, surely * 1.5)

    def _has_seen_enough(self, throttle: _Throttle, total: Reading, signal: Signal) -> bool:
        if signal is Signal.LATENCY and len(self._since_change) < _PATIENT_READINGS:
            return total.requests * self._allowed >= (5 if throttle.raises is None else 8)
        return len(self._since_change) >= 3

    def _move_to_end(self, throttle: _Throttle) -> None:
        self._turns.remove(throttle)
        self._turns.append(throttle)

    def _changed(self, eased: _Throttle | None = None) -> None:
        if eased:
            self._move_to_end(eased)
        self._is_settling, self._last_eased = True, eased
        self._since_change.clear()
