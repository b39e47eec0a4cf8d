"""What a plan costs at 3,000 nodes beside 300, for kinds of input that have been slow."""

import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure
from benchmarks.inputs import cost

Json = dict[str, Any]

SMALL, LARGE, MOST_TIMES = 300, 3000, 12
MACHINE = "sockets=2 cores=16 threads=2"
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
BOUND = {"qos": "dedicated", "numa": "bind"}
GANG = {"qos": "dedicated", "gang": True, "type": "task"}
COMMAND = "import sys; from corelot.cli.main import execute; assert execute(sys.argv[1:]) < 2"


def ours(nodes: list[Json], count: int, keys: Callable[[int], Json] = lambda _: {}) -> Json:
    chance = random.Random(1)
    sizes = ((chance.choice([1, 2, 4]), f"{chance.randint(500, 8000)}Mi") for _ in range(count))
    workloads = [
        {"name": f"w{n}", "cpu": cpu, "memory": memory, **keys(n)}
        for n, (cpu, memory) in enumerate(sizes)
    ]
    return {"nodes": nodes, "workloads": workloads}


def fleet(size: int, keys: Callable[[int], Json] = lambda _: {}) -> list[Json]:
    return [
        {"name": f"n{n}", "zone": f"z{n % 4}", "machine": MACHINE, "memory": "256Gi", **keys(n)}
        for n in range(size)
    ]


def cluster(size: int, count: int, replicas: int, rule: Callable[[int], Json]) -> Json:
    def node(n: int) -> Json:
        metadata = {"name": f"n{n}", "labels": {HOST: f"n{n}", ZONE: f"z{n % 3}"}}
        status = {"allocatable": {"cpu": "64", "memory": "256Gi"}}
        return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}

    def deployment(n: int) -> Json:
        pod = {"containers": [{"resources": {"requests": {"cpu": "500m"}}}], **rule(n)}
        template = {"metadata": {"labels": {"app": f"d{n}"}}, "spec": pod}
        head = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": f"d{n}"}}
        return head | {"spec": {"replicas": replicas, "template": template}}

    items = [*map(node, range(size)), *map(deployment, range(count))]
    return {"apiVersion": "v1", "kind": "List", "items": items}


def term(app: int, key: str) -> Json:
    return {"labelSelector": {"matchLabels": {"app": f"d{app}"}}, "topologyKey": key}


def affinity(kind: str, app: int, key: str) -> Json:
    return {
        "affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term(app, key)]}}
    }


def apart(app: int) -> Json:
    return affinity("podAntiAffinity", app, HOST)


def spread_over(key: str) -> Callable[[int], Json]:
    return lambda app: {"topologySpreadConstraints": [term(app, key)]}


def chain(size: int) -> Json:
    last = size // 2 - 1
    return cluster(
        size, last + 1, 1, lambda n: affinity("podAffinity", n + 1, ZONE) if n < last else {}
    )


def own_model(n: int) -> Json:
    return {"machine": f"sockets=2 cores={8 + n % 32} threads=2 mhz={800 + n // 32}-3600"}


def packed(size: int) -> Json:
    return {"auction": {"strategy": "pack"}, **ours(fleet(size), 10 * size, lambda _: BOUND)}


KINDS: dict[str, Callable[[int], Json]] = {
    "plain": lambda size: ours(fleet(size), 10 * size),
    "bound": lambda size: ours(fleet(size), 10 * size, lambda _: BOUND),
    "too much": lambda size: ours(fleet(size), 10 * size, lambda n: {**BOUND, "cpu": 8 + n % 23}),
    "all models differ": lambda size: ours(fleet(size, own_model), 5 * size, lambda _: BOUND),
    "selectors": lambda size: ours(
        fleet(size, lambda n: {"labels": {"rack": n // 5}}),
        10 * size,
        lambda n: {"selector": {"rack": n % (size // 5)}},
    ),
    "rare resources": lambda size: ours(
        fleet(size, lambda n: {"resources": {f"r{n // 2}": 10}}),
        5 * size,
        lambda n: {"resources": {f"r{n % (size // 2)}": 1}},
    ),
    "gangs": lambda size: ours(fleet(size), size, lambda _: {**GANG, "replicas": 16, "cpu": 16}),
    "anti-affinity": lambda size: cluster(size, size, 10, apart),
    "anti-affinity, too many replicas": lambda size: cluster(size, 5, 2 * size, apart),
    "spread over zones": lambda size: cluster(size, size, 10, spread_over(ZONE)),
    "spread over hosts": lambda size: cluster(size, 5, 2 * size, spread_over(HOST)),
    "a chain of affinities": chain,
    "pack": packed,
}


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory(prefix="corelot-bench-") as folder:

        def plan(document: Json) -> tuple[float, float, str]:
            (file := Path(folder, "plan.json")).write_text(json.dumps(document))
            return cost(COMMAND, "plan", file, "--json")

        figures = [Figure(f"pack, {n} nodes: CPU", plan(packed(n))[0], "s") for n in (100, 200)]
        for name, make in KINDS.items():
            (seconds, peak, _), (more_seconds, higher_peak, _) = (
                plan(make(SMALL)),
                plan(make(LARGE)),
            )
            figures += [
                Figure(f"{name}: baseline, {SMALL} nodes", seconds, "s"),
                Figure(f"{name}: CPU", more_seconds / seconds, "times", at_most=MOST_TIMES),
                Figure(f"{name}: peak memory", higher_peak / peak, "times", at_most=MOST_TIMES),
            ]
        return figures
