"""On version 2, a cgroup has only the controllers that its parent hands down."""

import os
from collections.abc import Iterable

from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup import real_time

_SETTINGS = {
    "cpuset": ("cpus", "mems"),
    "cpu": ("weight", "max", "idle"),
    "memory": ("min", "low", "high", "max", "swap.max"),
    "io": ("weight", "max"),
}
WANTED = tuple(_SETTINGS)


def offered(cgroup: str) -> list[str]:
    return pseudofs.read_or_empty(f"{cgroup}/cgroup.controllers").split()


def handed_down(cgroup: str) -> list[str]:
    return pseudofs.read_or_empty(f"{cgroup}/cgroup.subtree_control").split()


def is_top(cgroup: str) -> bool:
    return not os.path.exists(f"{cgroup}/cgroup.type")


def harmless(cgroup: str) -> list[str]:
    """Return the wanted controllers that a cgroup can hand down without harm to other processes.

    Where real time is budgeted by cgroup, the first use of cpu at the top takes it from all below.
    """
    is_first = is_top(cgroup) and "cpu" not in handed_down(cgroup)
    spared = "cpu" if is_first and real_time.is_budgeted() else None
    return [controller for controller in WANTED if controller != spared]


def hand_down(cgroup: str) -> None:
    """Hand down as many of the wanted controllers as this cgroup has."""
    missing = set(offered(cgroup)).difference(handed_down(cgroup))
    _switch(cgroup, "+", missing.intersection(harmless(cgroup)))


def take_back(cgroup: str, controllers: Iterable[str]) -> None:
    _switch(cgroup, "-", set(handed_down(cgroup)).intersection(controllers))


def is_used_beside(untouched: str, controller: str) -> bool:
    """Tell whether a sibling of a cgroup with default settings would miss a controller."""

    def settings(cgroup: str) -> list[str]:
        return [pseudofs.read_or_empty(f"{cgroup}/{controller}.{s}") for s in _SETTINGS[controller]]

    siblings = [entry.path for entry in os.scandir(os.path.dirname(untouched)) if entry.is_dir()]
    return any(
        controller in handed_down(sibling) or settings(sibling) != settings(untouched)
        for sibling in siblings
        if sibling != untouched
    )


def _switch(cgroup: str, sign: str, controllers: set[str]) -> None:
    if controllers:
        change = " ".join(sign + controller for controller in sorted(controllers))
        pseudofs.write(f"{cgroup}/cgroup.subtree_control", change)
