"""Admission and pool layout on large machines."""

import random
import time
from itertools import combinations

from benchmarks.figures import Figure, median_seconds
from corelot.allocate.admission import admit
from corelot.allocate.allocatable import Capacity
from corelot.allocate.dedicated_cpus import aligned
from corelot.allocate.node_state import Grant, Ledger
from corelot.allocate.numa_search import covers, total
from corelot.allocate.placement import place_all
from corelot.allocate.pools.layout import lay_out
from corelot.formats.config.workloads import read_workload
from corelot.formats.topology.load import read_machine
from corelot.model.cpuset import CpuSet
from corelot.model.node import Offer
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


def empty(shape: str, memory: int) -> Ledger:
    return Ledger.empty(Capacity.of(read_machine(shape), Offer(memory=memory, slots=1000)))


def holding(ledger: Ledger, name: str, wanted: Request) -> Ledger:
    grant = admit(ledger, wanted)
    assert isinstance(grant, Grant), grant.message
    return ledger.with_grant(name, grant)


def busy_machine() -> list[Figure]:
    start = empty("sockets=24 numa=24 cores=8 threads=2", 24 * 64 * GIB)
    residents = [request(RESIDENTS[number % len(RESIDENTS)]) for number in range(250)]

    def from_scratch() -> Ledger:
        ledger = start
        for number, resident in enumerate(residents):
            ledger = holding(ledger, f"w{number}", resident)
        return ledger

    ledger = from_scratch()
    pools = lay_out(ledger, {})
    baseline = median_seconds(lambda: lay_out(from_scratch(), {}), 5)
    figures = [
        Figure("baseline: 384 CPUs, 24 nodes, 250 workloads from scratch", baseline * 1e3, "ms")
    ]
    for name, keys in ARRIVALS.items():
        wanted = request(keys)

        def arrive(wanted: Request = wanted) -> None:
            aligned.cache_clear()
            after = holding(ledger, "new", wanted)
            place_all(after, lay_out(after, pools))

        def admit_afresh(wanted: Request = wanted) -> None:
            aligned.cache_clear()
            admit(ledger, wanted)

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


def fragmented(nodes: int, chance: random.Random) -> Ledger:
    """Where CPUs are free, memory is not, so no single resource rules a set of nodes out."""
    ledger = empty(f"sockets={nodes} numa={nodes} cores=8 threads=2", nodes * 64 * GIB)
    grants = {}
    for node, cell in ledger.capacity.cells.items():
        taken = chance.randint(1, 13)
        cpus = CpuSet.of(list(cell.cpus)[:taken])
        memory = (60 - 4 * taken) * GIB + chance.randrange(GIB)
        keys = {"qos": "dedicated", "cpu": str(taken), "memory": str(memory), "numa": "bind"}
        amounts = {node: {"memory": memory}}
        grants[f"w{node}"] = Grant(
            request=request(keys), cpus=cpus, nodes=CpuSet.of([node]), amounts=amounts
        )
    return ledger.with_grants(grants)


def refusals() -> list[Figure]:
    chance, worst = random.Random(0), 0.0
    for _ in range(3):
        ledger = fragmented(64, chance)
        for width in (1, 2, 4, 8, 16, 24, 32):
            # From just out of reach of CPUs and memory together, to far out of reach of either.
            for cpus, memory in ((16, 8), (16, 12), (16, 16), (15, 24), (16, 64)):
                keys = {"cpu": str(cpus * width), "memory": f"{memory * width}Gi"}
                wanted = request({"qos": "dedicated", "numa": "bind", **keys})
                began = time.perf_counter()
                answer = admit(ledger, wanted)
                if not isinstance(answer, Grant) and answer.message:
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
