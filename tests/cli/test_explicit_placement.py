"""`near`, `numa_nodes`, `cpus`, `isolated` and `memory_policy`, from a file to a plan."""

import shutil

import pytest

from tests.formats.topology.made_up import CPU, NODE, pci, sysfs, write_folder
from tests.support.needs import REPOSITORY

PLAIN = {"name": "plain", "machine": "cores=8", "reserved_cpus": ""}
FAST = {"name": "fast", "qos": "dedicated", "cpu": 2, "isolated": True}
strategies = pytest.mark.parametrize(
    "strategy", [{"auction": {"strategy": name}} for name in ("spread", "pack")], ids=str
)


def server(folder, name, *, isolated="", card_on=1, **keys):
    """Nodes 0 and 1 have the CPUs 0-1,4-5 and 2-3,6-7."""
    files = sysfs() | pci("0000:81:00.0", "0x020000", card_on, "net/eth1")
    files[f"{CPU}/isolated"] = isolated
    files[f"{NODE}/node1/hugepages/hugepages-2048kB/nr_hugepages"] = 64
    for cpu in range(8):
        clock = f"{CPU}/cpu{cpu}/cpufreq"
        files |= {f"{clock}/cpuinfo_min_freq": 800_000, f"{clock}/cpuinfo_max_freq": 3_000_000}
        files[f"{clock}/scaling_available_governors"] = "performance powersave"
    write_folder(folder / name, files)
    return {"name": name, "machine": name, "reserved_cpus": "", **keys}


def where(document, name):
    return tuple(document["placed"][name][key] for key in ("node", "cpus", "numa"))


def test_the_packet_forwarder_example(plan, tmp_path):
    nodes = [PLAIN, server(tmp_path, "edge", isolated="2-3,6-7")]
    found = plan({"nodes": nodes}, REPOSITORY / "examples/packet-forwarder.yaml")
    assert where(found, "forwarder.0") == ("edge", "2-3,6-7", "1")
    edge = found["nodes"]["edge"]
    assert edge["power"] == {"steady": {"cpus": "2-3,6-7", "min_mhz": 2400, "max_mhz": 2400}}
    assert edge["pools"]["share"] == edge["pools"]["reclaim"] == "0-1,4-5"


@strategies
def test_each_node_is_judged_by_its_own_card_and_isolated_cpus(plan, tmp_path, strategy):
    nodes = [
        PLAIN,
        server(tmp_path, "far", isolated="1,5"),
        server(tmp_path, "left", isolated="1,5", card_on=0),
        server(tmp_path, "right", isolated="3,7"),
    ]
    workloads = [{**FAST, "near": "81:00.0", "replicas": 3}, {"name": "typo", "near": "eht1"}]
    workloads[1]["selector"] = {"kubernetes.io/hostname": "far"}
    found = plan({"nodes": nodes, "workloads": workloads}, strategy, status=1)
    assert {where(found, f"fast.{n}") for n in (0, 1)} == {
        ("left", "1,5", "0"),
        ("right", "3,7", "1"),
    }
    assert "(3 short of cpu, 1 no NUMA fit)" in found["unplaced"]["fast.2"]["message"]
    assert found["unplaced"]["typo.0"]["reason"] == "device"


@strategies
def test_named_cpus_are_served_before_work_that_could_go_anywhere(plan, strategy):
    big = {"name": "big", "qos": "dedicated", "cpu": 6, "memory": "1Gi", "replicas": 2}
    workloads = [big, {"name": "exact", "cpus": "0-1", "replicas": 2}]
    found = plan({"nodes": [{**PLAIN, "count": 2}], "workloads": workloads}, strategy)
    assert {found["placed"][f"exact.{n}"]["cpus"] for n in (0, 1)} == {"0-1"}


def test_a_full_node_is_a_nearer_miss_than_one_without_the_card(plan, tmp_path):
    nodes = [server(tmp_path, "without"), server(tmp_path, "with")]
    shutil.rmtree(tmp_path / "without/sys/bus/pci/devices/0000:81:00.0/net")
    found = plan({"nodes": nodes, "workloads": [{**FAST, "near": "eth1"}]}, status=1)
    assert found["unplaced"]["fast.0"]["reason"] == "cpu"
    assert "1 without its device" in found["unplaced"]["fast.0"]["message"]


def test_an_unknown_node_is_warned_of(cli, tmp_path):
    nodes, web = [server(tmp_path, "vm", card_on=-1)], {"name": "web", "near": "eth1"}
    printed = cli("plan", {"nodes": nodes, "workloads": [web]}, "--json")
    assert "web.0: `near` has no effect, since the NUMA node of eth1 is not known" in printed.err


def test_a_drain_moves_work_by_its_keys_and_not_by_its_old_pins(plan, tmp_path):
    running = [{"instance": "fast.0", "cpus": "1,5"}, {"instance": "exact.0", "cpus": "2"}]
    nodes = [
        server(tmp_path, "a", isolated="1,5", running=running),
        server(tmp_path, "b", isolated="3,7"),
    ]
    files = {"nodes": nodes, "workloads": [FAST, {"name": "exact", "cpus": "0,4"}]}
    before, after = plan(files), plan(files, "--drain", "a")
    assert [where(before, n)[:2] for n in ("fast.0", "exact.0")] == [("a", "1,5"), ("a", "2")]
    assert "message" not in before["placed"]["fast.0"]
    assert [where(after, n)[:2] for n in ("fast.0", "exact.0")] == [("b", "3,7"), ("b", "0,4")]


def test_running_on_isolated_cpus_has_to_be_said(cli, tmp_path):
    node = server(tmp_path, "a", isolated="1", running=[{"instance": "x.0", "cpus": "1"}])
    assert "add `isolated: true`" in cli("plan", {"nodes": [node]}, status=2).err


def test_the_memory_policy_is_in_the_document_and_in_libvirts_xml(plan, tmp_path):
    vm = {"name": "vm", "type": "vm", "cpu": 1, "numa_nodes": 1, "memory_policy": "preferred"}
    found = plan({"nodes": [server(tmp_path, "a")], "workloads": [vm]}, "--libvirt", "vm")
    wanted = {"numa": "0-1", "preferred_numa": "1", "memory_policy": "preferred"}
    assert wanted.items() <= found["placed"]["vm.0"].items()
    assert '<memory mode="preferred" nodeset="1"' in found["libvirt"]["xml"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cpus": "1-2", "cpu": 3}, "cpus: this names 2 CPUs, and cpu is 3"),
        ({"cpus": "1", "qos": "shared"}, "cpus: this needs exclusive CPUs"),
        ({"cpus": "1", "selection": "cache"}, "selection: cpus leaves nothing to select"),
        ({"cpus": "1", "numa": "exclusive"}, "cpus: `numa: exclusive` takes"),
        ({"cpus": ""}, "cpus: the list is empty"),
        ({"isolated": True}, "isolated: this needs exclusive CPUs"),
        ({**FAST, "lend": True}, "lend: isolated CPUs join no pool"),
        ({"near": "eth0", "numa_nodes": 0}, "near: numa_nodes names the nodes already"),
        ({"near": "eth0", "numa": "any"}, "near: work with `numa: any` is bound to no node"),
        ({"near": "3b:00"}, "near: '3b:00' is no device"),
        ({"numa_nodes": 0, "qos": "system"}, "numa_nodes: system work runs wherever"),
        ({"memory_policy": "preferred", "numa": "any"}, "memory_policy: work with `numa: any`"),
        ({"memory_policy": "interleaved"}, "did you mean 'interleave'?"),
    ],
)
def test_contradictions_are_bad_input(cli, keys, message):
    assert message in cli("plan", {"workloads": [{"name": "w", **keys}]}, status=2).err
