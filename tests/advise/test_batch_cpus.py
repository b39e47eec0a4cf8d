from dataclasses import replace

import pytest

from corelot.advise.batch_cpus import apart_from
from tests.support.clusters import workload
from tests.support.machines import cpus, dedicated, even, request
from tests.support.simulation import Simulation

MACHINE = replace(even(1, 4), llcs=(cpus("0-1,4-5"), cpus("2-3,6-7")))
WEB, BATCH = workload("web", request(cpu=1)), workload("batch", request("reclaimed"))


def test_batch_takes_a_busy_services_cache_and_then_its_core_last():
    simulation = Simulation(MACHINE, WEB, BATCH).run(32, web=0.5, batch=4)
    web = simulation.cpus("web.0")
    [other_cache] = (each for each in MACHINE.llcs if each.isdisjoint(web))
    assert simulation.cpus("batch.0") == other_cache
    other_cores = MACHINE.cpus - MACHINE.with_siblings(web)
    assert simulation.run(web=0.5, batch=6).cpus("batch.0") == other_cores
    assert simulation.run(web=0.5, batch=7).cpus("batch.0") == MACHINE.cpus
    assert simulation.run(29, web=0.5, batch=1).cpus("batch.0") == MACHINE.cpus
    assert simulation.run(3, web=0.5, batch=1).cpus("batch.0") == other_cache


def test_a_service_that_sleeps_keeps_batch_from_nothing():
    simulation = Simulation(MACHINE, WEB, BATCH).run(40, web=0.01, batch=1)
    assert simulation.cpus("batch.0") == MACHINE.cpus


def test_a_new_job_starts_on_all_cpus():
    simulation = Simulation(MACHINE, WEB, BATCH).run(40, web=0.5, batch=1)
    simulation.apply(workload("build", request("reclaimed")))
    assert simulation.cpus("build.0") == MACHINE.cpus
    assert simulation.run(5, web=0.5, batch=1, build=0).cpus("build.0") == MACHINE.cpus


@pytest.mark.parametrize(("cpu", "takes_it"), [(6, False), (7, True)])
def test_the_sibling_of_a_dedicated_cpu_is_the_last_that_a_pool_gets(cpu, takes_it):
    web = workload("web", request(cpu=cpu, pool="front"))
    simulation = Simulation(MACHINE, web, workload("db", dedicated(1)))
    core = MACHINE.with_siblings(simulation.cpus("db.0"))
    assert bool(simulation.cpus("web.0") & core) == takes_it


@pytest.mark.parametrize(
    ("job", "service", "left"),
    [("0-7", "0", "1-3,5-7"), ("0-7", "0-7", "2-3,6-7"), ("0,4", "0", "0,4")],
)
def test_a_job_that_is_kept_apart_always_has_a_core(job, service, left):
    assert apart_from(MACHINE, cpus(job), cpus(service), caches=False) == cpus(left)
