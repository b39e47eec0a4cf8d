import json
import os
import signal
import subprocess

import pytest

from corelot.model.errors import InputError
from tests.support.live import SLEEP, corelot_as, cpus_of, is_alive

DB = {"name": "db", "qos": "dedicated", "cpu": 1}


def test_apply_changes_only_what_differs(either):
    web, task = (
        {"name": "web", "replicas": 2},
        {"name": "once", "type": "task", "command": ["echo", "ran"]},
    )
    before = either.apply(DB, web, task)["placed"]
    either.until("once.0", state="succeeded")
    reply = either.apply({**DB, "env": {"NEW": "1"}}, {**web, "replicas": 1, "cpu": 1}, task)
    assert reply["changes"] == {
        "db.0": "restarted",
        "web.0": "updated",
        "once.0": "unchanged",
        "web.1": "removed",
    }
    after = reply["placed"]
    assert after["web.0"]["pid"] == before["web.0"]["pid"]
    assert after["db.0"]["cpus"] == before["db.0"]["cpus"]
    assert not is_alive(before["db.0"]["pid"])
    assert not is_alive(before["web.1"]["pid"])
    assert either("logs", "once").stdout == "ran\n"


def test_queued_work_and_resizes_go_ahead_when_room_appears(either):
    pid = either.apply(DB, {**DB, "name": "other"})["placed"]["db.0"]["pid"]
    reply = either.apply({**DB, "cpu": 2}, {"name": "web"}, status=1)
    assert reply["placed"]["db.0"]["pending"]["reason"] == "cpu"
    assert reply["unplaced"]["web.0"]["reason"] == "cpu"
    either("stop", "other")
    assert (either.instance("db.0")["pid"], cpus_of(pid)) == (pid, either.both)
    either.apply(DB)
    either.until("web.0", state="running")


def test_a_file_with_one_bad_entry_changes_nothing(affinity):
    affinity.apply({"name": "web"})

    def placed():  # The first sample may come at any time.
        return {name: {**each, "usage": None} for name, each in affinity.status()["placed"].items()}

    before = placed()
    file = affinity.write(
        {"name": "web", "cpu": 1}, {"name": "new"}, {"name": "bad", "user": "no such"}
    )
    assert "workloads[2].user" in affinity("apply", file, status=2).stderr
    assert placed() == before


def test_services_restart_and_tasks_do_not(affinity):
    failing = ["sh", "-c", "echo x; exit 3"]
    reply = affinity.apply(
        {"name": "svc", "command": failing},
        {"name": "task", "type": "task", "command": failing},
        {"name": "typo", "type": "task", "command": ["absent"]},
        status=1,
    )
    assert reply["placed"]["typo.0"]["message"] == "cannot run 'absent': No such file or directory"
    assert reply["placed"]["typo.0"]["problem"] == "not_started"
    affinity.until("svc.0", state="backoff", restarts=2, exit_status=3)
    affinity.until("task.0", state="failed", exit_status=3, pid=None)
    assert affinity.json("logs", "task") == {"logs": {"task.0": "x\n"}}


def test_a_change_that_cannot_start_leaves_the_old_one_running(either):
    web = {"name": "web", "command": SLEEP}
    pid = either.apply(web)["placed"]["web.0"]["pid"]
    changes = [
        ({"command": ["absent"]}, "cannot run 'absent': No such file"),
        ({"env": {"PATH": "/nowhere"}}, "cannot run 'sleep': No such file"),
        ({"cwd": "/nowhere"}, "cannot enter '/nowhere'"),
        ({"user": "no such"}, "has no user 'no such'"),
        ({"rlimits": {"nofile": str(2**40)}}, "cannot set the limit nofile"),
    ]
    if os.geteuid() == 0:
        changes.append(({"user": "nobody", "cwd": str(either.home)}, "Permission denied"))
    for change, cause in changes:
        with pytest.raises(InputError, match=f"web: .*{cause}.*Nothing was changed"):
            either.send({**web, **change}, {**web, "name": "new"})
    assert {name: each["pid"] for name, each in either.status()["placed"].items()} == {"web.0": pid}


@pytest.mark.parametrize("bad", ["workloads: [{", "workloads: [{name: web, command: [absent]}]"])
def test_an_agent_whose_file_has_gone_bad_goes_on_from_its_state(affinity, bad):
    pid = affinity.send({"name": "web"})["placed"]["web.0"]["pid"]
    affinity.kill_agent()
    (affinity.folder / "bad.yaml").write_text(bad)
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with affinity.start("agent", "bad.yaml", "--json", **quiet) as agent:
        status = json.loads(agent.stdout.readline())
        mended = affinity.send({"name": "web"})
        agent.terminate()
    [problem] = status["agent"]["problems"]
    assert "bad.yaml" in problem or "cannot run 'absent'" in problem
    assert (mended["placed"]["web.0"]["pid"], mended["agent"]["problems"]) == (pid, [])


def test_up_ends_with_its_tasks_and_leaves_nothing(two_cpus):
    with corelot_as() as corelot:
        task = {"name": "job", "type": "task", "command": ["echo", "$(CORELOT_CPUS)"]}
        final = corelot.json("up", corelot.write(task))
        assert final["placed"]["job.0"]["state"] == "succeeded"
        assert corelot("logs", "job").stdout.strip() == final["placed"]["job.0"]["cpus"]
        assert not is_alive(final["agent"]["pid"])
        too_big = {**task, "qos": "dedicated", "cpu": 8000}
        assert "no place for job.0" in corelot("up", corelot.write(too_big), status=1).stdout


def test_up_stops_only_what_it_started_on_ctrl_c(affinity):
    affinity.apply({"name": "kept"})
    with affinity.start(
        "up", affinity.write({"name": "web"}), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as up:
        pid = affinity.until("web.0", state="running")["pid"]
        up.send_signal(signal.SIGINT)
    assert (up.returncode, is_alive(pid)) == (0, False)
    assert list(affinity.status()["placed"]) == ["kept.0"]


def test_one_agent_per_home_and_a_foreground_one_leaves_its_work_running(either):
    assert "is running" in either("agent", status=1).stderr
    either.kill_agent()
    with either.start(
        "agent", either.write(DB), "--json", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as agent:
        assert json.loads(agent.stdout.readline())["agent"]["pid"] == agent.pid
        pid = either.until("db.0", state="running")["pid"]
        agent.terminate()
    assert (agent.returncode, cpus_of(pid)) == (0, either.pair[0])
    assert either.json("status")["agent"]["pid"] is None
    either("down")
    assert not is_alive(pid)


def test_plan_takes_a_status_as_a_node_with_its_work(affinity):
    affinity.send(
        {"name": "db", "qos": "dedicated", "cpu": 1, "memory": "64Mi", "numa": "bind"},
        {"name": "web", "cpu": "700m", "pool": "front"},
    )
    status = affinity("status", "--json").stdout
    [(host, _)] = json.loads(status)["nodes"].items()
    (affinity.folder / "a.json").write_text(status)
    (affinity.folder / "b.json").write_text(status.replace(f'"{host}"', '"twin"'))
    new = affinity.write({"name": "api", "cpu": "300m", "replicas": 3})
    found = affinity.json("plan", "a.json", "b.json", new, status=1)
    assert [*found["unplaced"]] == ["api.2"]
    assert (
        found["placed"]["db.0"]["cpus"] == found["placed"]["twin.db.0"]["cpus"] == affinity.pair[0]
    )
