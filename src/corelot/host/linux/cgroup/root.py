"""Create the cgroups that hold the agent and its workloads, and take them away again.

    ROOT/agent   ROOT/INSTANCE   ROOT/displaced   ROOT.reclaim/INSTANCE

The scheduler compares cgroups that are siblings, so the idle group for reclaimed work lies beside
the root: inside, it would meet other processes with the root's full weight. In the version 1
hierarchies without the cpu controller that does not matter, and there it is ROOT/reclaim.

Pools are not cgroups. Each leaf has its own cpuset under a parent that has every CPU, so a pool
can change without the top-down and bottom-up passes that nested cpusets need on version 1.
"""

import errno
import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from corelot.host.enforcer import AGENT
from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.cgroup import (
    controllers as cgroup_controllers,
    files as cgroup_files,
    real_time,
)
from corelot.host.linux.cgroup.choose_parent import occupants
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies, optional_hierarchies
from corelot.host.linux.systemd import manager as systemd
from corelot.model.errors import CorelotError

BATCH = "reclaim"
HOLDER = "holder"  # The leaf of the process that keeps the idle group's scope from ending.

# A version 2 parent that hands down controllers can hold no process. Those that it held, such as
# the user's shell, wait here unconfined.
_DISPLACED = "displaced"
_MOST_PASSES = 10  # A child that is born during a move stays behind.
_EXIT_SECONDS = 2


class CgroupRoot(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Stored before anything is created, so that whichever agent comes next can undo it."""

    folders: dict[str, str]
    """By hierarchy. Controllers that are mounted together have the same folder."""
    setting: str | None = None
    """The `cgroup_root` under which it was chosen."""
    made_parents: tuple[str, ...] = ()
    enabled_in_parent: tuple[str, ...] = ()
    idle: str = ""
    """The idle group beside it, in the hierarchy of the cpu controller."""
    former: str = ""
    """A version 2 root inside a slice, out of which the workloads are moved into this one."""

    @property
    def unified(self) -> bool:
        return UNIFIED in self.folders

    @property
    def cpuset(self) -> str:
        return self.folders[UNIFIED if self.unified else "cpuset"]

    @property
    def cpu(self) -> str | None:
        return self.folders.get(UNIFIED if self.unified else "cpu")

    @property
    def name(self) -> str:
        return name_of(self.cpuset)

    @property
    def distinct(self) -> list[str]:
        return list(dict.fromkeys(self.folders.values()))

    @property
    def idle_folders(self) -> dict[str, str]:
        """The parent of the reclaimed leaves, by hierarchy."""
        return {
            hierarchy: self.idle if self.idle and folder == self.cpu else f"{folder}/{BATCH}"
            for hierarchy, folder in self.folders.items()
        }

    @property
    def tops(self) -> list[str]:
        """Every folder that is corelot's and lies in another's."""
        return [*filter(None, (self.idle, self.former)), *self.distinct]

    def scope_around(self, folder: str) -> str | None:
        """Return the cgroup of the scope that corelot took for one of its folders, if it did."""
        parent = os.path.dirname(folder)
        unit = os.path.basename(parent)
        return parent if unit.startswith(f"{self.name}-") and unit.endswith(".scope") else None


def name_of(folder: str) -> str:
    """Return `corelot-HASH`, with which the names of all cgroups and units of a home begin."""
    return "-".join(os.path.basename(folder).removesuffix(f".{BATCH}").split("-")[:2])


def describe(parents: Mapping[str, str], name: str, setting: str | None) -> CgroupRoot:
    return CgroupRoot(
        folders={hierarchy: f"{parent}/{name}" for hierarchy, parent in parents.items()},
        setting=setting,
        made_parents=tuple({parent for parent in parents.values() if not os.path.isdir(parent)}),
    )


def completed(root: CgroupRoot) -> CgroupRoot:
    """Add the controllers and the optional hierarchies that a new or a stored root still lacks.

    In those hierarchies it lies in the agent's own cgroup, where the workloads would otherwise be.
    """
    if root.unified:
        found = cgroup_controllers.handed_down(os.path.dirname(root.cpuset))
        to_enable = {*root.enabled_in_parent, *set(cgroup_controllers.WANTED).difference(found)}
        return replace(root, enabled_in_parent=tuple(sorted(to_enable)))
    mounted = {each.mount: root.folders.get(key) for key, each in find_hierarchies().items()}
    added = {
        key: mounted.get(each.mount) or f"{each.own}/{root.name}"
        for key, each in optional_hierarchies().items()
        if key not in root.folders and os.access(each.own, os.W_OK)
    }
    return replace(root, folders=root.folders | added)


def create(root: CgroupRoot) -> None:
    """Make whatever is missing of the root."""
    for folder in root.distinct:
        os.makedirs(f"{folder}/{AGENT}", 0o755, exist_ok=True)
    if root.unified:
        _hand_down_controllers(root)


def create_idle(root: CgroupRoot) -> None:
    """Make whatever is missing of the idle group. If it has a scope, that must run."""
    for folder in root.idle_folders.values():
        os.makedirs(folder, 0o755, exist_ok=True)
    if root.unified:
        for folder in (os.path.dirname(root.idle), root.idle):
            cgroup_controllers.hand_down(folder)


def inherit_cpusets(root: CgroupRoot) -> None:
    """On version 1 a cpuset starts empty, and loses an unplugged CPU for good."""
    parent = os.path.dirname(root.cpuset)
    made = [parent] if parent in root.made_parents else []
    for folder in filter(os.path.isdir, (*made, root.cpuset, root.idle_folders["cpuset"])):
        for kind in ("cpus", "mems"):
            wanted = pseudofs.read_set(f"{os.path.dirname(folder)}/cpuset.effective_{kind}")
            if not wanted <= pseudofs.read_set(f"{folder}/cpuset.{kind}"):
                pseudofs.write(f"{folder}/cpuset.{kind}", wanted)


def instances_in(group: str) -> list[str]:
    """Return the names of the leaves of instances, which end in their index."""
    try:
        return [name for name in os.listdir(group) if name.rpartition(".")[2].isdigit()]
    except FileNotFoundError:
        return []


def occupied(root: CgroupRoot) -> list[str]:
    """Return the instances that have processes, in any hierarchy."""
    groups = {*root.tops, *(f"{folder}/{BATCH}" for folder in root.tops)}
    leaves = ((name, f"{group}/{name}") for group in groups for name in instances_in(group))
    return sorted({name for name, leaf in leaves if cgroup_files.members([leaf])})


def move(leaf: str, pid: int) -> None:
    try:
        pseudofs.write(f"{leaf}/cgroup.procs", pid)
    except PermissionError:
        # A user's login session lies outside the part of the tree that the user may write.
        unit = os.path.dirname(os.path.dirname(leaf))
        if not systemd.is_unit(unit) or not cgroup_controllers.offered(unit):
            raise
        systemd.attach(unit, leaf.removeprefix(unit), pid)


def move_all(source: str, destination: str, *, with_children: bool = True) -> None:
    for _ in range(_MOST_PASSES):
        if not (pids := cgroup_files.members([source]) if with_children else occupants(source)):
            return
        for pid in pids:
            with suppress(ProcessLookupError):
                pseudofs.write(f"{destination}/cgroup.procs", pid)


def remove(root: CgroupRoot, origins: Mapping[str, str]) -> None:
    """Move the agent back to where it came from, and leave the parent as it was found.

    Raise `OSError` if anything remains. A second run finishes one that was cut short.
    """
    if running := occupied(root):
        raise OSError(errno.EBUSY, f"processes of {', '.join(running)} still run", root.cpuset)
    remove_former(root)
    if root.idle:
        remove_idle(root.idle)
    if root.unified and os.path.isdir(root.cpuset):
        _take_back_controllers(root)
    for hierarchy, folder in root.folders.items():
        _vacate(root, folder, origins.get(hierarchy))
        remove_group(folder, timeout=_EXIT_SECONDS)
    for parent in root.made_parents:
        if os.path.isdir(parent) and os.stat(parent).st_nlink <= 2:  # Or another agent moved in.
            real_time.give_back(parent)
            with suppress(OSError):
                os.rmdir(parent)


def remove_former(root: CgroupRoot) -> None:
    if root.former:
        wanted = cgroup_controllers.WANTED
        remove(CgroupRoot(folders={UNIFIED: root.former}, enabled_in_parent=wanted), {})


def remove_idle(folder: str) -> None:
    for pid in cgroup_files.members([f"{folder}/{HOLDER}"]):
        procfs.send_signal(pid, signal.SIGKILL)
    remove_group(folder, timeout=_EXIT_SECONDS)


def remove_group(folder: str, timeout: float = 0) -> None:
    """`timeout` is for processes that have been killed, and have yet to exit."""
    deadline = time.monotonic() + timeout
    for group, _, _ in os.walk(folder, topdown=False):
        real_time.give_back(group)
        while True:
            try:
                with suppress(FileNotFoundError):  # systemd removes a scope as soon as it is empty.
                    os.rmdir(group)
                break
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() >= deadline:
                    raise
                time.sleep(0.01)


def _vacate(root: CgroupRoot, folder: str, origin: str | None) -> None:
    parent = os.path.dirname(folder)
    if origin and not any(f"{origin}/".startswith(f"{top}/") for top in root.tops):
        with suppress(OSError):  # It has gone or is out of reach, and the parent will do.
            pseudofs.write(f"{origin}/cgroup.procs", os.getpid())
    # Left in its scope, the agent would keep that from ending while masks can be preserved.
    if parent in root.made_parents or root.scope_around(folder):
        with suppress(OSError):
            move_all(f"{folder}/{AGENT}", os.path.dirname(parent))
    for leaf in (AGENT, _DISPLACED):
        move_all(f"{folder}/{leaf}", parent)


def _hand_down_controllers(root: CgroupRoot) -> None:
    parent = os.path.dirname(root.cpuset)
    if "cpuset" not in cgroup_controllers.offered(parent):
        control = f"{os.path.dirname(parent)}/cgroup.subtree_control"
        raise CorelotError(f"{parent} has no cpuset controller; write +cpuset to {control}")
    if occupants(parent):
        os.makedirs(f"{root.cpuset}/{_DISPLACED}", 0o755, exist_ok=True)
        move_all(parent, f"{root.cpuset}/{_DISPLACED}", with_children=False)
    for folder in (parent, root.cpuset):
        cgroup_controllers.hand_down(folder)


def _take_back_controllers(root: CgroupRoot) -> None:
    remove_group(f"{root.cpuset}/{BATCH}")
    with suppress(FileNotFoundError):  # Its siblings are compared with it.
        cgroup_files.apply(root.cpuset, cgroup_files.memory_protection(0))
    unused = [
        controller
        for controller in root.enabled_in_parent
        if not cgroup_controllers.is_used_beside(root.cpuset, controller)
    ]
    for folder in (root.cpuset, os.path.dirname(root.cpuset)):
        cgroup_controllers.take_back(folder, unused)
