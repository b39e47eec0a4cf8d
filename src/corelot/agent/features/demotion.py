"""Put the threads of a demoted runaway in SCHED_IDLE, and take them out again.

The enforcers lower its cgroup, but some kernels go only by a thread's own policy when they decide
whether a waking service may preempt it. Without cgroups, its sessions get the lowest nice value.
"""

import asyncio
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature
from corelot.agent.store.state_store import Store
from corelot.host.linux import autogroup, procfs
from corelot.host.linux.cgroup import files as cgroup_files

_SUBJECT, _LOOK_SECONDS = "demotion", 1.0
_MOST_PASSES = 4  # A thread that is born during a pass inherits its parent's old policy.
_AUTOGROUP_TRIES = 4


class Demoted(Struct, frozen=True):
    """What it takes to raise a runaway's threads again."""

    cgroups: list[str]
    idle_threads: list[int]
    """Those that were idle by their own choice."""
    session_nice: dict[int, int] = {}


class DemotionFeature(HostFeature[BaseController]):
    """It changes only SCHED_OTHER threads, and only as root, who alone can change them back."""

    _controller: BaseController | None = None

    def __init__(self, store: Store, boot: str) -> None:
        self._journal = store.undo_journal("demoted", boot, Demoted)

    def start(self, controller: BaseController) -> None:
        self._controller = controller
        can = bool(controller.enforcer.root) or os.geteuid() == 0 or autogroup.is_enabled()
        controller.state = replace(controller.state, can_demote=can)
        controller.listeners.append(lambda _, __: self._apply(controller))
        self._apply(controller)

    async def run(self) -> None:
        assert self._controller
        try:
            while True:
                await self._controller.until(lambda _: bool(self._journal))
                await asyncio.sleep(_LOOK_SECONDS)
                self._apply(self._controller)  # A unit or a container may have restarted.
        finally:
            with self._controller.problems.recording(_SUBJECT):
                self.restore()

    def restore(self) -> list[str]:
        for name in list(self._journal):
            self._promote(name)
        return []

    def _apply(self, controller: BaseController) -> None:
        wanted = controller.wanted
        demoted = {n for n in controller.state.demoted if n in wanted and wanted[n].demoted}
        with controller.problems.recording(_SUBJECT):
            for name in self._journal.keys() - demoted:
                self._promote(name)
            for name in demoted:
                pids, sessions = controller.enforcer.members(name), _sessions(controller, name)
                if not (known := self._journal.get(name)):
                    cgroups = list(controller.enforcer.cgroup_folders(name).values())
                    known = Demoted(cgroups, list(_threads(pids, os.SCHED_IDLE)))
                nice = {session: autogroup.nice_of(pid) or 0 for session, pid in sessions.items()}
                known = replace(known, session_nice=nice | known.session_nice)
                if known != self._journal.get(name):
                    self._journal.record({name: known})
                _set_idle(_threads(pids, os.SCHED_OTHER), True)
                for pid in sessions.values():
                    _set_session_nice(pid, autogroup.LOWEST_NICE)

    def _promote(self, name: str) -> None:
        controller, known = self._controller, self._journal[name]
        wanted = controller.wanted.get(name) if controller else None
        # The name may be that of reclaimed work by now.
        for _ in range(0 if wanted and wanted.idle else _MOST_PASSES):
            pids = cgroup_files.members(known.cgroups)
            pids += controller.enforcer.members(name) if controller and wanted else ()
            _set_idle(set(_threads(pids, os.SCHED_IDLE)) - set(known.idle_threads), False)
        if controller and wanted and not wanted.idle:
            for session, pid in _sessions(controller, name).items():
                if session in known.session_nice:
                    _set_session_nice(pid, known.session_nice[session])
        self._journal.record({name: None})


def _sessions(controller: BaseController, name: str) -> dict[int, int]:
    """Return a process of each session that the workload began, where no cgroup weighs it."""
    pids, found = [] if controller.enforcer.root else controller.enforcer.members(name), {}
    for pid in pids:
        with suppress(ProcessLookupError):
            session = os.getsid(pid)
            # The first one may be the user's, at a terminal.
            if session in pids or session != os.getsid(controller.wanted[name].process.pid):
                found[session] = pid
    return found


def _set_session_nice(pid: int, nice: int) -> None:
    for _ in range(_AUTOGROUP_TRIES):  # The agent may be ending, and have no next look.
        with suppress(BlockingIOError):
            with suppress(PermissionError):
                autogroup.set_nice(pid, nice)
            return
        time.sleep(autogroup.RETRY_SECONDS)


def _threads(pids: Iterable[int], policy: int) -> Iterator[int]:
    for thread in (thread for pid in pids for thread in procfs.threads(pid)):
        with suppress(ProcessLookupError):
            if os.sched_getscheduler(thread) == policy:
                yield thread


def _set_idle(threads: Iterable[int], idle: bool) -> None:
    for thread in threads if os.geteuid() == 0 else ():
        with suppress(ProcessLookupError, PermissionError):
            procfs.set_idle(thread, idle)
