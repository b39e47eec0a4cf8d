"""The CPU quota with which a reclaimed unit leaves other slices the time that they want.

An idle weight counts only among siblings. Where a unit shares its slice with other work, it meets
the rest of the machine with that slice's full weight, and only a quota holds it back.

Others also wait for reasons of their own. So their waiting is measured while the unit has its least
quota, and only what comes on top of that is blamed on the unit.
"""

from collections.abc import Mapping
from typing import NamedTuple

LEAST_QUOTA = 0.02  # In CPUs. Half of this stands for a pause.

_TOLERATED, _AIMED_AT = 0.02, 0.01  # Shares of another cgroup's time.
_KEPT_SPARE = 0.1  # CPUs.
_ALWAYS_WAITING = 0.9
_READINGS_PER_BASELINE, _READINGS_AFTER_CUT = 120, 8


class CgroupLoad(NamedTuple):
    """That of a cgroup outside the unit's slice."""

    waiting: float = 0.0
    """The share of the time in which one of its threads waited for a CPU."""
    used: float = 0.0
    """In CPUs."""


class QuotaReading(NamedTuple):
    """What happened on a unit's CPUs since the last reading."""

    cpus: int
    used: float
    spare: float
    """The CPUs that were idle, or ran work that yields to the unit."""
    others: Mapping[str, CgroupLoad]


class UnitQuota(NamedTuple):
    """A unit's quota, and what the next decision needs to know."""

    quota: float | None = None
    baselines: Mapping[str, CgroupLoad] = {}
    """How the others fared while the unit hardly ran."""
    age: int = 0
    """The readings since then."""
    delay: int = 0
    """The readings for which the quota is not to rise while others wait. Each try costs them."""


def adjust(last: UnitQuota, reading: QuotaReading) -> UnitQuota:
    # A new quota takes a moment, and the kernel lets threads overrun it until the next tick.
    held_back = reading.used <= LEAST_QUOTA * (2 if last.quota == LEAST_QUOTA else 1)
    baselines = {
        name: _baseline(last.baselines.get(name, CgroupLoad()), load, held_back=held_back)
        for name, load in reading.others.items()
    }
    excused = any(each.waiting > _TOLERATED + LEAST_QUOTA for each in baselines.values())
    age = last.age + 1 if excused and not held_back else 0
    if age > _READINGS_PER_BASELINE:  # By now the unit may be the cause after all.
        return UnitQuota(LEAST_QUOTA, baselines)
    harm = max((_harm(baselines[name], now) for name, now in reading.others.items()), default=0.0)
    waiting = max((each.waiting for each in reading.others.values()), default=0.0)
    used = min(reading.used, last.quota or reading.used)
    if harm > _TOLERATED:
        quota = max(used * _AIMED_AT / harm, LEAST_QUOTA)
        return UnitQuota(quota, baselines, age, _READINGS_AFTER_CUT)
    if waiting > _TOLERATED + LEAST_QUOTA and reading.spare < _KEPT_SPARE / 2:
        return UnitQuota(max(used / 2, LEAST_QUOTA), baselines, age)
    if last.quota is None or (last.delay and waiting >= _AIMED_AT):
        return UnitQuota(last.quota, baselines, age, max(last.delay - 1, 0))
    return UnitQuota(_raised(last.quota, reading, harm, waiting), baselines, age)


def _baseline(known: CgroupLoad, now: CgroupLoad, *, held_back: bool) -> CgroupLoad:
    if held_back:  # Waiting varies, so this leans towards its peaks.
        return CgroupLoad(max(now.waiting, (known.waiting + now.waiting) / 2), now.used)
    return known._replace(waiting=known.waiting / 2) if now.waiting < known.waiting / 2 else known


def _harm(baseline: CgroupLoad, now: CgroupLoad) -> float:
    # One that waits all the time cannot wait more. It shows by getting less.
    lost = (baseline.used - now.used) / max(baseline.used, 1) * (now.waiting > _ALWAYS_WAITING)
    return max(now.waiting - baseline.waiting, lost)


def _raised(quota: float, reading: QuotaReading, harm: float, waiting: float) -> float | None:
    used = min(reading.used, quota)
    raised = quota * 2 if harm < _AIMED_AT else max(quota * 1.1, quota + _AIMED_AT)
    if waiting >= _AIMED_AT or used < quota / 2:  # Else it competes only with its own slice.
        raised = min(raised, max(used + reading.spare - _KEPT_SPARE, quota))
    return raised if raised < reading.cpus - _KEPT_SPARE / 2 else None
