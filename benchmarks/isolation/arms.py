"""Ways to run a neighbour beside a service that is under load, and what comes of them."""

import os
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from benchmarks.agent import cpu_seconds
from benchmarks.isolation.histogram import latency_key
from benchmarks.isolation.services import FIRST, OTHERS, SECOND, Service, Workload
from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.cli.commands.apply import take_down
from corelot.host.linux import procfs
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.disk_throttle import DiskThrottle
from corelot.host.linux.cgroup.hierarchies import (
    BLKIO,
    UNIFIED,
    find_hierarchies,
    optional_hierarchies,
)
from corelot.host.linux.cgroup.root import remove_group
from corelot.host.linux.usage.consumers import disk_bytes
from corelot.host.linux.usage.free_resources import stolen_seconds
from corelot.host.undo_journal import UndoJournal
from corelot.model.cpuset import CpuSet

Commands = Mapping[str, list[str]]
"""A neighbour's jobs, by name."""

# Ramp-up is off, so that a short run shows what follows it. Other processes are not ours to move.
_SETTINGS = {"ramp_up": "0", "reserved_cpus": str(CpuSet.of(OTHERS)), "isolate_host": "false"}
_IDLE, _IOWAIT = 4, 5  # Columns of /proc/stat.
_numbers = count()


class Result(NamedTuple):
    p99: float
    """In seconds."""
    idle_used: float
    """The percentage that the neighbour got of the CPU time which nobody else wanted."""
    disk: float
    """What the neighbour read and wrote, in MiB/s."""
    blamed: list[str]
    steal: float
    """The percentage of all CPU time that a hypervisor took."""


class Bench:
    """A service under corelot and under load. Only the neighbour differs between the arms."""

    def __init__(self, folder: Path, service: Service, stack: ExitStack) -> None:
        self._folder, self._service = folder, service
        self._client, self._pids = Client(Home(folder / "home")), list[int]()
        self._client.start_agent({"agent": _SETTINGS})
        stack.callback(take_down, self._client)
        self._apply(*service.workloads)
        self._latencies = stack.enter_context(service.under_load())

    def restart_agent(self) -> None:
        """The new one knows nothing of how the service fared in other arms."""
        agent = procfs.identify(self._client.status()["agent"]["pid"])
        os.kill(agent.pid, signal.SIGTERM)
        while procfs.is_alive(agent):
            time.sleep(0.02)
        self._client.start_agent()
        time.sleep(2)  # Its start would slow the service, and so flatter the next ratio.

    def measure(self, seconds: float) -> Result:
        first, before = len(self._latencies), self._counters()
        time.sleep(seconds)
        p99 = statistics.quantiles(self._latencies[first:], n=100)[-1]
        got, idle, moved, stolen = (b - a for a, b in zip(before, self._counters(), strict=True))
        placed = self._client.status()["placed"].items()
        blamed = sorted(name.split("-")[0] for name, entry in placed if "throttles" in entry)
        steal = 100 * stolen / seconds / (os.cpu_count() or 1)
        return Result(p99, 100 * got / (got + idle), moved / seconds / 2**20, blamed, steal)

    @contextmanager
    def managed(self, commands: Commands, keys: Workload, target: float = 0) -> Iterator[None]:
        watched = self._service.workloads[0]
        jobs = {f"{name}-{next(_numbers)}": command for name, command in commands.items()}
        with ExitStack() as stack:
            if target:
                latency = stack.enter_context(latency_key(self._latencies, target))
                self._apply({**watched, "latency": latency})
                stack.callback(self._apply, watched)
            keys = {"stop_signal": "KILL", **keys}
            placed = self._apply(*({"name": n, "command": c, **keys} for n, c in jobs.items()))
            stack.callback(self._client.request, "POST", "/v1/stop", {"names": list(jobs)})
            self._pids = [placed[f"{name}.0"]["pid"] for name in jobs]
            yield

    @contextmanager
    def in_cgroup(
        self, commands: Commands, *, millicores: int | None, disk_cap: int = 0
    ) -> Iterator[None]:
        """In one at the top, with the weight of a request, or idle. The cap is in MiB/s."""
        mounted = find_hierarchies() | optional_hierarchies()
        keys = [UNIFIED] if UNIFIED in mounted else ["cpu", BLKIO]
        groups = {key: f"{mounted[key].mount}/corelot-bench-{os.getpid()}" for key in keys}
        prefix = ["taskset", "-c", f"{FIRST},{SECOND}"]
        with ExitStack() as stack:
            for group in groups.values():
                os.mkdir(group)
                stack.callback(_kill_and_remove, group)
                prefix += ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
            cpu, unified = groups[keys[0]], UNIFIED in groups
            if millicores is None:
                cgroup_files.apply(cpu, cgroup_files.idle(cpu, unified=unified))
                prefix += ["chrt", "--idle", "0"]
            else:
                cgroup_files.apply(cpu, cgroup_files.weight(millicores, unified=unified))
            if disk_cap:
                (throttle := DiskThrottle(UndoJournal())).find_busy_disks()
                time.sleep(0.2)  # The service's own writes show which disk that is.
                throttle.find_busy_disks()
                throttle.apply([(groups, disk_cap << 20)])
            self._pids = []
            for command in commands.values():
                process = subprocess.Popen([*prefix, *command], cwd=self._folder)
                stack.callback(process.wait)
                stack.callback(_kill, cpu)
                self._pids.append(process.pid)
            yield

    def _apply(self, *workloads: Workload) -> dict:
        listed = [{"cwd": str(self._folder), **each} for each in workloads]
        return self._client.request("POST", "/v1/apply", {"workloads": listed})["placed"]

    def _counters(self) -> tuple[float, float, float, float]:
        pids, got = [each for pid in self._pids for each in procfs.descendants(pid)], 0.0
        for pid in pids:
            with suppress(OSError):
                got += cpu_seconds(pid)
        rows = {row[0]: row for row in map(str.split, Path("/proc/stat").read_text().splitlines())}
        idle = sum(int(rows[f"cpu{cpu}"][n]) for cpu in (FIRST, SECOND) for n in (_IDLE, _IOWAIT))
        return got, idle / os.sysconf("SC_CLK_TCK"), disk_bytes(pids), stolen_seconds()


def _kill(group: str) -> None:
    while pids := cgroup_files.members([group]):
        for pid in pids:
            procfs.send_signal(pid, signal.SIGKILL)
        time.sleep(0.02)


def _kill_and_remove(group: str) -> None:
    _kill(group)
    remove_group(group)
