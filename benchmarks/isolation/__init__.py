"""What neighbours do to services, under corelot and under the alternatives. It needs root.

Each run is paired with a measurement of the service alone, just before it.
"""

import errno
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Figure
from benchmarks.isolation.arms import Bench, Result
from benchmarks.isolation.cases import CASES, Case, Managed, Unmanaged
from benchmarks.isolation.services import postgres_programs

_ALONE_SECONDS, _LITTLE_STEAL, _MOST_TRIES = 3, 3.0, 60
_HEAVY_WRITER, _RECOVERY_SECONDS = 200, 3  # A disk is slow for a while after so many MiB/s.


class Run(NamedTuple):
    case: str
    round: int
    arm: str
    times_alone: float
    idle_used: float
    disk: float
    blamed: list[str]
    alone_ms: float
    steal: float
    """In percent, beside the neighbour."""


def measure(cases: list[str], rounds: int, results: Path | None) -> list[Figure]:
    """The `results` file gains each round as it ends, and those that it has are not run again."""
    needs = {name: shutil.which(name) for name in ("fio", "stress-ng", "redis-server", "nginx")}
    needs |= {"PostgreSQL": postgres_programs(), "root": not os.geteuid()}
    if missing := [name for name, found in needs.items() if not found]:
        raise FileNotFoundError(errno.ENOENT, "", " and ".join(missing))
    runs = read_runs(results) if results and results.exists() else []
    done = {(run.case, run.round) for run in runs}
    # /tmp may be in memory.
    with tempfile.TemporaryDirectory(prefix="corelot-bench-", dir="/var/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        services = {kind: kind(folder) for kind in {CASES[each].service for each in cases}}
        for number in range(rounds):
            shuffled = random.Random(number).sample(cases, len(cases))
            for case in (each for each in shuffled if (each, number) not in done):
                with ExitStack() as stack:
                    bench = Bench(folder, services[CASES[case].service], stack)
                    runs += (new := list(_round(bench, case, number)))
                with results.open("a") if results else nullcontext(sys.stderr) as file:
                    file.writelines(json.dumps(run._asdict()) + "\n" for run in new)
    by_arm = grouped(runs)
    return [each for case in cases for each in _figures(case, by_arm[case])]


def read_runs(results: Path) -> list[Run]:
    return [Run(**json.loads(line)) for line in results.read_text().splitlines()]


def grouped(runs: list[Run]) -> dict[str, dict[str, list[Run]]]:
    """By case and arm."""
    found: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        found[run.case][run.arm].append(run)
    return found


def median_and_interval(values: list[float]) -> tuple[float, tuple[float, float]]:
    """That is the bootstrapped 95% confidence interval of the median."""
    draw = random.Random(0).choices
    medians = sorted(statistics.median(draw(values, k=len(values))) for _ in range(2000))
    return statistics.median(values), (medians[50], medians[-51])


def _round(bench: Bench, name: str, number: int) -> Iterator[Run]:
    case, is_fresh = CASES[name], True
    alone: Result | None = None
    for title in random.Random(f"{name} {number}").sample(list(case.arms), len(case.arms)):
        arm = case.arms[title]
        if isinstance(arm, Managed) and not is_fresh:
            bench.restart_agent()
            alone = None
        alone = alone or _alone(bench)
        with _start(bench, case, arm, alone.p99):
            time.sleep(arm.wait if arm else 0)
            result = bench.measure(arm.seconds if arm else _ALONE_SECONDS)
        yield _paired(name, number, title, result, alone)
        os.sync()
        time.sleep(_RECOVERY_SECONDS * (result.disk > _HEAVY_WRITER))
        is_fresh = is_fresh and not arm
        if isinstance(arm, Managed):  # That took long.
            alone = None


def _alone(bench: Bench) -> Result:
    """Wait a while for a hypervisor to steal little, since its delays would hide any neighbour."""
    for _ in range(_MOST_TRIES):
        if (result := bench.measure(_ALONE_SECONDS)).steal <= _LITTLE_STEAL:
            break
    return result


def _paired(case: str, number: int, arm: str, result: Result, alone: Result) -> Run:
    return Run(
        case,
        number,
        arm,
        times_alone=round(result.p99 / alone.p99, 3),
        idle_used=round(result.idle_used, 1),
        disk=round(result.disk, 1),
        blamed=result.blamed,
        alone_ms=round(alone.p99 * 1000, 2),
        steal=round(result.steal, 1),
    )


def _start(
    bench: Bench, case: Case, arm: Managed | Unmanaged | None, alone: float
) -> AbstractContextManager[None]:
    if isinstance(arm, Managed):
        keys = {"cpu": arm.requests} if arm.requests else {"qos": "reclaimed"}
        return bench.managed(case.neighbour, keys, arm.target * alone)
    if arm:
        return bench.in_cgroup(case.neighbour, millicores=arm.millicores, disk_cap=arm.disk_cap)
    return nullcontext()


def _figures(name: str, by_arm: dict[str, list[Run]]) -> Iterator[Figure]:
    case = CASES[name]
    programs = {command[0] for command in case.neighbour.values()}
    for title, arm in case.arms.items():
        if not (runs := by_arm[title]):
            continue
        ours = arm if isinstance(arm, Managed) else Managed(0, 0, None)
        label = f"{name}, {title}, {len(runs)} rounds"
        ratios = [run.times_alone for run in runs]
        yield _median(f"{label}: p99", ratios, "x alone", at_most=ours.most_times_alone)
        if arm and "stress-ng" in programs:
            used = [run.idle_used for run in runs]
            yield _median(f"{label}: idle CPU", used, "%", at_least=ours.least_idle_used)
        if "fio" in programs:
            least = _best_cap(case, by_arm, ours.most_times_alone or 0) / 2 or None
            yield _median(f"{label}: disk", [run.disk for run in runs], "MiB/s", at_least=least)
        if ours.guilty is not None:
            right = 100 * statistics.mean(run.blamed == ours.guilty for run in runs)
            yield Figure(f"{label}: rightly blamed", right, "% of runs", at_least=95)


def _best_cap(case: Case, by_arm: dict[str, list[Run]], most_times_alone: float) -> int:
    caps = {n: arm.disk_cap for n, arm in case.arms.items() if isinstance(arm, Unmanaged)}
    medians = {n: statistics.median(run.times_alone for run in by_arm[n]) for n in caps}
    return max((cap for n, cap in caps.items() if medians[n] <= most_times_alone), default=0)


def _median(name: str, values: list[float], unit: str, **bounds: float | None) -> Figure:
    median, interval = median_and_interval(values)
    return Figure(name, median, unit, spread=interval, **bounds)
