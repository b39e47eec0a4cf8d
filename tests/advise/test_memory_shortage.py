"""Memory shortage, node by node."""

import pytest

from corelot.advise.usage import Sample, Usage
from corelot.agent.state import transitions
from corelot.agent.state.advice_step import AdviceStep
from corelot.agent.state.instance import Exit, StopReason
from corelot.model.quantity import GIB, MIB
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.machines import even, explicit, request

PLENTY, NONE = (10 * GIB, 20 * GIB), (100 * MIB, 20 * GIB)
HELD = {"near.0": {1: 2 * GIB}, "small.0": {1: 64 * MIB}, "far.0": {0: 9 * GIB, 1: 4096}}
JOBS = [workload(name, request("reclaimed")) for name in ("near", "small", "far")]


def on(nodes, qos="shared", name="db", **more):
    return workload(name, request(qos, explicit=explicit(numa_nodes=nodes), **more))


class Machine:
    def __init__(self, *workloads, **more):
        self.state = running(*workloads, topology=even(3, 2, memory=20 * GIB, **more))
        self.advice_step, self.now = AdviceStep(), 0

    def run(self, seconds, rooms=(PLENTY, NONE, PLENTY), memory=(20 * GIB, 60 * GIB)):
        usages = {name: Usage(0.1, memory=sum(held.values())) for name, held in HELD.items()}
        for _ in range(seconds):
            self.now += 1
            sample = Sample(
                time=self.now,
                instances=usages,
                memory=memory,
                numa_memory=dict(enumerate(rooms)),
                by_node=HELD,
            )
            self.state, _ = self.advice_step.step(self.state, sample)
        return self

    @property
    def paused(self):
        return {name for name, each in self.state.resource_specs().items() if each.paused}

    @property
    def evicted(self):
        return {
            name for name, each in self.state.instances.items() if each.ending is StopReason.EVICT
        }


def test_only_work_with_memory_on_the_short_node_is_paused_and_then_just_enough_is_evicted():
    machine = Machine(on("1", memory=GIB), *JOBS).run(1)
    assert (machine.paused, machine.evicted) == ({"near.0", "small.0"}, set())
    assert machine.run(3).evicted == {"near.0"}
    assert "short on NUMA node 1: 100Mi are" in machine.state.instances["near.0"].evicted_for


@pytest.mark.parametrize(
    ("short", "victim"), [({}, "near.0"), ({"rooms": (), "memory": (0, 60 * GIB)}, "far.0")]
)
def test_a_victim_that_takes_long_to_stop_runs_meanwhile_and_costs_no_other(short, victim):
    machine = Machine(on("1", memory=GIB), *JOBS).run(4, **short)
    for _ in range(30):
        assert machine.run(1, **short).evicted == {victim}
        assert victim not in machine.paused


@pytest.mark.parametrize(
    "others",
    [[workload("web", request())], [on("0")], [on("1-2", memory=GIB)], [on("1", "reclaimed")]],
    ids=["unbound", "bound elsewhere", "bound to another too", "batch that spills"],
)
def test_a_full_node_that_all_can_do_without_is_no_shortage(others):
    machine = Machine(*others, *JOBS)
    assert (machine.run(1).paused, machine.run(9).evicted) == (set(), set())


def test_a_node_is_not_short_for_its_huge_pages():
    machine = Machine(on("1"), *JOBS, hugepages={GIB: 19 * GIB})
    assert not machine.run(1).paused


def test_work_that_needs_the_short_node_stays_out_until_it_has_memory():
    machine = Machine(on("1"), on("1", "reclaimed", "near")).run(4)
    machine.state = transitions.ended(machine.state, "near.0", Exit(143))
    assert machine.run(30).state.instances["near.0"].held
    assert not machine.run(1, [PLENTY] * 3).state.instances["near.0"].held
