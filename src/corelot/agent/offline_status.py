"""What can be known from the stored state while no agent is running."""

import socket
import time

from corelot.agent.api.status_document import status_document
from corelot.agent.home import Home
from corelot.agent.state import transitions
from corelot.agent.state.after_restart import recover
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Exit
from corelot.agent.state.power import at_time
from corelot.agent.store.open_or_recover import StateFiles, any_alive, inspect_state_files
from corelot.agent.store.state_store import Stored
from corelot.formats.report.entries import Json
from corelot.host.launcher import ExitRecords
from corelot.host.platform import platform
from corelot.model.node_constraints import OperatingSystem

_UNTIL_A_CPU_IS_FREE = "the last agent paused it; it runs again once a CPU is free for it"


def left_behind(home: Home) -> Stored | None:
    """Return the state of an agent that ended without `down`, if there was one."""
    found = inspect_state_files(home)
    stored = found.stored
    is_left = found.damage or not stored.is_clear or stored.header.settings.sets_power
    return stored if is_left or home.runtime.exists() or platform.has_cgroups(home.name) else None


def has_processes(home: Home) -> bool:
    return any_alive(inspect_state_files(home).stored)


def stored_status(home: Home) -> Json:
    found = inspect_state_files(home)
    state = _state_of(home, found.stored)
    document = status_document(
        state, {"pid": None, "warnings": [], "problems": _problems(home, found)}
    )
    for name, entry in document["placed"].items() if state.os is OperatingSystem.LINUX else ():
        if (instance := state.instances[name]).process and entry["state"] in ("running", "paused"):
            # The kernel may differ from what a new agent would decide.
            paused = platform.is_paused(name, instance.process, instance.unit, found.stored.cgroups)
            if paused:
                entry |= {"state": "paused", "cpus": "", "paused_for": _UNTIL_A_CPU_IS_FREE}
            else:
                entry["state"] = instance.phase.value
    return document


def stored_state(home: Home) -> State:
    """Return what a new agent would find, and store nothing."""
    return _state_of(home, inspect_state_files(home).stored)


def _state_of(home: Home, stored: Stored) -> State:
    state = recover(
        stored,
        stored.header.settings,
        platform.read_live().restricted_to(*platform.permitted()),
        node=socket.gethostname(),
        boot=platform.boot_id(),
        os=platform.KIND,
    )
    records = ExitRecords(home.folders)
    for name, instance in state.instances.items():
        if (process := instance.own_process) and not platform.is_alive(process):
            how = Exit(records.exit_status(process), ran=not records.never_ran(process))
            state = transitions.ended(state, name, how)
        elif instance.is_adopted and instance.process and not platform.is_alive(instance.process):
            state = transitions.gone(state, name, "the process that it had adopted has ended")
    return at_time(state, time.time())


def _problems(home: Home, found: StateFiles) -> list[str]:
    if found.copy:
        return [found.copy]
    problems = [f"{found.damage}; the next agent recovers what it can"] if found.damage else []
    if not found.stored.cgroups and platform.has_cgroups(home.name):
        problems.append(
            "the state is lost, and work may still run in its cgroups; "
            "`apply` adopts that, and `down` stops it"
        )
    return problems
