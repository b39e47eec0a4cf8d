"""What input costs at ten times the usual size, and what it costs to refuse it past a limit."""

import json
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from benchmarks.auction import nodes, workloads
from benchmarks.figures import Figure
from corelot.formats.topology.sysfs.files import CPUS, NODES
from corelot.formats.topology.sysfs.snapshot import save_archive
from tests.support.oversized import CAPPED, CASES

COMMAND = "import sys; from corelot.cli.main import execute; assert not execute(sys.argv[1:])"
JSON_ALONE = "import json, sys; json.load(open(sys.argv[1]))"
YAML_ALONE = "import yaml, sys; [0 for _ in yaml.parse(open(sys.argv[1]), yaml.CSafeLoader)]"
TAR_ALONE = "import tarfile, sys; tarfile.open(sys.argv[1]).getmembers()"
# What `wait` says of a child's peak starts from that of its parent.
PEAK = "\nprint(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"


def cost(program: str, *arguments: object) -> tuple[float, float, str]:
    """Return the CPU seconds, the peak in MB, and what it wrote to standard error."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-c", program + PEAK, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return seconds, int(done.stdout.rsplit(maxsplit=1)[-1]) * 1024 / 1e6, done.stderr


def ours(scale: int) -> dict[str, Any]:
    chance = random.Random(0)
    snapshot = [
        {**n, "name": f"{n['name']}-{copy}"} for copy in range(scale) for n in nodes(chance)
    ]
    return {"nodes": snapshot, "workloads": workloads(chance, 50_000 * scale, 1, {})}


def write_json(file: Path, scale: int) -> None:
    file.write_text(json.dumps(ours(scale)))


def write_yaml(file: Path, scale: int) -> None:
    file.write_text(yaml.dump(ours(scale), Dumper=yaml.CSafeDumper))


def write_dump(file: Path, scale: int) -> None:
    """Each node has 30 pods, of which a tenth are pending."""
    count, has = 500 * scale, {"cpu": "64", "memory": "256Gi", "pods": "110"}
    items = [
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": f"n{n}"}}
        | {"status": {"allocatable": has}}
        for n in range(count)
    ]
    for n in range(30 * count):
        app = f"app-{n // 50}"
        container = {
            "name": app,
            "env": [{"name": f"SETTING_{each}", "value": str(n)} for each in range(5)],
            "resources": {"requests": {"cpu": f"{100 + n // 50 % 900}m", "memory": "1Gi"}},
        }
        bound = {"nodeName": f"n{n % count}"} if n < 27 * count else {}
        metadata = {"name": f"{app}-{n}", "uid": str(n), "labels": {"app": app}}
        spec = {"containers": [container], **bound}
        items.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=4))


def write_snapshot(file: Path, scale: int) -> None:
    """Each socket has 96 cores of 2 threads, and is a NUMA node."""
    sockets, files = 2 * scale, {}
    for cpu in range(192 * sockets):
        core, socket = (f"{cpu // n * n}-{cpu // n * n + n - 1}" for n in (2, 192))
        files[f"{NODES}/node{cpu // 192}/cpulist"] = socket
        own = {"topology/core_cpus_list": core, "topology/package_cpus_list": socket}
        for index, (level, sharers) in enumerate([(1, core), (2, core), (3, socket)]):
            own[f"cache/index{index}/level"] = str(level)
            own[f"cache/index{index}/shared_cpu_list"] = sharers
        files |= {f"{CPUS}/cpu{cpu}/{name}": text for name, text in own.items()}
    save_archive({path: text.encode() for path, text in files.items()}, file)


INPUTS: dict[str, tuple[str, Callable[[Path, int], None], str]] = {
    "JSON": ("plan", write_json, JSON_ALONE),
    "YAML": ("plan", write_yaml, YAML_ALONE),
    "Kubernetes dump": ("plan", write_dump, JSON_ALONE),
    "snapshot": ("topology", write_snapshot, TAR_ALONE),
}


def growth(name: str, file: Path) -> list[Figure]:
    command, write, baseline = INPUTS[name]
    write(file, 1)
    seconds, peak, _ = cost(COMMAND, command, file, "--json")
    write(file, 10)
    more_seconds, higher_peak, _ = cost(COMMAND, command, file, "--json")
    return [
        Figure(f"{name}, usual: CPU", seconds, "s"),
        Figure(f"{name}, usual: peak memory", peak, "MB"),
        Figure(f"{name}, tenfold: file", file.stat().st_size / 1e6, "MB"),
        Figure(f"{name}, tenfold: baseline, only parsing it", cost(baseline, file)[0], "s"),
        Figure(f"{name}, tenfold: CPU", more_seconds, "s", at_most=round(15 * seconds, 1)),
        Figure(f"{name}, tenfold: peak memory", higher_peak, "MB", at_most=round(15 * peak)),
    ]


def refusals(folder: Path) -> list[Figure]:
    figures = [Figure("baseline: starting the command", cost(CAPPED, "plan", "absent")[0], "s")]
    for name, case in CASES.items():
        seconds, peak, said = cost(CAPPED, case.command, case.file_in(folder, "input"))
        assert case.message in said, said
        figures.append(Figure(f"refusing {name}: CPU", seconds, "s", at_most=3))
        figures.append(Figure(f"refusing {name}: peak memory", peak, "MB", at_most=600))
    return figures


def measure() -> list[Figure]:
    with tempfile.TemporaryDirectory(prefix="corelot-bench-") as folder:
        grown = [figure for name in INPUTS for figure in growth(name, Path(folder, "input"))]
        return grown + refusals(Path(folder))
