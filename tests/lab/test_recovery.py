"""Someone changes what the agent set, kills it, or restarts the machine."""

import asyncio
import os
import signal
import subprocess

import pytest
from msgspec.structs import replace

from corelot.host.enforcer import ResourceSpec
from corelot.host.linux import choose_enforcer, procfs
from corelot.host.linux.cgroup import enforcer as cgroup_enforcer
from corelot.model.cpuset import CpuSet
from corelot.model.workload import Limits
from tests.lab.driver import FAMILY
from tests.lab.kernel_view import cgroup_of, cgroup_tree, child_of, cpus_of, is_frozen, setting_of
from tests.lab.machine import NODES, in_guests
from tests.support.live import eventually, is_alive

pytestmark = in_guests("cgroup2", "cgroup1")

_DRIFT = {
    "cgroup2": {"cpu.weight": "7", "cpu.max": "5000 100000", "memory.max": "1G"},
    "cgroup1": {"cpu.shares": "7", "cpu.cfs_quota_us": "5000", "memory.limit_in_bytes": "1G"},
}


def test_drift_is_repaired(fresh, guest):
    fresh.start_agent()
    pid = fresh.launch("db", qos="dedicated", cpu=5, numa="bind")
    drift = {"cpuset.cpus": "0-3", "cpuset.mems": "0", **_DRIFT[guest]}
    drift |= {"cgroup.freeze": "1"} if guest == "cgroup2" else {"freezer.state": "FROZEN"}
    before = {file: setting_of(pid, file) for file in drift}
    for file, value in drift.items():
        (cgroup_of(pid, file.partition(".")[0]) / file).write_text(value)
    eventually(lambda: {file: setting_of(pid, file) for file in drift}, before.__eq__)

    leaf = cgroup_of(pid)
    (leaf.parent.parent / "cgroup.procs").write_text(str(pid))
    eventually(lambda: cgroup_of(pid), leaf.__eq__)
    assert cpus_of(pid) == fresh.cpus("db.0")


def decided(corelot):
    measured = dict.fromkeys(("usage", "actual_cpus", "remote_memory"))
    return {name: entry | measured for name, entry in corelot.status()["placed"].items()}


def test_a_new_agent_adopts_everything_and_down_leaves_nothing(fresh):
    found = cgroup_tree()
    fresh.start_agent()
    batch = fresh.launch("batch", qos="reclaimed", command=FAMILY)
    child = child_of(batch)
    db = fresh.launch("db", qos="dedicated", cpu=10)
    eventually(lambda: is_frozen(batch))
    placed, tree = decided(fresh), cgroup_tree()

    fresh.kill_agent()
    agent = fresh.start_agent()
    assert (decided(fresh), cgroup_tree()) == (placed, tree)
    assert cgroup_of(agent["pid"]).parent == cgroup_of(db).parent
    assert is_frozen(batch)
    fresh.stop("db")
    assert not is_frozen(batch)

    fresh("down")
    assert not any(map(is_alive, (batch, child, db, agent["pid"])))
    assert cgroup_tree() == found


def test_after_a_reboot_with_smt_off_what_fits_starts_and_the_rest_waits(fresh, machine):
    """The CPUs really go. For the reboot, every process is killed and the boot id changed."""
    fresh.start_agent(reserved_cpus="0-1")
    sizes = {"db": {"cpu": 2, "whole_cores": True}, "wide": {"cpu": 6, "numa": "bind"}}
    pids = [fresh.launch(name, qos="dedicated", **keys) for name, keys in sizes.items()]
    pids.append(fresh.launch("web"))
    fresh.kill_agent()
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    machine.change_boot_id(fresh.folder)
    machine.switch_smt_off()

    fresh.restart_agent()
    db, web = (cpus_of(fresh.until(name, state="running")["pid"]) for name in ("db.0", "web.0"))
    assert (len(db), db | web, db & web) == (2, CpuSet.parse("2,4,6,8,10"), CpuSet())
    eventually(lambda: fresh.status()["unplaced"]["wide.0"]["reason"] != "queued")


NAME = "corelot-0123456789"


def open_enforcer(stored=None):
    """Return it with the root that it stored. It does not move this process."""
    roots = [stored]
    enforcer = choose_enforcer.open_enforcer(
        NAME, stored=stored, setting=None, ours={os.getpid()}, remember=roots.append
    )
    return enforcer, roots[-1]


def start_in(machine, enforcer, name, script, **keys):
    command = ["sh", "-c", f"read go; {script}"]
    process = machine.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
    machine.callback(enforcer.kill, name)
    identity = procfs.identify(process.pid)
    wanted = ResourceSpec(process=identity, cpus=NODES[1], numa_nodes=CpuSet.parse("0-1"), **keys)
    asyncio.run(enforcer.enter(name, wanted))
    process.stdin.close()
    return process, wanted


def test_with_no_state_what_runs_is_known_by_its_cgroup(machine, guest):
    if guest == "cgroup2":
        machine.hand_down()
    found = cgroup_tree()
    first, root = open_enforcer()
    _, web = start_in(machine, first, "web.0", "sleep 600 & wait")
    job, batch = start_in(machine, first, "batch.0", "sleep 600 & wait", idle=True)
    hog = "exec dd if=/dev/zero of=/dev/null bs=64M count=1"
    over, _ = start_in(machine, first, "over.0", hog, limits=Limits(memory=16 << 20))
    swap = "memory.swap.max" if guest == "cgroup2" else "memory.memsw.limit_in_bytes"
    leaf = cgroup_of(web.process.pid, "memory").with_name("over.0")
    assert int((leaf / swap).read_text()) == (0 if guest == "cgroup2" else 16 << 20)
    assert (over.wait(), first.oom_kills("over.0"), first.oom_kills("web.0")) == (-9, 1, 0)
    child, paused = child_of(job.pid), replace(batch, paused=True)
    first.converge({"batch.0": paused})
    eventually(lambda: is_frozen(job.pid))

    assert choose_enforcer.has_cgroups(NAME)
    second, again = open_enforcer()
    assert (again.folders, again.idle) == (root.folders, root.idle)
    assert second.unknown() == {"web.0": web.process, "batch.0": batch.process}
    assert [cgroup_enforcer.is_paused(again, name) for name in ("batch.0", "web.0")] == [
        True,
        False,
    ]
    with pytest.raises(OSError, match=r"processes of batch\.0, web\.0 still run"):
        second.close()

    second.adopt("batch.0", replace(batch, idle=False))  # Nothing says any more that it is batch.
    assert (list(second.unknown()), second.members("batch.0")) == (["web.0"], [job.pid, child])
    job.kill()
    second.converge({"batch.0": paused})
    assert (job.wait(), is_frozen(child)) == (-9, True)

    second.adopt("web.0", web)
    for name in ("web.0", "batch.0"):
        second.kill(name)
        eventually(lambda name=name: not second.members(name))
        second.release(name)
    second.close()
    assert (cgroup_tree(), choose_enforcer.has_cgroups(NAME)) == (found, False)


def test_reclaimed_work_inside_a_stored_root_moves_to_the_idle_group(machine):
    found = cgroup_tree()
    first, root = open_enforcer()
    job, batch = start_in(machine, first, "batch.0", "sleep 600 & wait", idle=True)
    pids, leaf = (job.pid, child_of(job.pid)), cgroup_of(job.pid, "cpu")
    inside = leaf.parent.with_name(NAME) / "reclaim/batch.0"
    inside.mkdir(parents=True)
    if root.unified:
        files = {"../cgroup.subtree_control": "+cpuset", "cpuset.cpus": str(NODES[1])}
        for file, value in files.items():
            (inside / file).write_text(value)
    for pid in pids:
        (inside / "cgroup.procs").write_text(str(pid))
    leaf.rmdir()
    leaf.parent.rmdir()
    os.sched_setaffinity(job.pid, {7})

    second, _ = open_enforcer(replace(root, idle=""))
    assert [cgroup_of(pid, "cpu") for pid in pids] == [leaf, leaf]
    assert ([str(cpus_of(pid)) for pid in pids], inside.parent.exists()) == (["7", "6-11"], False)
    second.adopt("batch.0", batch)
    second.kill("batch.0")
    eventually(lambda: not second.members("batch.0"))
    second.close()
    assert cgroup_tree() == found
