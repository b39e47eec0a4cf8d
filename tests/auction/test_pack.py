import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from msgspec.structs import replace

from benchmarks import packing
from corelot.allocate.node_state import Allocation
from corelot.auction.batch import hold_auction
from corelot.auction.node_filters import mismatch
from corelot.auction.node_fit import fit
from corelot.auction.types import PendingInstance, RunningInstance, items_of
from corelot.model.node_constraints import NodeConstraints
from corelot.model.quantity import GIB, MIB
from corelot.model.settings import AuctionConfig, StrategyName
from tests.support.clusters import auctions, node, node_infos_of, workload
from tests.support.machines import dedicated, even, request
from tests.support.needs import shared

thorough = settings(max_examples=max(settings.default.max_examples, 150))
TEN_CPUS, TWICE_TEN_CPUS = even(1, 5), even(2, 5)


def pack(workloads, nodes, running=(), **rules):
    items, node_infos = items_of(workloads), node_infos_of(*nodes, running=running)
    return checked(items, node_infos, AuctionConfig(**rules))


def checked(items, node_infos, rules):
    """Hold the auction, and check what `pack` promises of every result."""
    result = hold_auction(items, node_infos, replace(rules, strategy=StrategyName.PACK))
    assert sorted([*result.assignments, *result.refusals]) == sorted(item.name for item in items)
    workloads = {item.name: item.workload for item in items}
    attributes = {node_info.name: node_info.attributes for node_info in node_infos}
    node_states = {node_info.name: node_info.node_state for node_info in node_infos}
    for name, award in result.assignments.items():
        assert not mismatch(award.node, attributes[award.node], workloads[name].constraints)
        assert fit(node_states[award.node], workloads[name].request) == award.allocation
        node_states[award.node] = node_states[award.node].with_allocation(name, award.allocation)
    for name, node_state in node_states.items():
        assert (node_state.allocations, node_state.unallocated) == (
            result.node_states[name].allocations,
            result.node_states[name].unallocated,
        )
    if rules.max_starting and result.assignments:
        assert (
            len(result.assignments) + sum(each.starting for each in node_infos)
            <= rules.max_starting
        )
    for name, refusal in result.refusals.items():
        assert refusal.message
        refused = workloads[name]
        if refused.gang:
            assert not any(workloads[other] is refused for other in result.assignments)
        elif refusal.reason != "max_starting":
            assert not takers(refused, node_states, attributes)
            assert not takers(refused, without_lower(refused, result, workloads), attributes)
    return result


def takers(refused, node_states, attributes):
    return [
        name
        for name, node_state in node_states.items()
        if not mismatch(name, attributes[name], refused.constraints)
        and isinstance(fit(node_state, refused.request), Allocation)
    ]


def standing(each):
    return each.request.qos != "reclaimed", each.priority


def without_lower(refused, result, workloads):
    node_states = dict(result.node_states)
    for name, award in result.assignments.items():
        if standing(workloads[name]) < standing(refused):
            node_states[award.node] = node_states[award.node].without(name)
    return node_states


def machines(count, topology=TEN_CPUS, **more):
    return [node(f"n{n}", topology, **more) for n in range(count)]


def used(result, prefix=""):
    return Counter(
        award.node for name, award in result.assignments.items() if name.startswith(prefix)
    )


def awkward(times, **more):
    """Each 4 + 3 + 3 fills ten CPUs, but best-fit decreasing begins by pairing the fours."""
    return [
        workload("four", dedicated(4, **more), times),
        workload("three", dedicated(3, **more), 2 * times),
    ]


@thorough
@given(auctions())
def test_each_node_admits_its_awards_and_nobody_is_refused_needlessly(drawn):
    assert checked(*drawn).node_states.keys() == {node_info.name for node_info in drawn[1]}


@settings(max_examples=20)
@given(auctions())
def test_equal_input_gives_equal_output(drawn):
    assert list(checked(*drawn).assignments.items()) == list(checked(*drawn).assignments.items())


def test_small_apps_leave_room_for_a_large_one():
    apps = [workload(f"app{n}", request(memory=4 * GIB)) for n in range(52)]
    large = workload("large", request(memory=16 * GIB))
    assert not pack([*apps, large], machines(4, memory=64 * GIB)).refusals


@pytest.mark.parametrize(("apps", "replicas"), [(52, 1), (1, 52)])
def test_free_room_stays_in_one_piece_for_a_later_batch(apps, replicas):
    workloads = [workload(f"app{n}", request(memory=4 * GIB), replicas) for n in range(apps)]
    result = pack(workloads, machines(4, memory=64 * GIB))
    assert sorted(used(result).values()) == [4, 16, 16, 16]


@pytest.mark.parametrize("on_offer", [12, 40])
def test_finds_what_best_fit_decreasing_misses(on_offer):
    result = pack(awkward(12), machines(on_offer))
    assert (len(used(result)), result.refusals) == (12, {})


def test_planned_numa_nodes_survive_the_allocators_own_choice():
    result = pack(awkward(12, numa="bind"), machines(6, TWICE_TEN_CPUS))
    assert not result.refusals


def test_unequal_numa_nodes_are_filled_exactly():
    sizes = {"five": (5, 12), "four": (4, 6), "two": (2, 12)}  # 5 + 5 and 4 + 2 + 2, among others
    workloads = [workload(n, dedicated(cpu, numa="bind"), k) for n, (cpu, k) in sizes.items()]
    assert not pack(workloads, machines(6, TWICE_TEN_CPUS, reserved="5,15")).refusals


def test_priorities_and_gangs_are_packed_together_when_all_fit():
    fours, threes = awkward(6)
    result = pack([replace(fours, priority=1, gang=True), threes], machines(9))
    assert (len(used(result)), result.refusals) == (6, {})


def test_work_that_fits_nowhere_does_not_spoil_the_packing():
    giant = workload("giant", dedicated(11), priority=1)
    result = pack([giant, *awkward(6)], machines(9))
    assert (len(used(result)), list(result.refusals)) == (6, ["giant.0"])


def test_higher_priority_is_served_first_even_if_it_packs_worse():
    workloads = [workload("low", dedicated(5), 4), workload("high", dedicated(6), 2, priority=1)]
    assert sorted(pack(workloads, machines(2)).assignments) == ["high.0", "high.1"]


def test_every_service_gets_an_instance_before_any_gets_many():
    workloads = [workload("large", dedicated(5), 4), workload("small", dedicated(1), 20)]
    assert {"large.0", "small.0"} <= pack(workloads, machines(2)).assignments.keys()


def test_a_gang_that_does_not_fit_leaves_its_room_to_others():
    gang = workload("mpi", dedicated(10), 3, gang=True, priority=1)
    result = pack([gang, workload("db", dedicated(10), 2)], machines(2))
    assert sorted(result.assignments) == ["db.0", "db.1"]
    assert {refusal.reason for refusal in result.refusals.values()} == {"gang"}


def test_max_starting_goes_by_the_order_of_service():
    workloads = [workload("large", dedicated(5), 3), workload("small", dedicated(1))]
    assert sorted(pack(workloads, machines(3), max_starting=2).assignments) == [
        "large.0",
        "small.0",
    ]


def test_numa_nodes_stay_whole():
    result = pack(
        [workload(f"db{n}", dedicated(2, numa="bind")) for n in range(4)],
        machines(2, TWICE_TEN_CPUS),
    )
    assert (
        len({(award.node, award.allocation.numa_nodes) for award in result.assignments.values()})
        == 1
    )


@pytest.mark.parametrize("numa", ["bind", "any"])
def test_a_broken_numa_node_goes_before_a_whole_one_on_a_fuller_machine(numa):
    running = [
        RunningInstance(
            PendingInstance(name, workload(name, dedicated(cpu, numa="bind")), 0), where
        )
        for name, cpu, where in [("a", 10, "n0"), ("b", 3, "n1")]
    ]
    result = pack([workload("db", dedicated(4, numa=numa))], machines(2, TWICE_TEN_CPUS), running)
    assert used(result) == {"n1": 1}


def test_nodes_in_use_are_filled_before_others_are_opened():
    running = [RunningInstance(PendingInstance("old.0", workload("old", dedicated(2)), 0), "n2")]
    assert used(pack([workload("db", dedicated(4), 2)], machines(4), running)) == {"n2": 2}


def test_one_large_machine_is_fewer_than_two_small_ones():
    nodes = [*machines(2), node("large", TWICE_TEN_CPUS)]
    assert used(pack([workload("db", dedicated(4), 4)], nodes)) == {"large": 4}


def test_scarce_nodes_are_left_to_the_work_that_needs_them():
    nodes = [
        node("gpu", TEN_CPUS, resources=(("gpu", 2),)),
        node("ssd", TEN_CPUS, labels={"disk": "ssd"}),
    ]
    workloads = [
        workload("web", dedicated(10), 2),
        workload("train", request(cpu=1, resources=(("gpu", 1),)), 2),
        workload("db", dedicated(1), constraints=NodeConstraints(selector=(("disk", "ssd"),))),
    ]
    assert not pack(workloads, [*nodes, *machines(2)]).refusals


def test_reclaimed_work_gets_the_headroom_that_the_others_leave():
    workloads = [workload("batch", request("reclaimed", 2), 3), workload("db", dedicated(6))]
    result = pack(workloads, machines(3))
    assert sorted(used(result).values()) == [1, 3]


def test_many_different_sizes_are_packed_as_a_whole():
    workloads = [
        workload(f"{name}{n}", request(memory=size * GIB - n))
        for name, size, count in [("four", 4, 150), ("three", 3, 300)]
        for n in range(count)
    ]
    assert len(used(pack(workloads, machines(200, memory=10 * GIB)))) == 150


def test_machines_that_differ_a_little_are_packed_as_a_whole():
    nodes = [node(f"n{n}", TEN_CPUS, memory=64 * GIB - n * MIB) for n in range(80)]
    assert len(used(pack(awkward(60, memory=GIB), nodes))) == 60


def test_sizes_too_diverse_to_merge_are_planned_node_by_node():
    workloads = [
        workload(f"{name}{n}", dedicated(cpu, memory=round(MIB * 1.05**n)))
        for name, cpu in [("five", 5), ("three", 3)]
        for n in range(120)
    ]
    # Sixteen CPUs take 5 + 5 + 3 + 3. Best fit leaves one over from three fives, or five threes.
    assert len(used(pack(workloads, machines(80, even(1, 8), memory=64 * GIB)))) < 64


def test_the_production_trace_comes_close_to_its_bound():
    items = packing.bound_items(packing.read_pods(shared(packing.TRACE)))
    result = checked(items, packing.empty_node_infos(), AuctionConfig())
    assert len(result.assignments) == 8105
    assert len(used(result)) <= 948  # No placement can use fewer than 944.


def test_replicas_use_every_zone_when_that_costs_no_machine():
    nodes = [node(f"{zone}{n}", TEN_CPUS, zone=zone) for zone in "abc" for n in range(3)]
    result = pack([workload("db", dedicated(6), 3), workload("web", dedicated(1), 3)], nodes)
    assert used(result, "db") == used(result, "web") == {"a0": 1, "b0": 1, "c0": 1}


def test_a_smaller_machine_will_do_for_the_sake_of_another_zone():
    nodes = [*machines(2, zone="a"), node("small", even(1, 4), zone="b")]
    assert "small" in used(pack([workload("db", dedicated(6), 2)], nodes))


@pytest.mark.parametrize("memory", [0, GIB], ids=["equal", "different"])
def test_replicas_change_places_on_full_machines(memory):
    workloads = [workload("a", dedicated(5), 2), workload("b", dedicated(5, memory=memory), 2)]
    result = pack(workloads, machines(4))
    assert used(result, "a") == used(result, "b") == {"n0": 1, "n1": 1}


def test_a_replica_avoids_one_that_runs_already():
    web = workload("web", dedicated(3))
    running = [
        RunningInstance(PendingInstance("web.9", web, 9), "n0"),
        RunningInstance(PendingInstance("old.0", workload("old", dedicated(1)), 0), "n1"),
    ]
    assert used(pack([web], machines(3), running)) == {"n1": 1}


def test_the_fewest_machines_wins_over_spreading():
    nodes = [node(zone, TEN_CPUS, zone=zone) for zone in "abc"]
    assert used(pack([workload("web", dedicated(1), 3)], nodes)) == {"a": 3}


def test_an_empty_batch_changes_nothing():
    assert not pack([], machines(2)).assignments


def test_one_node_needs_no_numpy():
    script = (
        "import sys; from corelot.auction.batch import AuctionConfig, StrategyName, strategy_for;"
        "strategy_for(1, AuctionConfig(strategy=StrategyName.PACK));"
        "sys.exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
