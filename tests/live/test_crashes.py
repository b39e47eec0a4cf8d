import os
import random
import signal
import threading
import time
from contextlib import suppress
from subprocess import DEVNULL

import pytest

from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError
from tests.support.live import cpus_of, eventually, is_alive, parent_of, proc, until_agent_ends

MOMENTS = 25  # With each of the two ways of enforcing.


def test_a_new_agent_adopts_everything_where_it_is(each):
    release = each.folder / "release"
    waiting = ["sh", "-c", f"echo ran; until [ -e {release} ]; do sleep 0.02; done; exit 3"]
    db = {"name": "db", "qos": "dedicated", "cpu": 1}
    before = each.apply(db, {"name": "web"}, {"name": "job", "type": "task", "command": waiting})[
        "placed"
    ]
    each.kill_agent()
    release.touch()
    eventually(lambda: not os.path.exists(f"/proc/{before['job.0']['pid']}"))
    assert each.json("status")["placed"]["job.0"]["exit_status"] == 3
    after = each.apply(db)["placed"]
    assert [after[name] for name in ("db.0", "web.0")] == [before["db.0"], before["web.0"]]
    each.until("job.0", state="failed", exit_status=3)
    assert each("logs", "job").stdout == "ran\n"
    os.kill(before["db.0"]["pid"], signal.SIGKILL)
    assert each.until("db.0", state="running", restarts=1)["cpus"] == before["db.0"]["cpus"]


class Churn:
    """Keeps an agent busy, and remembers what the agent has acknowledged."""

    def __init__(self, corelot):
        self.client, self.starts = Client(Home(corelot.home)), corelot.folder / "starts"
        self.sent, self.acknowledged, self.doubtful, self.stopped = [], set(), set(), set()

    def workload(self, name, then, **keys):
        return {
            "name": name,
            "command": ["sh", "-c", f"echo {name} $$ >> {self.starts}; {then}"],
            **keys,
        }

    def run(self):
        with suppress(CorelotError):
            while True:
                self.step()

    def step(self):
        number = len(self.sent)
        self.sent.append(
            [
                self.workload(f"task{number}", "true", type="task"),
                self.workload(f"web{number}", "exec sleep 600"),
                self.workload(f"db{number}", "exec sleep 600", qos="dedicated", cpu=1),
            ]
        )
        self.apply_last()
        services = {f"{n}.0" for n in self.acknowledged - self.stopped if not n.startswith("task")}
        present = self.client.status()
        old = sorted(services - {f"web{number}.0", f"db{number}.0"})
        self.doubtful |= {name[:-2] for name in old}
        names = [name for name in old if name in present["placed"] or name in present["unplaced"]]
        self.client.request("POST", "/v1/stop", {"names": names})
        self.stopped |= {name[:-2] for name in old}

    def apply_last(self):
        self.client.request("POST", "/v1/apply", {"workloads": self.sent[-1]})
        self.acknowledged |= {workload["name"] for workload in self.sent[-1]}

    def started(self):
        lines = self.starts.read_text().splitlines() if self.starts.exists() else []
        return [(name, int(pid)) for name, pid in map(str.split, lines)]


def is_calm(status):
    busy = (
        e["state"] == "starting" or "stopping" in e or (e["type"] == "task" and e["pid"])
        for e in status["placed"].values()
    )
    return not any(busy) and all(e["reason"] != "queued" for e in status["unplaced"].values())


@pytest.mark.timeout(300)
def test_kill_9_at_any_moment_loses_nothing_and_doubles_nothing(either):
    churn, chance = Churn(either), random.Random(either.status()["agent"]["enforcement"])
    for _ in range(MOMENTS):
        agent, client = churn.client.status()["agent"]["pid"], threading.Thread(target=churn.run)
        client.start()
        time.sleep(chance.uniform(0, 0.12))
        os.kill(agent, signal.SIGKILL)
        client.join()
        until_agent_ends(agent, churn.client)
        assert churn.client.start_agent()
        status = eventually(churn.client.status, is_calm)
        known = {name[:-2] for name in (*status["placed"], *status["unplaced"])}
        assert churn.acknowledged - churn.doubtful <= known
        assert not churn.stopped & known
        churn.apply_last()  # As a user would who got no answer.
        check_processes(churn, eventually(churn.client.status, is_calm)["placed"])
    ran = {name for name, _ in churn.started()}
    assert {name for name in churn.acknowledged if name.startswith("task")} <= ran


def check_processes(churn, placed):
    running = {name[:-2]: entry for name, entry in placed.items() if entry["pid"]}
    started = eventually(churn.started, lambda found: running.keys() <= dict(found).keys())
    assert len(started) == len(dict(started)), "something was started twice"
    assert {(n, pid) for n, pid in started if is_alive(pid)} == {
        (n, e["pid"]) for n, e in running.items()
    }
    actual = {name: CpuSet.parse(cpus_of(entry["pid"])) for name, entry in running.items()}
    for name, entry in running.items():
        assert str(actual[name]) == entry["cpus"]
        if entry["pool"] == "dedicated":
            assert [other for other in actual if actual[other] & actual[name]] == [name]


def test_an_agent_that_a_workload_started_is_no_part_of_it(affinity):
    agent = affinity.status()["agent"]["pid"]
    start_anew = f'kill -9 {agent}; sleep 0.2; "$@"; exec sleep 600'
    inner = affinity.argv("apply", affinity.write({"name": "web"}))
    flags = "--name", "shell", "--qos", "reclaimed"
    with affinity.start(
        "run", *flags, "--", "sh", "-c", start_anew, "-", *inner, stdout=DEVNULL, stderr=DEVNULL
    ):
        eventually(lambda: not is_alive(agent))
        web = affinity.until("web.0", state="running")["pid"]
        affinity("stop", "shell")
    assert is_alive(web)
    assert os.geteuid() != 0 or os.sched_getscheduler(web) == os.SCHED_OTHER


def test_down_ends_a_late_process_that_was_to_resume_paused_work(affinity):
    batch = affinity.send({"name": "batch", "qos": "reclaimed"})["placed"]["batch.0"]["pid"]
    shim = parent_of(batch)
    affinity.kill_agent()
    [late] = eventually(lambda: {*proc(shim, f"task/{shim}/children").split()} - {str(batch)})
    os.kill(int(late), signal.SIGSTOP)  # As if it were slow to start.
    affinity("down")
    assert not is_alive(late)
