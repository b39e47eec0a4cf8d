"""The quota of a reclaimed unit, against a model of a fair scheduler."""

from random import Random
from statistics import mean

import pytest

from corelot.advise.unit_quota import LEAST_QUOTA, CgroupLoad, QuotaReading, UnitQuota, adjust


def run(machine, readings=200, throttle=None):
    """`machine` makes a reading from a quota. Return the readings, and the last decision."""
    throttle, seen = throttle or UnitQuota(), []
    for _ in range(readings):
        seen.append(machine(throttle.quota or float("inf")))
        throttle = adjust(throttle, seen[-1])
    return seen, throttle


def on_one_cpu(*, cpus, hogs):
    """The unit's one thread shares a CPU with the busy threads of another cgroup."""

    def machine(quota):
        used = min(quota, 0.5)
        return QuotaReading(
            cpus, used, cpus - 1, {"login": CgroupLoad(1 if hogs > 1 else used, 1 - used)}
        )

    return machine


def beside(waiting):
    """It would use three of four CPUs. On the fourth, others wait whatever it does."""

    def machine(quota):
        return QuotaReading(
            4, min(quota, 3), 3 - min(quota, 3), {"login": CgroupLoad(waiting(), 1)}
        )

    return machine


@pytest.mark.parametrize("hogs", [1, 2])
@pytest.mark.parametrize("cpus", [1, 16])
def test_others_get_95_percent_of_a_cpu_that_they_share_with_it(cpus, hogs):
    seen, _ = run(on_one_cpu(cpus=cpus, hogs=hogs))
    assert mean(each.others["login"].used for each in seen) > 0.97
    assert max(each.used for each in seen[2:]) < 0.07
    assert min(each.used for each in seen) == LEAST_QUOTA


@pytest.mark.parametrize(("least", "most"), [(0.02, 0.02), (0.3, 0.3), (1, 1), (0.2, 0.4)])
def test_waiting_that_is_not_its_fault_leaves_it_the_spare_cpus(least, most):
    random = Random(1)
    seen, _ = run(beside(lambda: random.uniform(least, most)), readings=600)
    assert mean(each.used for each in seen) > 1.5


def test_the_quota_goes_once_nobody_waits_though_its_own_slice_uses_every_cpu():
    _, throttle = run(on_one_cpu(cpus=1, hogs=1))
    _, throttle = run(lambda quota: QuotaReading(16, min(quota, 12), 0, {}), 10, throttle)
    assert throttle.quota is None


def test_waiting_is_not_excused_before_the_least_quota_has_taken_effect():
    late = QuotaReading(4, 0.3, 3, {"login": CgroupLoad(0.3, 0.7)})
    seen, _ = run(on_one_cpu(cpus=4, hogs=1), 20, adjust(UnitQuota(LEAST_QUOTA), late))
    assert max(each.used for each in seen) < 0.07
    assert adjust(UnitQuota(LEAST_QUOTA), late).baselines["login"].waiting == 0


def test_a_unit_that_sleeps_gains_no_quota_on_a_busy_machine():
    _, throttle = run(on_one_cpu(cpus=1, hogs=1))
    assert run(lambda quota: QuotaReading(1, 0, 0, {}), 20, throttle)[1].quota == LEAST_QUOTA


def test_it_is_found_out_when_it_becomes_the_cause_of_waiting_that_was_excused():
    _, throttle = run(beside(lambda: 0.5), readings=30)
    assert throttle.quota > 2
    seen, _ = run(on_one_cpu(cpus=4, hogs=1), 200, throttle)
    assert mean(each.used for each in seen[-60:]) < 0.05
