"""Before anything that runs is stopped for a change, check that the new command can start."""

from collections.abc import Mapping

from corelot.agent.process.environment import Environment
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import EVICTIONS, Instance
from corelot.agent.state.transitions import Change
from corelot.host.enforcer import NOBODY
from corelot.host.environment import own_variables
from corelot.host.launcher import Launcher
from corelot.host.platform import platform
from corelot.model.errors import InputError
from corelot.model.workload import Qos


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


def _stops_work(instance: Instance, change: Change, *, evicts: bool) -> bool:
    if change is Change.UNCHANGED or change is Change.REMOVED or instance.wanted.launch.unit:
        return False
    if (process := instance.own_process) and platform.is_alive(process):
        return change is Change.RESTARTED
    return evicts and instance.wanted.request.qos is not Qos.RECLAIMED
