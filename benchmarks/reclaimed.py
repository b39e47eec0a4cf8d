"""How much of the CPU that they want unmanaged processes get beside reclaimed work."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.agent import corelot, cpu_seconds
from benchmarks.figures import Figure

BUSY = ["sh", "-c", "while :; do :; done"]
ROUNDS, SECONDS, JOBS_PER_CPU = 5, 2.0, 2


@contextmanager
def busy(count: int) -> Iterator[list[int]]:
    with ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(BUSY)) for _ in range(count)]
        for process in processes:
            stack.callback(process.kill)
        yield [process.pid for process in processes]


@contextmanager
def reclaimed(count: int) -> Iterator[None]:
    batch = {"name": "batch", "qos": "reclaimed", "replicas": count, "command": BUSY}
    try:
        corelot("apply", "-", document={"workloads": [batch], "agent": {"isolate_host": False}})
        yield
    finally:
        corelot("down")


def used_by_busy(count: int) -> float:
    with busy(count) as pids:
        time.sleep(0.3)
        began, before = time.monotonic(), sum(map(cpu_seconds, pids))
        time.sleep(SECONDS)
        return (sum(map(cpu_seconds, pids)) - before) / (time.monotonic() - began)


def measure() -> list[Figure]:
    cpus = len(os.sched_getaffinity(0))
    arms = {"unmanaged": (busy, None), "reclaimed": (reclaimed, 95)}
    shares: dict[str, list[float]] = {name: [] for name in arms}
    with tempfile.TemporaryDirectory(prefix="corelot-bench-") as home:
        os.environ["CORELOT_HOME"] = home
        for _ in range(ROUNDS):
            alone = used_by_busy(cpus)
            for name, (neighbours, _) in arms.items():
                with neighbours(cpus * JOBS_PER_CPU):
                    shares[name].append(100 * used_by_busy(cpus) / alone)
    return [
        Figure(
            f"CPU time of other processes beside {name} batch work, of theirs alone",
            statistics.median(shares[name]),
            "%",
            at_least=target,
            spread=(min(shares[name]), max(shares[name])),
        )
        for name, (_, target) in arms.items()
    ]
