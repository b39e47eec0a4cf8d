"""Pick the strongest enforcement that this machine allows."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from corelot.host.enforcer import Enforcer, ProcessId, ResourceSpec
from corelot.host.linux import procfs
from corelot.host.linux.affinity import preserve_masks
from corelot.host.linux.affinity.enforcer import AffinityEnforcer
from corelot.host.linux.cgroup import (
    choose_parent,
    files as cgroup_files,
    root as cgroup_root,
    search as cgroup_search,
)
from corelot.host.linux.cgroup.choose_parent import NoCgroups, ParentChoice, ParentKind
from corelot.host.linux.cgroup.enforcer import CgroupEnforcer
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies, optional_hierarchies
from corelot.host.linux.cgroup.root import CgroupRoot
from corelot.host.linux.process import orphans
from corelot.host.linux.systemd import logins, manager as systemd, scopes, shutdown_unit
from corelot.model.errors import CorelotError, InputError, explain


def open_enforcer(
    name: str,
    *,
    stored: CgroupRoot | None,
    setting: str | None,
    ours: Collection[int],
    adopting: bool = False,
    rebooted: bool = False,
    remember: Callable[[CgroupRoot | None], None],
    on_shutdown: Sequence[str] = (),
) -> Enforcer:
    """Reuse the root that exists; otherwise choose one, store it, then create it.

    `adopting` says that processes of the last agent still run, and `rebooted` that none can. Under
    systemd, `on_shutdown` runs before anything that the workloads need is stopped.
    """
    opening = _Opening(name, setting, remember, on_shutdown, rebooted)
    with preserve_masks.masks_preserved():
        try:
            root, idle = _existing(name, stored, setting)
            if root:
                return opening.reuse(root)
        except OSError as error:
            raise CorelotError(f"cannot use its cgroups: {explain(error)}") from None
        choice = choose_parent.choose(setting, ours)
        if isinstance(choice, NoCgroups):
            return opening.without_cgroups(choice.cause)
        # A new cgroup would get the main processes but not their trees.
        if adopting and not stored and not idle:
            why = "its workloads began that way, which lasts until `corelot down`"
            return opening.without_cgroups(why)
        return opening.create(choice, idle)


def has_cgroups(name: str) -> bool:
    """Tell whether any cgroup of this home exists, wherever it is. This changes nothing."""
    return any(cgroup_search.find(name))


def stop_at_shutdown(name: str, command: Sequence[str]) -> list[str]:
    """`on_shutdown` for an agent that stays in its cgroup, as an observer does.

    Return the warnings. `cancel_shutdown` undoes it.
    """
    return shutdown_unit.install(name, command, within=systemd.own_cgroup())


cancel_shutdown = shutdown_unit.remove


class _WithoutCgroups(AffinityEnforcer):
    def __init__(
        self, why: str, name: str, on_shutdown: Sequence[str], lost: dict[str, ProcessId]
    ) -> None:
        super().__init__(why)
        self._name, self._lost = name, lost
        self.warnings += stop_at_shutdown(name, on_shutdown)

    def adopt(self, name: str, wanted: ResourceSpec) -> None:
        self._lost.pop(name, None)
        super().adopt(name, wanted)

    def unknown(self) -> dict[str, ProcessId]:
        self._lost = {name: each for name, each in self._lost.items() if procfs.is_alive(each)}
        return dict(self._lost)

    def close(self) -> None:
        super().close()
        cancel_shutdown(self._name)


class _Opening:
    def __init__(
        self,
        name: str,
        setting: str | None,
        remember: Callable[[CgroupRoot | None], None],
        on_shutdown: Sequence[str],
        rebooted: bool,
    ) -> None:
        self._name, self._setting, self._rebooted = name, setting, rebooted
        self._remember, self._on_shutdown = remember, on_shutdown
        hierarchies = find_hierarchies() | optional_hierarchies()
        self._origins = {key: hierarchy.own for key, hierarchy in hierarchies.items()}
        self._root: CgroupRoot | None = None
        self._warnings: list[str] = []

    def reuse(self, root: CgroupRoot) -> Enforcer:
        self._name = root.name  # A home that was moved keeps the cgroups and units that it had.
        if scopes.is_in_slice(root):
            return self._open(replace(self._in_new_scope(), idle=root.idle, former=root.cpuset))
        self._install_shutdown(root.folders)
        return self._open(root)

    def create(self, choice: ParentChoice, idle: str) -> Enforcer:
        """`idle` is an idle group that has outlived its root."""
        if idle:
            self._name = cgroup_root.name_of(idle)
        try:
            if choice.source is ParentKind.SCOPE:
                root = self._in_new_scope()
            else:
                self._install_shutdown(choice.parents)
                root = cgroup_root.describe(choice.parents, self._name, self._setting)
            return self._open(replace(root, idle=idle))
        except (OSError, CorelotError) as error:
            cause = explain(error)
        if idle:
            raise CorelotError(f"cannot use its cgroups: {cause}")
        if self._root:
            with suppress(OSError):
                cgroup_root.remove(self._root, self._origins)
        if self._setting:
            self._remember(None)
            cancel_shutdown(self._name)
            raise InputError(f"cannot use the cgroup_root {self._setting}: {cause}")
        return self.without_cgroups(f"its cgroup could not be set up ({cause})")

    def without_cgroups(self, why: str) -> Enforcer:
        self._remember(None)
        logins.leave_session(self._name)
        lost = {} if self._rebooted else orphans.find(self._name)
        return _WithoutCgroups(why, self._name, self._on_shutdown, lost)

    def _in_new_scope(self) -> CgroupRoot:
        self._install_shutdown(None)  # While the agent is still in the unit that started it.
        return cgroup_root.describe(scopes.enter(self._name), self._name, self._setting)

    def _install_shutdown(self, folders: Mapping[str, str] | None) -> None:
        within = None if folders is None else folders.get(UNIFIED) or systemd.own_cgroup()
        self._warnings = shutdown_unit.install(self._name, self._on_shutdown, within=within)

    def _open(self, root: CgroupRoot) -> Enforcer:
        root = cgroup_root.completed(root)
        root = replace(root, idle=root.idle or scopes.idle_beside(root))
        self._store(root)
        enforcer = CgroupEnforcer(root, self._origins, self._store)
        enforcer.warnings += self._warnings
        return enforcer

    def _store(self, root: CgroupRoot) -> None:
        self._root = root
        self._remember(root)


def _existing(
    name: str, stored: CgroupRoot | None, setting: str | None
) -> tuple[CgroupRoot | None, str]:
    """Return the root to go on with. Without one, return the idle group if that has instances."""
    remains = stored and any(map(os.path.isdir, (*stored.tops, *stored.made_parents)))
    root, idle = (stored, stored.idle) if stored and remains else _found(name, setting)
    if root and root.setting != setting and not cgroup_root.occupied(root):
        cgroup_root.remove(root, {})
        return None, ""
    # systemd removes the root's scope with its last process. The idle group has a holder.
    scope = root and root.unified and root.scope_around(root.cpuset)
    if root and not (scope and not cgroup_files.is_populated(scope)):
        return root, ""
    if root and os.path.isdir(root.former):  # The agent was killed before it had moved anything.
        return CgroupRoot(folders={UNIFIED: root.former}, idle=idle), ""
    if cgroup_files.members(f"{idle}/{each}" for each in cgroup_root.instances_in(idle)):
        return None, idle
    if idle:
        cgroup_root.remove_idle(idle)
    return None, ""


def _found(name: str, setting: str | None) -> tuple[CgroupRoot | None, str]:
    """Look for the cgroups of a state that was lost. Those without processes are of no use."""
    roots, idle_groups = cgroup_search.find(name)
    folders = {hierarchy: found[0] for hierarchy, found in roots.items()}
    idle = idle_groups[0] if idle_groups else ""
    if folders.keys() & {UNIFIED, "cpuset"} and cgroup_files.members([*folders.values(), idle]):
        return CgroupRoot(folders=folders, setting=setting, idle=idle), idle
    for folder in {each for found in roots.values() for each in found}:
        with suppress(OSError):
            cgroup_root.remove_group(folder)
    return None, idle
