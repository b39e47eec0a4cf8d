"""What a disk writer does to PostgreSQL, under corelot and under the alternatives. It needs root.

Each run first measures the database alone, and its result is relative to that.
"""

import errno
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.agent import corelot
from benchmarks.disk_writer import postgres
from benchmarks.figures import Figure
from corelot.host.linux import procfs
from corelot.host.linux.cgroup.disk_throttle import DiskThrottle
from corelot.host.linux.cgroup.hierarchies import (
    BLKIO,
    UNIFIED,
    find_hierarchies,
    optional_hierarchies,
)
from corelot.host.linux.usage.consumers import disk_bytes
from corelot.host.undo_journal import UndoJournal

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "20"))
ALONE_SECONDS, SETTLING_SECONDS, SECONDS = 6, 45, 12
CAPS = 20, 40, 80  # In MiB/s.
WITH_TARGET, BY_DEFAULT = "corelot, latency of twice alone", "corelot, no settings"


class Result(NamedTuple):
    times_alone: float
    written: float
    """In MiB/s."""
    named: bool
    """A trial has named the writer, and nobody else."""


class Run:
    """The database under load, in a home of its own."""

    def __init__(self, folder: Path, database: postgres.Database, stack: ExitStack) -> None:
        self._stack, self._writer = stack, 0
        self._db = {"name": "db", "cpu": 1, "command": database.command, "stop_signal": "INT"}
        self._fio = ["fio", "--name=w", f"--filename={folder}/written", "--size=2G", "--rw=write"]
        self._fio += ["--bs=1M", "--direct=1", "--ioengine=libaio", "--iodepth=16", "--thread"]
        self._fio += ["--time_based", "--runtime=300", "--output=/dev/null"]
        stack.callback(corelot, "down")
        _apply(self._db)
        self._latencies = stack.enter_context(database.under_load())
        self._alone = self._p99(ALONE_SECONDS)

    def unmanaged(self, *options: str) -> None:
        """At idle priority for the CPU and the disk."""
        writer = subprocess.Popen(["ionice", "-c3", "chrt", "--idle", "0", *self._fio, *options])
        self._stack.callback(writer.wait)
        self._stack.callback(writer.kill)
        self._writer = writer.pid
        time.sleep(2)

    def capped(self, rate: int) -> None:
        """In a cgroup of its own, with the kernel's cap."""
        hierarchies = find_hierarchies() | optional_hierarchies()
        key = UNIFIED if UNIFIED in hierarchies else BLKIO
        cgroup = Path(hierarchies[key].mount, f"corelot-bench-{os.getpid()}")
        cgroup.mkdir()
        self._stack.callback(cgroup.rmdir)
        (throttle := DiskThrottle(UndoJournal())).find_busy_disks()
        self.unmanaged()
        throttle.find_busy_disks()
        throttle.apply([({key: str(cgroup)}, rate << 20)])
        (cgroup / "cgroup.procs").write_text(str(self._writer))
        time.sleep(1)

    def managed(self, *, with_target: bool) -> None:
        if with_target:
            target = round(2 * self._alone, 6)
            page = self._stack.enter_context(postgres.prometheus_page(self._latencies, target))
            latency = {"target": f"{target:f}s", "metrics": page, "histogram": postgres.HISTOGRAM}
            _apply({**self._db, "latency": latency})
        self._writer = _apply({"name": "writer", "qos": "reclaimed", "command": self._fio})
        time.sleep(SETTLING_SECONDS)

    def result(self) -> Result:
        pids = procfs.descendants(self._writer) if self._writer else []
        before, p99 = disk_bytes(pids), self._p99(SECONDS)
        written = (disk_bytes(pids) - before) / SECONDS / 2**20
        placed = json.loads(corelot("status", "--json"))["placed"]
        throttled = [name for name, entry in placed.items() if "throttles" in entry]
        return Result(p99 / self._alone, written, throttled == ["writer.0"])

    def _p99(self, seconds: float) -> float:
        first = len(self._latencies)
        time.sleep(seconds)
        return statistics.quantiles(self._latencies[first:], n=100)[-1]


ARMS: dict[str, Callable[[Run], None]] = {
    "alone again": lambda _: None,
    "idle priority": Run.unmanaged,
    **{f"fixed cap of {cap} MiB/s": partial(Run.capped, rate=cap) for cap in CAPS},
    "paced by fio to 100 MiB/s": lambda run: run.unmanaged("--rate=100M"),
    WITH_TARGET: partial(Run.managed, with_target=True),
    BY_DEFAULT: partial(Run.managed, with_target=False),
}
_MOST_TIMES_ALONE = {WITH_TARGET: 2, BY_DEFAULT: 3}


def measure() -> list[Figure]:
    needs = {
        "fio": shutil.which("fio"),
        "PostgreSQL": postgres.programs(),
        "root": not os.geteuid(),
    }
    if missing := [name for name, found in needs.items() if not found]:
        raise FileNotFoundError(errno.ENOENT, "", " and ".join(missing))
    results: defaultdict[str, list[Result]] = defaultdict(list)
    # /tmp may be in memory.
    with tempfile.TemporaryDirectory(prefix="corelot-bench-", dir="/var/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        os.environ["CORELOT_HOME"], database = f"{folder}/home", postgres.Database(folder)
        for number in range(ROUNDS):
            for arm in random.Random(number).sample(list(ARMS), len(ARMS)):
                with ExitStack() as stack:
                    ARMS[arm](run := Run(folder, database, stack))
                    results[arm].append(run.result())
                print(f"  round {number + 1}, {arm}: {results[arm][-1]}", file=sys.stderr)
    return [figure for arm in ARMS for figure in _figures(arm, results)]


def _figures(arm: str, results: dict[str, list[Result]]) -> Iterator[Figure]:
    runs, most = results[arm], _MOST_TIMES_ALONE.get(arm)
    good_caps = (
        cap
        for cap in CAPS
        if statistics.median(r.times_alone for r in results[f"fixed cap of {cap} MiB/s"])
        <= (most or 0)
    )
    least = max(good_caps, default=0) / 2 or None
    yield _median(f"{arm}: p99", [run.times_alone for run in runs], "x alone", at_most=most)
    yield _median(f"{arm}: written", [run.written for run in runs], "MiB/s", at_least=least)
    if most:
        named = 100 * statistics.mean(run.named for run in runs)
        yield Figure(f"{arm}: writer named", named, "% of runs", at_least=95)


def _median(name: str, values: list[float], unit: str, **bounds: float | None) -> Figure:
    """Its spread is the bootstrapped 95% confidence interval."""
    draw = random.Random(0).choices
    medians = sorted(statistics.median(draw(values, k=len(values))) for _ in range(2000))
    return Figure(
        name, statistics.median(values), unit, spread=(medians[50], medians[-51]), **bounds
    )


def _apply(workload: dict[str, object]) -> int:
    document = {"agent": {"isolate_host": False}, "workloads": [workload]}
    placed = json.loads(corelot("apply", "-", "--json", document=document))["placed"]
    return placed[f"{workload['name']}.0"]["pid"]
