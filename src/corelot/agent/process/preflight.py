"""Before anything that runs is stopped for a change, check that the new work can start."""

from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from corelot.agent.process.environment import Environment
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import EVICTIONS, Change, Instance, Phase, StopReason
from corelot.formats.config.lifecycle_keys import EXTERNAL_KEYS
from corelot.host.enforcer import NOBODY, ProcessId
from corelot.host.environment import own_variables
from corelot.host.launcher import Launcher
from corelot.host.platform import platform
from corelot.model.errors import InputError
from corelot.model.workload import Qos

Members = Callable[[str], Collection[int]]
"""Returns the pids of an instance."""


def check_commands(
    before: State,
    after: State,
    changes: Mapping[str, Change],
    launcher: Launcher,
    environment: Environment,
) -> None:
    """New work that stops nothing is not checked: it may wait for its program."""
    evicts = any(
        each.ending in EVICTIONS and not before.instances[name].ending
        for name, each in after.instances.items()
    )
    checked = set()
    for name, change in changes.items():
        instance = after.instances.get(name)
        if not instance or not _stops_work(instance, change, evicts=evicts):
            continue
        workload = instance.wanted
        # Replicas differ only in what a variable expands to.
        if (key := name if "$(" in workload.launch.command[0] else workload.name) in checked:
            continue
        checked.add(key)
        inherited = environment.inherited(instance.inherited)
        own = own_variables(name, "", "", NOBODY)
        try:
            problem = launcher.check(launcher.prepare(workload, inherited, own))
        except InputError as error:
            problem = str(error)
        if problem:
            raise InputError(f"{workload.name}: {problem}. Nothing was changed or stopped")


def with_adoptees(state: State, changes: Mapping[str, Change], members: Members) -> State:
    """Record which process each new `pid` names, since a stranger may have that number later."""
    for name, change in changes.items():
        instance = state.instances.get(name)
        if not instance or change in (Change.UNCHANGED, Change.REMOVED):
            continue
        launch = instance.wanted.launch
        try:
            if launch.pid or launch.container_or_domain:
                _check_apart(state, instance, members)
            if launch.domain:
                platform.check_domains()
            if launch.pid:
                state = state.with_instance(replace(instance, adoptee=_adoptee(state, instance)))
        except InputError as error:
            key = next(key for key in EXTERNAL_KEYS if getattr(launch, key))
            raise InputError(f"{instance.workload.name}: {key}: {error}") from None
    return state


def _check_apart(state: State, instance: Instance, members: Members) -> None:
    launch = instance.wanted.launch
    for name, other in state.instances.items():
        if other.is_adopted and (other is instance or other.ending is StopReason.REMOVE):
            continue  # It is let go first.
        is_same = other is not instance and other.wanted.launch == launch
        if is_same or (launch.pid and launch.pid in members(name)):
            raise InputError(f"that belongs to {name} already")
        theirs = other.wanted.launch.pid * (other is not instance and other.phase is not Phase.GONE)
        if launch.pid and theirs and platform.are_related(launch.pid, theirs):
            raise InputError(f"it and {name} are in one process tree; name only the upper one")


def _adoptee(state: State, instance: Instance) -> ProcessId:
    """One that corelot has already would not pass the checks for a new one."""
    pid = instance.wanted.launch.pid
    for each in state.instances.values():
        known = each.adoptee
        if known and known.pid == pid and (each is instance or platform.is_alive(known)):
            return known
    return platform.identify_adoptee(pid)


def _stops_work(instance: Instance, change: Change, *, evicts: bool) -> bool:
    if change is Change.UNCHANGED or change is Change.REMOVED or instance.wanted.launch.is_external:
        return False
    if (process := instance.own_process) and platform.is_alive(process):
        return change is Change.RESTARTED
    return evicts and instance.wanted.request.qos is not Qos.RECLAIMED
