"""Find the units, containers and busy processes of this machine, and measure them."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from statistics import fmean
from typing import NamedTuple

from corelot.advise.starter import Running
from corelot.host.enforcer import Meter
from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.adoption import containers, processes
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies
from corelot.host.linux.systemd import manager as systemd
from corelot.host.linux.systemd.bus import Manager
from corelot.host.linux.units.unit import Unit
from corelot.host.linux.usage.meters import cgroup_meter, tree_meter
from corelot.model.errors import CorelotError, InputError

_OF_THE_SYSTEM = re.compile(
    r"(systemd-|dbus|(serial-|console-)?getty|user@|corelot|sshd?[.@]|crond?\.|atd\.|r?syslog|polkit"
    r"|NetworkManager|networking|chrony|ntp|auditd|irqbalance|docker\.|containerd|podman|crio|kubelet)"
)
_SHELLS = {"sh", "bash", "dash", "zsh", "fish", "sshd", "sudo", "su", "login", "tmux: server"}
_STEP_SECONDS = 5.0
_LOW_NICE, _NICE, _POLICY = 10, 16, 38  # The last two are fields of stat, after the name.


class _Found(NamedTuple):
    running: Running
    meter: Meter
    pids: list[int]


def survey(seconds: float) -> tuple[list[Running], list[str]]:
    """Return what runs, and what could not be looked at."""
    notes: list[str] = []
    found = list(_containers(notes))
    has_units = systemd.is_running() and UNIFIED in find_hierarchies()
    if has_units:
        try:
            found += _units({pid for each in found for pid in each.pids})
        except CorelotError as error:
            notes.append(str(error))
    else:
        notes.append("Units take systemd and cgroup v2, so each `pid` holds only until it ends")
        found += _processes({pid for each in found for pid in each.pids})
    return _measured(found, seconds), notes


def _measured(found: list[_Found], seconds: float) -> list[Running]:
    """A meter gives no mean over a long time, so this reads each several times."""
    steps, readings = math.ceil(seconds / _STEP_SECONDS), []
    for step in range(steps + 1):
        time.sleep(seconds / steps if step else 0)
        readings.append([each.meter.read(time.monotonic()) for each in found])
    usages = (list(filter(None, each)) for each in zip(*readings, strict=True))
    return [
        each.running._replace(cpu=fmean(u.cpu for u in read), memory=max(u.memory for u in read))
        for each, read in zip(found, usages, strict=True)
        if read
    ]


def _containers(notes: list[str]) -> Iterator[_Found]:
    try:
        running = containers.running() if containers.has_runtime() else {}
    except CorelotError as error:
        notes.append(f"Containers are left out: {error}")
        return
    for name, pid in running.items():
        if folders := containers.cgroup_folders(pid):
            pids = cgroup_files.members(folders.values())
            yield _Found(_described("container", name, name, pids), cgroup_meter(folders), pids)


def _units(taken: set[int]) -> Iterator[_Found]:
    with closing(systemd.own_manager()) as manager:
        for name in sorted(systemd.running_units(manager, "*.service")):
            if _OF_THE_SYSTEM.match(name):
                continue
            unit = Unit(manager, name)
            if (pids := unit.members()) and taken.isdisjoint(pids) and os.getpid() not in pids:
                running = _described("unit", name, name.removesuffix(".service"), pids)
                running = running._replace(obstacle=_obstacle(unit))
                if _has_timer(manager, name):
                    running = running._replace(batch_sign="a timer starts it")
                yield _Found(running, cgroup_meter({UNIFIED: unit.cgroup}), pids)


def _processes(taken: set[int]) -> Iterator[_Found]:
    """Yield the highest process of each program, with all below it."""
    above, pid = set(), os.getpid()
    while pid and (found := procfs.stat(pid)):
        above.add(pid)
        pid = found.parent
    stats = filter(None, map(procfs.stat, procfs.pids() - above))
    for stat in sorted(stats, key=lambda each: (each.started, each.pid)):
        name = pseudofs.read_or_empty(f"/proc/{stat.pid}/comm")
        if (
            stat.pid in taken
            or stat.pid == 1
            or name in _SHELLS
            or _OF_THE_SYSTEM.match(f"{name}.")
        ):
            continue
        with suppress(InputError):
            processes.identify(stat.pid)
            taken.update(pids := procfs.descendants(stat.pid))
            running = _described("pid", str(stat.pid), name, pids)
            yield _Found(running, tree_meter(pids.copy), pids)


def _described(key: str, target: str, name: str, pids: list[int]) -> Running:
    programs = frozenset(pseudofs.read_or_empty(f"/proc/{pid}/comm") for pid in pids)
    stats = list(filter(None, map(procfs.stat_fields, pids)))
    is_low = stats and all(
        int(each[_NICE]) >= _LOW_NICE or int(each[_POLICY]) in (os.SCHED_IDLE, os.SCHED_BATCH)
        for each in stats
    )
    sign = "it runs at a low priority" if is_low and (key != "pid" or not os.geteuid()) else ""
    return Running(key, target, name, programs, 0.0, 0, sign)


def _obstacle(unit: Unit) -> str:
    try:
        unit.check()
    except InputError as error:
        return str(error)
    return ""


def _has_timer(manager: Manager, name: str) -> bool:
    triggers = manager.get(manager.call("LoadUnit", "s", name), "Unit", "TriggeredBy")
    return any(each.endswith(".timer") for each in triggers)
