from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import given, settings

from corelot.allocate.admission import admit
from corelot.auction.batch import hold_auction
from corelot.auction.explain import explain_placement
from corelot.auction.spread import scorer
from corelot.auction.types import RunningInstance, Unschedulable, items_of
from corelot.model.node_constraints import NodeConstraints, Toleration
from corelot.model.quantity import GIB
from corelot.model.settings import AuctionConfig
from tests.support.clusters import auctions, node, node_infos_of, workload
from tests.support.full_scan import full_scan
from tests.support.machines import dedicated, even, request

thorough = settings(max_examples=max(settings.default.max_examples, 200))


def auction(workloads, nodes, **rules):
    return hold_auction(items_of(workloads), node_infos_of(*nodes), AuctionConfig(**rules))


def nodes_of(result):
    return {name: award.node for name, award in result.assignments.items()}


@thorough
@given(auctions())
def test_agrees_with_a_full_scan_and_with_each_nodes_own_allocator(drawn):
    items, node_infos, rules = drawn
    result = hold_auction(items, node_infos, rules)
    placed, refused = full_scan(items, node_infos, rules)
    assert {
        name: (award.node, award.allocation) for name, award in result.assignments.items()
    } == placed
    assert sorted([*result.assignments, *result.refusals]) == sorted(item.name for item in items)
    node_states = {node_info.name: node_info.node_state for node_info in node_infos}
    for name, award in result.assignments.items():
        assert admit(node_states[award.node], award.allocation.request) == award.allocation
        node_states[award.node] = node_states[award.node].with_allocation(name, award.allocation)
    assert all(refusal.message for refusal in result.refusals.values())
    first = next(iter(result.refusals), None)
    if first in refused and isinstance(verdict := result.refusals.get(first), Unschedulable):
        assert sum(verdict.counts.values()) == len(node_infos)
        # Only admission can tell whether CPUs are missing altogether or on a NUMA node.
        exact = {why: n for why, n in refused[first].items() if why not in ("cpu", "numa")}
        assert {why: n for why, n in verdict.counts.items() if why not in ("cpu", "numa")} == exact


@given(auctions())
def test_the_explanation_ranks_the_winner_best(drawn):
    items, node_infos, rules = drawn
    result = hold_auction(items, node_infos, rules)
    for name in list(result.assignments)[-2:]:
        turn = explain_placement(
            name, {item.name: item for item in items}, node_infos, rules, result
        )
        winner, *others = turn.candidates
        assert winner.node == result.assignments[name].node
        assert all((winner.in_zone, winner.score - 1e-9) <= (c.in_zone, c.score) for c in others)
        assert len(turn.candidates) + turn.refused.total() == len(node_infos)


@thorough
@given(auctions())
def test_the_queues_of_a_large_cluster_choose_as_scoring_all_nodes_does(drawn):
    expected = hold_auction(*drawn)
    with patch.object(scorer, "QUEUED_FROM", 0):
        assert hold_auction(*drawn).assignments == expected.assignments


@pytest.mark.parametrize("strategy", ["spread", "pack"])
def test_bound_work_goes_where_it_needs_fewer_numa_nodes(plan, strategy):
    shapes = {"a": "sockets=4 cores=8", "b": "sockets=2 cores=12"}
    found = plan(
        {
            "auction": {"strategy": strategy},
            "nodes": [{"name": name, "machine": shape} for name, shape in shapes.items()],
            "workloads": [{"name": "db", "qos": "dedicated", "cpu": 10, "numa": "bind"}],
        }
    )
    assert found["placed"]["db.0"]["node"] == "b"


def test_replicas_spread_over_zones_before_nodes():
    nodes = [node("a0", zone="a"), node("a1", zone="a"), node("a2", zone="a"), node("b0", zone="b")]
    result = auction([workload("web", request(), 4)], nodes)
    assert Counter(nodes_of(result).values()) == {"a0": 1, "a1": 1, "b0": 2}


def test_a_bound_request_passes_over_three_and_three():
    fill = workload("fill", dedicated(13, numa="bind"), 2)
    running = [RunningInstance(item, "a") for item in items_of([fill])]
    node_infos = node_infos_of(node("a", even(2, 8)), node("b", slots=1), running=running)
    result = hold_auction(
        items_of([workload("db", dedicated(4, numa="bind"))]),
        node_infos,
        AuctionConfig(first_fit_weight=9),
    )
    assert nodes_of(result) == {"db.0": "b"}


def test_the_refusal_counts_the_nodes_and_gives_the_nearest_miss():
    nodes = [node("gpu", taints=["gpu"]), node("tiny", even(1, 1)), node("a", even(2, 8))]
    result = auction(
        [
            workload("fill", dedicated(13, numa="bind"), 2, priority=1),
            workload("db", dedicated(4, numa="bind")),
        ],
        nodes,
    )
    assert result.refusals["db.0"].message == (
        "fits none of 3 nodes (1 tainted, 1 short of cpu, 1 no NUMA fit); on the nearest miss, a: "
        "needs 4 free CPUs on one NUMA node; node 0 has 3, node 1 has 3"
    )


def test_a_gang_that_does_not_fit_leaves_its_room_to_others():
    workloads = [
        workload("mpi", dedicated(16), 3, gang=True, priority=1),
        workload("db", dedicated(16), 2),
    ]
    result = auction(workloads, [node("a"), node("b")])
    assert sorted(result.assignments) == ["db.0", "db.1"]
    assert {refusal.reason for refusal in result.refusals.values()} == {"gang"}
    assert result.refusals["mpi.0"].message.startswith("only 2 of its gang of 3 fit")


def test_order_is_priority_then_first_instances_then_tasks_then_the_rest():
    workloads = [
        workload("batch", request("reclaimed")),
        workload("job", request(memory=9), task=True),
        workload("small", request(memory=1), 2),
        workload("large", request(memory=2), 2),
        workload("urgent", request(), task=True, priority=1),
    ]
    assert list(auction(workloads, [node("a")]).assignments) == [
        *("urgent.0", "large.0", "small.0", "job.0", "large.1", "small.1", "batch.0")
    ]


def test_max_starting_bounds_a_round():
    result = auction([workload("web", request(), 3)], [node("a"), node("b")], max_starting=2)
    assert result.refusals["web.2"].message == "max_starting is 2, with 2 instances starting"


def test_counted_resources_and_taints():
    nodes = [node("cpu"), node("gpu", taints=["gpu"], resources=(("gpu", 2),))]
    constraints = NodeConstraints(tolerations=(Toleration("gpu"),))
    result = auction(
        [workload("train", request(resources=(("gpu", 1),)), 3, constraints=constraints)], nodes
    )
    assert nodes_of(result) == {"train.0": "gpu", "train.1": "gpu"}
    assert result.refusals["train.2"].message.endswith("the machine has 0 of 2 free")


def test_reclaimed_work_is_placed_against_headroom_and_not_against_requests():
    workloads = [
        workload("db", dedicated(12, memory=GIB)),
        workload("web", request(cpu=4)),
        workload("batch", request("reclaimed", 2), 3),
    ]
    result = auction(workloads, [node("a")])
    assert list(result.refusals) == ["batch.2"]
    assert result.refusals["batch.2"].message == (
        "needs 2 CPUs of headroom; the reclaim pool has 4, and other reclaimed work requests 4"
    )


def test_with_no_nodes_everything_is_refused():
    assert auction([workload("web", request())], []).refusals["web.0"].reason == "no_nodes"
