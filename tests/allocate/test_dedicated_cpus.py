"""Dedicated work takes free cores first, and CPU 0 last."""

import pytest
from hypothesis import given, settings, strategies as st

from corelot.allocate.admission import admit, resize
from corelot.allocate.node_state import Allocation
from corelot.allocate.scheduler_assignment import admit_assigned
from corelot.model.cpuset import CpuSet
from corelot.model.workload import Selection
from tests.support.machines import (
    TUNED,
    cpus,
    dedicated,
    even,
    explicit,
    from_rows,
    holding,
    node_state_of,
    request,
    topologies,
)


def one_by_one(node_state, wanted, count):
    node_state = holding(node_state, **{f"w{n}": wanted for n in range(count)})
    return [node_state.allocations[f"w{n}"].cpus.first for n in range(count)]


@pytest.mark.parametrize("selection", Selection)
@pytest.mark.parametrize("numa", ["any", "bind"])
def test_free_cores_go_first_then_siblings_and_then_cpu_0(selection, numa):
    order = one_by_one(node_state_of(even(2, 2)), dedicated(1, selection=selection, numa=numa), 8)
    assert (set(order[:3]), order[3], set(order[4:7]), order[7]) == ({1, 2, 3}, 4, {5, 6, 7}, 0)


def test_isolated_cpus_and_those_of_other_agents_are_kept_apart_too():
    assert one_by_one(node_state_of(TUNED), dedicated(1, explicit=explicit(isolated=True)), 2) == [
        6,
        7,
    ]
    assert admit(node_state_of(even(1, 4), neighbour_cpus=cpus("1")), dedicated(1)).cpus == cpus(
        "2"
    )


def test_a_promised_cpu_is_on_a_free_core():
    node_state = holding(node_state_of(even(1, 4)), a=dedicated(1))
    assert admit_assigned(node_state, dedicated(1), {0: {"cpu": 1000}}).cpus == cpus("2")


def test_bound_shared_work_is_left_what_dedicated_work_wants_least():
    node_state = holding(node_state_of(even(1, 4, 1)), web=request(cpu=1, numa="bind"))
    assert admit(node_state, dedicated(3)).cpus == cpus("1-3")


def test_work_that_needs_several_nodes_passes_over_those_with_only_siblings():
    halves = {
        f"w{n}": dedicated(2, explicit=explicit(cpus=on)) for n, on in enumerate(["0-1", "2-3"])
    }
    node_state = holding(node_state_of(even(4, 2)), **halves)
    assert admit(node_state, dedicated(5, numa="bind")).numa_nodes == cpus("2-3")


def test_a_whole_node_is_not_that_of_cpu_0():
    assert admit(node_state_of(even(2, 2)), dedicated(1, numa="exclusive")).numa_nodes == cpus("1")


def test_growing_takes_a_free_core_and_shrinking_gives_up_a_shared_one():
    node_state = holding(node_state_of(even(1, 4), "0,4"), a=dedicated(1), b=dedicated(2))
    assert resize(node_state, "b", dedicated(3)).cpus == cpus("2-3,6")
    node_state = node_state.with_allocation("b", resize(node_state, "b", dedicated(5)))
    assert 5 not in resize(node_state, "b", dedicated(3)).cpus


def test_cpu_0_is_taken_when_a_larger_core_would_leave_shared_work_too_little():
    machine = from_rows([(0, 0, 0, 0, 0), (1, 1, 0, 0, 0), (2, 1, 0, 0, 0)])
    node_state = holding(node_state_of(machine), web=request(cpu=2))
    assert admit(node_state, dedicated(1, whole_cores=True)).cpus == cpus("0")


@settings(max_examples=60)
@given(topologies(), st.lists(st.tuples(st.integers(1, 3), st.sampled_from(Selection)), max_size=8))
def test_a_core_is_shared_only_when_no_other_is_free(topology, asked):
    node_state = node_state_of(topology)
    for number, (count, selection) in enumerate(asked):
        allocation = admit(node_state, dedicated(count, selection=selection))
        assert isinstance(allocation, Allocation) == (count <= len(node_state.unallocated))
        if isinstance(allocation, Allocation):
            others = CpuSet.union(each.cpus for each in node_state.allocations.values())
            apart = node_state.unallocated - topology.with_siblings(others)
            local = node_state.unallocated - node_state.allocatable.memoryless
            assert allocation.cpus <= local or local <= allocation.cpus
            if allocation.cpus <= local:
                apart &= local
                assert allocation.cpus <= apart or apart <= allocation.cpus
                assert 0 not in allocation.cpus or apart <= allocation.cpus or selection == "spread"
            node_state = node_state.with_allocation(str(number), allocation)
