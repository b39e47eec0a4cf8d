"""Serve gRPC on a Unix socket that only its owner can use, and that is nobody else's."""

import os
import socket
import stat
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import grpc

from corelot.model.errors import CorelotError, InputError

_PLUGIN_SOCKET = "cpu_plugin.sock"
_LONGEST_ADDRESS = 107
_LAST_ANSWERS_SECONDS = 0.1


def plugin_socket(advisor_socket: Path) -> Path:
    """Return the plugin's socket, which lies beside the advisor's."""
    found = advisor_socket.parent / _PLUGIN_SOCKET
    if advisor_socket.is_dir():
        example = advisor_socket / "cpu_advisor.sock"
        raise InputError(f"{advisor_socket} is a folder; name the advisor's socket, as {example}")
    if found == advisor_socket:
        raise InputError(f"{found} is the plugin's socket; name the advisor's, beside it")
    for path in (advisor_socket, found):
        if len(os.fsencode(path)) > _LONGEST_ADDRESS:
            raise InputError(f"{path} is too long for a socket; at most {_LONGEST_ADDRESS} bytes")
    return found


class Listener:
    """A gRPC server on a Unix socket, which it makes again if that is deleted."""

    def __init__(self, path: Path, routes: Sequence[grpc.GenericRpcHandler]) -> None:
        self._path, self._routes = path, routes
        self._bound: os.stat_result | None = None
        self._cleanup = AsyncExitStack()

    async def listen(self) -> None:
        """Start to serve, or start again if the socket was deleted, as with its folder."""
        if self._is_ours():
            return
        await self.close()
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._remove_stale_socket()
            await self._start()
        except OSError as error:
            await self.close()
            raise CorelotError(f"cannot listen on {self._path}: {error.strerror}") from None

    async def close(self) -> None:
        if self._is_ours():
            with suppress(OSError):  # The next to listen there takes it for stale.
                self._path.unlink()
        self._bound = None
        await self._cleanup.aclose()

    async def _start(self) -> None:
        # gRPC deletes any socket at its address, when it starts and when it stops, and listens
        # before the mode can be set. So it binds in a private folder, and the socket is linked out.
        with tempfile.TemporaryDirectory(prefix=".corelot-", dir=self._path.parent) as private:
            folder = os.open(private, os.O_PATH | os.O_CLOEXEC)
            self._cleanup.callback(os.close, folder)
            server = grpc.aio.server(handlers=self._routes)
            hidden = f"/proc/self/fd/{folder}/socket"
            try:
                server.add_insecure_port(f"unix:{hidden}")
            except RuntimeError:
                raise OSError(0, "its folder cannot hold a socket") from None
            await server.start()
            self._cleanup.push_async_callback(server.stop, _LAST_ANSWERS_SECONDS)
            os.chmod(hidden, 0o600)
            os.link(hidden, self._path)
            self._bound = os.stat(hidden)

    def _is_ours(self) -> bool:
        try:
            return self._bound is not None and os.path.samestat(self._bound, self._path.lstat())
        except OSError:
            return False

    def _remove_stale_socket(self) -> None:
        if not os.path.lexists(self._path):
            return
        if not stat.S_ISSOCK(self._path.lstat().st_mode):
            raise InputError(f"{self._path} exists and is no socket; move it, or name another path")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                with suppress(BlockingIOError):  # Its queue is full, so someone does listen.
                    probe.connect(os.fspath(self._path))
            except ConnectionRefusedError:
                self._path.unlink()
                return
        raise CorelotError(f"another process listens on {self._path}; end it, or name another path")
