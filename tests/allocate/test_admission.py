from dataclasses import replace

import pytest

from corelot.allocate.admission import admit, resize
from corelot.model.quantity import GIB, MIB
from corelot.model.topology import NumaNode
from tests.support.machines import (
    cpus,
    dedicated,
    even,
    from_rows,
    holding,
    node_state_of,
    request,
    without,
)

HYBRID = from_rows(
    [(cpu, cpu // 2 if cpu < 16 else cpu, 0, 0, 0) for cpu in range(28)],
    core_types=(cpus("0-15"), cpus("16-27")),
)


@pytest.mark.parametrize(
    ("topology", "reserved"),
    [(even(1, 2, 2), ""), (even(1, 5, 1), "0"), (even(2, 16, 2), "0,32")],
)
def test_the_first_core_is_reserved_above_four_cpus(topology, reserved):
    assert node_state_of(topology, None).allocatable.reserved == cpus(reserved)


@pytest.mark.parametrize(("offline", "expected"), [("", "2-3"), ("3", "2,4")])
def test_a_hybrid_chip_gives_fast_cpus_that_are_online_and_not_reserved(offline, expected):
    node_state = node_state_of(without(HYBRID, cpus(offline)), "0")
    chosen = admit(node_state, dedicated(2)).cpus
    assert len(chosen) == 2
    assert chosen <= cpus("1-15") - cpus(offline)
    assert chosen & cpus(expected)


def test_slow_cores_come_only_when_the_fast_ones_are_gone():
    assert admit(node_state_of(HYBRID, "0-1"), dedicated(16)).cpus == cpus("2-17")


def test_fast_cores_come_first_whatever_their_numbers():
    topology = even(1, 8, 1, core_types=(cpus("4-7"), cpus("0-3")))
    assert admit(node_state_of(topology), dedicated(2)).cpus == cpus("4-5")


def test_kernel_isolated_cpus_are_given_to_nobody():
    node_state = node_state_of(even(1, 4, 1, isolated=cpus("0-1")))
    assert admit(node_state, dedicated(2)).cpus == cpus("2-3")
    assert "2 isolated by the kernel" in admit(node_state, dedicated(3)).message


def test_whole_cores_round_up_and_pass_over_broken_cores():
    assert admit(node_state_of(even(1, 4), "0"), dedicated(3, whole_cores=True)).cpus == cpus(
        "1-2,5-6"
    )


def test_rounding_up_must_leave_shared_work_its_cpus():
    node_state = holding(node_state_of(even(1, 2)), web=request(cpu=1))
    assert admit(node_state, dedicated(3, whole_cores=True)).message == (
        "needs 4 dedicated CPUs in whole cores; 3 can be had: "
        "the machine has 4 CPUs, 1 requested by shared work"
    )


@pytest.mark.parametrize(("shared", "most"), [([0], 3), ([0.5, 0.5], 3), ([0.5, 0.6], 2), ([], 4)])
def test_shared_requests_are_summed_then_rounded_up(shared, most):
    members = {f"s{n}": request(cpu=cpu) for n, cpu in enumerate(shared)}
    node_state = holding(node_state_of(even(1, 4, 1)), **members)
    assert len(admit(node_state, dedicated(most)).cpus) == most
    assert admit(node_state, dedicated(most + 1)).reason == "cpu"


def test_shared_work_needs_a_cpu_even_if_it_asks_for_none():
    node_state = holding(node_state_of(even(1, 2, 1)), db=dedicated(2))
    assert admit(node_state, request()).message == (
        "needs a CPU in a shared pool; 0 left: the machine has 2 CPUs, 2 dedicated"
    )


@pytest.mark.parametrize(("reserved", "floor"), [("", 2), ("0", 0)])
def test_system_work_counts_as_shared_only_when_nothing_is_reserved(reserved, floor):
    assert holding(node_state_of(even(), reserved), ssh=request("system", 2)).demand.floor == floor


def test_bind_refuses_with_each_nodes_numbers():
    node_state = node_state_of(even(2, 8))
    node_state = holding(node_state, a=dedicated(10, numa="bind"), b=dedicated(12, numa="bind"))
    refusal = admit(node_state, dedicated(8, numa="bind"))
    assert refusal.reason == "numa"
    assert refusal.message == "needs 8 free CPUs on one NUMA node; node 0 has 6, node 1 has 4"
    assert len(admit(node_state, dedicated(8)).cpus) == 8


def test_any_prefers_one_node_and_binds_no_memory():
    node_state = holding(node_state_of(even(2, 4)), a=dedicated(6))
    allocation = admit(node_state, dedicated(4))
    assert (allocation.cpus, allocation.numa_nodes) == (cpus("4-5,12-13"), cpus(""))


def test_bind_fills_the_tightest_node_that_has_the_memory():
    node_state = node_state_of(even(2, 4, memory=8 * GIB))
    node_state = holding(node_state, a=dedicated(2, numa="bind", memory=6 * GIB))
    assert admit(node_state, dedicated(2, numa="bind", memory=2 * GIB)).numa_nodes == cpus("0")
    assert admit(node_state, dedicated(2, numa="bind", memory=3 * GIB)).numa_nodes == cpus("1")


def test_huge_pages_and_the_reservation_come_off_each_nodes_memory():
    topology = even(2, 4, memory=8 * GIB, hugepages={2 * MIB: 2 * GIB})
    node_state = node_state_of(topology, reserved_memory=2 * GIB)
    assert admit(node_state, request(numa="bind", memory=5 * GIB)).numa_nodes == cpus("0")
    assert admit(node_state, request(numa="bind", memory=5 * GIB + 1)).numa_nodes == cpus("0-1")
    assert admit(node_state, request(memory=11 * GIB)).message == (
        "needs 11Gi of memory; the machine has 10Gi of 10Gi free"
    )
    refusal = admit(node_state, request(hugepages=((GIB, GIB),)))
    assert (refusal.reason, refusal.message) == (
        "hugepages",
        "needs 1Gi of 1Gi huge pages; the machine has none",
    )


def test_a_wide_request_gets_the_closest_nodes():
    base = even(4, 2)
    near = {(0, 3), (3, 0)}
    numa = tuple(
        replace(node, distances={n: 12 if (node.id, n) in near else 30 for n in range(4)})
        for node in base.numa
    )
    assert admit(
        node_state_of(replace(base, numa=numa)), dedicated(6, numa="bind")
    ).numa_nodes == cpus("0,3")


def test_a_node_without_memory_is_never_bound_alone():
    base = even(2, 2, memory=GIB)
    topology = replace(base, numa=(NumaNode(0, base.numa[0].cpus, 0), base.numa[1]))
    assert admit(node_state_of(topology), dedicated(1, numa="bind")).numa_nodes == cpus("1")


def test_cpus_memory_and_huge_pages_are_sought_together_on_eight_nodes():
    node_state = node_state_of(even(8, 4, memory=16 * GIB, hugepages={GIB: 4 * GIB}))
    pages = request(numa="bind", hugepages=((GIB, 4 * GIB),))
    node_state = holding(node_state, a=pages, b=pages)
    wanted = dedicated(12, numa="bind", memory=20 * GIB, hugepages=((GIB, 10 * GIB),))
    assert admit(node_state, wanted).numa_nodes == cpus("2-4")


def test_exclusive_takes_a_node_whole_and_closes_it():
    node_state = holding(node_state_of(even(2, 4), "0,8"), db=dedicated(1, numa="exclusive"))
    assert node_state.allocations["db"].cpus == cpus("4-7,12-15")
    node_state = holding(node_state, batch=request("reclaimed", numa="bind"))
    assert node_state.allocations["batch"].numa_nodes == cpus("0")
    assert admit(node_state, dedicated(1, numa="exclusive")).message == (
        "needs 1 free CPU on one unused NUMA node; node 0 is in use, node 1 is in use"
    )


def test_exclusive_leaves_unbound_work_its_memory():
    node_state = holding(node_state_of(even(2, 4, memory=8 * GIB)), big=request(memory=9 * GIB))
    assert "would lack 1Gi of memory" in admit(node_state, dedicated(1, numa="exclusive")).message


def test_dedicated_work_leaves_bound_shared_work_its_node():
    node_state = holding(node_state_of(even(2, 4, 1)), web=request(cpu=2.5, numa="bind"))
    assert len(admit(node_state, dedicated(5)).cpus & cpus("0-3")) == 1


def test_slots_bound_the_number_of_instances():
    node_state = holding(node_state_of(even(), slots=1), a=request())
    assert admit(node_state, request()).message == (
        "needs 1 instance slot; the machine has 0 of 1 free"
    )


def test_growing_keeps_the_cpus_and_adds_the_nearest():
    node_state = holding(node_state_of(even(2, 4)), a=dedicated(6), b=dedicated(1)).without("a")
    assert resize(node_state, "b", dedicated(4)).cpus == cpus("4-5,12-13")


def test_shrinking_keeps_whole_cores_of_its_own():
    node_state = holding(node_state_of(even(2, 4), "0,8"), a=dedicated(5))
    assert resize(node_state, "a", dedicated(2)).cpus == cpus("1,9")


def test_a_bound_workload_does_not_change_nodes_to_grow():
    node_state = holding(
        node_state_of(even(2, 4)), a=dedicated(2, numa="bind"), b=dedicated(4, numa="bind")
    )
    assert resize(node_state, "a", dedicated(6, numa="bind")).message == (
        "needs 6 free CPUs on NUMA node 0, where it runs; node 0 has 4"
    )
    assert resize(node_state, "a", dedicated(10, numa="bind")).numa_nodes == cpus("0-1")
