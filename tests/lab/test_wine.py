"""The Windows code on Windows CPython. Wine's jobs pin nothing, so this is the fallback."""

import json
import os
import signal

import pytest

from corelot.formats.topology.sysfs.topology import read_live
from corelot.model.cpuset import CpuSet
from tests.lab.wine import PYTHON, WINDOWLESS_PYTHON, on_drive, own_wine
from tests.support.live import eventually, is_alive
from tests.support.needs import need

AGENT = "corelot.agent"
SERVICE = """
import signal, subprocess, sys, threading, time
signal.signal(signal.SIGINT, lambda *_: sys.exit(print("asked to stop")))
threading.Thread(target=time.sleep, args=[600], daemon=True).start()
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", sys.argv[1]])
while True:
    print("tick", flush=True)
    time.sleep(0.05)
"""
PIPE_ACCESS = """
from corelot.agent.home import Home
from corelot.host.windows import pipe_client, security, win32
name = pipe_client.pipe_name(Home.from_environment().socket)
pipe = win32.call("CreateFileW", name, 1 << 31, 0, None, 3, 0, None)
found = security._sized("GetKernelObjectSecurity", pipe, 4).raw
print(security.own_user(), *security._writers(found, int.from_bytes(found[16:20], "little")))
"""
PROCESS_ACCESS = """
import sys
from corelot.host.windows import security, win32
print(security.own_user(), *security.ADMINISTRATORS)
for pid in sys.argv[1:]:
    process = win32.call("OpenProcess", 0x20000, False, int(pid))
    found = security._sized("GetKernelObjectSecurity", process, 4).raw
    print(*security._writers(found, int.from_bytes(found[16:20], "little")))
"""
HAS_JVM = """
import ctypes, os, shutil, sys
from corelot.host.windows.processes import has_module
print(has_module(os.getpid(), "jvm.dll"))
ctypes.CDLL(shutil.copy(f"{sys.prefix}/python3.dll", os.path.abspath("JVM.dll")))
print(has_module(os.getpid(), "jvm.dll"))
"""
ROTATION = """
from pathlib import Path
from corelot.agent.process import logs
log = Path("held.log")
log.write_text("new")
with logs.older(log).open("w"):
    try:
        logs.rotate(log)
    except PermissionError:
        print(log.read_text())
logs.rotate(log)
print(logs.older(log).read_text(), logs.size(log))
"""


@pytest.fixture(scope="module")
def _wine():
    with own_wine() as wine:
        yield wine


@pytest.fixture
def wine(_wine):
    yield _wine
    if _wine.pids(AGENT):
        _wine("down")
    log = _wine.home / "agent.log"
    assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def everywhere():
    cpus = read_live().cpus
    usable = CpuSet.of(os.sched_getaffinity(0))
    need(cpus == usable and 2 <= len(cpus) <= 64, "needs all of a machine of 2 to 64 CPUs")
    return cpus


def service(name, **keys):
    """It has a second thread, and a child. Both processes have its name as an argument."""
    return {"name": name, "command": [PYTHON, "-c", SERVICE, name], **keys}


def task(name, code, **keys):
    return {"name": name, "type": "task", "command": ["python", "-c", code], **keys}


def until_pinned(wine, name, cpus):
    eventually(lambda: (len(wine.pids(name)), wine.cpus(name)), (2, {str(cpus)}).__eq__)


def test_every_command_imports(wine):
    also = "import corelot.agent.api.metrics, corelot.auction.spread.score, corelot.cli.main as cli"
    listed = wine.python("-c", f"{also}; cli.main(['--help'])")[0].split()
    assert {"topology", "plan", "run", "agent", "doctor", "kube"} <= {*listed}


def test_a_saved_topology_is_planned_for_on_linux_as_it_is_on_windows(wine, everywhere, cli, plan):
    seen, saved = wine.json("topology", "--save", "here.tar.gz"), wine.folder / "here.tar.gz"
    assert seen["cpus"] == str(everywhere)
    assert seen["cores"] == [str(core) for core in read_live().cores]
    assert json.loads(cli("topology", saved, "--json").out) == seen

    db = {"name": "db", "qos": "dedicated", "cpu": 1, "os": "windows"}
    here = wine.json(
        "plan", wine.write(db, {"name": "other", "os": "linux", "stop_signal": "HUP"}), status=1
    )
    assert here["unplaced"]["other.0"]["reason"] == "os"
    placed = here["placed"]["db.0"]
    assert placed["group_affinity"] == [{"cpu_group": 0, "cpu_mask": 1 << int(placed["cpus"])}]
    node = {"name": placed["node"], "machine": str(saved), "os": "windows"}
    assert plan({"nodes": [node], "workloads": [db]})["placed"]["db.0"] == placed


def test_doctor_names_the_fallback(wine):
    checks = {each["name"]: each for each in wine.json("doctor")["checks"]}
    assert not checks["pinning"]["ok"]
    assert "process and thread affinity" in checks["pinning"]["found"]
    assert not checks["memory limits"]["ok"]  # Wine accepts one, and drops it.


def test_what_needs_linux_is_refused_with_its_place(wine):
    file = wine.write(task("fine", "pass"), task("bad", "pass", rlimits={"nofile": 5}))
    assert "workloads[1].rlimits: only Linux" in wine("apply", file, status=2)[1]
    assert "--user: on Windows" in wine("run", "--user", "root", "--", "cmd", status=125)[1]
    assert "only Linux" in wine("kube", "agent", "--advisor", "x", status=2)[1]
    assert not wine.pids(AGENT)


def test_a_home_that_all_may_write_is_refused(wine, monkeypatch):
    (home := wine.folder / "open").mkdir()
    home.chmod(0o777)
    monkeypatch.setitem(wine.env, "CORELOT_HOME", on_drive(home))
    assert "open to all" in wine("run", "--", "cmd", status=125)[1]


def test_a_log_waits_whole_while_its_older_part_is_held_open(wine):
    assert wine.python("-c", ROTATION)[0].split() == ["new", "new", "0"]


def test_run_is_pinned_and_keeps_its_streams_and_status(wine, everywhere):
    code = "import sys; print(sys.argv[1], flush=True); sys.exit(int(input()))"
    command = "python", "-c", code, "$(CORELOT_CPUS)", "$(CORELOT_INSTANCE)"
    flags = "--name", "one", "--qos", "dedicated", "--cpu", "1"
    with wine.start("-m", "corelot", "run", *flags, "--", *command) as running:
        cpu = running.stdout.readline().strip()
        assert int(cpu) in everywhere
        assert wine.cpus("one.0") == {cpu}
        assert cpu not in wine.cpus(AGENT)
        running.stdin.write("7\n")
    assert running.returncode == 7
    assert "no such program" in wine("run", "--", "absent", status=127)[1]
    us, *allowed = wine.python("-c", PIPE_ACCESS)[0].split()
    assert allowed == [us]


def test_up_runs_tasks_to_their_end_even_without_a_console(wine):
    greet = "import os; print(os.environ['GREETING'], os.path.basename(os.getcwd()))"
    file = wine.write(
        task("good", greet, env={"Greeting": "hello"}, cwd="prefix"),
        task("bad", "raise SystemExit(3)"),
        {"name": "absent", "type": "task", "command": ["absent"]},
    )
    placed = wine.json("up", file, status=1, python=WINDOWLESS_PYTHON)["placed"]
    ends = {name: (each["state"], each["exit_status"]) for name, each in placed.items()}
    assert ends == {"good.0": ("succeeded", 0), "bad.0": ("failed", 3), "absent.0": ("failed", 127)}
    assert wine("logs", "good")[0].split() == ["hello", "prefix"]
    eventually(lambda: not wine.pids(AGENT))


def test_pools_follow_and_a_new_agent_adopts_what_a_killed_one_left(wine, everywhere):
    unreserved = {"reserved_cpus": ""}
    wine("apply", wine.write(service("web"), agent=unreserved))
    until_pinned(wine, "web", everywhere)
    db = service("db", qos="dedicated", cpu=1, stop_signal="INT")
    applied = wine.json("apply", wine.write(db))
    before = applied["placed"]
    agent_and_shim = applied["agent"]["pid"], before["db.0"]["pid"]
    wanted, *allowed = wine.python("-c", PROCESS_ACCESS, *agent_and_shim)[0].splitlines()
    assert allowed == [wanted, wanted]
    own = CpuSet.parse(before["db.0"]["cpus"])
    until_pinned(wine, "db", own)
    until_pinned(wine, "web", everywhere - own)
    pids = wine.pids("web")

    [agent] = wine.pids(AGENT)
    os.kill(agent, signal.SIGKILL)
    eventually(lambda: not is_alive(agent))
    left = wine.json("status")
    assert (left["agent"]["pid"], left["placed"]["db.0"]["state"]) == (None, "running")
    assert wine.cpus("db") == {str(own)}

    wine("stop", "db")
    assert not wine.pids("db")
    assert "asked to stop" in wine.log("db.0")
    until_pinned(wine, "web", everywhere)
    assert wine.pids("web") == pids
    shown = wine("status")[0]
    assert f" {before['web.0']['pid']} " in shown
    assert "Memory affinity is best effort" in shown

    assert wine.json("down")["stopped"] == ["web.0"]
    assert "asked to stop" in wine.log("web.0")
    assert not wine.pids("web")


def test_a_lost_state_starts_no_service_twice(wine):
    file = wine.write(service("once"), service("stray"))
    shim = wine.json("apply", file)["placed"]["once.0"]["pid"]
    pids = eventually(lambda: wine.pids("once"), lambda found: len(found) == 2)
    [agent] = wine.pids(AGENT)
    os.kill(agent, signal.SIGKILL)
    eventually(lambda: not is_alive(agent))
    for state in wine.home.rglob("*.db*"):
        state.unlink()
    status = wine.json("apply", wine.write(service("once")))
    assert (status["placed"]["once.0"]["pid"], wine.pids("once")) == (shim, pids)
    assert status["agent"]["problems"][0].startswith("stray.0: process")
    assert "differ only in case" in wine("apply", wine.write(service("Once")), status=2)[1]
    assert sorted(wine.json("down")["stopped"]) == ["once.0", "stray.0"]
    assert not wine.pids("once") + wine.pids("stray")


def test_java_is_known_by_its_library(wine):
    assert wine.python("-c", HAS_JVM)[0].split() == ["False", "True"]


def test_reclaimed_work_is_suspended_while_no_cpu_is_left(wine, everywhere):
    def ticks():
        return wine.log("batch.0").count("tick")

    wine("apply", wine.write(service("batch", qos="reclaimed"), agent={"reserved_cpus": ""}))
    eventually(ticks)
    whole = service("全部", qos="dedicated", cpu=len(everywhere))
    assert wine.json("apply", wine.write(whole))["placed"]["batch.0"]["state"] == "paused"
    paused_at = ticks()
    eventually(lambda: wine.log("全部.0").count("tick") > 10)
    assert ticks() == paused_at
    assert wine("stop", "全部")[0] == "stopped ??.0\n"  # A pipe has the Western code page.
    eventually(lambda: ticks() > paused_at)


def test_with_no_agent_a_status_is_kept_and_paused_work_runs_again(wine, everywhere):
    waiting = (
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\nraise SystemExit(3)"
    )
    job = task("job", waiting, qos="dedicated", cpu=len(everywhere))
    wine("apply", wine.write(service("idle", qos="reclaimed"), agent={"reserved_cpus": ""}))
    eventually(lambda: "tick" in wine.log("idle.0"))
    assert wine.json("apply", wine.write(job))["placed"]["idle.0"]["state"] == "paused"
    assert "no such program" in wine("apply", wine.write({**job, "command": ["no"]}), status=2)[1]
    [agent] = wine.pids(AGENT)
    os.kill(agent, signal.SIGKILL)
    paused_at = wine.log("idle.0").count("tick")
    (wine.folder / "go").touch()
    eventually(lambda: wine.log("idle.0").count("tick") > paused_at + 2)
    assert wine.json("status")["placed"]["job.0"]["exit_status"] == 3
    wine("down")
