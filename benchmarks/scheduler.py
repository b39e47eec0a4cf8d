"""The extender and the batch scheduler beside kube-scheduler alone. It needs the lab."""

import errno
import random
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.agent import cpu_seconds
from benchmarks.figures import Figure
from tests.lab.control_plane import PROGRAMS, free_port
from tests.lab.kube_cluster import (
    PODS,
    Cluster,
    bound_to_numa,
    node,
    node_of,
    numa_assignment_of,
    pod,
    refusal_of,
    topology,
)

NODES, PENDING, ROUNDS = 1000, 3000, 3
THEIRS, EXTENDED, OURS = "kube-scheduler", "with the extender", "corelot"
NULL = "with an extender that does nothing"
_EVENTS = "/apis/events.k8s.io/v1/namespaces/default/events"
_CELL, _FRAGMENTED, _ALIGNED = 8, 100, 100


class Run(NamedTuple):
    rate: float
    """Pods a second, from the first bind until the last Event is written."""
    cpu: float
    """In milliseconds for each pod, from the start of the process."""
    memory: float


def measure() -> list[Figure]:
    if not (PROGRAMS / "kube-scheduler").exists():
        raise FileNotFoundError(errno.ENOENT, "", "Kubernetes, from `make test-lab`")
    plain, mixed = defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        for scheduler in (THEIRS, OURS):
            plain[scheduler].append(_throughput(scheduler, pinned=False))
        for scheduler in (THEIRS, NULL, EXTENDED, OURS):
            mixed[scheduler].append(_throughput(scheduler, pinned=True))
    figures = [
        *_compared("plain", plain, "rate", "pods/s", {OURS: {"at_least": 1.3}}),
        *_compared("plain", plain, "cpu", "ms/pod", {OURS: {"at_most": 0.5}}),
        *_compared("plain", plain, "memory", "MiB", {OURS: {"at_most": 1}}),
        *_compared("half pinned", mixed, "rate", "pods/s", {EXTENDED: {"at_least": 0.8}}),
    ]
    for title in (THEIRS, EXTENDED, OURS):
        bound, misplaced = _alignment(title)
        figures.append(Figure(f"{title}, fragmented: bound, of {_ALIGNED}", bound, "pods"))
        most = None if title == THEIRS else 0
        figures.append(
            Figure(f"{title}, fragmented: cannot be aligned", misplaced, "pods", at_most=most)
        )
    return figures


def _compared(
    load: str, runs: dict[str, list[Run]], field: str, unit: str, targets: dict[str, Any]
) -> Iterator[Figure]:
    values = {name: [getattr(run, field) for run in each] for name, each in runs.items()}
    for name, each in values.items():
        title, median = f"{load}, {name}: {field}", statistics.median(each)
        yield Figure(title, median, unit, spread=(min(each), max(each)))
        if name != THEIRS:
            ratio = median / statistics.median(values[THEIRS])
            yield Figure(title, ratio, "x theirs", **targets.get(name, {}))


def _start(cluster: Cluster, scheduler: str) -> int:
    """Return the process to measure."""
    if scheduler == OURS:
        return cluster.start_scheduler().pid
    if scheduler == THEIRS:
        return cluster.start_kube_scheduler("--kube-api-qps=10000", "--kube-api-burst=10000").pid
    port = free_port()
    if scheduler == NULL:
        command = [sys.executable, "-m", "benchmarks.null_extender", str(port)]
        extender = cluster.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        cluster.callback(extender.kill)
        cluster.start_extended_scheduler(port, bindVerb="", preemptVerb="")
        return extender.pid
    extender = cluster.start_extender(port)
    cluster.start_extended_scheduler(port)
    return extender.pid


def _name_of(scheduler: str) -> str:
    return "corelot" if scheduler == OURS else "default-scheduler"


def _throughput(scheduler: str, *, pinned: bool) -> Run:
    chance = random.Random(1)
    with Cluster() as cluster:
        cluster.install("--crds", "topology")
        names, sizes = [f"n{n}" for n in range(NODES)], chance.choices([1, 2, 4], k=PENDING)
        cluster.create(*(node(name, 64) for name in names))
        if pinned:
            cluster.create(*(topology(name, 32, 32) for name in names))
        made = zip(cycle((pod, bound_to_numa if pinned else pod)), sizes)
        cluster.create(
            *(
                make(f"p{n}", cpu, scheduler=_name_of(scheduler))
                for n, (make, cpu) in enumerate(made)
            )
        )
        version = cluster.get(f"{PODS}?limit=1")["metadata"]["resourceVersion"]
        pid = _start(cluster, scheduler)
        cluster.first_change(PODS, version)
        began = time.perf_counter()
        _until(lambda: _count(cluster, _EVENTS) >= PENDING, 0.1)
        seconds, cpu = time.perf_counter() - began, cpu_seconds(pid)
        peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        assert cluster.load().total() == PENDING
    return Run(PENDING / seconds, 1000 * cpu / PENDING, int(peak) / 1024)


def _count(cluster: Cluster, path: str) -> int:
    page = cluster.get(f"{path}?limit=1")
    return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


def _until(holds: Callable[[], bool], pause: float) -> None:
    deadline = time.monotonic() + 300
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError("the scheduler has not finished")
        time.sleep(pause)


def _alignment(scheduler: str) -> tuple[int, int]:
    """Return how many pods of 4 CPUs were bound, and how many of those no NUMA node can hold."""
    chance = random.Random(1)
    free = {(f"n{n}", cell): chance.randint(1, 5) for n in range(_FRAGMENTED) for cell in "01"}
    with Cluster() as cluster:
        cluster.install("--crds", "topology")
        for name in dict.fromkeys(name for name, _ in free):
            cluster.create(node(name, 2 * _CELL), topology(name, _CELL, _CELL))
        cluster.create(*(_holding(name, cell, _CELL - left) for (name, cell), left in free.items()))
        cluster.create(
            *(bound_to_numa(f"p{n}", 4, scheduler=_name_of(scheduler)) for n in range(_ALIGNED))
        )
        _start(cluster, scheduler)
        _until(
            lambda: all(node_of(each) or refusal_of(each) for each in cluster.pods().values()), 0.5
        )
        pods = [
            each for name, each in cluster.pods().items() if name.startswith("p") and node_of(each)
        ]
    room = Counter(name for (name, _), left in free.items() if left >= 4)
    assigned = Counter(
        (node_of(each), cell) for each in pods for cell in numa_assignment_of(each) or ()
    )
    broken = sum(4 * count > free[place] for place, count in assigned.items())
    return len(pods), max((Counter(map(node_of, pods)) - room).total(), broken)


def _holding(name: str, cell: str, cpus: int) -> dict[str, Any]:
    held = bound_to_numa(f"held-{name}-{cell}", cpus, nodeName=name)
    numa_assignment = f'{{"node": "{name}", "numa": {{"{cell}": {{"cpu": {cpus * 1000}}}}}}}'
    held["metadata"]["annotations"]["scheduler.corelot/promise"] = numa_assignment
    return held
