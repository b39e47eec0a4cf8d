"""Put back what is deleted from the home or the runtime folder of a running agent."""

import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from corelot.agent.controller import BaseController
from corelot.agent.home import Home, PidFile
from corelot.agent.locks import AlreadyRunningError, Locks
from corelot.host.cli_platform import cli_platform
from corelot.model.errors import CorelotError, explain

log = logging.getLogger(__name__)


class HomeRepair:
    """The folders, the locks, the socket and the agent's log. The store sees to its own files."""

    def __init__(
        self,
        controller: BaseController,
        home: Home,
        locks: Locks,
        pid_file: PidFile,
        listen_again: Callable[[], Awaitable[None]],
    ) -> None:
        self._controller, self._home, self._locks = controller, home, locks
        self._pid_file, self._listen_again = pid_file, listen_again
        home.write_pid_file(pid_file)
        self._watched = home.socket, home.pid_file, home.logs, home.agent_log, *locks.paths
        self._sound = self._inodes()
        self._logs_there = os.fstat(2).st_ino == self._sound[home.agent_log]

    async def check(self) -> None:
        """Raise `AlreadyRunningError` if another agent has taken the home meanwhile."""
        if (found := self._inodes()) == self._sound:
            return
        problem = None
        try:
            await self._repair({path for path in found if found[path] != self._sound[path]})
            self._sound = self._inodes()
        except AlreadyRunningError:
            raise
        except (OSError, CorelotError) as error:
            problem = f"cannot restore it: {explain(error)}"
        self._controller.problems.set("the home", problem)

    async def _repair(self, lost: set[Path]) -> None:
        home = self._home
        if not self._locks.take():
            raise AlreadyRunningError(home)
        home.write_pid_file(self._pid_file)
        if home.agent_log in lost and self._logs_there:
            descriptor = cli_platform.open_private(home.agent_log, os.O_WRONLY | os.O_APPEND)
            os.dup2(descriptor, 2)
            os.close(descriptor)
        self._controller.repair_store()
        if home.socket in lost:
            await self._listen_again()
        if restored := sorted(map(str, lost - {home.agent_log})):
            log.warning("made anew, since they were deleted: %s", ", ".join(restored))

    def _inodes(self) -> dict[Path, int | None]:
        return {path: _inode(path) for path in self._watched}


def _inode(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
