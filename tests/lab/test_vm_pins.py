"""QEMU inside the guest, which has siblings and NUMA nodes, and whose cpusets undo pins."""

from corelot.model.cpuset import CpuSet
from tests.lab.kernel_view import pages_by_node
from tests.lab.machine import NODES, in_guests
from tests.support.live import eventually, status_field
from tests.support.qemu import thread_cpus, vm

pytestmark = in_guests("cgroup2")

PAUSED = "-S"  # A guest within a guest would take the CPU that the tests need.


def share(corelot):
    [node] = corelot.status()["nodes"].values()
    return node["pools"]["share"]


def test_siblings_memory_and_pins_that_outlast_changes_around_them(corelot, machine):
    keys = {"cpu": 4, "numa": "bind", "memory": "64Mi", "start_timeout": "3m"}
    corelot.submit(vm(PAUSED, "-mem-prealloc", smp="4,cores=2,threads=2", **keys))
    entry = corelot.until("vm.0", state="running")
    pid, node = entry["pid"], int(entry["numa"])
    vcpus, others = thread_cpus(pid)
    assert CpuSet.parse(",".join(vcpus)) == CpuSet.parse(entry["cpus"]) <= NODES[node]
    assert [int(cpu) // 2 for cpu in vcpus[::2]] == [int(cpu) // 2 for cpu in vcpus[1::2]]
    assert others == {share(corelot)}
    assert status_field(pid, "Mems_allowed_list") == entry["numa"]
    assert pages_by_node(pid, " anon=8192 ") == {node: 8192}  # The guest's 32 MiB.

    corelot.launch("db", qos="dedicated", cpu=2)
    corelot.launch("web", pool="web", cpu=1)
    assert others != {share(corelot)}
    assert thread_cpus(pid) == (vcpus, {share(corelot)})

    machine.unplug([int(vcpus[3])])
    eventually(
        lambda: (corelot.instance("vm.0"), thread_cpus(pid)[0]),
        lambda seen: vcpus[3] not in seen[1] and [v["cpus"] for v in seen[0]["vcpus"]] == seen[1],
    )


def test_vcpus_that_share_a_thread_are_refused(corelot):
    corelot.submit(vm(smp="2", accel="tcg,thread=single", cpu=2, start_timeout="3m"))
    assert "QEMU runs 2 vCPUs on 1 thread" in corelot.until("vm.0", state="failed")["message"]
    assert share(corelot) == "2-11"
