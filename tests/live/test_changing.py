"""Changes on a live machine: rollouts, dry runs, deadlines and waiting for room."""

import socket
import subprocess
import sys

from tests.support.live import eventually, is_alive, shell

WEB = {"name": "web", "replicas": 2, "ready": {"after": "0.3s"}}


def pids(corelot):
    return [each["pid"] for each in corelot.status()["placed"].values()]


def test_a_release_that_crashes_is_rolled_back_and_found_in_the_history(affinity):
    affinity.send(WEB)
    before = pids(affinity)
    done = affinity("apply", affinity.write(WEB | {"command": shell("exit 3")}), status=1)
    assert "web.0 exited with status 3" in done.stderr
    after = pids(affinity)
    assert (after[0] != before[0], is_alive(after[0]), after[1]) == (True, True, before[1])
    assert affinity.json("restart", "web")["changes"] == {
        "web.0": "restarted",
        "web.1": "restarted",
    }
    affinity.down()
    kinds = [each["kind"] for each in affinity.json("events", "web.0")["events"]]
    assert " exit rollback start ready restart stop start ready stop" in " ".join(kinds)


def test_the_next_replica_waits_for_the_probe(affinity):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    server = [sys.executable, "-I", "-m", "http.server", "--bind=127.0.0.1", str(port)]
    ready = {"probe": f"http://127.0.0.1:{port}/", "after": "0s"}
    affinity.send({"name": "web"})
    reply = affinity.send({"name": "web", "command": server, "ready": ready})
    assert (reply["changes"], "GET /" in affinity.log("web.0")) == ({"web.0": "restarted"}, True)
    reply = affinity.send({"name": "web", "ready": ready | {"timeout": "0.3s"}})
    assert reply["changes"] == {"web.0": "rolled_back"}
    assert "the connection is refused" in reply["placed"]["web.0"]["rollout_error"]


def test_a_new_agent_finishes_a_rollout(affinity):
    affinity.send(WEB)
    slow = WEB | {"command": ["sleep", "601"], "ready": {"after": "1s"}}
    before = pids(affinity)
    with affinity.start("apply", affinity.write(slow)):
        affinity.until("web.0", unready=True)
        affinity.kill_agent()
    affinity.client.start_agent()
    eventually(lambda: pids(affinity), lambda now: all(now) and set(now).isdisjoint(before))


def test_an_apply_that_is_overtaken_says_so(affinity):
    affinity.send(WEB)
    slow = affinity.write(WEB | {"command": ["sleep", "601"], "ready": {"after": "1m"}})
    with affinity.start("apply", slow, stdout=subprocess.PIPE, text=True) as first:
        affinity.until("web.0", unready=True)
        affinity.stop("web")
        assert ("superseded" in first.communicate()[0], first.returncode) == (True, 1)


def test_a_dry_run_changes_nothing_with_or_without_an_agent(affinity):
    affinity.send({"name": "old"})
    before, file = pids(affinity), affinity.write({"name": "new"})
    for has_agent in (True, False):
        actions = affinity.json("apply", "--dry-run", "--prune", file)["actions"]
        assert [(e["instance"], e["action"]) for e in actions] == [
            ("new.0", "start"),
            ("old.0", "stop"),
        ]
        assert (affinity.client.is_running(), is_alive(before[0])) == (has_agent, True)
        if has_agent:
            affinity.kill_agent()
    file.write_text("")
    assert "would remove everything" in affinity("apply", "--prune", file, status=2).stderr


def test_a_task_is_stopped_at_its_timeout_and_tried_again(affinity):
    affinity.send({"name": "job", "type": "task", "timeout": "0.1s", "retries": 1})
    assert "past its timeout" in affinity.until("job.0", state="failed", restarts=1)["message"]


def test_run_waits_for_room_unless_there_can_be_none(affinity):
    affinity.send({"name": "holder", "qos": "dedicated", "cpu": 2})
    assert "nothing else" in affinity("run", "--wait", "--cpu=99", "true", status=125).stderr
    words = "run", "--wait", "--cpu=1", "--name"
    with (
        affinity.start(*words, "a", "true") as kept,
        affinity.start(*words, "b", "true") as stopped,
    ):
        eventually(lambda: len(affinity.status()["unplaced"]) == 2)
        affinity.stop("b")
        assert stopped.wait() == 125
        affinity.stop("holder")
        assert kept.wait() == 0
