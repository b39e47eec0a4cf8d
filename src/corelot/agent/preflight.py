"""Before a running instance is stopped for a change, check that its new command can start."""

from collections.abc import Mapping

from corelot.agent.decisions import Change
from corelot.agent.environment import Environment
from corelot.agent.state import State
from corelot.host.launching import Launcher
from corelot.host.system import system
from corelot.host.variables import own_variables
from corelot.model.errors import InputError


def check_restarts(
    state: State, changes: Mapping[str, Change], launcher: Launcher, environment: Environment
) -> None:
    """`state` has the changes. Work that is new may wait for its program, and loses nothing."""
    checked = set()
    for name, change in changes.items():
        if change is not Change.RESTARTED:
            continue
        instance = state.instances[name]
        workload, process = instance.wanted, instance.own_process
        if workload.name in checked or workload.launch.unit:
            continue
        if process and system.is_alive(process):
            checked.add(workload.name)
            own = own_variables(name, "", "", process)
            try:
                order = launcher.order(workload, environment.inherited(instance.inherited), own)
                problem = launcher.check(order)
            except InputError as error:
                problem = str(error)
            if problem:
                raise InputError(f"{workload.name}: {problem}. Nothing was changed, and it runs on")
