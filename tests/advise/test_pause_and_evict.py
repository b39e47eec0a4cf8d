from itertools import groupby

import pytest
from msgspec.structs import replace

from corelot.advise.lending import Lender, saturation
from corelot.advise.pause_and_evict import EvictionDecision
from corelot.advise.usage import Usage
from corelot.agent.state import reclaim
from corelot.agent.state.agent_state import JobLimits
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import GIB
from tests.support.clusters import workload
from tests.support.machines import cpus, dedicated, even, request
from tests.support.simulation import Simulation

BATCH = workload("batch", request("reclaimed"))
WEB = workload("web", request(cpu=1))
WAITING, FULL = Usage(0.5, wait=0.2), Usage(4, wait=4)


def runs_of(values):
    return [(value, len(list(run))) for value, run in groupby(values)]


@pytest.mark.parametrize(
    ("host", "left"), [(request(cpu=1), "1,3"), (dedicated(1, lend=True), "0,2")]
)
def test_batch_loses_the_core_of_a_host_that_waits_and_gets_it_back(host, left):
    simulation = Simulation(even(1, 2), workload("web", host), BATCH).run(5, web=0.5, batch=3)
    assert simulation.run(web=WAITING, batch=3).cpus("batch.0") == cpus("0-3")
    assert simulation.run(web=WAITING, batch=3).cpus("batch.0") == cpus(left)
    assert simulation.run(9, web=0.5, batch=2).cpus("batch.0") == cpus(left)
    assert simulation.run(web=0.5, batch=2).cpus("batch.0") == cpus("0-3")


def test_each_relapse_keeps_batch_away_twice_as_long():
    simulation, lent = Simulation(even(1, 2), WEB, BATCH).run(web=0.5), []
    for _ in range(80):
        lent.append(simulation.pool("share") <= simulation.pool("reclaim"))
        simulation.run(web=WAITING if lent[-1] else 0.5, batch=3)
    assert [seconds for overlaps, seconds in runs_of(lent) if not overlaps][:3] == [10, 20, 40]


def test_a_wait_that_batch_does_not_cause_is_learnt():
    simulation = Simulation(even(1, 2), WEB, BATCH)
    sizes = simulation.history(lambda each: len(each.cpus("batch.0")), 100, web=WAITING, batch=3)
    assert runs_of(sizes) == [(4, 1), (2, 10), (4, 89)]


def test_batch_that_sleeps_is_left_alone():
    simulation = Simulation(even(1, 2), WEB, BATCH, evict_after=5).run(30, web=FULL, batch=0)
    assert simulation.shown("batch.0")["state"] == "running"


def test_without_overlap_batch_gets_only_the_freed_cores():
    simulation = Simulation(even(1, 4), WEB, BATCH, overlap=False).run(3, web=1.2, batch=6)
    assert simulation.cpus("batch.0") == cpus("0-7") - simulation.cpus("web.0")
    assert simulation.verdict.headroom == 6000


def test_lasting_pressure_pauses_briefly_then_evicts_and_queues_again():
    simulation = Simulation(even(1, 2), WEB, BATCH, evict_after=20)
    states = simulation.history(lambda s: s.shown("batch.0").get("state"), 60, web=FULL, batch=0.1)
    assert {seconds for state, seconds in runs_of(states) if state == "paused"} == {3}
    assert 20 <= states.index(None) <= 26
    evicted = simulation.shown("batch.0")
    assert (evicted["reason"], evicted["evictions"]) == ("evicted", 1)
    assert "no CPU for 20 s; share needs its CPUs: it used 4.00 of its 4" in evicted["message"]
    back = simulation.run(30, web=0.5, batch=3).shown("batch.0")
    assert (back["state"], back["evictions"], back["restarts"]) == ("running", 1, 0)


def test_pressure_that_comes_and_goes_evicts_nothing():
    simulation = Simulation(even(1, 2), WEB, BATCH, evict_after=10)
    for _ in range(20):
        simulation.run(4, web=FULL, batch=0.1).run(6, web=0.5, batch=3)
    assert "evictions" not in simulation.shown("batch.0")


def test_the_least_important_goes_first_and_a_gang_goes_whole():
    gang = workload("gang", request("reclaimed"), 2, gang=True, priority=-1)
    simulation = Simulation(even(1, 2), WEB, BATCH, gang, evict_after=2)
    simulation.run(5, web=FULL, batch=0.1, gang=0.1)
    assert [n for n, each in simulation.state.instances.items() if each.held] == [
        "gang.0",
        "gang.1",
    ]


def test_work_with_no_cpu_to_borrow_is_evicted():
    simulation = Simulation(even(1, 2), BATCH, evict_after=5)
    simulation.apply(workload("db", dedicated(4)))
    assert simulation.run(4, db=1).shown("batch.0")["state"] == "paused"
    assert "none could be lent" in simulation.run(30, db=1).shown("batch.0")["message"]


def test_short_memory_pauses_all_batch_and_then_evicts_just_enough():
    jobs = {"small": 1 * GIB, "large": 3 * GIB, "vital": 9 * GIB}
    batch = [workload(n, request("reclaimed"), priority=n == "vital") for n in jobs]
    uses = {name: Usage(1, memory=size) for name, size in jobs.items()}
    simulation = Simulation(even(1, 2), WEB, *batch).run(2, memory=(8 * GIB, 40 * GIB), **uses)
    simulation.run(memory=(GIB, 40 * GIB), **uses)
    assert all("memory is short" in simulation.shown(f"{name}.0")["paused_for"] for name in jobs)
    simulation.run(3, memory=(GIB, 40 * GIB), **uses)
    assert [simulation.shown(f"{name}.0").get("state") for name in jobs] == [
        "running",
        None,
        "running",
    ]
    assert "1,024Mi are available, and 2,048Mi should be" in simulation.shown("large.0")["message"]


def test_evicted_work_stays_out_while_memory_is_short():
    simulation = Simulation(even(1, 2), BATCH).run(60, batch=1, memory=(0, GIB))
    assert simulation.shown("batch.0")["evictions"] == 1
    assert simulation.run(batch=1, memory=(GIB, GIB)).shown("batch.0")["state"] == "running"


def test_the_eviction_manager_works_under_outside_advice_too():
    simulation = Simulation(even(1, 2), WEB, BATCH).run(2, web=FULL, batch=0.1, advise=False)
    assert simulation.shown("batch.0")["state"] == "paused"


def test_without_overlap_a_pause_is_short_too():
    simulation = Simulation(even(1, 2), WEB, BATCH, overlap=False, evict_after=30)
    states = simulation.history(lambda s: s.shown("batch.0").get("state"), 25, web=FULL, batch=0.1)
    assert max(seconds for state, seconds in runs_of(states) if state == "paused") <= 4
    assert states.count("paused") >= 15


@pytest.mark.parametrize(("reserved", "runs_on"), [("0", "0"), ("", "")])
def test_evicted_work_runs_to_take_its_signal_if_need_be_where_it_was(reserved, runs_on):
    simulation = Simulation(even(1, 2), BATCH, reserved=reserved)
    simulation.apply(workload("db", dedicated(4 - len(reserved))))
    state = reclaim.with_evictions(
        simulation.state, EvictionDecision(evictions={"batch.0": "none to lend"})
    )
    wanted = state.resource_specs()["batch.0"]
    assert (wanted.paused, wanted.idle, str(wanted.cpus)) == (False, True, runs_on)


def test_the_eviction_manager_acts_although_the_advice_is_refused():
    simulation = Simulation(even(1, 2), workload("web", request(pool="fallback")), BATCH)
    shown = simulation.run(batch=1, web=1, memory=(0, GIB)).shown("batch.0")
    assert "no pool that advice can size" in simulation.advice_step.refusal
    assert shown["state"] == "paused"


def test_where_trials_run_a_delay_alone_takes_no_cpu_from_batch():
    simulation = Simulation(even(1, 2), WEB, BATCH)
    simulation.state = replace(simulation.state, runs_trials=True)
    assert simulation.run(5, web=WAITING, batch=3).cpus("batch.0") == cpus("0-3")


def test_only_the_job_that_harms_at_any_throttle_is_paused_in_turns_and_then_evicted():
    other = workload("other", request("reclaimed"))
    simulation = Simulation(even(1, 2), WEB, BATCH, other, evict_after=20)
    limits = {"batch.0": JobLimits(harmful="it harms web.0 at any throttle")}
    simulation.state = reclaim.with_job_limits(replace(simulation.state, runs_trials=True), limits)
    states = simulation.history(
        lambda s: (s.shown("batch.0").get("state"), s.shown("other.0")["state"]),
        22,
        web=0.5,
        batch=0.02,
        other=3,
    )
    assert runs_of(states)[:2] == [(("paused", "running"), 3), (("running", "running"), 1)]
    assert states[-1] == (None, "running")
    assert "it harms web.0 at any throttle" in simulation.shown("batch.0")["message"]


@pytest.mark.parametrize(
    ("use", "wait", "is_full"), [(1.6, 1.3, True), (1.6, 0.3, False), (1, 2, False)]
)
def test_a_pool_that_loses_time_to_the_hypervisor_is_full_all_the_same(use, wait, is_full):
    assert bool(saturation(Lender(CpuSet.parse("0-1"), {"web.0": Usage(use, wait)}))) == is_full
