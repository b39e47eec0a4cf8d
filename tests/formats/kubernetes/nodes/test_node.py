import pytest

from corelot.formats.topology.load import read_machine
from corelot.model.node import Node
from corelot.model.node_constraints import OperatingSystem
from corelot.model.quantity import GIB, MILLI
from tests.formats.kubernetes.made_up import node, node_state, read, refusal, topology


def millicores_left(books):
    return len(books.unallocated) * MILLI - books.demand.millicores


@pytest.mark.parametrize(
    ("allocatable", "millicores", "reserved"),
    [("16", 16000, ""), ("15890m", 15890, ""), ("13500m", 13500, "0-1"), ("20", 20000, "")],
)
def test_exactly_the_allocatable_cpu_is_on_offer(allocatable, millicores, reserved):
    books = node_state(node(allocatable={"cpu": allocatable}))
    assert (millicores_left(books), str(books.allocatable.reserved)) == (millicores, reserved)


@pytest.mark.parametrize("zones", [[], [topology({"cpu": (8, 8, 8)}, {"cpu": (8, 8, 8)})]])
def test_exactly_the_allocatable_amounts_are_on_offer(zones):
    allocatable = {"cpu": "14500m", "memory": "50Gi", "hugepages-1Gi": "3Gi", "pods": 30}
    allocatable |= {"ephemeral-storage": "9Gi", "nvidia.com/gpu": 2}
    books = node_state(node(allocatable=allocatable), *zones)
    assert millicores_left(books) == 14500
    assert books.amounts == {
        "memory": 50 * GIB,
        "hugepages-1Gi": 3 * GIB,
        "slots": 30,
        "disk": 9 * GIB,
        "nvidia.com/gpu": 2,
    }


def test_zones_give_the_numa_nodes():
    zones = topology(
        {"cpu": (4, 3, 3), "memory": ("16Gi", "10Gi", "10Gi"), "hugepages-1Gi": ("4Gi",) * 3},
        {"cpu": (12, 12, 12), "memory": ("48Gi",) * 3},
    )
    zones["zones"][0]["costs"] = [{"name": "node-1", "value": 32}, {"name": "other", "value": 1}]
    zones["zones"] = [{"name": "socket-0", "type": "Socket"}, *reversed(zones["zones"])]
    cells = node_state(node(), zones).allocatable.numa
    assert {n: (str(cell.cpus), cell.amounts) for n, cell in cells.items()} == {
        0: ("1-3", {"memory": 10 * GIB, "hugepages-1Gi": 4 * GIB}),
        1: ("4-15", {"memory": 48 * GIB}),
    }
    assert cells[0].numa_node.distance_to(1) == 32


def test_zone_and_system_come_from_labels():
    labels = {"failure-domain.beta.kubernetes.io/zone": "z", "kubernetes.io/os": "windows"}
    attributes = read(node(labels=labels)).nodes[0].attributes
    assert (attributes.zone, attributes.os, attributes.labels) == (
        "z",
        OperatingSystem.WINDOWS,
        labels,
    )


@pytest.mark.parametrize(
    ("objects", "warning"),
    [
        ([topology({"cpu": (8, 8, 8)})], "no Node has its name"),
        ([node(), topology()], "no zone of type Node has CPUs"),
        (
            [node(), topology({"cpu": (8, 8, 8)}, topologyPolicies=["SingleNUMANodePodLevel"])],
            "refuse unaligned pods",
        ),
        ([node(capacity={"cpu": "10k"})], "only 8192 CPUs"),
        ([node() | {"metadata": {"name": "a", "uid": "1"}, "status": {}}], "no CPUs yet"),
    ],
)
def test_what_is_left_out_is_noted(objects, warning):
    [note] = read(*objects).notes
    assert warning in note


def test_a_written_node_must_say_what_it_has():
    assert "status: say what it has" in refusal(node() | {"status": None})


def test_a_node_may_not_be_in_our_files_too():
    ours = Node(name="a", topology=read_machine("cores=2"))
    assert "'a' is also given under `nodes`" in refusal(node(), other_nodes=[ours])
