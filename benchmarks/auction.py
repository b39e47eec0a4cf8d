"""`corelot plan` on 5,000 nodes, from JSON files, beside a full scan and an earlier commit."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure
from corelot.formats.config.inputs import read_inputs
from corelot.formats.config.plan_input import read_plan_input
from tests.support.full_scan import full_scan
from tests.support.needs import REPOSITORY

NODES, INSTANCES, SCANNED = 5000, 50_000, 40
EARLIER = "c809895"
MACHINES = [
    ("sockets=2 cores=16 threads=2", 256),
    ("sockets=2 cores=24 threads=2", 384),
    ("sockets=2 numa=4 cores=32 threads=2", 512),
]
# The number of replicas of each workload, further keys, and the target.
CASES = {
    "20 large apps": (2500, {}, 40_000),
    "all different": (1, {}, 40_000),
    "20 large apps, dedicated and bound": (2500, {"qos": "dedicated", "numa": "bind"}, 10_000),
    "all different, dedicated and bound": (1, {"qos": "dedicated", "numa": "bind"}, 10_000),
}


def nodes(chance: random.Random) -> list[dict[str, Any]]:
    """As in a real fleet, machines of one model differ by a little memory."""
    return [
        {
            "name": f"n{number}",
            "zone": f"z{number % 3}",
            "machine": shape,
            "memory": f"{gibibytes * 1024 - chance.randrange(64)}Mi",
            "disk": "2Ti",
        }
        for number in range(NODES)
        for shape, gibibytes in [chance.choice(MACHINES)]
    ]


def workloads(chance: random.Random, count: int, replicas: int, keys: dict[str, str]) -> list[Any]:
    return [
        {
            "name": f"w{number}",
            "replicas": replicas,
            "cpu": chance.randint(1, 8) if keys else f"{chance.randint(100, 8000)}m",
            "memory": f"{chance.randint(256, 32768)}Mi",
            "disk": f"{chance.randint(1, 100)}Gi",
            **keys,
        }
        for number in range(count)
    ]


def plan(file: Path, source: Path = REPOSITORY / "src") -> tuple[float, float, float]:
    """Return the seconds of the auction and of the command, and the command's peak in MB."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "corelot", "plan", str(file), "--json"]
    env = {**os.environ, "PYTHONPATH": str(source)}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, env=env)
        _, status, resources = os.wait4(process.pid, 0)
        process.returncode, seconds = status, time.perf_counter() - began
        assert status == 0, "not everything was placed"
        output.seek(0)
        # Only the end is parsed: a child's peak memory starts from that of its parent.
        stats = json.loads(output.read().rpartition(b'"stats": ')[2].strip()[:-1])
    return stats["auction_seconds"], seconds, resources.ru_maxrss * 1024 / 1e6


def earlier_source(folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", EARLIER, "src"], cwd=REPOSITORY)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder / "src"


def scan_rate(file: Path) -> float:
    plan_input, _ = read_plan_input(read_inputs([str(file)]), lambda: None, ())
    began = time.perf_counter()
    placed, _ = full_scan(
        list(plan_input.items.values())[:SCANNED], plan_input.node_infos, plan_input.auction
    )
    return len(placed) / (time.perf_counter() - began)


def measure() -> list[Figure]:
    figures, chance = [], random.Random(0)
    snapshot = nodes(chance)
    with tempfile.TemporaryDirectory(prefix="corelot-bench-") as folder:

        def write(count: int, replicas: int, keys: dict[str, str]) -> Path:
            file = Path(folder, "plan.json")
            file.write_text(
                json.dumps(
                    {"nodes": snapshot, "workloads": workloads(chance, count, replicas, keys)}
                )
            )
            return file

        earlier = earlier_source(Path(folder))
        for name, (replicas, keys, target) in CASES.items():
            file = write(INSTANCES // replicas, replicas, keys)
            pairs = [(plan(file), plan(file, earlier)) for _ in range(3)]
            auction, whole, peak = sorted(now for now, _ in pairs)[1]
            speed_up = sorted(before[0] / now[0] for now, before in pairs)[1]
            file = write(INSTANCES // replicas // 10, replicas, keys)
            tenth = sorted(plan(file) for _ in range(3))[1][0]
            figures += [
                Figure(f"{name}: baseline, full scan", scan_rate(file), "/s"),
                Figure(f"{name}: auction", INSTANCES / auction, "/s", at_least=target),
                Figure(f"{name}: rate beside {EARLIER}", speed_up, "times", at_least=1.5),
                Figure(f"{name}: whole command", whole, "s", at_most=10),
                Figure(f"{name}: peak memory", peak, "MB", at_most=500),
                Figure(
                    f"{name}: cost beside a tenth as many", auction / tenth, "times", at_most=15
                ),
            ]
    return figures
