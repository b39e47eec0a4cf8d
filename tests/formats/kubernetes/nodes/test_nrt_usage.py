import pytest
from hypothesis import given, strategies as st

from corelot.allocate.admission import admit
from corelot.model.quantity import GIB
from corelot.model.refusal import Reason
from tests.formats.kubernetes.made_up import (
    container,
    guaranteed,
    node,
    node_state,
    pod,
    read,
    topology,
    workload,
)

BIND = {"corelot/numa": "bind"}


def free_cpus(books):
    return [len(books.unallocated & cell.cpus) for cell in books.allocatable.numa.values()]


def free_memory(books):
    return [room.amounts["memory"] // GIB for room in books.numa_free.values()]


def cpu_zones(*available):
    return topology(*({"cpu": (8, 8, each)} for each in available))


def running(*sizes, **more):
    return [
        pod(f"p{n}", nodeName="a", containers=[guaranteed(*size)], **more)
        for n, size in enumerate(sizes)
    ]


@pytest.mark.parametrize("annotations", [None, BIND])
@pytest.mark.parametrize("cpus", [[], [6], [3], [2, 3, 4], [3, 3, 3]])
def test_cpus_in_use_count_once_whichever_pods_are_in_the_files(cpus, annotations):
    pods = running(*([each] for each in cpus), annotations=annotations)
    assert free_cpus(node_state(node(), cpu_zones(2, 5), *pods)) == [2, 5]


def test_a_pod_may_straddle_numa_nodes():
    assert free_cpus(node_state(node(), cpu_zones(2, 5), *running([9]))) == [2, 5]


def test_a_pod_newer_than_the_topology_still_counts():
    assert free_cpus(node_state(node(), cpu_zones(6, 8), *running([5]))) == [3, 8]
    assert sum(free_cpus(node_state(node(), cpu_zones(8, 8), *running([5])))) == 11


def test_a_burstable_pod_explains_no_exclusive_cpus():
    books = node_state(node(), cpu_zones(6, 8), pod(nodeName="a", containers=[container(2)]))
    assert (free_cpus(books), books.demand.millicores) == ([6, 8], 2000)


def test_a_guaranteed_pod_with_a_small_sidecar_explains_its_whole_cpus():
    mixed = pod(nodeName="a", containers=[guaranteed(4), guaranteed("100m", name="side")])
    [only] = read(node(), cpu_zones(8, 4), mixed).running
    assert (only.item.name, str(only.cpus)) == ("p", "8-11")


def test_a_pod_that_has_its_numa_node_whole_explains_all_of_it():
    pods = running([2], annotations={"corelot/numa": "exclusive"})
    assert free_cpus(node_state(node(), cpu_zones(8, 0), *pods)) == [8, 0]


def test_a_stand_in_stays_with_its_node():
    [stand_in] = read(node(), cpu_zones(8, 5)).running
    assert (stand_in.item.name, str(stand_in.cpus), stand_in.movable) == ("a:numa1", "8-10", False)


def test_memory_in_use_takes_no_cpu():
    zones = topology({"cpu": (8, 8, 8), "memory": ("32Gi", "32Gi", "20Gi")})
    books = node_state(node(), zones)
    assert (free_memory(books), books.demand.floor) == ([20], 0)


def test_two_containers_of_a_bound_pod_need_one_numa_node():
    request = workload(containers=[guaranteed(2), guaranteed(2)], annotations=BIND).request
    assert admit(node_state(node(), cpu_zones(2, 3)), request).reason is Reason.NUMA


def test_two_bound_pods_with_init_containers_fill_two_numa_nodes():
    spec = {"initContainers": [guaranteed(1)], "containers": [guaranteed(26)], "nodeName": "a"}
    big = node(capacity={"cpu": 64, "memory": "64Gi"}), topology(*[{"cpu": (32, 32, 32)}] * 2)
    pods = [pod(name, annotations=BIND, **spec) for name in "pq"]
    assert free_cpus(node_state(*big, *pods)) == [6, 6]


PINNED = st.tuples(st.integers(1, 4), st.integers(1, 8), st.booleans())


@given(st.lists(st.lists(PINNED, max_size=3), min_size=2, max_size=2))
def test_each_numa_node_has_left_what_its_zone_says(pods_by_zone):
    cpus = [12 - sum(cpu for cpu, _, _ in pods) for pods in pods_by_zone]
    memory = [32 - sum(size for _, size, _ in pods) for pods in pods_by_zone]
    zones = [
        {"cpu": (12, 12, cpu), "memory": ("32Gi", "32Gi", f"{size}Gi")}
        for cpu, size in zip(cpus, memory, strict=True)
    ]
    listed = [(cpu, f"{size}Gi") for pods in pods_by_zone for cpu, size, shown in pods if shown]
    books = node_state(
        node(capacity={"cpu": 24, "memory": "64Gi"}), topology(*zones), *running(*listed)
    )
    assert (free_cpus(books), free_memory(books)) == (cpus, memory)
    assert books.amounts["memory"] == sum(memory) * GIB
