"""How much of the CPU that they want unmanaged processes get beside reclaimed work."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from benchmarks.agent import corelot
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


def share_of_busy(count: int) -> float:
    """Return the part of the time that they were runnable in which they ran, in percent.

    Unlike the wall clock, that leaves out what a hypervisor takes.
    """
    with busy(count) as pids:
        time.sleep(0.3)
        before = ran_and_waited(pids)
        time.sleep(SECONDS)
        ran, waited = (
            after - then for after, then in zip(ran_and_waited(pids), before, strict=True)
        )
    return 100 * ran / (ran + waited)


def ran_and_waited(pids: list[int]) -> tuple[int, int]:
    rows = [Path(f"/proc/{pid}/schedstat").read_text().split() for pid in pids]
    return sum(int(row[0]) for row in rows), sum(int(row[1]) for row in rows)


def measure() -> list[Figure]:
    cpus = len(os.sched_getaffinity(0))
    arms = {
        "baseline: busy processes alone": (nullcontext, None),
        "baseline: beside unmanaged batch work": (busy, None),
        "busy processes beside reclaimed work": (reclaimed, 95),
    }
    shares: dict[str, list[float]] = {name: [] for name in arms}
    with tempfile.TemporaryDirectory(prefix="corelot-bench-") as home:
        os.environ["CORELOT_HOME"] = home
        for _ in range(ROUNDS):
            for name, (neighbours, _) in arms.items():
                with neighbours(cpus * JOBS_PER_CPU):
                    shares[name].append(share_of_busy(cpus))
    return [
        Figure(
            name, statistics.median(got), "%", at_least=arms[name][1], spread=(min(got), max(got))
        )
        for name, got in shares.items()
    ]
