from msgspec.structs import replace

from corelot.advise.usage import Usage
from corelot.agent.state import transitions
from tests.support.clusters import workload
from tests.support.machines import cpus, even, request, without
from tests.support.simulation import Simulation

RUNAWAY, DELAYED = Usage(6.5, wait=20), Usage(1.5, wait=0.6)


def neighbours(cores=4, web=2):
    return Simulation(
        even(1, cores), workload("web", request(cpu=web)), workload("hog", request(cpu=1))
    )


def demoting():
    simulation = neighbours(web=6)
    simulation.state = replace(simulation.state, can_demote=True)
    return simulation


def is_demoted(simulation):
    return simulation.state.resource_specs()["hog.0"].demoted


def test_a_runaway_is_demoted_in_its_pool_until_it_is_calm():
    simulation = demoting()
    assert simulation.history(is_demoted, 4, hog=RUNAWAY, web=DELAYED) == [False, False, True, True]
    hog = simulation.run(60, hog=RUNAWAY, web=1.5).shown("hog.0")
    assert (hog["pool"], hog["cpus"]) == ("share", "0-7")
    assert "hog.0 requests 1 and wanted 26.50" in hog["demoted"]
    assert "demoted" not in simulation.run(30, hog=1.2, web=1.5).shown("hog.0")


def test_a_slight_wait_is_enough_to_demote_and_none_is_not():
    assert is_demoted(demoting().run(3, hog=RUNAWAY, web=Usage(0.25, wait=0.013)))
    assert not is_demoted(demoting().run(9, hog=RUNAWAY, web=Usage(0.25, wait=0.003)))


def test_a_demoted_runaway_still_gets_its_request_when_the_machine_fills():
    simulation, got = demoting().run(30, hog=RUNAWAY, web=DELAYED), []
    for _ in range(60):
        got.append(0.1 if is_demoted(simulation) else 2.6)
        simulation.run(hog=Usage(got[-1], wait=20), web=Usage(8 - got[-1], wait=1))
    assert 1 <= sum(got) / 60 < 1.5
    assert 2.6 in got[:2]


def test_where_priorities_cannot_change_a_runaway_moves_out_and_returns_when_calm():
    simulation = neighbours().run(2, hog=RUNAWAY, web=DELAYED)
    assert simulation.shown("hog.0")["pool"] == "share"
    simulation.run(hog=RUNAWAY, web=DELAYED).run(60, hog=RUNAWAY, web=1.5)
    assert simulation.shown("hog.0")["pool"] == "isolation-hog.0"
    assert simulation.cpus("hog.0").isdisjoint(simulation.cpus("web.0"))
    assert (len(simulation.cpus("hog.0")), len(simulation.cpus("web.0"))) == (6, 2)
    assert simulation.run(29, hog=1.0, web=1.5).shown("hog.0")["pool"] != "share"
    assert simulation.run(hog=1.0, web=1.5).shown("hog.0")["pool"] == "share"
    assert set(simulation.state.pools) == {"reserve", "share", "reclaim"}


def test_its_neighbours_take_cpus_from_the_isolation_pool():
    simulation = neighbours().run(3, hog=RUNAWAY, web=DELAYED).run(hog=RUNAWAY, web=1.5)
    assert len(simulation.run(hog=RUNAWAY, web=Usage(2, wait=1.2)).cpus("web.0")) == 4


def test_work_that_delays_nobody_may_exceed_its_request():
    assert not neighbours().run(20, hog=RUNAWAY, web=1.5).state.advice.members


def test_work_within_its_request_is_not_blamed():
    assert not neighbours().run(20, hog=1.0, web=DELAYED).state.advice.members


def test_nobody_is_isolated_at_the_cost_of_what_others_request():
    simulation = Simulation(
        even(1, 1), workload("web", request(cpu=1.5)), workload("hog", request(cpu=0.5))
    )
    assert not simulation.run(20, hog=RUNAWAY, web=DELAYED).state.advice.members


def test_the_pool_goes_with_its_instance():
    simulation = neighbours().run(3, hog=RUNAWAY, web=DELAYED)
    simulation.state, _ = transitions.stop(simulation.state, ["hog"])
    simulation.supervise()
    assert set(simulation.state.pools) == {"reserve", "share", "reclaim"}
    simulation.apply(workload("hog", request(cpu=1)))
    assert simulation.shown("hog.0")["pool"] == "share"


def test_nobody_is_isolated_when_hotplug_has_left_no_open_cpu():
    machine = even(1, 4)
    web, hog = workload("web", request(cpu=2)), workload("hog", request(cpu=1))
    simulation = Simulation(machine, web, hog, reserved="0").run(3, hog=RUNAWAY, web=DELAYED)
    assert simulation.state.advice.members
    state = simulation.state
    simulation.state = transitions.with_topology(
        state, without(machine, cpus("1-7")), state.settings
    )
    simulation.run(hog=RUNAWAY, web=DELAYED)
    assert (simulation.advice_step.refusal, simulation.state.advice.members) == (None, {})
