"""Decide under which cgroup ours goes. This only looks, so `doctor` can ask too."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePosixPath

from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup import controllers as cgroup_controllers
from corelot.host.linux.cgroup.hierarchies import UNIFIED, Hierarchy, find_hierarchies
from corelot.host.linux.systemd import manager as systemd
from corelot.model.errors import InputError

NO_CGROUPS = "none"


class ParentKind(StrEnum):
    """Where corelot's cgroups can be made, in the words of `doctor`."""

    SETTING = "the cgroup_root setting"
    DELEGATED = "the cgroup delegated to corelot"
    SCOPE = "a transient systemd scope"
    BENEATH = "the cgroup that corelot starts in"


@dataclass(frozen=True)
class ParentChoice:
    """The cgroup under which corelot makes its own."""

    source: ParentKind
    parents: Mapping[str, str]
    """The folder to create ours in, by hierarchy. For a scope, systemd has yet to make it."""


@dataclass(frozen=True)
class NoCgroups:
    """Why corelot cannot use cgroups here."""

    cause: str
    remedy: str


def choose(setting: str | None, ours: Collection[int]) -> ParentChoice | NoCgroups:
    """Follow the order in docs/one-machine.md. `ours` are the processes that corelot may move."""
    if setting == NO_CGROUPS:
        return NoCgroups("cgroup_root is none", "remove that setting")
    hierarchies = find_hierarchies()
    if setting:
        return _named(setting, hierarchies, ours)
    if not hierarchies:
        return NoCgroups("no cgroup hierarchy has cpusets", "mount cgroup2 at /sys/fs/cgroup")
    own = _writable({name: each.own for name, each in hierarchies.items()})
    root, under_systemd = os.geteuid() == 0, systemd.is_running()
    if UNIFIED in hierarchies:
        return _unified(hierarchies[UNIFIED], ours, root=root, under_systemd=under_systemd)
    if root and under_systemd and own:
        return ParentChoice(ParentKind.SCOPE, {})
    if "cpuset" in own:
        return ParentChoice(ParentKind.BENEATH if root else ParentKind.DELEGATED, own)
    return _no_access(hierarchies["cpuset"].own)


def controllers_of(choice: ParentChoice) -> list[str]:
    """Return the version 2 controllers that our cgroup would get."""
    if choice.source is ParentKind.SCOPE:
        parent = scope_manager(find_hierarchies()[UNIFIED])
    elif not os.path.isdir(parent := choice.parents[UNIFIED]):
        return cgroup_controllers.handed_down(os.path.dirname(parent))
    harmless = cgroup_controllers.harmless(parent)
    return [each for each in cgroup_controllers.offered(parent) if each in harmless]


def scope_manager(hierarchy: Hierarchy) -> str:
    """Return the cgroup of the systemd that would make our scope: the system's, or the user's."""
    uid = os.geteuid()
    user = f"/user.slice/user-{uid}.slice/user@{uid}.service"
    return hierarchy.mount + (user if uid else "")


def parents_in_scope() -> dict[str, str]:
    """On version 1 the scope has no cpu cgroup for us, so that one goes at the top."""
    hierarchies = find_hierarchies()
    top = hierarchies["cpu"].mount if "cpu" in hierarchies else None
    return _writable({name: top if h.mount == top else h.own for name, h in hierarchies.items()})


def occupants(cgroup: str) -> set[int]:
    """Return the processes that keep a version 2 cgroup from handing controllers down."""
    if cgroup_controllers.is_top(cgroup):  # The rule does not hold there.
        return set()
    return set(map(int, pseudofs.read(f"{cgroup}/cgroup.procs").split()))


def _unified(
    hierarchy: Hierarchy, ours: Collection[int], *, root: bool, under_systemd: bool
) -> ParentChoice | NoCgroups:
    own = hierarchy.own
    usable = _has_cpusets(own) and _is_writable(own)
    alone = usable and occupants(own).issubset(ours)
    # systemd also marks cgroups that it delegated to other programs, which may have started us.
    if (alone and systemd.has_delegated(own)) or (usable and not root and not under_systemd):
        return ParentChoice(ParentKind.DELEGATED, {UNIFIED: own})
    if under_systemd:
        if _has_cpusets(scope_manager(hierarchy)):
            return ParentChoice(ParentKind.SCOPE, {})
        return NoCgroups(
            "systemd does not delegate cpusets to this user",
            "run as root, or give user@.service a drop-in with Delegate=cpu cpuset memory",
        )
    if alone:
        return ParentChoice(ParentKind.BENEATH, {UNIFIED: own})
    if usable:
        return NoCgroups(
            f"other processes share {own}, so it cannot have cpusets beneath it",
            "set cgroup_root to a cgroup without processes",
        )
    if _is_writable(own):
        return NoCgroups(f"{own} has no cpuset controller", "enable it in the parent cgroup")
    return _no_access(own)


def _named(
    setting: str, hierarchies: Mapping[str, Hierarchy], ours: Collection[int]
) -> ParentChoice:
    """Take a path within the hierarchies, or the folder of a cgroup in any one of them."""
    path = PurePosixPath("/", setting)
    mount = next((h.mount for h in hierarchies.values() if path.is_relative_to(h.mount)), "/")
    folders = {name: str(h.mount / path.relative_to(mount)) for name, h in hierarchies.items()}
    parents = _writable(folders)
    problem = None
    if UNIFIED not in parents and "cpuset" not in parents:
        problem = "cannot be created or written as a cpuset; run as root, or have it delegated"
    elif os.path.isdir(parent := parents.get(UNIFIED, "")) and occupants(parent).difference(ours):
        problem = "holds processes, so it cannot have cpusets beneath it; name one without any"
    if problem:
        raise InputError(f"the cgroup {setting} {problem}")
    return ParentChoice(ParentKind.SETTING, parents)


def _no_access(cgroup: str) -> NoCgroups:
    remedy = "mount it writable" if os.geteuid() == 0 else "run as root, or have a cgroup delegated"
    return NoCgroups(f"{cgroup} is not writable", remedy)


def _has_cpusets(cgroup: str) -> bool:
    return "cpuset" in cgroup_controllers.offered(cgroup)


def _writable(folders: Mapping[str, str]) -> dict[str, str]:
    return {name: folder for name, folder in folders.items() if _is_writable(folder)}


def _is_writable(folder: str) -> bool:
    return os.access(folder if os.path.exists(folder) else os.path.dirname(folder), os.W_OK)
