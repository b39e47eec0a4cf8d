import os
import signal
import sys
from pathlib import Path

from corelot.agent.home import Home
from corelot.agent.offline_status import left_behind
from tests.support.live import corelot_as, cpus_of, eventually, is_alive, proc, status_field

DB = {"name": "db", "qos": "dedicated", "cpu": 1}
# A second thread, a child, and a daemon that has left its parent and its session.
FAMILY = """
import os, subprocess, threading, time
threading.Thread(target=time.sleep, args=[600]).start()
child = subprocess.Popen(["sleep", "600"]).pid
daemon = subprocess.check_output(["setsid", "sh", "-c", "sleep 600 >&- & echo $!"])
print(os.getpid(), *os.listdir("/proc/self/task"), child, int(daemon), flush=True)
"""


def family_of(corelot, name):
    log = corelot.home / "logs" / f"{name}.log"
    return {int(word) for word in eventually(log.read_text, lambda t: t.endswith("\n")).split()}


def cgroup_file(corelot, instance, controller, v1_name, v2_name):
    agent = corelot.status()["agent"]
    if agent["enforcement"] == "cgroup2":
        return Path(agent["cgroup_root"], instance, v2_name)
    return Path(left_behind(Home(corelot.home)).cgroups.folders[controller], instance, v1_name)


def test_a_whole_tree_makes_way_for_dedicated_work_comes_back_and_is_stopped(each):
    first, second = each.pair
    each.apply({"name": "web", "command": [sys.executable, "-c", FAMILY]})
    family = family_of(each, "web.0")
    assert len(family) == 4
    assert {cpus_of(pid) for pid in family} == {each.both}
    db = each.apply(DB)["placed"]["db.0"]
    assert (db["cpus"], cpus_of(db["pid"])) == (first, first)
    assert {cpus_of(pid) for pid in family} == {second}
    each("stop", "db")
    assert {cpus_of(pid) for pid in family} == {each.both}
    each("stop", "web")
    assert not any(map(is_alive, family))


def test_batch_work_is_idle_and_is_paused_while_no_cpu_is_left(each):
    ticking = ["sh", "-c", "while echo; do sleep 0.02; done"]
    pid = each.apply({"name": "job", "qos": "reclaimed", "command": ticking})["placed"]["job.0"][
        "pid"
    ]
    log = each.home / "logs/job.0.log"
    assert os.sched_getscheduler(pid) == os.SCHED_IDLE
    job = each.apply({**DB, "cpu": 2})["placed"]["job.0"]
    assert (job["state"], job["cpus"], cpus_of(pid)) == ("paused", "", each.both)
    each("status")  # Long enough for a write that was under way.
    size = log.stat().st_size
    each("status")
    assert log.stat().st_size == size
    job = each.apply({**DB, "cpu": 2, "lend": True})["placed"]["job.0"]
    assert (job["state"], job["pid"]) == ("running", pid)
    eventually(lambda: log.stat().st_size > size)


def test_paused_work_can_be_stopped(either):
    pid = either.apply({"name": "job", "qos": "reclaimed", "stop_timeout": 600})["placed"]["job.0"][
        "pid"
    ]
    either.apply({**DB, "cpu": 2})
    either("stop", "job")
    assert not is_alive(pid)


def test_without_cgroups_batch_in_sessions_of_its_own_still_yields(nobody):
    batch = {"name": "job", "qos": "reclaimed", "replicas": 2}
    nobody.apply({**batch, "command": [sys.executable, "-c", FAMILY]})
    family = family_of(nobody, "job.0") | family_of(nobody, "job.1")
    assert {os.sched_getscheduler(pid) for pid in family} == {os.SCHED_IDLE}
    if Path("/proc/self/autogroup").exists():
        own = proc("self", "autogroup")
        eventually(lambda: {proc(pid, "autogroup").split()[-1] for pid in family} == {"19"})
        assert proc("self", "autogroup") == own


def test_what_is_lost_without_cgroups_is_said_once(two_cpus):
    with corelot_as("nobody") as corelot:
        said = [corelot("run", "--", "true").stderr for _ in range(2)]
        assert "a process can leave its NUMA nodes" in said[0]
        assert said[1] == ""
        assert not {c["name"]: c["ok"] for c in corelot.json("doctor")["checks"]}["cgroups"]


def test_affinity_that_leaves_the_set_is_repaired_and_one_inside_it_is_kept(affinity):
    first, second = affinity.pair
    web = affinity.apply({"name": "web"})["placed"]["web.0"]["pid"]
    os.sched_setaffinity(web, {int(second)})
    db = affinity.apply(DB)["placed"]["db.0"]["pid"]
    os.sched_setaffinity(db, {int(second)})
    eventually(lambda: cpus_of(db) == first)
    affinity("stop", "db")
    fresh = affinity.apply({"name": "api"})["placed"]["api.0"]["pid"]
    os.sched_setaffinity(fresh, {int(first)})
    affinity.apply({"name": "api", "cpu": 1})
    assert cpus_of(fresh) == first


def test_weights_limits_and_the_idle_class_reach_the_kernel(cgroups):
    web = {"name": "web", "cpu": "500m", "limits": {"cpu": "750m", "memory": "64Mi"}}
    cgroups.apply(web, {**DB, "limits": {"cpu": 1}}, {"name": "job", "qos": "reclaimed"})

    def read(*where):
        return cgroup_file(cgroups, *where).read_text().split()[0]

    assert read("web.0", "cpu", "cpu.shares", "cpu.weight") in ("512", "50")
    assert read("web.0", "cpu", "cpu.cfs_quota_us", "cpu.max") == "75000"
    assert read("web.0", "memory", "memory.limit_in_bytes", "memory.max") == str(64 << 20)
    root = left_behind(Home(cgroups.home)).cgroups
    assert Path(root.idle, "cpu.idle").read_text() == "1\n"
    # Where real time is budgeted, dedicated work has no cpu cgroup of its own.
    for group in filter(os.path.isdir, (f"{root.cpu}/db.0", root.cpu)):
        quota = Path(group, "cpu.max" if root.unified else "cpu.cfs_quota_us")
        assert quota.read_text().split()[0] in ("-1", "max")
    cgroups.apply({"name": "web", "cpu": "500m"})
    assert read("web.0", "cpu", "cpu.cfs_quota_us", "cpu.max") in ("-1", "max")


def test_work_starts_in_a_pool_that_has_shrunk(cgroups):
    cgroups.apply({"name": "web"})
    cgroups.apply(DB)
    assert cpus_of(cgroups.apply({"name": "api"})["placed"]["api.0"]["pid"]) == cgroups.pair[1]


def test_a_rewritten_cpuset_is_repaired_and_down_removes_every_cgroup(cgroups):
    pid = cgroups.apply(DB)["placed"]["db.0"]["pid"]
    cpuset = cgroup_file(cgroups, "db.0", "cpuset", "cpuset.cpus", "cpuset.cpus")
    weight = cgroup_file(cgroups, "db.0", "cpu", "cpu.shares", "cpu.weight")
    cpuset.write_text(cgroups.both)
    eventually(lambda: cpus_of(pid) == cgroups.pair[0])
    cgroups("down")
    assert not cpuset.parents[1].exists()
    assert not weight.parents[1].exists()


def test_the_process_gets_its_user_folder_limits_and_environment(cgroups):
    cgroups.env["SECRET"] = "root only"
    cgroups.kill_agent()
    words = "$PWD $USER $(ulimit -Sn) $(ulimit -Hn) $A$SECRET $CORELOT_INSTANCE"
    script = f'echo "{words}" "$@" >/dev/stdout; exec sleep 600'
    entry = cgroups.apply(
        {
            **DB,
            "user": "nobody",
            "cwd": "/usr",
            "env": {"A": "1"},
            "rlimits": {"nofile": "100:200"},
            "command": ["sh", "-c", script, "-", "$(CORELOT_CPUS)", "$$(A)", "$(UNSET)", "a b;*"],
        }
    )["placed"]["db.0"]
    printed = eventually(lambda: cgroups("logs", "db").stdout)
    assert printed == f"/usr nobody 100 200 1 db.0 {entry['cpus']} $(A) $(UNSET) a b;*\n"
    eventually(lambda: sorted(os.listdir(f"/proc/{entry['pid']}/fd")) == ["0", "1", "2"])
    assert status_field(entry["pid"], "Uid").split()[0] != "0"
    ignored = int(status_field(entry["pid"], "SigIgn"), 16)
    assert [number for number in signal.valid_signals() if ignored >> number - 1 & 1] == []
