from corelot.advise.bursts import narrow_parts
from corelot.advise.pool_load import PoolPart
from corelot.agent.state import reclaim
from tests.support.clusters import workload
from tests.support.machines import even, request
from tests.support.simulation import Simulation

WEB, BATCH = workload("web", request(cpu=2)), workload("batch", request("reclaimed"))


def narrow(simulation):
    return narrow_parts(reclaim.sizing_input_of(simulation.state), simulation.state.advice)


def test_a_full_pool_doubles_between_samples_and_shrinks_only_later():
    simulation, sizes = Simulation(even(1, 4), WEB, BATCH).run(3, web=0.5, batch=8), []
    assert not narrow(simulation)[PoolPart("share")].is_full({"web.0": 1.5})
    while full := [part for part, each in narrow(simulation).items() if each.is_full({"web.0": 8})]:
        simulation.state, _ = simulation.advice_step.grow(simulation.state, simulation.now, full)
        sizes.append(len(simulation.cpus("web.0")))
    assert sizes == [4, 8]
    assert len(simulation.run(9, web=0.5, batch=8).cpus("web.0")) == 8
    assert len(simulation.run(40, web=0.5, batch=8).cpus("web.0")) == 2


def test_nothing_is_watched_while_a_pool_has_all_the_cpus():
    assert narrow(Simulation(even(1, 4), WEB).run(3, web=0.5)) == {}
