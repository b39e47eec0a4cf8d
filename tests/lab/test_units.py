"""Services that systemd runs, managed where they are."""

import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from corelot.host.linux.units.registry import is_paused
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError
from tests.lab.kernel_view import child_of, cpus_of, read, setting_of
from tests.lab.machine import CGROUPS, ISOLATED, in_guests
from tests.lab.server import differences, interrupt_masks, main_pid, picture, service, unit_setting
from tests.support.live import eventually, is_alive, proc
from tests.support.needs import REPOSITORY

DB, ANALYTICS, APP = "database.service", "analytics.service", "app.service"
PINNED = "pinned.service"
BUSY = "sh -c 'while :; do ls /proc >/dev/null; sleep 0.5; done'"
# It waits for SIGCONT, since a busy process slows the whole guest down.
HOG = "sh -c 'sleep 600 & kill -STOP $$$$; while :; do :; done'"
WRITTEN = (REPOSITORY / "examples/database-and-analytics.yaml").read_text()
# The guest sees this machine's unit files, and a real PostgreSQL may be among them.
EXAMPLE = yaml.safe_load(WRITTEN.replace("postgresql.service", DB))


def manage(corelot, **keys):
    status = corelot.send(workloads=[{"name": "db", "unit": DB, **keys}])
    assert status["agent"]["problems"] == []
    return status["placed"]["db.0"]


@in_guests("systemd")
def test_a_unit_is_confined_as_it_runs_and_stays_so_through_reloads_and_restarts(machine, fresh):
    own = "AllowedCPUs=0-7", "CPUWeight=77", "CPUQuota=50%"
    machine.start_unit(DB, service("sleep infinity", *own))
    pid, before = main_pid(machine, DB), picture(machine, [DB], [])
    fresh.start_agent()
    bound = {"qos": "dedicated", "numa_nodes": 1, "memory_policy": "bind"}
    db = manage(fresh, **bound, cpu=2, limits={"memory": "64Mi"})
    cpus = CpuSet.parse(db["cpus"])
    assert (db["state"], db["pid"], db["unit"], cpus_of(pid)) == ("running", pid, DB, cpus)
    files = "cpuset.mems", "memory.max", "memory.swap.max", "cpu.max"
    settings = ["1", str(64 << 20), "0", "max 100000"]
    assert [setting_of(pid, file) for file in files] == settings

    fresh.kill_agent()  # So that nothing repairs what systemd might undo.
    machine.systemctl("daemon-reload")
    machine.systemctl("restart", DB)
    pid = main_pid(machine, DB)
    assert (cpus_of(pid), setting_of(pid, "cpu.weight")) == (cpus, "200")
    assert [setting_of(pid, file) for file in files] == settings

    fresh.restart_agent()
    assert fresh.until("db.0", pid=pid)["cpus"] == db["cpus"]
    machine.systemctl("stop", DB)
    assert fresh.until("db.0", state="inactive", pid=None)["cpus"] == db["cpus"]
    machine.systemctl("start", DB)
    pid = fresh.until("db.0", state="running")["pid"]

    Path(f"/sys/fs/cgroup/system.slice/{DB}/cpuset.cpus").write_text("0-3")
    eventually(lambda: cpus_of(pid) == cpus)

    os.sched_setaffinity(pid, [cpus.first])
    assert manage(fresh, **bound, cpu=4)["pid"] == pid
    assert (len(CpuSet.parse(unit_setting(DB, "cpuset.cpus"))), len(cpus_of(pid))) == (4, 1)
    assert [setting_of(pid, file) for file in ("memory.max", "memory.swap.max")] == ["max"] * 2
    assert manage(fresh, qos="reclaimed")["pid"] == pid
    assert (setting_of(pid, "cpu.idle"), setting_of(pid, "cpu.max")) == ("1", "50000 100000")

    fresh.stop("db")
    assert (main_pid(machine, DB), unit_setting(DB, "cpuset.cpus")) == (pid, "0-7")
    fresh.take_down()
    # The kernel cannot empty the cpuset of a cgroup that has processes.
    everything = {("", read(Path(f"/sys/devices/system/{of}/possible"))) for of in ("cpu", "node")}
    eventually(
        lambda: differences(before, picture(machine, [DB], [])),
        lambda left: all("/cpuset." in file and left[file] in everything for file in left),
    )


@in_guests("systemd")
def test_the_database_example_is_observed_then_enforced_and_leaves_no_trace(
    machine, fresh, load_driver
):
    load_driver()
    machine.start_unit(DB, service(BUSY))
    machine.start_unit(APP, service(BUSY, "Slice=apps.slice"))
    machine.start_unit(ANALYTICS, service())
    machine.systemctl("stop", ANALYTICS)
    stray, pinned = (machine.enter_context(subprocess.Popen(["sleep", "600"])) for _ in "ab")
    machine.callback(stray.kill)
    machine.callback(pinned.kill)
    os.sched_setaffinity(stray.pid, range(1, 11))
    os.sched_setaffinity(pinned.pid, [2])
    db, app = main_pid(machine, DB), main_pid(machine, APP)
    for pid in (1, db, app):  # Linux 6.1 adds the isolated CPUs whenever cpuset is handed down.
        os.sched_setaffinity(pid, cpus_of(pid) - ISOLATED)
    units, pids = [DB, "apps.slice", ANALYTICS], [db, app, stray.pid, pinned.pid]
    before, everywhere = picture(machine, units, pids), cpus_of(db)
    profiles = [{"name": "eco", "max": "1.5GHz"}]
    settings = {**EXAMPLE["agent"], "power": {"share": "eco"}}

    fresh.start_agent(observe=True)
    own = {"name": "own", "qos": "dedicated", "cpu": 1, "command": ["sleep", "600"]}
    workloads = [*EXAMPLE["workloads"], own]
    fresh.send(workloads=workloads, agent={**settings, "observe": True}, power_profiles=profiles)
    seen = eventually(lambda: fresh.instance("db.0"), lambda entry: "usage" in entry)
    assert (len(CpuSet.parse(seen["cpus"])), seen["actual_cpus"]) == (4, str(everywhere))
    assert 0 <= seen["remote_memory"] <= 1
    assert cpus_of(fresh.instance("own.0")["pid"]) == cpus_of(os.getpid())
    assert differences(before, picture(machine, units, pids)) == {}
    with pytest.raises(InputError, match="run `corelot down` first"):
        fresh.send(agent={"observe": False})
    fresh.take_down()

    fresh.start_agent()
    status = fresh.send(workloads=EXAMPLE["workloads"], agent=settings, power_profiles=profiles)
    assert status["agent"]["problems"] == []
    assert [entry["state"] for entry in status["placed"].values()] == ["running"] * 2 + ["inactive"]
    dedicated = fresh.until_enforced("db.0", db)
    assert dedicated.isdisjoint(fresh.until_enforced("apps.0", app))
    assert 2 in dedicated
    assert cpus_of(stray.pid) == CpuSet.parse("1-10") - dedicated
    assert dedicated.isdisjoint(cpus_of(1) | cpus_of(2))
    assert cpus_of(pinned.pid) == CpuSet.parse("0-11") - dedicated
    masks = interrupt_masks()
    left = {Path(file).parent.name for file, mask in masks.items() if mask & dedicated.mask}
    assert left == {"0", "2"}  # The kernel moves neither the timer's nor the cascade.

    machine.systemctl("start", ANALYTICS)
    analytics = main_pid(machine, ANALYTICS)
    assert cpus_of(analytics).isdisjoint(dedicated)
    assert setting_of(analytics, "cpu.idle") == "1"
    fresh.until("analytics.0", state="running", pid=analytics)
    machine.systemctl("stop", ANALYTICS)

    born = machine.enter_context(subprocess.Popen(["sleep", "600"]))
    machine.callback(born.kill)
    os.sched_setaffinity(stray.pid, range(1, 11))
    eventually(lambda: cpus_of(stray.pid).isdisjoint(dedicated))

    fresh.kill_agent()
    fresh.restart_agent()
    fresh.take_down()
    assert (is_alive(db), is_alive(app), cpus_of(born.pid)) == (True, True, cpus_of(0))
    assert [str(cpus_of(pid)) for pid in pids] == ["0-11", "0-11", "1-10", "2"]
    assert "cpuset" not in (CGROUPS / "system.slice/cgroup.subtree_control").read_text()
    machine.systemctl("start", ANALYTICS)
    assert dedicated <= cpus_of(main_pid(machine, ANALYTICS))
    machine.systemctl("stop", ANALYTICS)  # Only this removes the empty cgroup that systemd made.
    eventually(lambda: differences(before, picture(machine, units, pids)), {}.__eq__)


@in_guests("systemd")
def test_a_unit_keeps_its_pins_and_its_memory_from_adoption_to_release(machine, fresh):
    holder = "sh -c 'x=$(printf %%2000000s); echo >/run/held; sleep infinity'"
    machine.callback(Path("/run/held").unlink)
    machine.start_unit(PINNED, service(holder, "Slice=net.slice"))
    eventually(Path("/run/held").exists)
    pid = main_pid(machine, PINNED)
    child = child_of(pid)
    os.sched_setaffinity(pid, [13])
    fresh.start_agent(isolate_host=True)
    keys = {"cpus": "12-13", "isolated": True, "limits": {"memory": "1Mi"}}
    entry = fresh.send(workloads=[{"name": "net", "unit": PINNED, **keys}])["placed"]["net.0"]
    assert "1Mi would kill it" in entry["message"]
    assert (str(cpus_of(pid)), str(cpus_of(child))) == ("13", "12-13")
    assert setting_of(pid, "memory.max") == "max"
    fresh.send(agent={"isolate_host": False})
    fresh.take_down()
    assert (str(cpus_of(pid)), str(cpus_of(child))) == ("13", "0-11")


def start_transient(machine, name, in_slice, *command):
    """This takes no reload, which is slow in the guest."""
    options = f"--unit={name}", f"--slice={in_slice}", "--property=DefaultDependencies=no"
    subprocess.run(["systemd-run", "--quiet", *options, *command], check=True)
    machine.callback(machine.systemctl, "stop", name)


def send_to_both(pids, number):
    for pid in pids:
        os.kill(pid, number)


def priorities(pid):
    return os.sched_getscheduler(pid), int(proc(pid, "oom_score_adj"))


def share_of_a_cpu(pid, rival, *, seconds):
    """Return the part that a process gets of the time that it and its rival get."""

    def times():
        return [int(proc(each, "schedstat").split()[0]) for each in (pid, rival)]

    before = times()
    time.sleep(seconds)
    own, other = (now - then for now, then in zip(times(), before, strict=True))
    print(f"process {pid} got {own / (own + other):.1%}")
    return own / (own + other)


@in_guests("systemd")
def test_a_reclaimed_unit_yields_to_other_slices_and_gets_its_priorities_back(machine, fresh):
    own = "Slice=jobs-night.slice", "OOMScoreAdjust=-7", "CPUSchedulingPolicy=batch"
    machine.start_unit(ANALYTICS, service(HOG, *own))
    start_transient(machine, APP, "apps.slice", *shlex.split(HOG))
    fresh.start_agent()
    fresh.send(workloads=[{"name": "job", "unit": ANALYTICS, "qos": "reclaimed"}])
    ours, jobs = (os.SCHED_IDLE, 1000), CGROUPS / "jobs.slice"
    assert priorities(main_pid(machine, ANALYTICS)) == ours
    assert setting_of(main_pid(machine, ANALYTICS), "io.max") == ""
    machine.systemctl("restart", ANALYTICS)
    job, app = main_pid(machine, ANALYTICS), main_pid(machine, APP)
    child = child_of(job)
    eventually(lambda: priorities(job) == priorities(child) == ours)
    os.sched_setscheduler(child, os.SCHED_RR, os.sched_param(3))
    eventually(lambda: priorities(child) == ours)

    for pid in (job, app):
        os.sched_setaffinity(pid, [fresh.cpus("job.0").first])
    eventually(lambda: read(jobs / "cpu.idle") == "1")
    send_to_both([job, app], signal.SIGCONT)
    assert share_of_a_cpu(app, job, seconds=2) >= 0.95
    send_to_both([job, app], signal.SIGSTOP)
    assert (setting_of(job, "cpu.max"), is_paused(ANALYTICS)) == ("max 100000", False)

    start_transient(machine, "other.service", "jobs.slice", "sleep", "600")
    files = "cpu.idle", "cpu.weight", "jobs-night.slice/cpu.idle"
    eventually(lambda: [read(jobs / file) for file in files], ["0", "100", "1"].__eq__)
    send_to_both([job, app], signal.SIGCONT)
    eventually(lambda: setting_of(job, "cpu.max") == "2000 100000")
    assert share_of_a_cpu(app, job, seconds=6) >= 0.95
    os.kill(app, signal.SIGSTOP)
    eventually(lambda: int(setting_of(job, "cpu.max").split()[0].replace("max", "99999")) > 25_000)
    os.kill(job, signal.SIGSTOP)

    fresh.kill_agent()
    machine.systemctl("set-property", "--runtime", ANALYTICS, "CPUQuota=1%")  # As in a pause.
    assert is_paused(ANALYTICS)
    fresh.restart_agent()
    fresh.take_down()
    assert [priorities(job), priorities(child)] == [(os.SCHED_BATCH, -7), (os.SCHED_RR, -7)]
    shown = machine.systemctl("show", "--value", "-pDropInPaths", ANALYTICS, "jobs.slice")
    assert (shown, is_paused(ANALYTICS)) == ("", False)
    assert not list(Path("/run/systemd/system.control").glob("jobs*"))


@in_guests("systemd")
def test_the_memory_that_a_unit_requests_is_protected_up_to_the_top(machine, fresh):
    machine.start_unit(DB, service("sleep infinity", "Slice=data-sql.slice"))
    fresh.start_agent()
    manage(fresh, memory="64Mi")
    around = CGROUPS / "data.slice/data-sql.slice"
    files = [each / "memory.low" for each in (around.parent, around, around / DB)]
    eventually(lambda: all(each.exists() and read(each) == str(64 << 20) for each in files))
    fresh.take_down()
    assert {read(each) for each in files if each.exists()} <= {"0"}
    assert machine.systemctl("show", "--value", "-pDropInPaths", DB, "data.slice") == ""


@in_guests("systemd-6.12")
def test_a_unit_is_not_narrowed_by_systemds_affinity_and_no_edit_goes_live(machine, fresh):
    machine.callback(os.sched_setaffinity, 1, cpus_of(1))
    os.sched_setaffinity(1, inherited := CpuSet.parse("2-3"))
    machine.start_unit(DB, service("sh -c 'sleep 600 & wait'", "Slice=db.slice"))
    fresh.start_agent()
    dedicated = {"qos": "dedicated", "cpus": "2-5"}
    pid = manage(fresh, **dedicated)["pid"]
    assert str(cpus_of(pid)) == str(cpus_of(child_of(pid))) == "2-5"
    manage(fresh, qos="dedicated", cpus="6-7")
    machine.systemctl("restart", DB)
    pid = main_pid(machine, DB)
    fresh.until("db.0", pid=pid)
    manage(fresh, **dedicated)
    assert str(cpus_of(pid)) == "2-5"
    machine.systemctl("restart", DB)
    pid = main_pid(machine, DB)
    child = child_of(pid)
    eventually(lambda: str(cpus_of(pid)) == str(cpus_of(child)) == "2-5")
    os.sched_setaffinity(child, [4])
    manage(fresh, cpu="100m")
    assert machine.systemctl("show", "--value", "-pCPUWeight", DB) == "[not set]"

    edited = Path("/run/systemd/system", DB)
    edited.write_text(f"{edited.read_text()}\nEnvironment=EDITED=yes")
    fresh.stop("db")
    fresh.take_down()
    assert (cpus_of(pid), str(cpus_of(child))) == (inherited, "4")
    assert machine.systemctl("show", "--value", "-pEnvironment", "-pAllowedCPUs", DB) == ""


@in_guests("systemd")
def test_a_unit_that_cannot_be_confined_is_refused_and_nothing_is_applied(machine, fresh):
    machine.start_unit(DB, service("sleep infinity", "CPUAffinity=0"))
    machine.start_unit(APP, service("sleep infinity", "Slice=apps.slice"))
    machine.start_unit(PINNED, service("sleep infinity", "Slice=net-fast.slice", "CPUAffinity=0"))
    fresh.start_agent()
    for units, complaint in (
        (["net.slice"], "w0: unit: pinned.service sets CPUAffinity="),
        (["nowhere"], "w0: unit: systemd has no unit nowhere.service"),
        ([APP, DB], "w1: unit: database.service sets CPUAffinity="),
        (["system.slice"], "system.slice holds systemd or D-Bus"),
        (["apps.slice", APP], "apps.slice overlaps app.service, which is w1"),
    ):
        with pytest.raises(InputError, match=complaint):
            fresh.send(workloads=[{"name": f"w{n}", "unit": u} for n, u in enumerate(units)])
    assert fresh.status()["placed"] == {}
