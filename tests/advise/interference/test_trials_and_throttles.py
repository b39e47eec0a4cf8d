"""The whole controller, against a made-up machine on which we know who is to blame."""

import itertools
import random
import statistics

import pytest

from corelot.advise.interference.harm import Reading, Resource, Signal, quantile_of, summed
from corelot.advise.interference.likely_causes import Consumer, likely_causes
from corelot.advise.interference.service_monitor import ServiceMonitor
from corelot.advise.interference.steal import StealDetector
from corelot.advise.interference.throttle import FLOOR, rate_at
from corelot.advise.interference.trial import Limit, Suspect, run_trial

CPU, DISK = Resource.CPU, Resource.DISK
WRITER, OTHER_WRITER, HOG = (
    Suspect("writer", Limit.DISK),
    Suspect("other", Limit.DISK),
    Suspect("hog", Limit.CPU),
)
OWN_RATES = {WRITER: 1e9, OTHER_WRITER: 8e8, HOG: 1.8, Suspect("writer", Limit.CPU): 0.1}
REQUESTS = 300


def verdict_of(signal, rates, draw, window):
    """`window` gives the reading for those that are held back."""
    steps, reading = run_trial(signal, rates, lambda: draw.random() < 0.5), None
    try:
        while True:
            reading = window(steps.send(reading))
    except StopIteration as end:
        return end.value


class Machine:
    """Each guilty job makes its share of the requests slow, in proportion to its rate."""

    def __init__(self, seed, guilty, by_itself=0.001, *, has_source=True):
        self.random, self.guilty, self.by_itself = random.Random(seed), guilty, by_itself
        self.monitor, self.has_source = ServiceMonitor(0.99 if has_source else None), has_source
        self.now, self.readings, self.trials = 0.0, [], 0
        self.got = dict.fromkeys(OWN_RATES, 0.0)
        self.separable, self.at_any_rate, self.asleep = (), {}, {}

    @property
    def throttled(self):
        return self.rates()

    def rates(self, **how):
        found = self.monitor.throttles.restrictions(**how)
        return {
            e.cause.suspect: OWN_RATES[e.cause.suspect] if e.rate is None else e.rate for e in found
        }

    def window(self, seconds, rates, *, runs=False):
        """With `runs`, it is the turn of the jobs that are paused."""
        rates = OWN_RATES | self.throttled | rates
        rates = {s: rate for s, rate in rates.items() if not runs or s.limit is not Limit.PAUSE}
        share = self.by_itself + sum(n * rates[s] / OWN_RATES[s] for s, n in self.guilty.items())
        apart = {e.cause.suspect for e in self.monitor.throttles.restrictions() if e.is_separated}
        share -= sum(self.guilty.get(s, 0) * rates[s] / OWN_RATES[s] for s in apart)
        share += sum(
            n for job, n in self.at_any_rate.items() if Suspect(job, Limit.PAUSE) not in rates
        )
        share *= self.random.uniform(0.7, 1.3)
        requests = round(REQUESTS * seconds)
        slow = sum(self.random.random() < share for _ in range(requests))
        self.now += seconds
        self.got = {each: self.got[each] + rates[each] * seconds for each in OWN_RATES}
        stall = (0.03 * self.random.uniform(0.9, 1.1) + share) * seconds
        stalls = (stall, 0, 0) if self.separable else (0, stall, 0)
        self.readings.append(Reading(seconds, 0.1 * seconds, *stalls, requests, slow))
        return self.readings[-1]

    def run(self, seconds):
        """Return the service's reading of that time, and the share of its rate that each got."""
        monitor, began = self.monitor, self.now
        self.readings, self.got = [], dict.fromkeys(OWN_RATES, 0.0)
        while self.now < began + seconds:
            used, jobs = OWN_RATES | self.throttled | self.asleep, {each.job for each in OWN_RATES}
            monitor.keep_only(jobs, self.now)
            reading = self.window(1, {}, runs=len(self.readings) % 4 == 0)
            monitor.observe(reading, used, has_source=self.has_source)
            if rates := monitor.suspects(self.now, used):
                self.try_(rates)
        shares = {s: got / OWN_RATES[s] / (self.now - began) for s, got in self.got.items()}
        return summed(self.readings), shares

    def run_until(self, is_done):
        while not is_done():
            assert self.now < 3600
            self.run(1)

    def try_(self, rates):
        monitor, began, self.trials = self.monitor, self.now, self.trials + 1

        def window(suspects):
            held = {each: rate_at(FLOOR, each, rates[each]) for each in suspects}
            return self.window(monitor.window_seconds(), held | self.rates(at_floor=True))

        verdict = verdict_of(monitor.signal, rates, self.random, window)
        monitor.conclude(verdict, rates, began, self.now, self.separable)


@pytest.mark.parametrize("has_source", [True, False], ids=["latency", "stalls"])
@pytest.mark.parametrize(
    "guilty",
    [{WRITER: 0.5}, {OTHER_WRITER: 0.2}, {HOG: 0.2}, {WRITER: 0.3, OTHER_WRITER: 0.3}],
    ids=["the larger writer", "the smaller writer", "the hog", "both writers"],
)
def test_only_the_guilty_are_throttled(guilty, has_source):
    right = 0
    for seed in range(20):
        machine = Machine(seed, guilty, has_source=has_source)
        machine.run(40)
        right += machine.throttled.keys() == guilty.keys()
    assert right >= 19


@pytest.mark.parametrize("seed", range(5))
def test_the_target_is_met_and_the_writer_keeps_half_of_what_the_best_cap_would_give(seed):
    machine = Machine(seed, {WRITER: 0.1})
    machine.run(45)
    reading, shares = machine.run(120)
    assert Signal.LATENCY.harm(reading) <= 0.01
    assert shares[WRITER] >= (0.01 - machine.by_itself) / 0.1 / 2
    assert min(shares[HOG], shares[OTHER_WRITER]) > 0.98


@pytest.mark.parametrize("has_source", [True, False], ids=["latency", "stalls"])
def test_a_service_that_is_slow_by_itself_blames_nobody_and_costs_batch_little(has_source):
    machines = [Machine(seed, {}, by_itself=0.3, has_source=has_source) for seed in range(10)]
    assert min(min(each.run(600)[1].values()) for each in machines) > 0.98
    assert [each.throttled for each in machines] == [{}] * 10
    assert all(each.trials for each in machines)
    machine = Machine(0, {}, by_itself=0.3, has_source=has_source)
    machine.run(60)  # Being cleared expires.
    assert {each.job for each in machine.monitor.cleared} == {"writer", "other", "hog"}


def test_nobody_is_tried_while_the_service_meets_its_target():
    machine = Machine(0, {WRITER: 0.002})
    machine.run(300)
    assert machine.trials == 0


def test_a_throttle_ends_once_the_job_does_no_harm():
    machine = Machine(0, {WRITER: 0.5})
    machine.run(60)
    assert machine.throttled
    machine.guilty = {}
    machine.run(120)
    assert machine.throttled == {}


def test_a_missed_target_is_excused_only_while_the_service_is_slow_by_itself():
    shares = []
    for machine in (Machine(seed, {WRITER: 0.5}, by_itself=0.04) for seed in range(9)):
        machine.run(60)
        shares.append(machine.run(60)[1][WRITER])
        machine.by_itself = 0.001
        machine.run(300)
        assert Signal.LATENCY.harm(machine.run(60)[0]) <= 0.01
    assert statistics.median(shares) > 0.02


def test_a_job_that_was_cleared_is_tried_again_when_the_harm_grows():
    machine = Machine(0, {}, by_itself=0.05)
    machine.run_until(lambda: machine.trials)
    machine.guilty = {WRITER: 0.6}
    machine.run(7)
    assert list(machine.throttled) == [WRITER]


def test_an_outside_cause_that_has_ended_does_not_hide_a_later_one():
    machine = Machine(0, {}, by_itself=0.8, has_source=False)
    machine.run(30)
    machine.by_itself = 0.001
    machine.run(200)
    machine.guilty = {WRITER: 0.5}
    machine.run(40)
    assert list(machine.throttled) == [WRITER]


def test_jobs_that_each_do_all_the_harm_are_told_from_those_that_do_none():
    rates = {Suspect(f"job.{n}", Limit.CPU): 1.0 for n in range(8)}
    guilty, draw = set(list(rates)[2:5]), random.Random(0)

    def window(held):
        share = 0.002 if guilty <= held else 0.5
        return Reading(0.2, requests=60, slow=sum(draw.random() < share for _ in range(60)))

    verdicts = (verdict_of(Signal.LATENCY, rates, draw, window) for _ in range(20))
    assert sum({c.suspect for c in each.causes} == guilty for each in verdicts) >= 19


def test_one_huge_burst_does_not_hide_that_all_pairs_agree():
    bursts = iter([0.9])

    def window(held):
        return Reading(1, cpu=0.1, disk_stall=0.001 if held else next(bursts, 0.002))

    [cause] = verdict_of(Signal.STALLS, {WRITER: 1e9}, random.Random(0), window).causes
    assert (cause.suspect, cause.pairs) == (WRITER, 10)


def test_a_second_cause_is_found_beside_one_that_is_throttled():
    machine = Machine(0, {WRITER: 0.5})
    machine.run(60)
    assert machine.trials == 1
    machine.guilty = {WRITER: 0.5, OTHER_WRITER: 0.5}
    machine.run(45)
    assert machine.throttled.keys() == {WRITER, OTHER_WRITER}


def test_a_job_that_is_harmless_on_other_cpus_keeps_its_rate_and_returns_when_it_may():
    machine = Machine(0, {HOG: 0.2})
    machine.separable = ["hog"]
    machine.run(30)
    reading, shares = machine.run(900)
    assert (Signal.LATENCY.harm(reading) < 0.005, shares[HOG] > 0.99) == (True, True)
    assert machine.trials == 1
    machine.guilty = {}
    machine.run(950)
    assert machine.throttled == {}


@pytest.mark.parametrize(("by_itself", "paused"), [(0.001, True), (0.1, False)])
def test_a_pause_comes_last_and_only_if_it_helps_where_the_floor_does_not(by_itself, paused):
    machine = Machine(0, {HOG: 0.5}, by_itself)
    machine.at_any_rate = {"hog": 0.1} if paused else {}
    machine.run(90)
    assert machine.throttled.keys() == {HOG, *[Suspect("hog", Limit.PAUSE)] * paused}


@pytest.mark.parametrize("seed", range(5))
def test_a_job_whose_throttle_was_dropped_is_tried_again_at_its_own_rate(seed):
    machine = Machine(seed, {WRITER: 0.3})
    machine.run_until(lambda: machine.throttled)
    machine.by_itself = 0.4
    machine.run_until(lambda: not machine.throttled)
    assert machine.monitor.suspects(machine.now + 1000, OWN_RATES) == {}


def test_a_pause_ends_once_the_jobs_turns_do_no_harm():
    machine = Machine(0, {HOG: 0.5})
    machine.at_any_rate = {"hog": 0.1}
    machine.run_until(lambda: machine.monitor.throttles.has_paused)
    machine.at_any_rate = {}
    machine.run(15)
    assert machine.throttled.keys() == {HOG}


@pytest.mark.parametrize("seed", range(5))
def test_a_job_that_harms_in_two_ways_gets_both_limits_and_no_pause(seed):
    guilty = {WRITER: 0.4, Suspect("writer", Limit.CPU): 0.15}
    machine = Machine(seed, guilty)
    machine.run(120)
    assert machine.throttled.keys() == guilty.keys()


def test_a_job_stays_cleared_only_while_it_is_there_and_for_a_time():
    machine = Machine(0, {}, by_itself=0.3)
    machine.run(30)
    machine.monitor.keep_only({"hog"}, machine.now)
    assert machine.monitor.cleared.keys() == {HOG}
    machine.monitor.keep_only({"hog"}, machine.now + 3600)
    assert machine.monitor.cleared == {}


@pytest.mark.parametrize("is_probed", [True, False])
def test_a_service_so_slow_that_few_probes_fit_suffers(is_probed):
    monitor = ServiceMonitor(0.99, is_probed=is_probed)
    for _ in range(10):
        monitor.observe(Reading(1, requests=1, slow=1), {}, has_source=True)
    assert (monitor.suffers, monitor.is_too_quiet) == (is_probed, not is_probed)


def test_a_window_is_shorter_where_a_trial_will_see_more_requests():
    monitor = ServiceMonitor(0.99, is_probed=True)
    for _ in range(10):
        monitor.observe(Reading(1, requests=2, slow=1), {}, has_source=True)
    assert [monitor.window_seconds(factor) for factor in (1, 6, 24)] == [1, 0.5, 0.2]


def test_a_trial_of_many_jobs_blames_the_large_ones_when_time_is_up():
    rates = {Suspect(f"job.{n}", Limit.CPU): 1.0 if n < 20 else 0.05 for n in range(40)}
    seconds = itertools.count()

    def window(held):
        assert next(seconds) < 149
        slow = sum(100 * (rates[each] == 1) for each in rates.keys() - held)
        return Reading(1, requests=10_000, slow=slow)

    causes = verdict_of(Signal.LATENCY, rates, random.Random(0), window).causes
    assert {e.suspect: e.held_with for e in causes} == dict.fromkeys(list(rates)[:20], 39)


def test_a_throttled_job_that_has_gone_quiet_shields_no_other():
    machine = Machine(0, {WRITER: 0.5})
    machine.run(60)
    machine.guilty, machine.asleep = {OTHER_WRITER: 0.5}, {WRITER: 0.0}
    machine.run(30)
    assert OTHER_WRITER in machine.throttled


def test_a_quantile_is_the_upper_edge_of_its_bucket():
    latencies = {0.001: 98, 0.002: 1, 0.004: 0, 0.008: 1}
    assert [quantile_of(latencies, q) for q in (0.5, 0.99, 0.999)] == [0.001, 0.002, 0.008]
    assert quantile_of({}, 0.99) is None


def test_counters_name_only_the_large_users_of_what_the_service_stalls_on():
    others = [
        Consumer("backup", {DISK: 9e8, CPU: 0.05}),
        Consumer("logger", {DISK: 1e7}),
        Consumer("hog", {CPU: 2.0}),
    ]

    def named(stalls, own):
        return [(each.name, r) for each, r in likely_causes(stalls, Consumer("db", own), others)]

    assert named({DISK: 0.6, CPU: 0.01}, {DISK: 1e6}) == [("backup", DISK)]
    assert named({DISK: 0.1, CPU: 0.4}, {}) == [("hog", CPU), ("backup", DISK)]
    assert named({DISK: 0.6}, {DISK: 2e9}) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_disk_that_was_still_recovering_at_the_floor_does_not_excuse_the_writer(seed):
    machine = Machine(seed, {WRITER: 0.9}, has_source=False)
    machine.run_until(lambda: machine.throttled)
    machine.by_itself = 0.15
    machine.run(5)
    machine.by_itself = 0.001
    machine.run(12)
    assert machine.throttled[WRITER] < 0.025 * OWN_RATES[WRITER]


@pytest.mark.parametrize("seed", range(5))
def test_a_disk_that_was_still_recovering_at_the_floor_excuses_no_missed_target(seed):
    machine = Machine(seed, {WRITER: 0.5})
    machine.run_until(lambda: machine.throttled)
    machine.by_itself = 0.08
    machine.run(3)
    machine.by_itself = 0.001
    machine.run(22)
    assert Signal.LATENCY.harm(machine.run(20)[0]) <= 0.01


def test_steal_is_unusual_only_while_it_is_new():
    detector = StealDetector()
    seen = [detector.is_unusual(share) for share in [0.0, 0.005] * 30 + [0.1] * 30]
    assert seen == [False] * 60 + [True] * 20 + [False] * 10
