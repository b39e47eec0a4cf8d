"""Other agents and other programs on the same machine."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.live import corelot_as, cpus_of, eventually

DB = {"name": "db", "qos": "dedicated", "cpu": 1}


@pytest.fixture
def second(two_cpus):
    with corelot_as() as corelot:
        corelot.settings = {"reserved_cpus": two_cpus[1], "cgroup_root": "none"}
        corelot.configure(corelot.settings)
        yield corelot


def test_root_does_not_heed_another_users_claims(nobody, second):
    nobody.apply(DB)
    assert second.apply({**DB, "cpu": 2})["placed"]["db.0"]["cpus"] == nobody.both


def test_another_users_dedicated_cpu_is_not_handed_out_while_it_is_in_use(nobody, second):
    theirs = second.apply(DB)["placed"]["db.0"]
    second.kill_agent()
    [other] = set(nobody.pair) - {theirs["cpus"]}
    status = nobody.apply(DB, {**DB, "name": "more"}, status=1)
    assert status["placed"]["db.0"]["cpus"] == other
    assert "1 dedicated by other agents" in status["unplaced"]["more.0"]["message"]
    os.kill(theirs["pid"], signal.SIGKILL)
    assert nobody.until("more.0", state="running")["cpus"] == theirs["cpus"]


def test_shared_work_makes_way_for_a_neighbour_but_keeps_what_it_was_promised(affinity, second):
    web = affinity.apply({"name": "web"})["placed"]["web.0"]["pid"]
    taken = second.apply(DB)["placed"]["db.0"]["cpus"]
    [left] = set(affinity.pair) - {taken}
    eventually(lambda: cpus_of(web) == left)
    second.apply({**DB, "name": "more"})
    [problem] = eventually(lambda: affinity.status()["agent"]["problems"])
    assert (cpus_of(web), f"has dedicated CPUs {left}," in problem) == (left, True)
    second.down()
    eventually(lambda: cpus_of(web) == affinity.both)


def test_agents_that_ask_at_once_never_get_the_same_cpu(affinity, second):
    body = {"workloads": [{**DB, "command": ["sleep", "600"]}]}
    with ThreadPoolExecutor() as pool:
        for _ in range(5):
            calls = [
                pool.submit(c.client.request, "POST", "/v1/apply", body) for c in (affinity, second)
            ]
            given = sorted(call.result()["placed"]["db.0"]["cpus"] for call in calls)
            assert given == sorted(affinity.pair)
            for each in (affinity, second):
                each.client.request("POST", "/v1/stop", {"names": ["db"]})


def test_neighbours_can_be_ignored_and_rubbish_always_is(affinity, second):
    folder = Path(os.environ["CORELOT_CLAIMS"])
    os.mkfifo(pipe := folder / "pipe.corelot-claims")
    (text := folder / "text.corelot-claims").write_text(json.dumps({"claims": [{"cpus": 5}]}))
    try:
        taken = affinity.apply(DB)["placed"]["db.0"]["cpus"]
        assert second.apply(DB)["placed"]["db.0"]["cpus"] != taken
        more = {**DB, "name": "more"}
        status = second.apply(more, agent={**second.settings, "ignore_neighbours": True})
        assert status["placed"]["more.0"]["cpus"] == taken
    finally:
        pipe.unlink()
        text.unlink()


def test_a_program_that_keeps_moving_a_workload_is_reported_and_left_its_way(affinity):
    pid = affinity.apply(DB)["placed"]["db.0"]["pid"]

    def meddle():
        os.sched_setaffinity(pid, map(int, affinity.pair))
        return affinity.status()["agent"]["problems"]

    eventually(meddle)
    [problem] = meddle()  # The last repair may have come after the last move.
    assert problem.startswith("db.0: another program")
    assert "keeps rewriting its settings" in affinity("doctor").stdout
    affinity("status")
    assert cpus_of(pid) == affinity.both


def test_an_observer_starts_work_unconfined_and_shows_wanted_beside_actual(two_cpus):
    with corelot_as() as corelot:
        anywhere = cpus_of(os.getpid())
        status = corelot.apply(DB, agent={"observe": True, "reserved_cpus": two_cpus[1]})
        db = eventually(lambda: corelot.instance("db.0"), lambda entry: "usage" in entry)
        assert (db["cpus"], db["actual_cpus"]) == (str(min(set(two_cpus[0]) - {0})), anywhere)
        assert (status["agent"]["enforcement"], status["agent"]["cgroup_root"]) == ("observe", None)
        assert (
            Path(f"/proc/{db['pid']}/cgroup").read_text() == Path("/proc/self/cgroup").read_text()
        )
        assert os.listdir(os.environ["CORELOT_CLAIMS"]) == []
        assert {"WANTED", "ACTUAL", "WAIT", "REMOTE"} <= set(corelot("status").stdout.split())
        assert "only observes" in corelot("run", "--", "true").stderr


def test_only_root_isolates_the_host(nobody):
    refused = nobody("apply", nobody.write(agent={"isolate_host": True}), status=2)
    assert "isolate_host: only root" in refused.stderr
