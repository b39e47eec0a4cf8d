"""Find by experiment which batch jobs harm a service.

Correlation is fooled by a common cause, and misses a steady hog. So a trial runs pairs of short
windows, and a coin decides in which of the two each suspect is held back.
"""

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from enum import StrEnum
from itertools import takewhile
from statistics import median
from typing import NamedTuple

from msgspec import Struct

from corelot.advise.interference.harm import Reading, Resource, Signal, summed
from corelot.advise.usage import NOTICEABLE_WAIT

# In standard deviations of the sign-flip test. It is high because the test is repeated after each
# pair, and ten pairs that all agree reach it.
_SIGNIFICANT = 3.1
_HELPS_BELOW = 0.7  # The harm with a suspect held back, as a share of the harm without that.
# After so many pairs, a test ends unless the harm has fallen below this share.
_GIVE_UP_AT = {4: 0.85, 10: _HELPS_BELOW}
_MOST_PAIRS, _MOST_TRIED_ALONE, _MOST_SECONDS = 30, 8, 60
_LEFT_OVER = 0.15  # Of the first harm. Less than this is left for a later trial.


class Limit(StrEnum):
    """How a job can be held back. Trials try them in this order."""

    DISK = "disk"
    CPU = "cpu"
    PAUSE = "pause"


class Suspect(NamedTuple):
    """A job, and a way to hold it back."""

    job: str
    limit: Limit


class Cause(Struct, frozen=True):
    """A suspect that a trial has found to do harm, and the evidence."""

    suspect: Suspect
    signal: Signal
    free: Reading
    held: Reading
    """The service's windows, added up, while the suspect ran freely and while it was held back."""
    pairs: int
    held_with: int = 0
    """How many other suspects were held back with it, if the trial could not tell them apart."""

    @property
    def resource(self) -> Resource:
        """A CPU quota slows all that a job does, so the stall that it ended tells the resource."""
        if self.suspect.limit is Limit.DISK:
            return Resource.DISK
        relief = {each: stall - self.held.stalls[each] for each, stall in self.free.stalls.items()}
        most = max(relief, key=relief.__getitem__)
        return most if relief[most] >= NOTICEABLE_WAIT else Resource.CACHE


class Verdict(NamedTuple):
    """The outcome of a trial."""

    causes: list[Cause]
    cleared: list[Suspect]
    unexplained: Reading
    """How the service fared when the most was held back."""


Steps = Generator[frozenset[Suspect], Reading, Verdict]
"""It yields whom to hold back in the next window, and is sent the service's reading of that."""


class _Pairs:
    """The windows in which something was free, and those in which it was held back."""

    def __init__(self, signal: Signal) -> None:
        self._signal = signal
        self.free: list[Reading] = []
        self.held: list[Reading] = []

    def add(self, first: Reading, second: Reading, *, held_first: bool) -> None:
        self.held.append(first if held_first else second)
        self.free.append(second if held_first else first)

    @property
    def left(self) -> float:
        """The share of the harm that holding back leaves."""
        free, held = (sum(map(self._signal.harm, each)) for each in (self.free, self.held))
        return held / free if free else 1.0

    @property
    def helps(self) -> bool:
        harm = self._signal.harm
        gains = [harm(free) - harm(held) for free, held in zip(self.free, self.held, strict=True)]
        # Harm comes in bursts, and one large gain would hide that all the small ones agree with it.
        usual = median([abs(gain) for gain in gains if gain] or [0])
        scores = [math.copysign(math.sqrt(min(abs(gain), usual)), gain) for gain in gains]
        return self.left < _HELPS_BELOW and sum(scores) >= _SIGNIFICANT * math.hypot(*scores)

    def cause(self, suspect: Suspect, held_with: int = 0) -> Cause:
        free, held = summed(self.free), summed(self.held)
        return Cause(suspect, self._signal, free, held, len(self.free), held_with)


def run_trial(signal: Signal, rates: Mapping[Suspect, float], coin: Callable[[], bool]) -> Steps:
    """`rates` has what each suspect uses of its resource.

    The disk goes first, so that a job which only computes loses nothing to a writer's trial.
    """
    seconds = 0.0
    steps = _try_limits(signal, rates, coin, lambda: seconds < _MOST_SECONDS)
    try:
        held = next(steps)
        while True:
            reading = yield held
            seconds += reading.seconds
            held = steps.send(reading)
    except StopIteration as end:
        verdict: Verdict = end.value
        return verdict


def _try_limits(
    signal: Signal,
    rates: Mapping[Suspect, float],
    coin: Callable[[], bool],
    has_time: Callable[[], bool],
) -> Steps:
    causes: list[Cause] = []
    cleared: list[Suspect] = []
    unexplained = Reading()
    for limit in Limit:
        while group := _untried(rates, limit, causes):
            # So that a cause which is known already hides no other.
            known = frozenset(each.suspect for each in causes)
            together = yield from _hold_together(signal, group, known, coin)
            unexplained = summed(together.held)
            if not together.helps:
                cleared += group
                break
            if len(group) > 1 and has_time():
                found = yield from _hold_halves(signal, group, known, coin)
                suspects = takewhile(lambda _: has_time(), group[:_MOST_TRIED_ALONE])
                found = found or (
                    yield from _release_each(signal, suspects, known.union(group), coin)
                )
                if found:
                    causes += found
                    continue
            # If none stands out, the large ones do the harm together.
            large = [each for each in group if rates[each] >= rates[group[0]] / 10]
            causes += (together.cause(each, len(group) - 1) for each in large)
            if signal.harm(unexplained) <= _LEFT_OVER * signal.harm(causes[0].free):
                return Verdict(causes, cleared, unexplained)
    return Verdict(causes, cleared, unexplained)


def _untried(
    rates: Mapping[Suspect, float], limit: Limit, causes: Sequence[Cause]
) -> list[Suspect]:
    """Return them with the largest first."""
    guilty = {each.suspect.job for each in causes}
    found = (each for each in rates if each.limit is limit and each.job not in guilty)
    return sorted(found, key=rates.__getitem__, reverse=True)


def _hold_together(
    signal: Signal, group: Sequence[Suspect], known: frozenset[Suspect], coin: Callable[[], bool]
) -> Generator[frozenset[Suspect], Reading, _Pairs]:
    pairs, everyone = _Pairs(signal), known.union(group)
    for count in range(1, _MOST_PAIRS + 1):
        held_first = coin()
        first = yield everyone if held_first else known
        second = yield known if held_first else everyone
        pairs.add(first, second, held_first=held_first)
        if pairs.helps or any(count >= n and pairs.left >= most for n, most in _GIVE_UP_AT.items()):
            break
    return pairs


def _hold_halves(
    signal: Signal, group: Sequence[Suspect], known: frozenset[Suspect], coin: Callable[[], bool]
) -> Generator[frozenset[Suspect], Reading, list[Cause]]:
    """Each suspect has a coin of its own. Return the one whose absence clearly helps most."""
    tests = {suspect: _Pairs(signal) for suspect in group}
    for _ in range(_MOST_PAIRS):
        half = {suspect for suspect in group if coin()}
        first = yield known | half
        second = yield known | (tests.keys() - half)
        for suspect, pairs in tests.items():
            pairs.add(first, second, held_first=suspect in half)
        # Two whose coins have always agreed cannot be told apart yet.
        if len(guilty := [each for each, pairs in tests.items() if pairs.helps]) == 1:
            return [tests[guilty[0]].cause(guilty[0])]
    return []


def _release_each(
    signal: Signal, suspects: Iterable[Suspect], held: frozenset[Suspect], coin: Callable[[], bool]
) -> Generator[frozenset[Suspect], Reading, list[Cause]]:
    """Where several can each do all the harm, one shows only while the others are held back."""
    found = []
    for suspect in suspects:
        others = held - {suspect}
        if (pairs := (yield from _hold_together(signal, [suspect], others, coin))).helps:
            found.append(pairs.cause(suspect))
    return found
