"""Admission and pool layout on large machines."""

import random
import time
from itertools import combinations

from benchmarks.figures import Figure, median_seconds
from corelot.allocate.admission import admit
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.dedicated_cpus import aligned
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.placement import place_all
from corelot.allocate.pools.layout import lay_out
from corelot.allocate.set_cover import covers, total
from corelot.formats.config.workloads import read_workload
from corelot.formats.topology.load import read_machine
from corelot.model.cpuset import CpuSet
from corelot.model.node import NodeConfig
from corelot.model.quantity import GIB
from corelot.model.workload import Request

RESIDENTS = [
    {"qos": "dedicated", "cpu": "2", "memory": "8Gi", "numa": "bind"},
    {"qos": "dedicated", "cpu": "1", "memory": "2Gi"},
    {"cpu": "500m", "memory": "1Gi"},
    {"cpu": "250m", "memory": "1Gi", "pool": "web"},
    {"cpu": "500m", "memory": "1Gi", "pool": "api"},
    {"cpu": "500m", "memory": "2Gi", "pool": "web", "numa": "bind"},
    {"qos": "reclaimed", "cpu": "1", "memory": "1Gi"},
]
ARRIVALS = {
    "4 dedicated CPUs, bound": {"qos": "dedicated", "cpu": "4", "memory": "8Gi", "numa": "bind"},
    "8 dedicated CPUs, anywhere": {"qos": "dedicated", "cpu": "8", "memory": "8Gi"},
    "shared, in a named pool": {"cpu": "2", "memory": "8Gi", "pool": "web"},
    "40 dedicated CPUs, bound to 3 nodes": {"qos": "dedicated", "cpu": "40", "numa": "bind"},
}


def request(keys: dict[str, str]) -> Request:
    return read_workload({"name": "w", **keys}).request


def empty(shape: str, memory: int) -> NodeState:
    return NodeState.empty(
        Allocatable.of(read_machine(shape), NodeConfig(memory=memory, slots=1000))
    )


def holding(node_state: NodeState, name: str, wanted: Request) -> NodeState:
    allocation = admit(node_state, wanted)
    assert isinstance(allocation, Allocation), allocation.message
    return node_state.with_allocation(name, allocation)


def busy_machine() -> list[Figure]:
    start = empty("sockets=24 numa=24 cores=8 threads=2", 24 * 64 * GIB)
    residents = [request(RESIDENTS[number % len(RESIDENTS)]) for number in range(250)]

    def from_scratch() -> NodeState:
        node_state = start
        for number, resident in enumerate(residents):
            node_state = holding(node_state, f"w{number}", resident)
        return node_state

    node_state = from_scratch()
    pools = lay_out(node_state, {})
    baseline = median_seconds(lambda: lay_out(from_scratch(), {}), 5)
    figures = [
        Figure("baseline: 384 CPUs, 24 nodes, 250 workloads from scratch", baseline * 1e3, "ms")
    ]
    for name, keys in ARRIVALS.items():
        wanted = request(keys)

        def arrive(wanted: Request = wanted) -> None:
            aligned.cache_clear()
            after = holding(node_state, "new", wanted)
            place_all(after, lay_out(after, pools))

        def admit_afresh(wanted: Request = wanted) -> None:
            aligned.cache_clear()
            admit(node_state, wanted)

        alone = median_seconds(admit_afresh, 500)
        within_a_node = wanted.millicores <= 16_000
        figures += [
            Figure(f"{name}: with pool layout", median_seconds(arrive, 100) * 1e3, "ms", at_most=5),
            Figure(
                f"{name}: admission alone",
                alone * 1e3,
                "ms",
                at_most=0.1 if within_a_node else None,
            ),
        ]
    return figures


def fragmented(nodes: int, chance: random.Random) -> NodeState:
    """Where CPUs are free, memory is not, so no single resource rules a set of nodes out."""
    node_state = empty(f"sockets={nodes} numa={nodes} cores=8 threads=2", nodes * 64 * GIB)
    allocations = {}
    for node, cell in node_state.allocatable.numa.items():
        taken = chance.randint(1, 13)
        cpus = CpuSet.of(list(cell.cpus)[:taken])
        memory = (60 - 4 * taken) * GIB + chance.randrange(GIB)
        keys = {"qos": "dedicated", "cpu": str(taken), "memory": str(memory), "numa": "bind"}
        amounts = {node: {"memory": memory}}
        allocations[f"w{node}"] = Allocation(
            request=request(keys), cpus=cpus, numa_nodes=CpuSet.of([node]), amounts=amounts
        )
    return node_state.with_allocations(allocations)


def refusals() -> list[Figure]:
    chance, worst = random.Random(0), 0.0
    for _ in range(3):
        node_state = fragmented(64, chance)
        for width in (1, 2, 4, 8, 16, 24, 32):
            # From just out of reach of CPUs and memory together, to far out of reach of either.
            for cpus, memory in ((16, 8), (16, 12), (16, 16), (15, 24), (16, 64)):
                keys = {"cpu": str(cpus * width), "memory": f"{memory * width}Gi"}
                wanted = request({"qos": "dedicated", "numa": "bind", **keys})
                began = time.perf_counter()
                answer = admit(node_state, wanted)
                if not isinstance(answer, Allocation) and answer.message:
                    worst = max(worst, time.perf_counter() - began)
    rooms = {node: (chance.randint(1, 13), chance.randint(4, 56)) for node in range(16)}

    def every_subset() -> bool:
        subsets = (nodes for width in range(1, 17) for nodes in combinations(rooms, width))
        return any(covers(total(rooms, nodes), (999, 999)) for nodes in subsets)

    return [
        Figure(
            "baseline: every subset of only 16 NUMA nodes",
            median_seconds(every_subset, 3) * 1e3,
            "ms",
        ),
        Figure("slowest refusal on 64 NUMA nodes, with its text", worst * 1e3, "ms", at_most=100),
    ]


def measure() -> list[Figure]:
    return busy_machine() + refusals()
