"""Replay traces of CPU use through the advisor, and judge each size against the next sample."""

import csv
import math
from collections.abc import Callable, Iterator, Sequence

from benchmarks.figures import DATA, Figure
from corelot.advise.advisor import Advisor
from corelot.advise.pool_load import PoolPart, SizingInput
from corelot.advise.usage import Sample, Usage
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.node_state import Allocation, NodeState
from corelot.formats.topology.shape import read_shape
from corelot.model.cpuset import EMPTY
from corelot.model.node import NodeConfig
from corelot.model.workload import SHARE, Request

CPUS, JOBS_PER_POOL, CPUS_PER_JOB = 96, 12, 8
Series = Sequence[tuple[float, float]]  # Seconds, and CPUs in use.


def rows(name: str) -> list[list[float]]:
    with (DATA / "traces" / name).open(newline="") as file:
        return [[float(cell) for cell in row] for row in list(csv.reader(file))[1:]]


def google() -> list[Series]:
    table = rows("google2011_job_cpu_5min.csv")
    starts = range(1, len(table[0]) - JOBS_PER_POOL + 1, JOBS_PER_POOL)
    return [
        [(row[0], sum(row[start : start + JOBS_PER_POOL]) / 100 * CPUS_PER_JOB) for row in table]
        for start in starts
    ]


def alibaba() -> list[Series]:
    return [[(row[0], row[1] / 100 * CPUS) for row in rows("alibaba2018_cluster_cpu_10s.csv")]]


def katalyst(series: Series) -> Iterator[float]:
    return (math.ceil(1.25 * use + 4) for _, use in series)


def corelot(threads: int) -> Callable[[Series], Iterator[float]]:
    topology = read_shape(f"cores={CPUS // threads} threads={threads}")
    node_state = NodeState.empty(Allocatable.of(topology, NodeConfig(reserved_cpus=EMPTY)))

    def sizes(series: Series) -> Iterator[float]:
        request = Request(millicores=math.ceil(series[0][1]) * 1000)
        sizing_input = SizingInput(
            node_state=node_state.with_allocation("pool.0", Allocation(request=request))
        )
        advisor = Advisor()
        for time, use in series:
            verdict = advisor.advise(
                sizing_input, Sample(time=time, instances={"pool.0": Usage(use)})
            )
            yield verdict.sizes[PoolPart(SHARE)].cpus

    return sizes


def judge(pools: list[Series], rule: Callable[[Series], Iterator[float]]) -> tuple[float, float]:
    """Return the mean of the unused CPUs, and the percentage of samples that were short."""
    gaps = [
        size - use
        for series in pools
        for size, (_, use) in zip(rule(series), series[1:], strict=False)
    ]
    return sum(max(gap, 0) for gap in gaps) / len(gaps), 100 * sum(g < 0 for g in gaps) / len(gaps)


def measure() -> list[Figure]:
    rules = {
        "baseline: 1.25 x use + 4, rounded up": katalyst,
        "corelot, one thread a core": corelot(1),
        "corelot, two threads a core": corelot(2),
    }
    figures = []
    for trace, pools in (("Google", google()), ("Alibaba", alibaba())):
        for name, rule in rules.items():
            unused, short = judge(pools, rule)
            bounds = (4.8, 0.1) if trace == "Google" and rule is not katalyst else (None, None)
            figures.append(Figure(f"{trace}, {name}: unused", unused, "CPUs", at_most=bounds[0]))
            figures.append(Figure(f"{trace}, {name}: short", short, "%", at_most=bounds[1]))
    return figures
