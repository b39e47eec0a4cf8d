"""Put the threads of a demoted runaway in SCHED_IDLE, and take them out again.

The enforcers lower its cgroup or its session. Some kernels go only by a thread's own policy when
they decide whether a waking service may preempt it.
"""

import asyncio
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature
from corelot.agent.store.state_store import Store
from corelot.host.linux import procfs
from corelot.host.linux.affinity.enforcer import has_autogroups
from corelot.host.linux.cgroup import files as cgroup_files

_SUBJECT, _LOOK_SECONDS = "demotion", 1.0
_MOST_PASSES = 4  # A thread that is born during a pass inherits its parent's old policy.


class Demoted(Struct, frozen=True):
    """What it takes to raise a runaway's threads again."""

    cgroups: list[str]
    idle_threads: list[int]
    """Those that were idle by their own choice."""


class DemotionFeature(HostFeature[BaseController]):
    """It changes only SCHED_OTHER threads, and only as root, who alone can change them back."""

    _controller: BaseController | None = None

    def __init__(self, store: Store, boot: str) -> None:
        self._journal = store.undo_journal("demoted", boot, Demoted)

    def start(self, controller: BaseController) -> None:
        self._controller = controller
        can = bool(controller.enforcer.root) or os.geteuid() == 0 or has_autogroups()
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
        named = controller.state.demoted if os.geteuid() == 0 else ()
        demoted = {n for n in named if n in controller.wanted and controller.wanted[n].demoted}
        with controller.problems.recording(_SUBJECT):
            for name in self._journal.keys() - demoted:
                self._promote(name)
            for name in demoted:
                pids = controller.enforcer.members(name)
                if name not in self._journal:
                    cgroups = list(controller.enforcer.cgroup_folders(name).values())
                    idle = list(_threads(pids, os.SCHED_IDLE))
                    self._journal.record({name: Demoted(cgroups, idle)})
                _set_idle(_threads(pids, os.SCHED_OTHER), True)

    def _promote(self, name: str) -> None:
        controller, known = self._controller, self._journal[name]
        wanted = controller.wanted.get(name) if controller else None
        # The name may be that of reclaimed work by now.
        for _ in range(0 if wanted and wanted.idle else _MOST_PASSES):
            pids = cgroup_files.members(known.cgroups)
            pids += controller.enforcer.members(name) if controller and wanted else ()
            _set_idle(set(_threads(pids, os.SCHED_IDLE)) - set(known.idle_threads), False)
        self._journal.record({name: None})


def _threads(pids: Iterable[int], policy: int) -> Iterator[int]:
    for thread in (thread for pid in pids for thread in procfs.threads(pid)):
        with suppress(ProcessLookupError):
            if os.sched_getscheduler(thread) == policy:
                yield thread


def _set_idle(threads: Iterable[int], idle: bool) -> None:
    for thread in threads:
        with suppress(ProcessLookupError, PermissionError):
            procfs.set_idle(thread, idle)
