"""The agent's end of its named pipe.

asyncio's own pipe server lets everyone connect, and takes no access list. So this makes the pipes
itself, and hands them to the same parts of the loop, which are not public.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from corelot.host.windows import processes, security, win32
from corelot.host.windows.pipe_client import CHUNK, OVERLAPPED, pipe_name
from corelot.host.windows.win32 import Win32Error
from corelot.model.errors import CorelotError

_DUPLEX, _ONLY_IF_FIRST, _NO_REMOTE_CLIENTS, _ANY_NUMBER = 0x3, 0x80000, 0x8, 255
_RETRY_SECONDS = 1.0
_OUT_OF_SIGHT = (
    "the agent may not see who runs this command; "
    "run it without elevation, or start the agent as an administrator"
)


class _Pipe:
    """One instance of the pipe, for one client."""

    def __init__(self, name: str, *, first: bool = False) -> None:
        modes = _DUPLEX | OVERLAPPED | _ONLY_IF_FIRST * first, _NO_REMOTE_CLIENTS
        sizes = _ANY_NUMBER, CHUNK, CHUNK, 0
        self._handle = win32.call("CreateNamedPipeW", name, *modes, *sizes, security.only_for_us())

    def fileno(self) -> int:
        return self._handle

    def close(self) -> None:
        if self._handle:
            win32.close(self._handle)
            self._handle = 0


@asynccontextmanager
async def listening(address: Path, protocol: Callable[[], asyncio.Protocol]) -> AsyncIterator[None]:
    name = pipe_name(address)
    try:
        waiting = _Pipe(name, first=True)
    except Win32Error as error:
        raise CorelotError(f"cannot listen on {name}: {error}; set CORELOT_HOME") from None

    async def accept() -> None:
        nonlocal waiting
        loop: Any = asyncio.get_running_loop()
        while True:
            with suppress(OSError):  # The client has left already, which its transport finds out.
                await loop._proactor.accept_pipe(waiting)
            # The next one first: with no instance, a command would think that no agent runs.
            taken, waiting = waiting, await _another(name)
            loop._make_duplex_pipe_transport(taken, protocol())

    accepting = asyncio.create_task(accept())
    try:
        yield
    finally:
        accepting.cancel()
        with suppress(asyncio.CancelledError):
            await accepting
        waiting.close()


async def _another(name: str) -> _Pipe:
    while True:
        with suppress(Win32Error):  # Windows is short of memory or handles, and that may pass.
            return _Pipe(name)
        await asyncio.sleep(_RETRY_SECONDS)


def caller(transport: asyncio.BaseTransport) -> tuple[int, bool]:
    pid = win32.fetch("GetNamedPipeClientProcessId", transport.get_extra_info("pipe").fileno())
    try:
        with win32.closing(win32.call("OpenProcess", processes.QUERY, False, pid)) as process:
            return pid, security.user_of(process) == security.own_user()
    except Win32Error as error:
        if error.code != win32.ACCESS_DENIED:
            raise
        raise CorelotError(_OUT_OF_SIGHT) from None
