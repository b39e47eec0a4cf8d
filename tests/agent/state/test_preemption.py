"""A service evicts the reclaimed work that holds its room."""

import pytest
from msgspec.structs import replace

from corelot.agent.state import attachment, reclaim, transitions
from corelot.agent.state.instance import Exit, Phase, StopReason
from corelot.agent.state.transitions import admit_queued
from corelot.auction.types import RunningInstance, items_of
from corelot.auction.whatif.plan import build_plan_input, make_plan
from corelot.host.enforcer import ProcessId
from corelot.model.errors import CorelotError
from corelot.model.node import Node, NodeConfig
from corelot.model.quantity import GIB, MIB
from corelot.model.settings import AuctionConfig
from corelot.model.workload import Launch
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.machines import dedicated, even, explicit, request

MACHINE, PROCESS = even(memory=8 * GIB), ProcessId(9, 9)


def batch(name, gib, replicas=1, numa="any", **more):
    return workload(name, request("reclaimed", numa=numa, memory=gib * GIB), replicas, **more)


def service(gib, name="db", **more):
    return workload(name, request(memory=gib * GIB), **more)


def applied(state, *workloads):
    return transitions.apply(state, workloads)[0]


def victims(state):
    return {name for name, each in state.instances.items() if each.ending is StopReason.EVICT}


def ended(state, *names):
    for name in names or victims(state):
        state = transitions.ended(state, name, Exit(143))
    return state


@pytest.mark.parametrize(
    ("sizes", "priorities", "needed", "gone"),
    [
        ([1, 1, 1, 1, 4, 8], [0] * 6, 4, "e"),
        ([1, 1, 2, 4, 8], [0] * 5, 11, "de"),
        ([2, 2, 12], [0, 0, 1], 4, "ab"),
        ([1, 1, 6, 8], [0, 0, 1, 2], 6, "c"),
        ([1, 1, 6, 8], [0, 0, 1, 2], 7, "bc"),
        ([8, 8], [0, 0], 17, ""),
        ([8], [0], 8, ""),
    ],
)
def test_the_fewest_and_least_important_go_and_only_if_that_helps(sizes, priorities, needed, gone):
    jobs = [batch(n, s, priority=p) for n, s, p in zip("abcdef", sizes, priorities, strict=False)]
    state = applied(running(*jobs, topology=MACHINE), service(needed))
    assert victims(state) == {f"{name}.0" for name in gone}


@pytest.mark.parametrize("qos", ["shared", "dedicated", "system"])
@pytest.mark.parametrize(
    ("node_config", "asked"),
    [
        ({}, {"memory": 12 * GIB}),
        ({"slots": 1}, {}),
        ({"disk": GIB}, {"disk": GIB}),
        ({"resources": (("gpu", 1),)}, {"resources": (("gpu", 1),)}),
        ({"hugepages": ((2 * MIB, GIB),)}, {"hugepages": ((2 * MIB, GIB),)}),
    ],
)
def test_every_kind_of_room_is_taken_back(qos, node_config, asked):
    state = running(topology=MACHINE)
    state = transitions.with_topology(
        state, MACHINE, replace(state.settings, node_config=NodeConfig(**node_config))
    )
    state = admit_queued(applied(state, workload("job", request("reclaimed", **asked), priority=9)))
    state = admit_queued(applied(state, workload("db", request(qos, 1, **asked))))
    assert (list(state.node_state.allocations), state.instances["job.0"].held) == (["db.0"], True)


@pytest.mark.parametrize(
    "wanted",
    [
        dedicated(2, numa="exclusive", explicit=explicit(numa_nodes="1")),
        request(memory=4 * GIB, explicit=explicit(numa_nodes="1")),
    ],
)
def test_only_work_on_the_numa_node_that_is_needed_goes(wanted):
    jobs = [
        workload(
            f"on{n}", request("reclaimed", memory=6 * GIB, explicit=explicit(numa_nodes=str(n)))
        )
        for n in (0, 1)
    ]
    assert victims(applied(running(*jobs, topology=MACHINE), workload("db", wanted))) == {"on1.0"}


def test_the_room_is_kept_for_the_service_and_the_victims_return_after_it():
    state = running(batch("job", 8, 2, stop_timeout=99), topology=MACHINE)
    state = admit_queued(
        applied(state, service(16), batch("next", 4, priority=9), service(4, "web"))
    )
    assert (state.awaiting, state.instances["job.0"].ending) == ({"db.0"}, StopReason.EVICT)
    assert "db.0" not in state.refusals
    state = admit_queued(ended(state, "job.0"))
    assert list(state.node_state.allocations) == ["job.1"]
    for late in batch("run", 4), service(4, "run"):
        with pytest.raises(CorelotError, match="kept for a service"):
            attachment.attach(state, late, PROCESS)
    state = admit_queued(ended(state, "job.1"))
    assert list(state.node_state.allocations) == ["db.0"]
    assert state.instances["job.0"].evicted_for == "db.0 needs the room that it held"
    state = transitions.stop(reclaim.released(state, ["job.0"]), ["db", "web"])[0]
    assert admit_queued(state).node_state.allocations.keys() == {"job.0", "next.0"}


def test_a_service_grows_in_place_once_the_victim_has_ended_and_batch_does_not_grow_first():
    state = running(service(4), batch("job", 8), batch("other", 1, priority=1), topology=MACHINE)
    state = applied(state, batch("other", 4, priority=1), service(15))
    assert (victims(state), state.awaiting) == ({"job.0"}, {"db.0"})
    db = ended(state).instances["db.0"]
    assert (db.workload.request.memory, db.ending, db.phase) == (15 * GIB, None, Phase.RUNNING)


def test_room_that_is_being_freed_anyway_costs_no_eviction():
    state, _ = transitions.stop(
        running(service(8, "old"), batch("job", 8), topology=MACHINE), ["old"]
    )
    state = applied(state, service(8))
    assert (victims(state), state.awaiting) == (set(), {"db.0"})


def test_gangs_go_whole_and_evict_only_if_they_fit_whole():
    state = running(batch("gang", 4, 2, gang=True), batch("one", 8, priority=1), topology=MACHINE)
    assert victims(applied(state, service(1))) == {"gang.0", "gang.1"}
    assert not victims(applied(state, service(9, replicas=2, gang=True)))


def test_a_unit_is_never_evicted_and_the_refusal_names_it():
    unit = batch("backup", 12, launch=Launch(unit="backup.service"))
    state = admit_queued(applied(running(unit, batch("job", 4), topology=MACHINE), service(8)))
    assert not victims(state)
    assert state.refusals["db.0"].message.endswith("what it did not start: backup.0")


def test_run_waits_for_its_victims():
    state = applied(running(batch("job", 16), topology=MACHINE), batch("next", 16))
    assert attachment.expect(state, service(0), PROCESS) is state
    state = attachment.expect(state, service(8), PROCESS)
    assert (victims(state), state.awaiting) == ({"job.0"}, {"db.0"})
    state = admit_queued(ended(state))
    assert not state.awaiting
    assert "db.0" in attachment.attach(state, service(8), PROCESS).node_state.allocations
    assert (
        "next.0"
        in admit_queued(attachment.no_longer_expected(state, "db.0")).node_state.allocations
    )


def test_a_service_that_can_never_fit_keeps_no_reclaimed_run_out():
    state = admit_queued(applied(running(topology=MACHINE), service(99)))
    assert "run.0" in attachment.attach(state, batch("run", 1), PROCESS).node_state.allocations


def test_a_refused_run_is_told_who_holds_the_cpus():
    state = running(workload("db", dedicated(2)))
    state = attachment.attach(state, workload("run-7", dedicated(12)), ProcessId(7, 7))
    with pytest.raises(CorelotError, match=r"; run-7.0 holds CPU 2-7,10-15, db.0 holds CPU 1,9$"):
        attachment.attach(state, workload("run-9", dedicated(1)), PROCESS)


@pytest.mark.parametrize("runs_already", [False, True])
def test_a_plan_puts_the_service_before_reclaimed_work_too(runs_already):
    jobs = items_of([batch("big", 12, priority=9), batch("small", 4, priority=9)])
    there = [RunningInstance(item, "n") for item in jobs] * runs_already
    plan_input = build_plan_input(
        [Node(name="n", topology=MACHINE)], there, [*jobs, *items_of([service(8)])], AuctionConfig()
    )
    plan = make_plan(plan_input)
    assert plan.nodes[0].placements.keys() == {"db.0", "small.0"}
    assert plan.result.refusals["big.0"].reason == ("evicted" if runs_already else "memory")
