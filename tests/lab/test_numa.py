"""Where pages land."""

import subprocess
import sys
from pathlib import Path

from corelot.host.linux.usage.free_resources import numa_memory
from corelot.model.quantity import MIB
from tests.lab.kernel_view import cpus_of, pages_by_node, setting_of
from tests.lab.machine import NODES, RESERVED, in_guests
from tests.support.live import eventually, memory_policies, status_field

pytestmark = in_guests("cgroup2")

PAGES = 8
_MAP_HUGETLB = 0x40000


def touching(page_size, flags=0):
    """Return a command that maps and fills `PAGES` pages, then sleeps."""
    script = f"""
import mmap, time
pages = mmap.mmap(-1, {PAGES * page_size}, flags=mmap.MAP_SHARED | {flags})
pages[::{page_size}] = b"x" * {PAGES}
time.sleep(600)
"""
    return [sys.executable, "-I", "-S", "-c", script]


def touched(pid, mapping):
    return eventually(lambda: pages_by_node(pid, mapping), lambda n: sum(n.values()) == PAGES)


def test_bound_work_has_its_cpus_and_pages_on_one_node(corelot):
    bound = {"qos": "dedicated", "cpu": 4, "numa": "bind", "memory": "16Mi"}
    placed = corelot.submit({"name": "db", "replicas": 2, "command": touching(4096), **bound})[
        "placed"
    ]
    assert {entry["numa"] for entry in placed.values()} == {"0", "1"}
    for entry in placed.values():
        pid, node = entry["pid"], int(entry["numa"])
        assert cpus_of(pid) <= NODES[node]
        assert status_field(pid, "Mems_allowed_list") == entry["numa"]
        assert touched(pid, "/dev/zero") == {node: PAGES}


def test_bound_shared_work_gets_the_part_of_its_pool_on_its_node(corelot):
    pid = corelot.launch("web", cpu=1, numa="bind", memory="16Mi")
    node = int(setting_of(pid, "cpuset.mems.effective"))
    assert cpus_of(pid) == NODES[node] - RESERVED


def test_unbound_work_keeps_every_memory_node(corelot):
    pid = corelot.launch("db", qos="dedicated", cpu=2)
    assert status_field(pid, "Mems_allowed_list") == "0-1"


def test_work_follows_huge_pages_to_their_node(corelot, machine):
    page = 2 << 20
    request = {"qos": "dedicated", "cpu": 1, "numa": "bind", "hugepages": {"2Mi": PAGES * page}}
    command = touching(page, _MAP_HUGETLB)
    machine.add_huge_pages(node=1, count=PAGES)
    status = corelot.submit({"name": "db", "replicas": 2, "command": command, **request})
    pid = status["placed"]["db.0"]["pid"]
    assert cpus_of(pid) <= NODES[1]
    assert touched(pid, " huge ") == {1: PAGES}
    assert "hugepages" in status["unplaced"]["db.1"]["message"].replace(" ", "")

    machine.add_huge_pages(node=0, count=PAGES)
    assert touched(corelot.until("db.1", state="running")["pid"], " huge ") == {0: PAGES}


def test_an_exclusive_node_is_cleared_of_other_work(corelot):
    others = corelot.launch("web"), corelot.launch("batch", qos="reclaimed")
    pid = corelot.launch("db", qos="dedicated", cpu=5, numa="exclusive", memory="16Mi")
    assert (cpus_of(pid), status_field(pid, "Mems_allowed_list")) == (NODES[1], "1")
    assert [cpus_of(other) for other in others] == [NODES[0] - RESERVED] * 2


def holding(size):
    return [sys.executable, "-IS", "-c", f"import time; held = b'x' * {size}; time.sleep(600)"]


def test_bound_work_that_states_no_memory_outgrows_its_node_and_lives(corelot, machine):
    machine.fill_node(1)
    pid = corelot.launch("cache", numa_nodes="1", command=holding(160 * MIB))
    pages = eventually(
        lambda: pages_by_node(pid, " anon="), lambda on: sum(on.values()) >= 160 * MIB // 4096
    )
    assert pages[0] > pages.get(1, 0)
    assert (memory_policies(pid), cpus_of(pid)) == ({"prefer:1"}, NODES[1])
    assert (corelot.instance("cache.0")["numa"], corelot.instance("cache.0")["pid"]) == ("1", pid)


def test_a_short_node_evicts_only_the_batch_that_has_memory_there(corelot, machine):
    db = corelot.launch("db", numa_nodes="1", memory="16Mi")
    jobs = {"qos": "reclaimed", "command": holding(16 * MIB)}
    near, far = (corelot.launch(f"on{node}", numa_nodes=str(node), **jobs) for node in (1, 0))
    eventually(lambda: pages_by_node(near, " anon=").get(1, 0) >= 16 * MIB // 4096)
    machine.fill_node(1)
    filler = Path("/dev/shm/filler")
    machine.callback(filler.unlink, missing_ok=True)

    def fill_and_look():
        """Huge pages leave scraps, and the kernel frees cache. A writer on the node takes both."""
        if numa_memory()[1][0] > MIB and not (
            filler.exists() and filler.stat().st_size > 200 * MIB
        ):
            subprocess.run(f"taskset -c 6 head -c 4M /dev/zero >>{filler}", shell=True, check=True)
        return corelot.status()["unplaced"].get("on1.0")

    evicted = eventually(fill_and_look)
    assert "memory is short on NUMA node 1" in evicted["message"]
    assert [corelot.instance(name)["pid"] for name in ("db.0", "on0.0")] == [db, far]
