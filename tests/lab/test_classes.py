"""What each QoS class gets from the kernel."""

import os
import signal

import pytest

from corelot.model.cpuset import CpuSet
from tests.lab.driver import FAMILY
from tests.lab.kernel_view import cgroup_of, child_of, cpus_of, is_frozen, read, setting_of
from tests.lab.machine import NODES, RESERVED, in_guests
from tests.support.live import eventually, is_alive

pytestmark = in_guests("cgroup2", "cgroup1")

ELIGIBLE = (NODES[0] | NODES[1]) - RESERVED


def test_each_class_has_its_own_cpuset(corelot, guest):
    status = corelot.apply(
        {"name": "db", "qos": "dedicated", "cpu": 2},
        {"name": "web", "cpu": 1},
        {"name": "cache", "cpu": 2, "pool": "front"},
        {"name": "batch", "qos": "reclaimed"},
        {"name": "logger", "qos": "system"},
        agent={"ramp_up": 0},
    )
    assert (status["agent"]["enforcement"], status["agent"]["warnings"]) == (guest, [])
    pids = {name: entry["pid"] for name, entry in status["placed"].items()}

    def enforced(placed):  # Advice can resize a pool between two looks.
        return all(
            str(cpus_of(pid)) == placed[name]["cpus"] == setting_of(pid, "cpuset.cpus")
            for name, pid in pids.items()
        )

    placed = eventually(lambda: corelot.status()["placed"], enforced)
    cpus = {name: CpuSet.parse(entry["cpus"]) for name, entry in placed.items()}
    assert len(cpus["db.0"]) == len(cpus["cache.0"]) == 2
    assert cpus["db.0"].isdisjoint(cpus["cache.0"])
    assert cpus["web.0"] <= ELIGIBLE - cpus["db.0"] - cpus["cache.0"]
    assert cpus["batch.0"] == ELIGIBLE - cpus["db.0"]
    assert cpus["logger.0"] == cpus_of(status["agent"]["pid"]) == RESERVED


def test_a_pool_makes_way_with_all_its_processes_and_grows_back(corelot):
    child = child_of(corelot.launch("web", command=FAMILY))
    db = corelot.launch("db", qos="dedicated", cpu=4)
    late = corelot.launch("late")
    assert cpus_of(child) == cpus_of(late) == ELIGIBLE - cpus_of(db)
    corelot.stop("db")
    assert cpus_of(child) == cpus_of(late) == ELIGIBLE


def test_a_workload_cannot_widen_its_cpus(corelot):
    pid = corelot.launch("db", qos="dedicated", cpu=2)
    os.sched_setaffinity(pid, ELIGIBLE)
    assert cpus_of(pid) == corelot.cpus("db.0")


def test_weights_follow_requests(corelot, guest):
    file, one_cpu = ("cpu.weight", 100) if guest == "cgroup2" else ("cpu.shares", 1024)
    small, large = corelot.launch("small", cpu="500m"), corelot.launch("large", cpu=3)
    assert int(setting_of(small, file)) == one_cpu // 2
    assert int(setting_of(large, file)) == one_cpu * 3


def test_reclaimed_work_is_in_an_idle_group_beside_the_root(corelot):
    batch, web = corelot.launch("batch", qos="reclaimed"), corelot.launch("web")
    idle, root = cgroup_of(batch, "cpu").parent, cgroup_of(web, "cpu").parent
    assert idle == root.with_name(f"{root.name}.reclaim")
    assert [read(group / "cpu.idle") for group in (idle, root)] == ["1", "0"]
    assert os.sched_getscheduler(batch) == os.SCHED_IDLE


def test_a_cpu_limit_throttles_until_it_is_lifted(corelot):
    spin = ["sh", "-c", "while :; do :; done"]
    pid = corelot.launch("web", command=spin, limits={"cpu": "50m"})
    assert _quota(cgroup_of(pid, "cpu")) == 5000
    eventually(lambda: setting_of(pid, "cpu.stat"), lambda stat: "nr_throttled 0" not in stat)
    assert corelot.launch("web", command=spin) == pid
    assert _quota(cgroup_of(pid, "cpu")) is None


def test_no_quota_is_on_or_above_dedicated_work(corelot):
    corelot.launch("web", limits={"cpu": 1})
    leaf = cgroup_of(corelot.launch("db", qos="dedicated", cpu=1, limits={"cpu": 1}), "cpu")
    assert [_quota(leaf), _quota(leaf.parent)] == [None, None]


def test_a_memory_limit_kills_what_exceeds_it(corelot):
    hog = ["dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1"]
    corelot.submit(
        {"name": "over", "type": "task", "command": hog, "limits": {"memory": "16Mi"}},
        {"name": "under", "type": "task", "command": hog, "limits": {"memory": "128Mi"}},
    )
    corelot.until("over.0", state="failed", exit_status=128 + signal.SIGKILL)
    corelot.until("under.0", state="succeeded")


@pytest.fixture
def squeezed_out(corelot):
    """The pid of reclaimed work for which no CPU is left."""
    pid = corelot.launch("batch", qos="reclaimed", command=FAMILY)
    child_of(pid)
    corelot.launch("db", qos="dedicated", cpu=len(ELIGIBLE))
    corelot.until("batch.0", state="paused")
    eventually(lambda: is_frozen(pid))
    return pid


def test_reclaimed_work_without_cpus_is_frozen_and_later_resumed(corelot, squeezed_out):
    assert CpuSet.parse(setting_of(squeezed_out, "cpuset.cpus"))
    db = corelot.launch("db", qos="dedicated", cpu=len(ELIGIBLE) - 2)
    corelot.until("batch.0", state="running", pid=squeezed_out)
    assert not is_frozen(squeezed_out)
    assert cpus_of(child_of(squeezed_out)) == ELIGIBLE - cpus_of(db)


def test_frozen_work_can_be_stopped(corelot, squeezed_out):
    child, leaf = child_of(squeezed_out), cgroup_of(squeezed_out)
    corelot.stop("batch")
    assert not any([is_alive(squeezed_out), is_alive(child), leaf.exists()])


def test_run_from_under_taskset_gets_all_its_cpus(corelot, monkeypatch):
    monkeypatch.setattr(corelot, "prefix", ["taskset", "--cpu-list", "2"])
    show = "echo $CORELOT_CPUS; grep Cpus_allowed_list /proc/self/status; exit 7"
    done = corelot("run", "--qos", "dedicated", "--cpu", 6, "--", "sh", "-c", show, status=7)
    assert done.stdout.split() == ["6-11", "Cpus_allowed_list:", "6-11"]


def _quota(cgroup):
    unified = (cgroup / "cpu.max").exists()
    quota = read(cgroup / ("cpu.max" if unified else "cpu.cfs_quota_us")).split()[0]
    return None if quota in ("max", "-1") else int(quota)


def test_services_keep_their_memory_and_batch_comes_last(corelot, guest):
    web = corelot.launch("web", memory="64Mi")
    batch = corelot.launch("batch", qos="reclaimed", memory="32Mi")
    if guest == "cgroup1":
        assert setting_of(batch, "blkio.throttle.write_bps_device") == ""
        assert cgroup_of(batch, "blkio").name == "batch.0"
        return
    leaf, idle = cgroup_of(web, "memory"), cgroup_of(batch, "memory").parent
    eventually(lambda: read(leaf.parent / "memory.low"), str(64 << 20).__eq__)
    assert [setting_of(pid, "memory.low") for pid in (web, batch)] == [str(64 << 20), "0"]
    eventually(lambda: read(idle / "memory.high"), str.isdigit)
    assert (read(idle / "io.weight"), setting_of(batch, "io.max")) == ("default 1", "")
    corelot.stop("web")
    eventually(
        lambda: read(idle / "memory.high") == "max" and read(leaf.parent / "memory.low") == "0"
    )
