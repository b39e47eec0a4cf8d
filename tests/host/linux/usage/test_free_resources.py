"""Available memory, from made-up files of the kernel's and of ZFS's."""

import os

import pytest

from corelot.host.linux.cgroup.hierarchies import UNIFIED
from corelot.host.linux.usage import free_resources as room
from corelot.host.linux.usage.meters import cgroup_meter, tree_meter
from corelot.model.quantity import GIB, MIB
from tests.formats.topology.made_up import write_folder
from tests.support.needs import need

PAGE = os.sysconf("SC_PAGE_SIZE")


def meminfo(node, **mib):
    rows = [f"Node {node} {key}: {size * 1024} kB" for key, size in mib.items()]
    return "\n".join([*rows, f"Node {node} HugePages_Total: 0"])


@pytest.fixture
def files(tmp_path, monkeypatch):
    for name in "_NODES", "_MEMINFO", "_ZONEINFO", "_ARCSTATS":
        monkeypatch.setattr(room, name, str(tmp_path / name))
    monkeypatch.setattr(room, "_watermarks", room._watermarks.__wrapped__)
    written = {
        "_MEMINFO": "MemTotal: 16777216 kB\nMemFree: 204800 kB\nMemAvailable: 204800 kB",
        "_NODES/has_memory": "0-1",
        "_NODES/node0/meminfo": meminfo(0, MemTotal=8192, MemFree=100, Active=2092),
        "_NODES/node1/meminfo": meminfo(1, MemTotal=8192, MemFree=100, Active=3996),
        "_NODES/node1/hugepages/hugepages-1048576kB/nr_hugepages": 4,
    }
    write_folder(tmp_path, written)
    return tmp_path


def test_the_arc_above_its_minimum_is_available_on_the_node_that_has_it(files):
    assert room.FreeMemory(None).read() == (200 * MIB, 16 * GIB)
    stats = f"9 1 0x01 2 9 1 1\nname type data\nc_min 4 {GIB}\nsize 4 {5 * GIB}\nl2_size 4 {GIB}"
    write_folder(files, {"_ARCSTATS": stats})
    assert room.FreeMemory(None).read() == (200 * MIB + 4 * GIB, 16 * GIB)
    assert room.numa_memory() == {0: (100 * MIB + 4 * GIB, 8 * GIB), 1: (100 * MIB, 8 * GIB)}


def test_what_the_kernel_keeps_free_on_a_node_is_not_available(files):
    zone = "Node 1, zone {}\n  pages free 9\n  low 20\n  high 30\n  managed {}\n"
    zone += "  protection: (0, 0, {})\n  pagesets\n    cpu: 0\n      high:  378\n"
    write_folder(files, {"_ZONEINFO": zone.format("DMA", 50, 900) + zone.format("Normal", 999, 0)})
    assert [free for free, _ in room.numa_memory().values()] == [100 * MIB, 100 * MIB - 80 * PAGE]


@pytest.mark.parametrize(
    ("hierarchy", "stat", "unit"),
    [
        ("", "anon N0=1 N1=5\nfile N0=9 N1=9\nshmem N0=0 N1=2\nanon_thp N0=1 N1=1", 1),
        ("memory", "anon=1 N0=1 N1=0\nhierarchical_anon=8 N0=1 N1=7", PAGE),
    ],
)
def test_a_cgroup_tells_where_its_memory_is(tmp_path, hierarchy, stat, unit):
    write_folder(tmp_path, {"memory.numa_stat": stat})
    meter = cgroup_meter({"cpuset": str(tmp_path), hierarchy or UNIFIED: str(tmp_path)})
    assert meter.memory_by_node(0) == {0: unit, 1: 7 * unit}


def test_so_does_a_process_without_one():
    need(os.path.exists("/proc/self/numa_maps"), "needs a kernel with NUMA")
    meter = tree_meter(lambda: [os.getpid()])
    before = sum(meter.memory_by_node(0).values())
    held = b"x" * 64 * MIB
    assert sum(meter.memory_by_node(60).values()) - before == pytest.approx(len(held), rel=0.2)
