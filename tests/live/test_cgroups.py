"""What the guest cannot show: real-time budgets, and version 1 with many hierarchies."""

import os
import sys
from pathlib import Path

from corelot.agent.home import Home
from corelot.agent.offline_status import left_behind
from tests.support.live import eventually
from tests.support.needs import need

REAL_TIME = ["chrt", "--fifo", "10"]


def root_of(corelot):
    return left_behind(Home(corelot.home)).cgroups


def cpu_cgroup_of(pid):
    lines = (line.split(":") for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    return next(path for _, controllers, path in lines if "cpu" in controllers.split(","))


def test_sched_fifo_works_where_cgroups_budget_real_time(cgroups):
    root = Path(root_of(cgroups).cpu)

    def budget(group):
        file = group / "cpu.rt_runtime_us"
        return int(file.read_text()) if file.exists() else 0

    need(budget(root.parent) > 0, "needs cgroup v1 and CONFIG_RT_GROUP_SCHED")
    command = [*REAL_TIME, "sleep", "600"]
    placed = cgroups.apply(
        {"name": "db", "qos": "dedicated", "cpu": 1, "command": command},
        {"name": "web", "command": command},
        {"name": "plain"},
    )["placed"]
    db, web = (placed[name]["pid"] for name in ("db.0", "web.0"))
    eventually(lambda: {os.sched_getscheduler(db), os.sched_getscheduler(web)} == {os.SCHED_FIFO})
    assert cpu_cgroup_of(db) == cpu_cgroup_of(os.getpid())
    eventually(lambda: budget(root / "web.0") > 10 * budget(root / "plain.0") > 0)
    assert budget(root) <= budget(root.parent) / 2

    cgroups.prefix = REAL_TIME
    show = sys.executable, "-ISc", "import os; print(os.sched_getscheduler(0))"
    for qos, policy in (("shared", os.SCHED_FIFO), ("reclaimed", os.SCHED_IDLE)):
        assert int(cgroups("run", "--qos", qos, "--", *show).stdout) == policy
    cgroups.prefix = []


def test_a_memory_limit_covers_swap_as_it_rises_and_falls(cgroups):
    root = root_of(cgroups)
    file = Path(root.folders.get("memory", ""), "web.0/memory.memsw.limit_in_bytes")
    need((file.parent.parent / file.name).exists(), "needs cgroup v1 with swap accounting")
    for size in (64, 128, 32):
        status = cgroups.apply({"name": "web", "limits": {"memory": f"{size}Mi"}})
        both = [int(each.read_text()) for each in (file, file.with_name("memory.limit_in_bytes"))]
        assert (both, status["agent"]["problems"]) == ([size << 20] * 2, [])


def test_a_down_that_was_cut_short_is_finished_in_every_hierarchy(cgroups):
    root = root_of(cgroups)
    need(not root.unified, "needs cgroup v1")
    cgroups.kill_agent()
    for group, _, _ in os.walk(root.cpuset, topdown=False):
        for pid in Path(group, "cgroup.procs").read_text().split():
            Path(root.cpuset).with_name("cgroup.procs").write_text(pid)
        os.rmdir(group)
    cgroups("down")
    assert not list(filter(os.path.exists, root.tops))
