"""The agent and its advisor as processes of their own on this machine, in real time."""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest

from corelot.agent.katalyst.messages import FeatureGate
from corelot.agent.loops.advice import STALE_SECONDS
from tests.live.conftest import two_cpus  # noqa: F401
from tests.support.katalyst import ScriptedAdvisor, checkpoint_at, pod, pool, response
from tests.support.live import corelot_as, cpus_of, eventually

BOTH_FLOWS = pytest.mark.parametrize("get_advice", [True, False], ids=["GetAdvice", "stream"])
WEB, BATCH = {"name": "web", "cpu": "500m"}, {"name": "batch", "qos": "reclaimed"}


class Pair:
    """One CPU is for workloads, and the others are reserved."""

    def __init__(self, corelot, processes, cpu, reserved):
        self.corelot, self.cpu, self.reserved = corelot, str(cpu), reserved
        self.socket = corelot.folder / "advice" / "cpu_advisor.sock"
        self.log = corelot.folder / "both.log"
        self._processes = processes

    def agent(self, *workloads):
        settings = {"reserved_cpus": self.reserved, "ramp_up": 0}
        file = self.corelot.write(*workloads, agent=settings)
        return self._start("agent", file, "--advisor", "advice/cpu_advisor.sock")

    def advisor(self, *flags, get_advice=True):
        flags += () if get_advice else ("--stream-only",)
        return self._start("advisor", "advice/cpu_advisor.sock", *flags)

    def advice(self):
        [node] = self.corelot.status()["nodes"].values()
        return node["advice"]

    def advised(self, name):
        return self.advice()["pools"].get(name, {}).get("advised")

    def problems(self):
        return "\n".join(self.corelot.status()["agent"]["problems"])

    def _start(self, *arguments):
        with self.log.open("a") as log:
            process = self.corelot.start(*arguments, "--json", stdout=subprocess.PIPE, stderr=log)
        self._processes.enter_context(process)
        self._processes.callback(process.kill)
        assert json.loads(process.stdout.readline() or "{}"), self.log.read_text()
        return process


@pytest.fixture
def pair(two_cpus):  # noqa: F811
    (first, second), others = two_cpus
    with corelot_as() as corelot, ExitStack() as processes:
        pair = Pair(corelot, processes, second, [first, *others])
        yield pair
        assert not pair.log.exists() or "Traceback" not in pair.log.read_text()


@BOTH_FLOWS
def test_either_side_may_be_killed_and_started_again(pair, get_advice):
    advisor, agent = pair.advisor("--overlap", get_advice=get_advice), pair.agent(WEB, BATCH)
    web = pair.corelot.until("web.0", state="running")["pid"]
    eventually(lambda: pair.advised("share") == pair.advised("reclaim") == 1)

    advisor.kill()
    assert pair.corelot.apply({"name": "api", "pool": "front"})["placed"]["api.0"]["pid"]
    eventually(pair.problems, lambda text: f"at {pair.socket}: nothing listens there" in text)
    assert pair.advised("front") is None
    advisor = pair.advisor(get_advice=get_advice)
    eventually(lambda: pair.advised("front") and not pair.problems())

    agent.kill()
    agent.wait()
    agent = pair.agent({"name": "jobs", "pool": "back"})
    eventually(lambda: pair.advised("back") and not pair.problems())
    assert (pair.corelot.instance("web.0")["pid"], cpus_of(web)) == (web, pair.cpu)

    for process in (advisor, agent):
        process.terminate()
        assert process.wait() == 0
    assert list(pair.socket.parent.iterdir()) == []


def test_the_built_in_advisor_stands_in_while_the_outside_one_is_stalled(pair):
    advisor = pair.advisor("--no-overlap")
    pair.agent(WEB)
    eventually(lambda: pair.advised("share"))
    advisor.send_signal(signal.SIGSTOP)
    pair.corelot("run", "--cpu", "100m", "--", "true")
    eventually(pair.problems, lambda text: "no answer came in time" in text)
    assert pair.advice()["source"] == "outside"
    time.sleep(STALE_SECONDS / 2)  # Waiting for all of it would outlast `eventually`.
    eventually(lambda: pair.advice()["source"] == "built-in")
    assert "the built-in advisor stands in" in pair.problems()
    advisor.send_signal(signal.SIGCONT)
    eventually(lambda: pair.advice()["source"] == "outside" and not pair.problems())


def test_a_stalled_agent_does_not_end_the_stream(pair):
    pair.advisor(get_advice=False)
    agent = pair.agent(WEB)
    eventually(lambda: pair.advised("share"))
    agent.send_signal(signal.SIGSTOP)
    eventually(pair.log.read_text, lambda text: "cpu_plugin.sock: no answer came in time" in text)
    agent.send_signal(signal.SIGCONT)
    pair.corelot.apply({"name": "api", "pool": "front"})
    eventually(lambda: pair.advised("front"))
    assert "ListAndWatch at" not in pair.log.read_text()


def test_the_advisor_measures_the_agents_workloads(pair):
    pair.agent({"name": "busy", "cpu": "100m", "command": ["sh", "-c", "while :; do :; done"]})
    pair.advisor("--machine", f"cores={os.cpu_count() + 8}")  # So that there is room to grow.
    eventually(pair.log.read_text, lambda text: "'share' gets 2: it used" in text)
    eventually(pair.problems, lambda text: "the machine has" in text)


def test_no_kind_of_invalid_advice_changes_anything(pair):
    reserve = pool("reserve", ("R", len(pair.reserved)))
    db = pod("db.0", "dedicated", ("X", 1))
    invalid = {
        "no message of this protocol": b"\xff",
        "does not know the dedicated instance db.0": response(reserve),
        "'gone.0/main', which is not here": response(reserve, db, pod("gone.0", "dedicated")),
        "gives db.0 2 CPUs": response(reserve, pod("db.0", "dedicated", ("X", 2))),
        "lacks the pool reserve": response(db),
        "gives the pool reserve 9,999 CPUs": response(pool("reserve", ("R", 9999)), db),
        "must be one block": response(pool("reserve", ("R", 1), ("Q", 1)), db),
        "block X has sizes": response(reserve, db, pool("reclaim", ("X", 2))),
        "block X is under NUMA keys": response(reserve, db, pool("reclaim", ("X", 1, 0))),
        "beyond an int64": response(reserve, db, pool("a", ("A", 2**63))),
        "cannot be the id": response(reserve, db, pool("a", ("", 1))),
        "is on NUMA node 999": response(reserve, db, pool("a", ("A", 1, 999))),
        "block A of a needs 1 CPU; the machine has 0": response(reserve, db, pool("a", ("A", 1))),
        "the pool a has no CPUs": response(reserve, db, pool("a", ("A", 0))),
        "pool a has the owner 'b'": response(reserve, db, {"a": pool("b")["b"]}),
        "the pool interrupt": response(reserve, db, pool("interrupt")),
        "cannot be in 'share'": response(reserve, db, pod("batch.0", "share")),
        "feature gate": response(reserve, db, supported_gates={"g": FeatureGate(mandatory=True)}),
    }
    pair.agent({"name": "db", "qos": "dedicated", "cpu": 1, "lend": True}, BATCH)
    pids = [pair.corelot.until(name, state="running")["pid"] for name in ("db.0", "batch.0")]
    plugin = pair.socket.with_name("cpu_plugin.sock")
    before = checkpoint_at(plugin)
    [held] = before.entries["db.0"].entries["main"].assignments.values()
    assert held == pair.cpu
    with ScriptedAdvisor(pair.socket, get_advice=False) as script:
        for cause, advice in invalid.items():
            script.say(advice)
            eventually(pair.log.read_text, lambda text, cause=cause: cause in text)
            assert checkpoint_at(plugin) == before
            assert [cpus_of(pid) for pid in pids] == [pair.cpu] * 2
        script.say(response(reserve, db))  # Sound, and it lends nothing.
        pair.corelot.until("batch.0", state="paused")
        script.say(response(reserve, db, pool("reclaim", ("X", 1))))
        pair.corelot.until("batch.0", state="running")
        assert (pair.problems(), len(script.received("ListAndWatch"))) == ("", 1)


def test_what_the_commands_refuse(pair):
    none = pair.corelot.write(agent={"reserved_cpus": ""})
    refused = pair.corelot("agent", none, "--advisor", pair.socket, status=2)
    assert "needs a reserved CPU" in refused.stderr
    pair.advisor()
    assert "another process listens" in pair.corelot("advisor", pair.socket, status=1).stderr
    pair.agent()
    with corelot_as() as other:
        file = other.write(agent={"reserved_cpus": pair.reserved})
        second = other("agent", file, "--advisor", pair.socket, status=1)
        assert "another process listens" in second.stderr
    assert "reserve" in checkpoint_at(pair.socket.with_name("cpu_plugin.sock")).entries
