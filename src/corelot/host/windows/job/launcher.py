"""Windows' `Launcher`: the held process is a shim."""

import asyncio
import marshal
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, cast

from corelot.host.launcher import ExitRecords, Folders
from corelot.host.windows import cli_platform, processes
from corelot.host.windows.detach import Started, start_apart
from corelot.host.windows.job import exec_spec, shim, spawn
from corelot.host.windows.job.spawn import ExecSpec
from corelot.model.errors import CorelotError
from corelot.model.workload import Workload

_SHIM = (
    "import sys; sys.path.append(sys.argv[1]); "
    f"import {shim.__name__} as shim; sys.exit(shim.main(*sys.argv[2:]))"
)
# It runs its arguments when its input ends with nothing in it, as when the agent has gone.
_WAITER = "import subprocess, sys; sys.stdin.read() or subprocess.call(sys.argv[1:])"


class HeldProcess:
    """A shim that waits for its command."""

    def __init__(self, pid: int, to_shim: IO[bytes], answers: IO[bytes]) -> None:
        self._to_shim, self._answers = to_shim, answers
        self.handle = processes.ProcessHandle(processes.identify(pid))

    async def open(self, spec: ExecSpec) -> str:
        return await asyncio.to_thread(self._send, marshal.dumps(cast(dict[str, Any], spec)))

    def close(self) -> None:
        self._to_shim.close()
        self._answers.close()
        self.handle.close()

    def _send(self, spec: bytes) -> str:
        with self._to_shim:
            self._to_shim.write(spec)
        return self._answers.readline().decode(errors="replace").strip()


class Launcher:
    """Starts each command under a shim, which writes its status down."""

    def __init__(self, folders: Folders) -> None:
        self._folders, self.exit_records = folders, ExitRecords(folders)
        self._waiter: Started | None = None

    async def run(self) -> None:
        """Shims need no looking after."""

    async def start_held(self, name: str, passed: Iterable[int]) -> HeldProcess:
        """Only a VM is passed anything, and there are none here."""
        cli_platform.make_private_folder(self.exit_records.exits)
        arguments = Path(__file__).parents[4], self.exit_records.held, self.exit_records.exits
        child = _start(_SHIM, map(str, arguments), self._folders.logs / f"{name}.log")
        with ExitStack() as undo:
            undo.enter_context(child.output)
            undo.enter_context(child.input)
            if await asyncio.to_thread(child.output.read, 1) != shim.READY:
                raise CorelotError("its process ended at once; see its log")
            held = HeldProcess(child.pid, child.input, child.output)
            self.exit_records.discard(
                held.handle.process
            )  # It would be of an earlier owner of the pid.
            undo.pop_all()
        return held

    def prepare(
        self, workload: Workload, inherited: Mapping[str, str], own: Mapping[str, str]
    ) -> ExecSpec:
        return exec_spec.prepare(workload, inherited, own)

    def check(self, spec: ExecSpec) -> str:
        return spawn.check(spec)

    async def flush(self, name: str) -> None:
        """Commands write straight to their logs."""

    def on_agent_exit(self, command: Sequence[str]) -> None:
        if not command:
            self.close()
        elif not self._waiter:
            with suppress(OSError):  # The next change tries again.
                self._waiter = _start(_WAITER, command, self._folders.agent_log)

    def follow_agent(self) -> None:
        """The waiter uses no CPU."""

    def close(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter:
            with suppress(OSError), waiter.output, waiter.input:
                waiter.input.write(b"cancel")


def _start(program: str, arguments: Iterable[str], log: Path) -> Started:
    # Only in append mode does a writer go back to the start of a truncated file.
    output = cli_platform.open_private(log, os.O_WRONLY | os.O_APPEND)
    try:
        return start_apart([_python(), "-I", "-S", "-c", program, *arguments], output, os.environ)
    finally:
        os.close(output)


def _python() -> str:
    # A virtual environment's python.exe only starts the real one, under another pid.
    real = Path(getattr(sys, "_base_executable", sys.executable))
    # pythonw.exe has no console for the keys, and would not pass the log on as standard output.
    return str(real.with_name(real.name.lower().replace("pythonw", "python")))
