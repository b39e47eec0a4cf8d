"""`corelot kube scheduler` beside kube-scheduler, each on a fresh server. It needs the lab."""

import errno
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.agent import cpu_seconds
from benchmarks.figures import Figure
from tests.lab.control_plane import PROGRAMS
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
THEIRS, OURS = "default-scheduler", "corelot"
_TITLES = {THEIRS: "kube-scheduler", OURS: "corelot"}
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
    runs = defaultdict(list)
    for _ in range(ROUNDS):
        for scheduler in _TITLES:
            runs[scheduler].append(_throughput(scheduler))
    figures = []
    kinds = (
        ("rate", "pods/s", {"at_least": 1.3}),
        ("cpu", "ms/pod", {"at_most": 0.5}),
        ("memory", "MiB", {"at_most": 1}),
    )
    for field, unit, bound in kinds:
        values = {name: [getattr(run, field) for run in each] for name, each in runs.items()}
        medians = {name: statistics.median(each) for name, each in values.items()}
        figures += [
            Figure(f"{_TITLES[n]}: {field}", medians[n], unit, spread=(min(v), max(v)))
            for n, v in values.items()
        ]
        figures.append(
            Figure(f"corelot: {field}", medians[OURS] / medians[THEIRS], "x theirs", **bound)
        )
    for scheduler, title in _TITLES.items():
        bound, misplaced = _alignment(scheduler)
        figures.append(Figure(f"{title}, fragmented: bound, of {_ALIGNED}", bound, "pods"))
        most = 0 if scheduler == OURS else None
        figures.append(
            Figure(f"{title}, fragmented: cannot be aligned", misplaced, "pods", at_most=most)
        )
    return figures


def _start(cluster: Cluster, scheduler: str) -> int:
    if scheduler == OURS:
        return cluster.start_scheduler().pid
    return cluster.start_kube_scheduler("--kube-api-qps=10000", "--kube-api-burst=10000").pid


def _throughput(scheduler: str) -> Run:
    chance = random.Random(1)
    with Cluster() as cluster:
        cluster.install()
        cluster.create(*(node(f"n{number}", 64) for number in range(NODES)))
        cluster.create(
            *(pod(f"p{n}", chance.choice([1, 2, 4]), scheduler=scheduler) for n in range(PENDING))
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
        cluster.create(*(bound_to_numa(f"p{n}", 4, scheduler=scheduler) for n in range(_ALIGNED)))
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
