"""Start a process that is held before its exec, and wait for the end of any process."""

import asyncio
import fcntl
import marshal
import os
import signal
import socket
import struct
import sys
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, cast

from corelot.host.enforcer import ProcessId
from corelot.host.launcher import ExitRecords
from corelot.host.linux import procfs
from corelot.host.linux.process import pre_exec
from corelot.host.linux.process.exec_spec import ExecSpec
from corelot.model.errors import CorelotError

_PRE_EXEC = sys.executable, "-I", "-S", pre_exec.__file__

Spawn = Callable[[Sequence[str], Sequence[int]], Awaitable[ProcessId]]
"""Starts a command that inherits some descriptors."""

_POLL_SECONDS = 0.2  # Without pidfds: before Linux 5.3.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")  # The mask, ids that we do not need, the wait status.


def bare_python(module: str) -> list[str]:
    """Return the command that runs a module's `main` with no site packages, which starts fast."""
    code = f"import sys; sys.path.append(sys.argv.pop(1)); import {module} as m; m.main()"
    return [sys.executable, "-I", "-S", "-c", code, str(Path(__file__).parents[4])]


class ProcessHandle:
    """One process, followed until it ends."""

    def __init__(self, process: ProcessId) -> None:
        self.process = process
        self._pidfd: int | None = None
        with suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(process.pid)
        # Checked after opening, so that the descriptor is known to be of this very process.
        if not procfs.stat_of(process):
            self.close()

    @property
    def alive(self) -> bool:
        return procfs.is_alive(self.process)

    def signal(self, number: int) -> None:
        if self.alive:
            procfs.send_signal(self.process.pid, number)

    def ask_to_stop(self, stop_signal: str, pids: Collection[int]) -> None:
        # One that is stopped would not act on it.
        for number in (signal.Signals[f"SIG{stop_signal}"], signal.SIGCONT):
            for pid in pids:
                procfs.send_signal(pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)

    async def ended(self) -> None:
        if self._pidfd is None:
            while self.alive:
                await asyncio.sleep(_POLL_SECONDS)
            return
        loop, readable, pidfd = asyncio.get_running_loop(), asyncio.Event(), self._pidfd
        loop.add_reader(pidfd, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(pidfd)

    def exit_status(self) -> int | None:
        """Return how it ended, as a shell would, or None if nobody can tell us."""
        status = self._zombies_status()
        if status is None and (status := self._reaped_status()) is None:
            return None
        code = os.waitstatus_to_exitcode(status)
        return code if code >= 0 else 128 - code

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None

    def _zombies_status(self) -> int | None:
        # The kernel shows 0 to anyone who may not inspect the process, and that is no success.
        zombie = procfs.stat_of(self.process)
        if not zombie or not zombie.ended:
            return None
        if zombie.wait_status:
            return zombie.wait_status
        try:
            os.readlink(f"/proc/{zombie.pid}/ns/pid")  # It takes the same permission.
        except OSError:
            return None
        return 0

    def _reaped_status(self) -> int | None:
        """Since Linux 6.15 a pidfd remembers the status after the parent has collected it."""
        if self._pidfd is None:
            return None
        try:
            info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        except OSError:
            return None
        mask, status = _PIDFD_INFO.unpack(info)
        return int(status) if mask & _PIDFD_INFO_EXIT else None


class HeldProcess:
    """A new process that runs nothing until it is opened."""

    def __init__(self, process: ProcessId, channel: socket.socket) -> None:
        self._channel, self.handle = channel, ProcessHandle(process)

    @classmethod
    async def create(
        cls, spawn: Spawn, records: ExitRecords, passed: Iterable[int] = ()
    ) -> "HeldProcess":
        """The command inherits the descriptors in `passed`, under the same numbers."""
        ours, theirs = socket.socketpair()
        with ExitStack() as undo:
            undo.enter_context(ours).setblocking(False)
            with theirs:
                command = [*_PRE_EXEC, str(theirs.fileno()), str(records.held)]
                process = await spawn(command, [theirs.fileno(), *passed])
            created = undo.enter_context(closing(cls(process, ours)))
            records.discard(created.handle.process)  # It would be of an earlier owner of the pid.
            if await asyncio.get_running_loop().sock_recv(ours, 1) != pre_exec.READY:
                raise CorelotError("its process ended at once; see its log")
            undo.pop_all()
        return created

    async def open(self, spec: ExecSpec) -> str:
        """Let the command run. Return why it could not, or nothing."""
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(self._channel, marshal.dumps(cast(dict[str, Any], spec)))
        with self._channel:
            self._channel.shutdown(socket.SHUT_WR)
            return (await loop.sock_recv(self._channel, 4096)).decode(errors="replace")

    def close(self) -> None:
        """Let go of the process. If it is still held, it leaves its record and exits."""
        self._channel.close()
        self.handle.close()
