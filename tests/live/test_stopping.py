"""Every process gets its signal and its time, and the status says what ended an instance."""

import os
import signal
import subprocess
import sys

import pytest

from corelot.agent.home import Home
from tests.support.live import eventually, is_alive, shell

SERVER = """
trap 'sleep 0.2; echo saved; exit 0' TERM
echo up
while :; do sleep 0.05; done
"""
TICKING = shell("while :; do echo; sleep 0.05; done")
UNTIL_GO = shell("until [ -e go ]; do sleep 0.02; done")


@pytest.mark.parametrize("wrapper", ["sh server; true", "sh server 2>&1 | cat | cat"])
def test_a_server_behind_a_wrapper_has_time_to_save(either, wrapper):
    (either.folder / "server").write_text(SERVER)
    either.send({"name": "db", "command": shell(wrapper)})
    eventually(lambda: "up" in either.log("db.0"))
    assert either.stop("db") == {"stopped": ["db.0"]}
    assert either.log("db.0").endswith("saved\n")


def test_what_outlasts_the_timeout_is_killed_and_that_is_told(either):
    stubborn = shell('trap "echo got INT" INT; sleep 600 & echo $!; while :; do wait; done')
    web = {"name": "web", "command": stubborn, "stop_signal": "INT", "stop_timeout": "200ms"}
    either.send(web)
    child = int(eventually(lambda: either.log("web.0")))
    restarted = either.send({**web, "env": {"NEW": "1"}})["placed"]["web.0"]
    assert "did not stop within its stop_timeout of 0.2 s" in restarted["message"]
    assert (is_alive(child), either.log("web.0").split("\n")[1]) == (False, "got INT")
    eventually(lambda: either.log("web.0").count("\n") == 3)
    assert either("stop", "web").stdout.startswith("stopped web.0: it did not stop within")


def test_a_server_that_goes_into_the_background_is_told_to_stay(either):
    (either.folder / "server").write_text(SERVER)
    either.send({"name": "db", "command": shell("setsid sh server & sleep 0.1")})
    assert "stay in the foreground" in either.until("db.0", state="running", restarts=1)["message"]
    assert "saved" in either.log("db.0")


def test_the_oom_killer_is_named(cgroups):
    hungry = [sys.executable, "-IS", "-c", "b'x' * (200 << 20)"]
    cgroups.send({"name": "job", "type": "task", "command": hungry, "limits": {"memory": "32Mi"}})
    assert "OOM killer" in cgroups.until("job.0", state="failed", exit_status=137)["message"]


def test_a_shutdown_stops_each_by_its_own_signal_and_the_next_agent_starts_them(either):
    server = shell(SERVER.replace("TERM", "USR1"))
    db = {"name": "db", "command": server, "stop_signal": "USR1", "qos": "dedicated", "cpu": "1"}
    before = either.send(db, {"name": "job", "type": "task"})["placed"]
    eventually(lambda: "up" in either.log("db.0"))
    either.kill_agent()
    subprocess.run([sys.executable, "-m", "corelot.agent.shutdown", either.home], check=True)
    assert not either.client.is_running()
    assert not any(is_alive(each["pid"]) for each in before.values())
    assert either.log("db.0").endswith("saved\n")
    either.client.start_agent()
    either.until("db.0", state="running", cpus=before["db.0"]["cpus"])
    either.until("job.0", state="running")


@pytest.mark.parametrize(
    ("method", "kind", "end"),
    [("cgroups", "task", "succeeded"), ("affinity", "service", "backoff")],
)
def test_paused_work_runs_again_with_no_agent_once_a_cpu_is_free(request, method, kind, end):
    either = request.getfixturevalue(method)
    either.send({"name": "batch", "qos": "reclaimed", "command": TICKING})
    either.send({"name": "job", "type": kind, "qos": "dedicated", "cpu": "2", "command": UNTIL_GO})
    either.until("batch.0", state="paused")
    either.until("job.0", state="running")
    either.kill_agent()
    eventually(lambda: "ends pauses" in (either.home / "agent.log").read_text())
    stand_in = Home(either.home).read_pid_file().process.pid
    os.kill(stand_in, signal.SIGKILL)  # As a failing agent does.
    assert either.instance("batch.0")["state"] == "paused"
    ticks = len(either.log("batch.0"))
    (either.folder / "go").touch()
    eventually(lambda: len(either.log("batch.0")) > ticks + 2)
    status = either.status()
    assert status["agent"]["pid"] is None
    assert [each["state"] for each in status["placed"].values()] == ["running", end]


def test_a_paused_command_dies_when_it_is_killed(either):
    with either.start("run", "--name", "batch", "--qos", "reclaimed", "--", "sleep", "600") as run:
        either.until("batch.0", state="running")
        either.send({"name": "db", "qos": "dedicated", "cpu": "2"})
        either.until("batch.0", state="paused")
        os.kill(run.pid, signal.SIGKILL)
        eventually(lambda: run.poll() is not None)
