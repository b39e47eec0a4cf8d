"""`pack` on the pods of a production trace, beside best-fit decreasing and a lower bound."""

import csv
import math
import time
from pathlib import Path

from benchmarks.figures import DATA, Figure
from corelot.auction.batch import hold_auction
from corelot.auction.running_instances import account_running
from corelot.auction.types import NodeInfo, PendingInstance, items_of
from corelot.formats.topology.shape import read_shape
from corelot.model.cpuset import CpuSet
from corelot.model.node import Node, NodeConfig
from corelot.model.quantity import GIB, MIB, MILLI, whole_cpus
from corelot.model.settings import AuctionConfig, StrategyName
from corelot.model.workload import NumaPolicy, Qos, Request, Workload

TRACE = "traces/openb_pod_list_default.csv"
NODES, MOST_NODES_USED = 1000, 953
CELLS, CELL_CPUS, CELL_MEMORY = 2, 46, 192 * GIB

Pod = tuple[int, int]
"""Whole CPUs and bytes."""


def read_pods(path: Path) -> list[Pod]:
    """Return the pods that fit one NUMA node."""
    with path.open(newline="") as file:
        pods = [
            (whole_cpus(int(row["cpu_milli"])), int(row["memory_mib"]) * MIB)
            for row in csv.DictReader(file)
        ]
    return [(cpus, memory) for cpus, memory in pods if cpus <= CELL_CPUS and memory <= CELL_MEMORY]


def bound_items(pods: list[Pod]) -> list[PendingInstance]:
    requests = (
        Request(qos=Qos.DEDICATED, numa=NumaPolicy.BIND, millicores=cpus * MILLI, memory=memory)
        for cpus, memory in pods
    )
    return items_of(Workload(name=f"pod{n}", request=each) for n, each in enumerate(requests))


def empty_node_infos() -> list[NodeInfo]:
    topology = read_shape("sockets=2 numa=2 cores=24 threads=2")
    node_config = NodeConfig(reserved_cpus=CpuSet.parse("0,24,48,72"), memory=CELLS * CELL_MEMORY)
    return account_running(
        [Node(name=f"n{n}", topology=topology, node_config=node_config) for n in range(NODES)], []
    )[0]


def lower_bound(pods: list[Pod]) -> int:
    cpus, memory = map(sum, zip(*pods, strict=True))
    return math.ceil(max(cpus / CELL_CPUS, memory / CELL_MEMORY) / CELLS)


def best_fit_decreasing(pods: list[Pod]) -> int:
    """Put each pod, largest first, on the NUMA node with the least left. Return the nodes used."""
    cells: list[Pod] = []
    for cpus, memory in sorted(pods, reverse=True):
        fitting = [cell for cell in cells if cell[0] >= cpus and cell[1] >= memory]
        if fitting:
            cells.remove(chosen := min(fitting))
        else:
            chosen = CELL_CPUS, CELL_MEMORY
        cells.append((chosen[0] - cpus, chosen[1] - memory))
    return math.ceil(len(cells) / CELLS)


def measure() -> list[Figure]:
    pods = read_pods(DATA / TRACE)
    items, node_infos = bound_items(pods), empty_node_infos()
    began = time.process_time()
    result = hold_auction(items, node_infos, AuctionConfig(strategy=StrategyName.PACK))
    seconds = time.process_time() - began
    used = len({award.node for award in result.assignments.values()})
    return [
        Figure(f"pack, {len(pods):,} NUMA-bound pods", used, "nodes", at_most=MOST_NODES_USED),
        Figure("pack, pods left unplaced", len(result.refusals), "pods", at_most=0),
        Figure("pack, CPU time with exact CPUs chosen", seconds, "s", at_most=10),
        Figure("best-fit decreasing", best_fit_decreasing(pods), "nodes"),
        Figure("lower bound from total CPUs and memory", lower_bound(pods), "nodes"),
    ]
