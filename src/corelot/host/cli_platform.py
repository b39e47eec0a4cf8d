"""What a command needs of the operating system to reach an agent, and to run under it.

It is apart from `platform.py` because `corelot run` waits for every import.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from corelot.host.enforcer import ProcessId
from corelot.model.workload import Workload


class Connection(Protocol):
    """A command's connection to the agent."""

    def exchange(self, request: bytes, seconds: float, on_silence: Callable[[], None]) -> bytes:
        """Send, then read until the other end closes. `on_silence` is called every `seconds`."""

    def close(self) -> None: ...


class CliPlatform(Protocol):
    """The part of a platform that commands need, which is quick to import."""

    def default_home(self) -> Path: ...

    def runtime_folder(self, name: str) -> Path | None:
        """Return a place that only we can have, outside any home. It need not exist yet."""

    def login_variables(self) -> dict[str, str]:
        """Return the environment that every process of this user has."""

    def is_alive(self, process: ProcessId) -> bool: ...

    def is_stopped(self, process: ProcessId) -> bool:
        """Tell whether it is known to be stopped by a signal or a debugger."""

    def make_private_folder(self, path: Path) -> None:
        """Create it, and those above it, unless it exists."""

    def is_ours(self, path: Path, *, alone: bool) -> bool:
        """Tell whether we or the administrator own it; with `alone`, that not all may write it."""

    def protect_home(self, path: Path) -> None:
        """Keep it from less privileged programs of our own user, or raise `CorelotError`."""

    def open_private(self, path: Path, flags: int) -> int:
        """Like `os.open`, for a file that is created if need be and is only for us."""

    def lock(self, descriptor: int, *, wait: bool) -> bool:
        """Lock a file until it is closed, or return False if it is held."""

    def lock_name(self, name: str) -> Callable[[], None] | None:
        """Take a lock that no deleted file undoes. Return what frees it, or None if it is held."""

    def name_lock_holder(self, name: str) -> ProcessId | None: ...

    def is_missing(self, workload: Workload) -> bool:
        """Tell whether its program is plainly not there."""

    def connect(self, address: Path, seconds: int) -> Connection:
        """Raise `PermissionError` if another user listens there, and `TimeoutError` if too late."""

    def start_detached(
        self, command: Sequence[str], given: bytes, log: int, env: Mapping[str, str]
    ) -> bytes:
        """Start an agent that outlives us, with `given` as its input, and return its answer."""

    def check_workload(self, workload: Workload) -> None:
        """Raise `FieldError` for a key that only another system has the means for."""

    def check_user(self, name: str) -> None:
        """Raise `InputError` unless we can start work as that user."""

    def exec_command(self, workload: Workload, placed: Mapping[str, str]) -> tuple[int, str]:
        """Run the command in this process's place. Return its status, and why it did not start."""


def _choose() -> CliPlatform:
    if os.name == "nt":  # Unlike `sys.platform`, this has mypy check both on any system.
        from corelot.host.windows import cli_platform as windows

        return windows
    from corelot.host.linux import cli_platform as linux

    return linux


cli_platform = _choose()
