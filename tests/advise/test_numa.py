"""Advice on a machine of two NUMA nodes, with eight CPUs each."""

from corelot.advise.usage import Usage
from corelot.agent.katalyst.encode_advice import all_blocks
from corelot.agent.state import reclaim
from corelot.allocate.pools.advice import Advice, Block
from tests.support.clusters import workload
from tests.support.machines import dedicated, even, request
from tests.support.simulation import Simulation

MACHINE = even(2, 8, 1)


def test_a_crowded_node_does_not_stop_the_sizing_of_others():
    bound = [workload(name, request(cpu=0.1, numa="bind", pool=name)) for name in "xy"]
    simulation = Simulation(MACHINE, workload("db", dedicated(7, numa="bind")), *bound)
    simulation.apply(workload("web", request(cpu=1, pool="web")))
    simulation.run(3, web=Usage(1, wait=3), x=0, y=0)
    assert simulation.pool("x") == simulation.pool("y")
    assert len(simulation.pool("web")) == 5


def test_bound_batch_gets_some_of_a_block_that_may_lie_anywhere():
    batch = workload("batch", request("reclaimed", 1, "bind"))
    state = Simulation(
        MACHINE, batch, workload("web", request(cpu=2, numa="bind")), reserved="8"
    ).state
    blocks = Block(size=2, numa_node=1, pools=("share",)), Block(size=4, pools=("reclaim",))
    state = reclaim.advised(state, Advice(blocks=blocks, members={"web.0": "share"}))
    assert state.placement("batch.0").cpus
    assert len(state.pools["reclaim"]) == 4


def test_no_block_for_any_node_needs_the_cpus_of_a_node_with_bound_work():
    web = workload("web", request(cpu=1))
    simulation = Simulation(MACHINE, workload("db", dedicated(2, numa="bind")), web)
    simulation.run(3, web=Usage(8, wait=0))
    given = reclaim.sizing_input_of(simulation.state)
    blocks = all_blocks(simulation.verdict.advice, given, (), has_reclaimed=False)
    by_key = {key: sum(b.size for b in blocks if b.numa_node == key) for key in (None, 0, 1)}
    assert by_key == {None: 8, 0: 8, 1: 0}
