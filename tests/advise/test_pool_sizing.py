from itertools import cycle, pairwise

import pytest

from benchmarks import sizing
from corelot.advise.usage import Usage
from corelot.agent.state import transitions
from corelot.auction.node_fit import fit, headroom
from tests.support.clusters import workload
from tests.support.machines import cpus, dedicated, even, request
from tests.support.needs import shared
from tests.support.simulation import Simulation

BATCH = workload("batch", request("reclaimed"))


def web_beside_batch(cpu, topology=None, **settings):
    return Simulation(topology or even(2, 8), workload("web", request(cpu=cpu)), BATCH, **settings)


def size(simulation):
    return len(simulation.pool("share"))


def test_a_pool_shrinks_slowly_and_by_whole_cores():
    simulation = web_beside_batch(24)
    sets = simulation.history(lambda each: each.pool("share"), 120, web=3.0)
    steps = [(second, a, b) for second, (a, b) in enumerate(pairwise(sets)) if a != b]
    assert (len(sets[0]), len(sets[-1])) == (24, 4)
    assert all(b[0] - a[0] >= 10 for a, b in pairwise(steps))
    topology = simulation.state.node_state.allocatable.topology
    for _, before, after in steps:
        assert after <= before
        assert topology.whole_cores(after) == after


def test_a_pool_grows_at_once_by_what_its_members_waited_for():
    simulation = web_beside_batch(2).run(30, web=1.0)
    before = simulation.pool("share")
    simulation.run(web=Usage(2.0, wait=6.0))
    assert size(simulation) == 10
    assert before <= simulation.pool("share")


def test_the_margin_follows_how_much_use_varies():
    steady, jumpy = web_beside_batch(8).run(200, web=8.0), web_beside_batch(8)
    for use, _ in zip(cycle([4.0, 8.0]), range(200)):
        jumpy.run(web=use)
    assert size(steady) == 10
    assert size(jumpy) >= 14


def test_one_spike_is_forgotten():
    simulation = web_beside_batch(4).run(60, web=2.0).run(web=20.0)
    assert size(simulation) >= 20
    assert size(simulation.run(90, web=2.0)) == 4


def test_without_samples_a_pool_has_its_requests():
    simulation = web_beside_batch(12).run(100, web=0.5)
    assert size(simulation) == 2
    assert size(simulation.run()) == size(simulation.run(60)) == 12


def test_other_processes_count_against_share_and_the_headroom():
    quiet, busy = web_beside_batch(1).run(60, web=1.0), web_beside_batch(1)
    busy.run(60, web=1.0, unmanaged=6.0)
    assert (size(quiet), size(busy)) == (2, 8)
    assert headroom(quiet.state.node_state) - headroom(busy.state.node_state) in range(6000, 7000)


def test_the_auction_holds_batch_to_the_headroom():
    simulation = web_beside_batch(30).run(60, web=20.0)
    assert fit(simulation.state.node_state, request("reclaimed", 10)).request.millicores == 10_000
    refusal = fit(simulation.state.node_state, request("reclaimed", 12))
    assert refusal.reason == "headroom"
    assert "to spare" in refusal.message


def test_share_shrinks_only_while_there_is_reclaimed_work():
    simulation = web_beside_batch(2).run(5, web=1.0)
    assert size(simulation) == 2
    simulation.state, _ = transitions.stop(simulation.state, ["batch"])
    simulation.supervise()
    assert size(simulation) == 32


def test_services_close_ranks_and_leave_a_node_to_batch():
    simulation = Simulation(
        even(2, 8),
        workload("db", dedicated(4)),
        workload("web", request(cpu=20)),
        workload("cache", request(cpu=2, pool="front")),
        BATCH,
    ).run(120, web=3.0, cache=1.0)
    topology = simulation.state.node_state.allocatable.topology
    services = simulation.cpus("db.0") | simulation.pool("share") | simulation.pool("front")
    assert (len(services), len(topology.nodes_of(services))) == (10, 1)
    assert simulation.pool("reclaim") == topology.cpus - simulation.cpus("db.0")


def test_a_pool_that_runs_away_cannot_take_what_another_requests_and_uses():
    simulation = Simulation(
        even(1, 8), workload("a", request(cpu=2, pool="a")), workload("b", request(cpu=6, pool="b"))
    ).run(20, a=Usage(8, wait=50), b=5.5)
    assert (len(simulation.pool("a")), len(simulation.pool("b"))) == (8, 8)


def test_bound_work_is_sized_on_its_own_node():
    simulation = Simulation(even(2, 4), workload("near", request(cpu=1, numa="bind")), BATCH)
    simulation.run(3, near=Usage(2, wait=30))
    assert simulation.cpus("near.0") == simulation.pool("share") == cpus("0-3,8-11")


def test_new_work_ramps_up_on_all_shared_cpus_and_counts_with_its_request():
    simulation = Simulation(
        even(1, 8), workload("db", dedicated(2)), workload("new", request(cpu=6)), BATCH, ramp_up=30
    ).run(30, new=0.1)
    assert simulation.cpus("new.0") == simulation.state.node_state.unallocated
    assert (simulation.shown("new.0")["ramping"], size(simulation)) == (True, 6)
    assert simulation.run(new=0.1).cpus("new.0") == simulation.pool("share")
    assert "ramping" not in simulation.shown("new.0")


def test_a_ramp_up_set_leaves_out_the_node_of_bound_shared_work():
    simulation = Simulation(even(2, 4), workload("near", request(cpu=1, numa="bind")), ramp_up=30)
    simulation.apply(workload("new", request(cpu=1)))
    assert simulation.cpus("near.0") == cpus("0-3,8-11")
    assert simulation.cpus("new.0") == cpus("4-7,12-15")


@pytest.mark.parametrize("threads", [1, 2])
def test_googles_trace_leaves_little_unused_and_is_rarely_short(threads):
    shared("traces")
    unused, short = sizing.judge(sizing.google(), sizing.corelot(threads))
    assert unused <= 4.8
    assert short <= 0.1
