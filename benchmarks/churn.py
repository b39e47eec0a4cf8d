"""Whether an agent leaks while work comes and goes under ever new names.

Each agent is measured with its shim, at rest, with nothing placed: after a third of the time, and
at the end.
"""

import itertools
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.agent import CORELOT, cpu_seconds, resident_megabytes
from benchmarks.figures import Figure
from corelot.agent.client import Client, Json
from corelot.agent.home import Home
from corelot.agent.process.logs import MOST_OLD_LOGS, PRUNE_SECONDS
from corelot.cli.commands.apply import take_down
from corelot.model.cpuset import CpuSet

STEP_SECONDS, MOST_WORKLOADS = 0.4, 12
SERVICE = ["sh", "-c", "echo started; sleep 3600 & wait"]


@dataclass(frozen=True)
class Holdings:
    megabytes: float
    descriptors: int
    threads: int
    children: int
    cgroups: int
    cpus: int
    logs: int
    home_megabytes: float


class Churn:
    def __init__(self, home: Path, settings: Json) -> None:
        self.client, self._chance = Client(Home(home)), random.Random(0)
        self._names = (f"w{number}" for number in itertools.count())
        self._workloads: dict[str, Json] = {}
        self._clients: list[subprocess.Popen[bytes]] = []
        self.events: Counter[str] = Counter()
        self.client.start_agent({"agent": {**settings, "isolate_host": False}})
        status = self.client.status()
        self.agent, self._pooled = status["agent"], _pooled(status)

    def step(self) -> None:
        self._clients = [each for each in self._clients if each.poll() is None]
        odds = {self.arrival: 12, self.resize: 3, self.crash: 2, self.run: 1}
        [event] = self._chance.choices(list(odds), list(odds.values()))
        event()
        self.events[event.__name__] += 1

    def arrival(self) -> None:
        if len(self._workloads) >= MOST_WORKLOADS:
            self._stop([self._chance.choice(list(self._workloads))])
        name, roll = next(self._names), self._chance.random()
        kinds = {"cpu": "50m"}, {"cpu": "50m", "pool": name}, {"qos": "reclaimed"}
        [kind] = self._chance.choices([*kinds, {"qos": "dedicated", "cpu": 1}], [6, 1, 2, 1])
        task = {"type": "task", "command": ["sh", "-c", f"echo ran; exit {int(roll < 0.1)}"]}
        self._apply({"name": name, **kind, **(task if roll < 0.4 else {"command": SERVICE})})

    def resize(self) -> None:
        if self._workloads:
            workload = self._chance.choice(list(self._workloads.values()))
            whole = workload.get("qos") == "dedicated"
            cpu = self._chance.randint(1, 2) if whole else f"{self._chance.randint(10, 100)}m"
            self._apply({**workload, "cpu": cpu})

    def crash(self) -> None:
        placed = self.client.status()["placed"].values()
        if pids := [each["pid"] for each in placed if each["pid"] and each["type"] == "service"]:
            with suppress(ProcessLookupError):
                os.kill(self._chance.choice(pids), signal.SIGKILL)

    def run(self) -> None:
        """Half of these clients are killed, and leave a child behind."""
        script = self._chance.choice(["sleep 1", "sleep 1 & kill -9 $$"])
        env = {**os.environ, "CORELOT_HOME": str(self.client.home.path)}
        command = [CORELOT, "run", "--name", next(self._names), "--", "sh", "-c", script]
        self._clients.append(subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL))

    def drain(self) -> None:
        for client in self._clients:
            client.wait()
        self._stop(list(self._workloads))

    def holdings(self) -> Holdings:
        home, pid, root = self.client.home, self.agent["pid"], self.agent["cgroup_root"]
        [shim, *others] = _children(pid)
        threads = [*Path(f"/proc/{pid}/task").iterdir(), *Path(f"/proc/{shim}/task").iterdir()]
        files = (each for each in home.path.rglob("*") if each.is_file())
        return Holdings(
            megabytes=resident_megabytes(pid) + resident_megabytes(shim),
            descriptors=sum(len(os.listdir(f"/proc/{each}/fd")) for each in (pid, shim)),
            threads=len(threads),
            children=len(others) + len(_children(shim)),
            cgroups=_cgroups(Path(root)) if root else 0,
            cpus=len(self._pooled - _pooled(self.client.status())),
            logs=len(os.listdir(home.logs)),
            home_megabytes=sum(each.stat().st_size for each in files) / 1e6,
        )

    def _apply(self, workload: Json) -> None:
        self._workloads[workload["name"]] = workload
        self.client.request("POST", "/v1/apply", {"workloads": [workload]})

    def _stop(self, names: list[str]) -> None:
        self.client.request("POST", "/v1/stop", {"names": names})
        for name in names:
            del self._workloads[name]


def _children(pid: int) -> list[int]:
    listed = (each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children"))
    return [int(child) for text in listed for child in text.split()]


def _pooled(status: Json) -> CpuSet:
    [node] = status["nodes"].values()
    return CpuSet.parse(node["pools"]["share"])


def _cgroups(root: Path) -> int:
    """Version 1 has a tree of this name in each hierarchy."""
    depth = "*/" * (len(root.relative_to("/sys/fs/cgroup").parts) - 1)
    trees = {each.resolve() for each in Path("/sys/fs/cgroup").glob(f"{depth}{root.name}")}
    return sum(1 for tree in trees for _ in os.walk(tree))


def _phase(churns: list[Churn], seconds: float) -> list[Holdings]:
    end = time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        for churn in churns:
            churn.step()
        time.sleep(max(began + STEP_SECONDS - time.monotonic(), 0))
    for churn in churns:
        churn.drain()
    time.sleep(PRUNE_SECONDS + 2)
    return [churn.holdings() for churn in churns]


def _figures(churn: Churn, early: Holdings, late: Holdings) -> list[Figure]:
    method = churn.agent["enforcement"]
    figures = [Figure(f"{method}: {event}", count, "") for event, count in churn.events.items()]
    for field, name, unit, at_most in (
        ("megabytes", "resident memory", "MB", early.megabytes + 1),
        ("descriptors", "descriptors", "", early.descriptors),
        ("threads", "threads", "", early.threads),
        ("children", "child processes", "", 0),
        ("cgroups", "cgroups", "", early.cgroups),
        ("cpus", "CPUs held", "", 0),
        ("logs", "log files", "", MOST_OLD_LOGS),
        # The agent's own log is still growing towards its first rotation.
        ("home_megabytes", "size of its home", "MB", None),
    ):
        figures += [
            Figure(f"{method}: {name}, early", getattr(early, field), unit),
            Figure(f"{method}: {name}, late", getattr(late, field), unit, at_most=at_most),
        ]
    return [*figures, Figure(f"{method}: its CPU time", cpu_seconds(churn.agent["pid"]), "s")]


def measure(minutes: float) -> list[Figure]:
    with ExitStack() as stack:
        churns = []
        for settings in ({}, {"cgroup_root": "none"}):
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="corelot-bench-"))
            os.environ["CORELOT_CLAIMS"] = home  # Or each would make way for the other.
            churns.append(churn := Churn(Path(home), settings))
            stack.callback(take_down, churn.client)
        early, late = _phase(churns, minutes * 20), _phase(churns, minutes * 40)
        return [each for row in zip(churns, early, late, strict=True) for each in _figures(*row)]
