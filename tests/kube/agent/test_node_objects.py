"""What a node publishes, read back as the scheduler reads it."""

import pytest
from msgspec import json
from msgspec.structs import replace

from corelot.agent.state import transitions
from corelot.allocate.allocatable import Allocatable
from corelot.formats.kubernetes.nodes.nrt import read_zones
from corelot.formats.kubernetes.nodes.synthetic_topology import zoned_machine
from corelot.formats.kubernetes.tsc_labels import RATE, tsc_in
from corelot.kube.agent.node_controller import within_allocatable
from corelot.kube.agent.node_objects import node_patch, topology_object
from corelot.kube.client.api import decode
from corelot.model.node import AgentSettings, NodeConfig
from corelot.model.quantity import GIB, MIB
from corelot.model.tsc import Tsc
from tests.support.kube_node import Machine
from tests.support.machines import cpus, even
from tests.support.pods import container, pod

TOPOLOGY = even(memory=8 * GIB, hugepages={2 * MIB: GIB})
HOST = Tsc(2_400_000_000, scalable=True)


@pytest.mark.parametrize(
    "allocatable", [{"cpu": 16_000, "memory": 16 * GIB}, {"cpu": 12_500, "memory": 13 * GIB + 1}]
)
def test_the_scheduler_sees_what_the_node_state_can_give(allocatable):
    machine = Machine(TOPOLOGY)
    node_config = within_allocatable(
        machine.state, NodeConfig(reserved_cpus=cpus("0,8")), allocatable
    )
    machine.state = transitions.with_topology(
        machine.state, TOPOLOGY, AgentSettings(node_config=node_config)
    )
    state = machine.bind(pod("p", container("app", 3), numa="bind"), {1: 3000}).state
    zones = read_zones(decode(json.encode(topology_object(state, "enforcing", 1500, "", {}))))
    assert (zones.agent, zones.headroom) == (True, 1500)
    assert zones.in_use == {0: {}, 1: {"cpu": 3000, "memory": 32 * MIB}}
    ours, seen = (
        state.node_state.allocatable,
        Allocatable.of(*zoned_machine(zones.zones, tuple(allocatable.items()))),
    )
    assert seen.node_config.reserved_millicores == ours.node_config.reserved_millicores
    assert set(seen.topology.cores) == set(TOPOLOGY.cores)
    for node, cell in ours.numa.items():
        assert (seen.numa[node].cpus, seen.numa[node].amounts) == (
            cell.cpus,
            cell.amounts,
        )


def patched(node, tsc):
    for key, changes in node_patch(node, None, tsc).get("metadata", {}).items():
        if key != "resourceVersion":
            merged = node["metadata"].get(key, {}) | changes
            node["metadata"][key] = {name: value for name, value in merged.items() if value}
    return tsc_in(node["metadata"].get("labels", {}))


def test_tsc_labels_follow_the_host_until_another_writes_them():
    node, slower = {"metadata": {"resourceVersion": "1"}}, replace(HOST, hz=HOST.hz - 1000)
    assert [patched(node, each) for each in (HOST, slower, None, HOST)] == [
        HOST,
        slower,
        None,
        HOST,
    ]
    assert not node_patch(node, None, HOST)
    node["metadata"]["labels"][RATE] = "2000000000"
    assert {patched(node, each).hz for each in (HOST, None)} == {2_000_000_000}


def test_power_resources_are_added_and_removed_and_others_left_alone():
    has = {"cpu": "8", "power.intel.com/old": "4", "power.intel.com/eco": "8"}
    node = {"metadata": {}, "status": {"capacity": has, "allocatable": has}}
    wanted = {"power.intel.com/eco": 8, "power.intel.com/fast": 3}
    changes = {"power.intel.com/old": None, "power.intel.com/fast": "3"}
    assert node_patch(node, wanted, None) == {
        "status": {"capacity": changes, "allocatable": changes}
    }
    assert not node_patch(node, None, None)
