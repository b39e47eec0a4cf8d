"""Kernels with CONFIG_RT_GROUP_SCHED, where a real-time thread needs a budget from its cpu cgroup.

A new cgroup has none, and the budgets of its children may not add up to more than its own. On
version 2 there is no file to give one, so there the cpu controller and SCHED_FIFO do not mix.
"""

import os
from collections.abc import Collection
from contextlib import suppress

from corelot.host.linux import pseudofs

RUNTIME = "cpu.rt_runtime_us"

# Of what other cgroups have left: one part for all leaves, one for those that use real time, and
# half for other homes and programs.
_FOR_ALL, _FOR_USERS = 0.1, 0.4
_FEWEST_PARTS = 8
_SWITCH = "rt_group_sched="


def is_budgeted() -> bool:
    """Version 2 has no file that shows it, so this reads how the kernel was built and booted."""
    config = _kernel_config()
    if b"\nCONFIG_RT_GROUP_SCHED=y" not in config:
        return False
    for word in reversed(pseudofs.read_or_empty("/proc/cmdline").split()):
        if word.startswith(_SWITCH):
            return word != f"{_SWITCH}0"
    return b"\nCONFIG_RT_GROUP_SCHED_DEFAULT_DISABLED=y" not in config


class Budget:
    """Divides real time among the leaves of a version 1 cpu cgroup."""

    def __init__(self, root: str, made_parents: Collection[str]) -> None:
        parent = os.path.dirname(root)
        self._root, self._groups = root, [parent, root] if parent in made_parents else [root]
        self.source = os.path.dirname(self._groups[0])
        """The nearest cgroup that corelot did not make. Its own threads have its whole budget."""
        self._users = {leaf for leaf in _children(root) if _has_real_time_threads(leaf)}

    @property
    def exists(self) -> bool:
        return _share(self.source) > 0

    def follow(self, leaf: str) -> None:
        """Give a leaf a large part once it uses real time. It keeps that until it is removed."""
        if leaf not in self._users and _has_real_time_threads(leaf):
            self._users.add(leaf)
            self.divide()

    def divide(self) -> bool:
        """Tell whether every leaf has a budget now."""
        leaves = _children(self._root)
        self._users.intersection_update(leaves)
        others = (group for group in _children(self.source) if group != self._groups[0])
        period = int(pseudofs.read(f"{self._root}/cpu.rt_period_us"))
        free = max(_share(self.source) - sum(map(_share, others)), 0) * period
        # A power of two, so that few starts change the parts of the other leaves.
        least = int(free * _FOR_ALL / max(1 << (len(leaves) - 1).bit_length(), _FEWEST_PARTS))
        more = int(free * _FOR_USERS / max(len(self._users), 1))
        wanted = {leaf: least + more * (leaf in self._users) for leaf in leaves}
        wanted |= dict.fromkeys(self._groups, sum(wanted.values()))
        actual = {group: int(pseudofs.read_or_empty(f"{group}/{RUNTIME}") or 0) for group in wanted}
        # A cgroup's path sorts before those of its children, which have to fit in at every step.
        lowered = sorted((each for each in wanted if wanted[each] < actual[each]), reverse=True)
        raised = sorted(each for each in wanted if wanted[each] > actual[each])
        for group in (*lowered, *raised):
            with suppress(OSError):  # Another program took it first. The next start tries again.
                pseudofs.write(f"{group}/{RUNTIME}", wanted[group])
                actual[group] = wanted[group]
        return all(actual.values())


def give_back(group: str) -> None:
    """A removed cgroup would hold its budget until the kernel has freed it, some time later."""
    with suppress(OSError):
        if pseudofs.read(f"{group}/{RUNTIME}") != "0":
            pseudofs.write(f"{group}/{RUNTIME}", 0)


def _share(group: str) -> float:
    runtime = int(pseudofs.read_or_empty(f"{group}/{RUNTIME}") or 0)
    if runtime <= 0:
        return float(runtime < 0)  # -1 stands for no limit.
    return runtime / int(pseudofs.read_or_empty(f"{group}/cpu.rt_period_us") or runtime)


def _children(group: str) -> list[str]:
    return [entry.path for entry in os.scandir(group) if entry.is_dir()]


def _has_real_time_threads(group: str) -> bool:
    for thread in pseudofs.read_or_empty(f"{group}/tasks").split():
        with suppress(ProcessLookupError):
            policy = os.sched_getscheduler(int(thread)) & ~os.SCHED_RESET_ON_FORK
            if policy in (os.SCHED_FIFO, os.SCHED_RR):
                return True
    return False


def _kernel_config() -> bytes:
    release = os.uname().release
    for path in (f"/boot/config-{release}", f"/lib/modules/{release}/config"):
        with suppress(OSError), open(path, "rb") as plain:
            return plain.read()
    import gzip  # Most distributions have one of the plain files.

    with suppress(OSError), gzip.open("/proc/config.gz") as packed:
        return packed.read()
    return b""
