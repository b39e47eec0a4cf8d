"""The agent's end of the shim: find or start one, and send it requests."""

import asyncio
import logging
import marshal
import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from corelot.host.enforcer import ProcessId
from corelot.host.launcher import MAX_LOG_BYTES, Folders
from corelot.host.linux import cli_platform, procfs
from corelot.host.linux.process import inheritance, shim
from corelot.host.linux.process.handles import bare_python
from corelot.model.errors import CorelotError, explain

log = logging.getLogger(__name__)

_LISTENER = 3
_MARSHAL_VERSION = 4  # The shim may run on an older Python.
_ANSWER_SECONDS, _EXIT_SECONDS, _RETRY_SECONDS = 60.0, 2.0, 0.2


class ShimClient:
    """A shim is started only once there is something for it to do."""

    def __init__(self, folders: Folders) -> None:
        self._folders, self._address = folders, folders.runtime / shim.SOCKET
        self._connection: socket.socket | None = None
        """It stays open, so that each side learns of the other's end."""
        self._process: ProcessId | None = None
        self._children: set[int] = set()
        self._on_agent_exit: list[str] = []
        self._is_missed, self._failure = asyncio.Event(), ""

    async def run(self) -> None:
        """Meet the last agent's shim, and replace any that is killed."""
        while True:
            self._is_missed.clear()
            self._attach_if_needed()
            await self._is_missed.wait()
            await asyncio.sleep(_RETRY_SECONDS)
            self._reap()

    async def spawn(self, command: Sequence[str], name: str, passed: Sequence[int]) -> ProcessId:
        """The process writes to the log `name`, and has `passed` under the same numbers."""
        request = shim.SPAWN, list(command), name, list(passed)
        if isinstance(reply := await self._ask(request, passed), str):
            raise CorelotError(reply)
        return ProcessId(*reply)

    async def flush(self, name: str) -> None:
        if self._connection:
            with suppress(OSError, CorelotError):  # It has gone, and knows nothing more.
                await self._ask((shim.FLUSH, name))

    def on_agent_exit(self, command: Sequence[str]) -> None:
        changed, self._on_agent_exit = list(command) != self._on_agent_exit, list(command)
        if not self._connection and command:
            self._attach_if_needed()
        elif changed:
            self._send_on_agent_exit()

    def follow_affinity(self) -> None:
        """Without cgroups, nothing else keeps it on the agent's CPUs."""
        with suppress(OSError):
            if self._process and (
                os.sched_getaffinity(self._process.pid) != (cpus := os.sched_getaffinity(0))
            ):
                os.sched_setaffinity(self._process.pid, cpus)

    def close(self) -> None:
        """Wait for it to end, which it does at once unless it has output that the disk refuses."""
        process, deadline = self._process, time.monotonic() + _EXIT_SECONDS
        self.on_agent_exit(())
        self._signal(signal.SIGCONT)
        self._detach()
        while process and procfs.is_alive(process):
            if (late := time.monotonic() - deadline) > _EXIT_SECONDS:
                raise CorelotError(f"the shim, process {process.pid}, does not end")
            if late > 0:
                procfs.send_signal(process.pid, signal.SIGKILL)
            time.sleep(0.002)
        self._reap()

    def _signal(self, number: int) -> None:
        if self._process:
            procfs.send_signal(self._process.pid, number)

    def _is_needed(self) -> bool:
        return bool(self._on_agent_exit) or any(self._folders.runtime.glob(f"{shim.PIPES}/*"))

    def _attach_if_needed(self) -> None:
        try:
            if not self._connection and not self._meet() and self._is_needed():
                self._start()
            self._failure = ""
        except OSError as error:
            if self._failure != (failure := explain(error)):
                log.warning("cannot start the shim: %s", failure)
            self._failure = failure
            self._is_missed.set()

    def _meet(self) -> bool:
        try:
            connection = self._connect()
        except (FileNotFoundError, ConnectionRefusedError):
            return False
        with suppress(OSError):
            process = procfs.identify(cli_platform.peer_of(connection)[0])
            # One with limits that cannot be lifted keeps its workloads, and is given no more.
            if not inheritance.has_stricter_limits(process.pid):
                inheritance.pass_on_to(process.pid)
                self._attach(connection, process)
                return True
        connection.close()
        return False

    def _start(self) -> None:
        folders = self._folders
        for folder in (folders.runtime / shim.PIPES, folders.exits):
            folder.mkdir(0o700, exist_ok=True)
        arguments = folders.runtime, folders.exits, folders.logs, MAX_LOG_BYTES, _LISTENER
        command = [*bare_python(shim.__name__), *map(str, arguments)]
        appending = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            self._address.unlink(missing_ok=True)
            with cli_platform.short_address(self._address) as short:
                listener.bind(short)
            listener.listen(shim.BACKLOG)
            connection = self._connect()
            # Not the agent's own standard error: whoever reads that waits for its end.
            actions: list[tuple[Any, ...]] = [
                (os.POSIX_SPAWN_DUP2, listener.fileno(), _LISTENER),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_OPEN, 2, str(self._folders.agent_log), appending, 0o600),
            ]
            try:
                pid = os.posix_spawn(command[0], command, os.environ, file_actions=actions)
            except OSError:
                connection.close()
                raise
        self._children.add(pid)
        self._attach(connection, procfs.identify(pid))

    def _attach(self, connection: socket.socket, process: ProcessId) -> None:
        self._connection, self._process = connection, process
        asyncio.get_running_loop().add_reader(connection, self._on_end, process.pid)
        self._send_on_agent_exit()
        self.follow_affinity()

    def _detach(self) -> None:
        if self._connection:
            asyncio.get_running_loop().remove_reader(self._connection)
            self._connection.close()
        self._connection = self._process = None

    def _on_end(self, pid: int) -> None:
        log.warning("the shim, process %d, has ended", pid)
        self._detach()
        self._is_missed.set()

    def _reap(self) -> None:
        self._children = {pid for pid in self._children if not os.waitpid(pid, os.WNOHANG)[0]}

    def _send_on_agent_exit(self) -> None:
        if self._connection:
            with suppress(OSError):  # The next shim is told.
                self._connection.send(_encoded((shim.ON_AGENT_EXIT, self._on_agent_exit)))

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.setblocking(False)
        try:
            with cli_platform.short_address(self._address) as short:
                connection.connect(short)
        except OSError:
            connection.close()
            raise
        return connection

    def _connect_or_start(self) -> socket.socket:
        if self._connection or self._meet():
            with suppress(FileNotFoundError, ConnectionRefusedError):
                return self._connect()
        command, self._on_agent_exit = self._on_agent_exit, []
        self._send_on_agent_exit()  # It may only have lost its socket, and we are still here.
        self._detach()
        self._on_agent_exit = command
        self._start()
        return self._connect()

    async def _ask(self, request: tuple[object, ...], descriptors: Sequence[int] = ()) -> Any:
        with self._connect_or_start() as connection:
            socket.send_fds(connection, [_encoded(request)], descriptors)
            self._signal(signal.SIGCONT)  # Someone may have stopped it.
            with suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    loop = asyncio.get_running_loop()
                    if reply := await loop.sock_recv(connection, shim.MOST_BYTES):
                        return marshal.loads(reply)
        raise CorelotError(f"the shim did not answer; see {self._folders.agent_log}")


def _encoded(request: tuple[object, ...]) -> bytes:
    return marshal.dumps(request, _MARSHAL_VERSION)  # type: ignore[arg-type]
