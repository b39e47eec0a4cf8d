"""The cgroups around a reclaimed unit: the slices that can be idle with it, and who else waits."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from corelot.advise.unit_quota import CgroupLoad, QuotaReading
from corelot.host.linux import cpu_lists, pseudofs
from corelot.host.linux.cgroup.files import is_populated
from corelot.host.linux.cpu_lists import CGROUPS
from corelot.host.linux.usage import free_resources
from corelot.host.linux.usage.run_queue import ThreadWaits
from corelot.model.cpuset import CpuSet


def highest_reclaimed(cgroup: str, reclaimed: Collection[str]) -> str:
    """Return the highest slice around a unit in which only `reclaimed` run, or else the unit."""
    while (above := os.path.dirname(cgroup)).endswith(".slice") and _only(above, reclaimed):
        cgroup = above
    return cgroup


def slices_around(cgroup: str, top: str) -> list[str]:
    """Return the units of those that lie below `top`."""
    return [unit_of(each) for each in cgroup.removeprefix(top).split("/")[:-1] if each]


def unit_of(cgroup: str) -> str:
    # systemd escapes a name that could be taken for a controller's file.
    return os.path.basename(cgroup).removeprefix("_")


def _only(cgroup: str, reclaimed: Collection[str]) -> bool:
    if cgroup in reclaimed or not is_populated(cgroup):
        return True
    return cgroup.endswith(".slice") and all(_only(each, reclaimed) for each in _children(cgroup))


class _Totals(NamedTuple):
    """In seconds."""

    waited: float = 0.0
    used: float = 0.0


class Competitors:
    """Reads how the cgroups fare that a unit's idle weight does not make it yield to."""

    def __init__(self, hierarchy: str = CGROUPS) -> None:
        self._hierarchy = hierarchy
        self._time, self._used = 0.0, 0.0
        self._unused: dict[int, float] = {}
        self._totals: dict[str, _Totals] = {}
        self._yielding: dict[str, float] = {}
        self._waits: dict[str, ThreadWaits] = {}

    def read(self, unit: str, idle: str, reclaimed: Collection[str]) -> QuotaReading | None:
        """All are cgroups; `idle` is the unit or a slice around it. The first reading is None."""
        since, now = self._time, time.monotonic()
        unused, used, cpus = free_resources.unused_seconds(), _used(unit), cpu_lists.of_cgroup(unit)
        groups = self._leaves(self._hierarchy, {os.path.dirname(idle), *reclaimed})
        totals = {each: _Totals(self._waited(each, since, now), _used(each)) for each in groups}
        yielding = {each: _used(each) for each in _children(self._hierarchy) if _is_idle(each)}
        reading = None
        if since:
            spare = sum(
                unused[c] - self._unused[c] for c in cpus if c in unused and c in self._unused
            )
            spare += sum(max(n - self._yielding.get(each, n), 0) for each, n in yielding.items())
            seconds = now - since
            others = dict(self._loads(totals, cpus, seconds))
            reading = QuotaReading(
                len(cpus), max(used - self._used, 0) / seconds, spare / seconds, others
            )
        self._time, self._used, self._unused = now, used, unused
        self._totals, self._yielding = totals, yielding
        self._waits = {each: waits for each, waits in self._waits.items() if each in totals}
        return reading

    def _loads(
        self, totals: dict[str, _Totals], cpus: CpuSet, seconds: float
    ) -> Iterator[tuple[str, CgroupLoad]]:
        for cgroup, now in totals.items():
            before = self._totals.get(cgroup, now)
            waited, used = now.waited - before.waited, now.used - before.used
            if waited > 0 and not cpus.isdisjoint(cpu_lists.of_cgroup(cgroup)):
                yield cgroup, CgroupLoad(min(waited / seconds, 1), max(used, 0) / seconds)

    def _leaves(self, cgroup: str, left_out: Collection[str]) -> Iterator[str]:
        """A parent's pressure is a mean, and includes that of reclaimed work."""
        for child in _children(cgroup):
            if child not in left_out and not _is_idle(child):
                if pseudofs.read_or_empty(f"{child}/cgroup.procs"):
                    yield child
                else:
                    yield from self._leaves(child, left_out)

    def _waited(self, cgroup: str, since: float, now: float) -> float:
        if some := pseudofs.read_or_empty(f"{cgroup}/cpu.pressure").partition("\n")[0]:
            return int(some.rpartition("=")[2]) / 1e6
        # Some distributions turn pressure off.
        threads = list(map(int, pseudofs.read_or_empty(f"{cgroup}/cgroup.threads").split()))
        rate = self._waits.setdefault(cgroup, ThreadWaits()).read(threads, since, now) or 0.0
        return self._totals.get(cgroup, _Totals()).waited + rate * (now - since)


def _children(cgroup: str) -> list[str]:
    with suppress(FileNotFoundError), os.scandir(cgroup) as entries:
        return [entry.path for entry in entries if entry.is_dir()]
    return []


def _is_idle(cgroup: str) -> bool:
    return pseudofs.read_or_empty(f"{cgroup}/cpu.idle") == "1"


def _used(cgroup: str) -> float:
    return pseudofs.read_counters(f"{cgroup}/cpu.stat").get("usage_usec", 0) / 1e6
