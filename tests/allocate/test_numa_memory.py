"""NUMA nodes that differ: in size, in their socket, or by having no memory or no CPUs."""

from dataclasses import replace

import pytest

from corelot.allocate.admission import admit
from corelot.allocate.node_state import NodeState
from corelot.allocate.placement import place
from corelot.formats.topology.shape import read_shape
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import GIB
from corelot.model.topology import NumaNode
from corelot.model.workload import MEMORY
from tests.support.machines import cpus, dedicated, explicit, node_state_of


def machine(*gibibytes, cpuless=(), far=80):
    """Each node with CPUs has two cores, and its neighbours in number are nearest."""
    shape = read_shape(f"cores={2 * len(gibibytes)} threads=2 numa={len(gibibytes)}")
    extra = [NumaNode(n, EMPTY, size * GIB) for n, size in enumerate(cpuless, len(gibibytes))]
    nodes = [
        replace(
            node,
            memory=size * GIB,
            distances={to.id: 10 + abs(to.id - node.id) for to in shape.numa}
            | {to.id: far for to in extra},
        )
        for node, size in zip(shape.numa, gibibytes, strict=True)
    ]
    return replace(shape, numa=(*nodes, *extra))


def sizes(state):
    return [cell.amounts[MEMORY] // GIB for cell in state.allocatable.numa.values()]


def placed(state, request):
    return place(state, {}, admit(state, request))


def test_a_given_memory_keeps_the_proportions_of_the_ram():
    assert sizes(node_state_of(machine(0, 8, 24, cpuless=[96]), memory=16 * GIB)) == [0, 4, 12, 0]


def test_a_gpus_memory_is_no_ram_unless_its_reservation_is_stated():
    state = node_state_of(topology := machine(8, 8, cpuless=[96]))
    assert admit(state, dedicated(1, memory=20 * GIB)).reason == "memory"
    assert placed(state, dedicated(1)).numa_nodes == cpus("0-1")
    assert state.allocatable.cpuset_mems(cpus("0-1")) == cpus("0-2")
    assert sizes(node_state_of(topology, reserved_memory=((0, GIB), (2, 0)))) == [7, 8, 96]


def test_near_memory_without_cpus_counts_with_a_warning():
    found = placed(
        node_state_of(machine(8, cpuless=[96], far=14)), dedicated(1, memory=20 * GIB, numa="bind")
    )
    assert (found.numa_nodes, found.warning[:23]) == (cpus("0-1"), "NUMA node 1 has no CPUs")


def test_a_cpuset_makes_no_gpu_of_a_node():
    part = replace(read_shape("sockets=2 cores=2"), memory=8 * GIB)
    assert sizes(node_state_of(part.restricted_to(cpus("0-1"), cpus("0-1")))) == [4, 4]


def test_cpus_with_local_memory_come_first():
    topology = machine(0, 8, 0)
    assert admit(node_state_of(topology), dedicated(4)).cpus == topology.numa[1].cpus


@pytest.mark.parametrize(("gibibytes", "lenders"), [(0, "1"), (8, "1"), (9, "0-1")])
@pytest.mark.parametrize("numa", ["bind", "exclusive"])
def test_a_named_node_without_memory_borrows_the_nearest(gibibytes, lenders, numa):
    empty = node_state_of(topology := machine(8, 8, 0))
    named = explicit(numa_nodes="2")
    allocation = admit(empty, dedicated(4, memory=gibibytes * GIB, numa=numa, explicit=named))
    assert allocation.cpus == topology.numa[2].cpus
    assert place(empty, {}, allocation).numa_nodes == cpus(lenders)
    state = empty.with_allocation("a", allocation)
    on_nodes = sum(room.amounts[MEMORY] for room in state.numa_free.values())
    assert on_nodes == state.amounts[MEMORY] == (16 - gibibytes) * GIB
    assert state.without("a").numa_free == NodeState.empty(empty.allocatable).numa_free


def test_without_distances_bound_work_stays_in_one_socket():
    state = node_state_of(read_shape("sockets=2 cores=8 numa=4"), "0,8")
    assert admit(state, dedicated(6, numa="bind")).numa_nodes in (cpus("0-1"), cpus("2-3"))


@pytest.mark.parametrize("count", range(1, 17))
def test_spread_takes_a_sibling_only_when_no_core_is_free(count):
    topology = read_shape("sockets=2 cores=4 threads=2")
    chosen = admit(node_state_of(topology), dedicated(count, selection="spread")).cpus
    assert (len(chosen), len(topology.with_siblings(chosen))) == (count, min(2 * count, 16))
