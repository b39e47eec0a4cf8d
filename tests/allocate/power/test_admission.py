import pytest
from hypothesis import given, settings, strategies as st
from msgspec.structs import replace

from corelot.allocate.admission import admit, resize
from corelot.allocate.hotplug import refit
from corelot.allocate.node_state import Allocation
from corelot.model.cpuset import CpuSet
from corelot.model.refusal import Reason
from tests.support.machines import (
    cpus,
    dedicated,
    even,
    holding,
    node_state_of,
    topologies,
    without,
)
from tests.support.power import FAST, SLOW, clocked, plan_of, powered

# CPUs n and n + 8 are siblings.
HYBRID = clocked(ranges={"0-3,8-11": (800, 2500), "4-7,12-15": (800, 4000)})


def held(node_state):
    return {name: str(allocation.cpus) for name, allocation in node_state.allocations.items()}


def test_without_cpufreq_only_an_optional_profile_runs():
    node_state = powered(even(), SLOW, {**FAST, "optional": True})
    refusal = admit(node_state, dedicated(2, power="slow"))
    assert (refusal.reason, "has no cpufreq" in refusal.message) == (Reason.POWER, True)
    [warning] = plan_of(holding(node_state, db=dedicated(2, power="fast"))).warnings
    assert warning.startswith("db: it runs without the profile fast: the machine has no cpufreq")


@pytest.mark.parametrize("numa", ["any", "bind", "exclusive"])
def test_work_gets_only_the_cores_that_reach_its_minimum(numa):
    node_state = holding(powered(HYBRID, FAST), db=dedicated(8, power="fast", numa=numa))
    assert held(node_state) == {"db": "4-7,12-15"}
    refusal = admit(node_state, dedicated(1, power="fast", numa=numa))
    assert refusal.reason is Reason.POWER
    assert "0 of 4-7,12-15 are free" in refusal.message


def test_an_optional_profile_prefers_those_cores():
    node_state = powered(HYBRID, {**FAST, "optional": True})
    wish = dedicated(6, power="fast")
    assert admit(node_state, wish).cpus <= cpus("4-7,12-15")
    assert isinstance(admit(holding(node_state, first=wish), wish), Allocation)


def test_a_lost_cpu_is_replaced_by_one_that_can_have_the_profile():
    machine = clocked(
        even(nodes=1, cores=4, threads=1), ranges={"0-1": (8, 2500), "2-3": (8, 4000)}
    )
    node_state = holding(powered(machine, FAST), db=dedicated(1, power="fast"))
    smaller = powered(without(machine, node_state.allocations["db"].cpus), FAST)
    assert held(refit(smaller.allocatable, node_state.allocations)) == {"db": "3"}


@pytest.mark.parametrize("numa", ["any", "bind"])
def test_with_no_core_free_only_the_same_profile_shares_one(numa):
    wishes = {"a": "fast", "b": "slow", "c": "", "d": "slow"}
    node_state = holding(
        powered(clocked(even(nodes=1)), FAST, SLOW, reserved="0,4"),
        **{name: dedicated(1, power=profile, numa=numa) for name, profile in wishes.items()},
    )
    assert held(node_state) == {"a": "1", "b": "2", "c": "3", "d": "6"}
    assert plan_of(node_state).warnings == ()


def test_bound_work_passes_over_a_node_where_it_would_have_to_share():
    node_state = holding(
        powered(clocked(), FAST, SLOW),
        a=dedicated(7, power="fast", numa="bind"),
        b=dedicated(7, power="slow", numa="bind"),
    )
    for name, profile in ("a", "fast"), ("b", "slow"):
        found = admit(node_state, dedicated(1, power=profile, numa="bind"))
        assert found.numa_nodes == node_state.allocations[name].numa_nodes


def test_policies_are_taken_whole_and_kept_apart():
    machine = clocked(
        even(nodes=1, cores=12, threads=1), policies=["0,3,6,9", "1,4,7,10", "2,5,8,11"]
    )
    node_state = holding(
        powered(machine, FAST, SLOW, reserved="0"),
        a=dedicated(4, power="fast"),
        b=dedicated(2, power="slow"),
    )
    assert held(node_state) == {"a": "1,4,7,10", "b": "2,5"}


def test_where_profiles_must_share_a_core_that_is_said():
    node_state = holding(
        powered(clocked(even(nodes=1, cores=1)), FAST, SLOW),
        a=dedicated(1, power="fast"),
        b=dedicated(1, power="slow"),
    )
    [warning] = plan_of(node_state).warnings
    assert "fast and slow meet on the cores of CPU 0-1" in warning


def test_a_new_profile_moves_no_cpu():
    node_state = holding(
        powered(clocked(), FAST, SLOW), a=dedicated(1, power="fast"), b=dedicated(1, power="fast")
    )
    assert (
        resize(node_state, "b", dedicated(1, power="slow")).cpus == node_state.allocations["b"].cpus
    )


@settings(max_examples=60)
@given(topologies(), st.integers(1, 5), st.data())
def test_a_profile_that_every_cpu_can_have_never_causes_a_refusal(topology, width, data):
    ids = list(topology.cpus)
    policies = [str(CpuSet.of(ids[n : n + width])) for n in range(0, len(ids), width)]
    node_state = powered(clocked(topology, policies=policies * (width > 1)), FAST, SLOW)
    for name in "abcd":
        size = data.draw(st.integers(1, 5))
        numa = data.draw(st.sampled_from(["any", "bind"]))
        shape = {"numa": numa, "whole_cores": data.draw(st.booleans())}
        profile = data.draw(st.sampled_from(["fast", "slow", ""]))
        allocation = admit(node_state, dedicated(size, power=profile, **shape))
        plain = node_state_of(topology).with_allocations(
            {
                n: replace(g, request=replace(g.request, power=""))
                for n, g in node_state.allocations.items()
            }
        )
        assert isinstance(allocation, Allocation) == isinstance(
            admit(plain, dedicated(size, **shape)), Allocation
        )
        if isinstance(allocation, Allocation):
            assert allocation.cpus <= node_state.unallocated
            assert (
                len(allocation.cpus) >= size
                if shape["whole_cores"]
                else len(allocation.cpus) == size
            )
            assert (
                not shape["whole_cores"]
                or topology.with_siblings(allocation.cpus) == allocation.cpus
            )
            node_state = node_state.with_allocation(name, allocation)
