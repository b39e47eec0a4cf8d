"""A home that is deleted, copied or damaged gives no second agent, and no second service."""

import os
import shutil
import signal
import socket
from contextlib import closing

import pytest

from corelot.agent import client
from corelot.agent.client import HungAgentError
from corelot.agent.home import Home
from corelot.agent.locks import Locks
from tests.support.live import eventually, is_alive, parent_of, shell

DB = {"name": "db", "qos": "dedicated", "cpu": "1"}


def running_db(corelot):
    status = corelot.send(DB)
    return status["agent"]["pid"], status["placed"]["db.0"]["pid"], status["placed"]["db.0"]["cpus"]


def delete(folder, pattern):
    for path in list(folder.glob(pattern)):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def ruin(home, pattern):
    for file in home.glob(pattern):
        file.write_bytes(b"junk" * 2000)


def test_a_running_agent_makes_anew_whatever_is_deleted(affinity):
    before, runtime = running_db(affinity), Home(affinity.home).runtime
    for folder, pattern in (affinity.home, "agent.*"), (affinity.folder, "home"):
        delete(folder, pattern)
        assert not affinity.client.start_agent()
        assert running_db(affinity) == before
    os.kill(before[0], signal.SIGSTOP)  # Or it might be quicker than the second agent.
    for folder in (runtime, affinity.home):
        shutil.rmtree(folder)
    with closing(Locks(Home(affinity.home))) as second:
        is_taken = second.take()
    os.kill(before[0], signal.SIGCONT)
    assert not is_taken
    assert f"as process {before[0]}" in affinity("agent", status=1).stderr
    eventually((runtime / "spare.db").exists)
    affinity.send({"name": "job", "type": "task", "command": ["echo", "works"]})
    affinity.until("job.0", state="succeeded")
    assert affinity.log("job.0") == "works\n"
    affinity.kill_agent()
    affinity.client.start_agent()
    assert running_db(affinity)[1:] == before[1:]


@pytest.mark.parametrize(
    ("damage", "pattern"), [(ruin, "state.db*"), (ruin, "*.db*"), (delete, "*")]
)
def test_the_next_agent_recovers_from_a_spare(affinity, capsys, damage, pattern):
    _, *before = running_db(affinity)
    affinity.kill_agent()
    damage(affinity.home, pattern)
    assert "state.db is " in affinity.status()["agent"]["problems"][0]
    affinity.client.start_agent()
    assert "was recovered from" in capsys.readouterr().err
    assert affinity.instance("db.0")["pid"] == before[0]
    assert list(running_db(affinity)[1:]) == before
    assert bool(list(affinity.home.glob("state.db.damaged-*"))) == (damage is ruin)
    affinity.down()
    assert not is_alive(before[0])


def test_a_deleted_home_of_which_nothing_runs_is_a_fresh_start(affinity):
    _, pid, _ = running_db(affinity)
    shim = parent_of(pid)
    affinity.kill_agent()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_alive(shim))
    shutil.rmtree(affinity.home)
    affinity.configure(affinity.settings)
    assert (affinity.status()["placed"], affinity.status()["unplaced"]) == ({}, {})


def test_with_every_copy_of_the_state_lost_what_runs_is_still_known(either):
    redirected = {"name": "batch", "qos": "reclaimed", "command": shell("exec sleep 600 >own 2>&1")}
    db, batch = (each["pid"] for each in either.send(DB, redirected)["placed"].values())
    either.kill_agent()
    delete(either.home, "*.db*")
    delete(Home(either.home).runtime, "*.db*")
    task = {"name": "job", "type": "task", "command": ["true"]}
    either("up", either.write(task, agent=either.settings))
    status = either.send(DB)
    assert (status["placed"]["db.0"]["pid"], is_alive(batch)) == (db, True)
    assert status["agent"]["problems"][0].startswith(f"batch.0: process {batch} runs")
    assert sorted(either.json("down")["stopped"]) == ["batch.0", "db.0"]
    assert (is_alive(db), is_alive(batch)) == (False, False)


def test_a_stored_port_that_is_taken_keeps_no_agent_from_starting(affinity):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = spare.getsockname()
    affinity.send(DB, agent={"metrics": str(address[1])})
    affinity.kill_agent()
    with socket.create_server(address):
        affinity.client.start_agent()
        assert "cannot listen" in affinity.send({"name": "web"})["agent"]["problems"][0]
    eventually(lambda: not affinity.status()["agent"]["problems"])
    socket.create_connection(address).close()


def test_a_copy_is_refused_until_the_work_of_the_first_is_down(affinity):
    _, pid, _ = running_db(affinity)
    copy = affinity.folder / "copy"
    shutil.copytree(affinity.home, copy, ignore=shutil.ignore_patterns("*.sock"))
    in_copy = {"env": {**affinity.env, "CORELOT_HOME": str(copy)}}
    assert f"moved from {affinity.home}" in affinity("down", status=1, **in_copy).stderr
    assert (is_alive(pid), Home(copy).runtime.exists()) == (True, False)
    affinity.down()
    assert affinity("down", **in_copy).stdout == "stopped db.0\n"


def test_an_agent_that_hangs_is_reported_with_its_pid(affinity, monkeypatch):
    monkeypatch.setattr(client, "_SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(client, "_CHECK_SECONDS", 1)
    agent = affinity.status()["agent"]["pid"]
    os.kill(agent, signal.SIGSTOP)
    try:
        with pytest.raises(HungAgentError, match=f"process {agent},.*kill -CONT {agent}"):
            affinity.send(DB)
    finally:
        os.kill(agent, signal.SIGCONT)
