"""Ways to run a service beside a neighbour, on the first two CPUs of this machine."""

import json
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from benchmarks.agent import corelot
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies
from corelot.model.cpuset import CpuSet

FIRST, SECOND, *OTHERS = sorted(os.sched_getaffinity(0))
SERVICE_MILLICORES = 1000

Start = Callable[[Literal["service", "neighbour"], list[str]], int]
Arm = Callable[[], AbstractContextManager[Start]]


@contextmanager
def plain(
    service: str = f"{FIRST},{SECOND}", neighbour: str = f"{FIRST},{SECOND}"
) -> Iterator[Start]:
    def start(role: str, command: list[str]) -> int:
        cpus = service if role == "service" else neighbour
        process = subprocess.Popen(["taskset", "-c", cpus, *command], stdout=subprocess.DEVNULL)
        stack.callback(process.wait)
        stack.callback(process.send_signal, signal.SIGINT)
        return process.pid

    with ExitStack() as stack:
        yield start


def split() -> AbstractContextManager[Start]:
    return plain(str(FIRST), str(SECOND))


@contextmanager
def weights(neighbour_millicores: int = 0) -> Iterator[Start]:
    """A cgroup each, weighted by request as the kubelet does. No request is the lowest weight."""
    hierarchies = find_hierarchies()
    unified = UNIFIED in hierarchies
    parent = Path(hierarchies[UNIFIED].mount if unified else hierarchies["cpu"].own)
    with ExitStack() as stack:
        groups = {}
        for role, millicores in (
            ("service", SERVICE_MILLICORES),
            ("neighbour", neighbour_millicores),
        ):
            groups[role] = group = parent / f"corelot-bench-{os.getpid()}-{role}"
            group.mkdir()
            stack.callback(group.rmdir)
            _, file, value = cgroup_files.weight(millicores, unified=unified)
            (group / file).write_text(value)
        start = stack.enter_context(plain())
        enter = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"']
        yield lambda role, command: start(role, [*enter, str(groups[role]), *command])


@contextmanager
def managed(
    service: dict[str, object], neighbour: dict[str, object], **agent: object
) -> Iterator[Start]:
    """Ramp-up is off, so that a short run shows what follows it."""
    settings = {"ramp_up": 0, "reserved_cpus": str(CpuSet.of(OTHERS)), **agent}
    settings["isolate_host"] = False  # The other processes here are not the benchmark's to move.

    def start(role: str, command: list[str]) -> int:
        keys = {"cpu": f"{SERVICE_MILLICORES}m", **service} if role == "service" else neighbour
        workload = {"name": role, "command": command, "stop_signal": "INT", **keys}
        document = {"agent": settings, "workloads": [workload]}
        return json.loads(corelot("apply", "-", "--json", document=document))["placed"][
            f"{role}.0"
        ]["pid"]

    try:
        yield start
    finally:
        corelot("down")
