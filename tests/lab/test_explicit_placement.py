"""Isolated CPUs, devices and memory policies, on a tuned server."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from corelot.formats.topology.hwloc import read_hwloc
from corelot.formats.topology.load import read_machine
from corelot.formats.topology.sysfs.snapshot import save_snapshot
from corelot.formats.topology.sysfs.topology import read_live
from corelot.host.linux.doctor import diagnose
from corelot.model.cpuset import CpuSet
from corelot.model.topology import Device, DeviceKind
from tests.lab.kernel_view import cpus_of, pages_by_node, read
from tests.lab.machine import ISOLATED, NODES, RESERVED, in_guests
from tests.support.live import eventually, memory_policies, status_field
from tests.support.needs import REPOSITORY, need

pytestmark = in_guests("systemd")

CARD = Device(DeviceKind.NETWORK, "0000:81:00.0", ("eth1",), 1)
MIB = 1 << 20
STAND_IN = f"""#!{sys.executable} -IS
import mmap, time
pages = mmap.mmap(-1, {2 * MIB}, flags=mmap.MAP_SHARED | 0x40000)  # MAP_HUGETLB
pages[0] = 1
time.sleep(600)
"""


def test_sysfs_hwloc_and_a_snapshot_agree_on_the_cards(machine, tmp_path):
    need(shutil.which("lstopo-no-graphics"), "needs lstopo-no-graphics")
    save_snapshot(Path("/"), tmp_path / "saved")
    exported = subprocess.check_output(["lstopo-no-graphics", "--of", "xml"], text=True)
    for found in (read_live(), read_machine(str(tmp_path / "saved")), read_hwloc(exported, "xml")):
        unknown, card = found.listed_devices
        assert (unknown.names, unknown.numa_node, card) == (("eth0",), None, CARD)


def test_isolated_work_gets_those_cpus_and_nobody_else_does(corelot, machine):
    others = corelot.launch("web"), corelot.launch("batch", qos="reclaimed")
    pid = corelot.launch("fast", qos="dedicated", cpu=2, isolated=True)
    assert cpus_of(pid) == CpuSet.parse("12-13")
    assert cpus_of(corelot.launch("db", qos="dedicated", cpu=7)).isdisjoint(ISOLATED)
    for other in (*others, corelot.status()["agent"]["pid"]):
        assert cpus_of(other).isdisjoint(ISOLATED)

    [finding] = (each for each in diagnose(read_live(), "none") if each.name == "isolated CPUs")
    assert (finding.ok, finding.found.split()[0]) == (True, str(ISOLATED))

    machine.unplug([13])
    eventually(lambda: cpus_of(pid) == CpuSet.parse("12,14"))


def test_near_follows_a_card_through_a_change_of_its_name(corelot, machine):
    assert cpus_of(corelot.launch("plain", qos="dedicated", cpu=2, numa="bind")) <= NODES[0]
    pid = corelot.launch("near", qos="dedicated", cpu=2, near="eth1", memory="16Mi")
    assert cpus_of(pid) <= NODES[1]
    assert status_field(pid, "Mems_allowed_list") == "1"
    assert set(eventually(lambda: pages_by_node(pid, " stack "))) == {1}

    vague = corelot.submit({"name": "vague", "near": "eth0"})["placed"]["vague.0"]
    assert "the NUMA node of eth0 is not known" in vague["warning"]
    assert status_field(vague["pid"], "Mems_allowed_list") == "0-1"

    assert (
        corelot.submit({"name": "late", "near": "wan"})["unplaced"]["late.0"]["reason"] == "device"
    )
    machine.rename_interface("eth1", "wan")
    assert cpus_of(corelot.until("late.0", state="running")["pid"]) <= NODES[1]
    assert corelot.instance("near.0")["pid"] == pid


@pytest.mark.parametrize("cgroup_root", [None, "none"], ids=["cgroups", "affinity"])
def test_numa_maps_shows_each_memory_policy(fresh, cgroup_root):
    fresh.start_agent(cgroup_root=cgroup_root)
    cases = {
        "default": {},
        "bind:1": {"numa_nodes": "1", "memory": "16Mi"},
        "bind:0": {"numa_nodes": "0", "memory_policy": "bind"},
        "prefer:1": {"numa_nodes": "1"},
        "prefer:0": {"numa_nodes": "0", "memory_policy": "preferred"},
        "prefer (many):0-1": {"numa_nodes": "0-1", "memory_policy": "preferred"},
        "interleave:0-1": {"memory_policy": "interleave"},
    }
    placed = fresh.submit(*({"name": f"w{n}", **keys} for n, keys in enumerate(cases.values())))
    pids = {shown: placed["placed"][f"w{n}.0"]["pid"] for n, shown in enumerate(cases)}
    assert {shown: memory_policies(pid) for shown, pid in pids.items()} == {s: {s} for s in cases}
    assert cpus_of(pids["prefer:1"]) == NODES[1]
    assert status_field(pids["prefer:1"], "Mems_allowed_list") == "0-1"


def test_preferred_memory_spills_when_its_node_is_full(corelot, machine):
    machine.fill_node(1)
    script = f"import time; held = b'x' * {64 * MIB}; time.sleep(600)"
    command = [sys.executable, "-IS", "-c", script]
    pid = corelot.launch("cache", near="eth1", memory_policy="preferred", command=command)
    pages = eventually(
        lambda: pages_by_node(pid, " anon="), lambda on: sum(on.values()) >= 64 * MIB // 4096
    )
    assert pages[0] > pages.get(1, 0)
    assert cpus_of(pid) == NODES[1]


def test_the_packet_forwarder_example(fresh, machine, load_driver):
    program = Path("/usr/bin/dpdk-testpmd")
    machine.callback(program.unlink)
    program.write_text(STAND_IN)
    program.chmod(0o755)
    load_driver()
    machine.add_huge_pages(node=1, count=64)
    fresh.start_agent()
    example = yaml.safe_load((REPOSITORY / "examples/packet-forwarder.yaml").read_text())
    placed = fresh.send(**example)["placed"]

    pid = placed["forwarder.0"]["pid"]
    assert cpus_of(pid) == ISOLATED
    assert eventually(lambda: pages_by_node(pid, " huge ")) == {1: 1}
    assert f"-l\0{ISOLATED}\0" in Path(f"/proc/{pid}/cmdline").read_text()
    assert cpus_of(placed["exporter.0"]["pid"]) == (NODES[0] | NODES[1]) - RESERVED

    def limits(cpu):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/cpufreq")
        return tuple(int(read(folder / f"scaling_{end}_freq")) // 1000 for end in ("min", "max"))

    eventually(lambda: set(map(limits, ISOLATED)) == {(2400, 2400)})
    assert limits(11) == (800, 3000)
    fresh.take_down()
    eventually(lambda: set(map(limits, ISOLATED)) == {(800, 3000)})
