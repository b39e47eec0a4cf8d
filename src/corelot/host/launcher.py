"""How the agent starts a process, holds it until it is confined, and follows it to its end."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from corelot.host.enforcer import ProcessId
from corelot.host.environment import tree_mark
from corelot.model.quantity import MIB
from corelot.model.workload import Workload

MAX_LOG_BYTES = 10 * MIB

ExecSpec = Any  # Only the launcher of the same system reads it.


class Folders(NamedTuple):
    """The parts of a home that a launcher uses."""

    held: Path
    """For the records of processes that ended before they ran their command."""
    logs: Path
    runtime: Path
    agent_log: Path

    @property
    def exits(self) -> Path:
        return self.runtime / "exits"


class ProcessHandle(Protocol):
    """One process, our child or not."""

    process: ProcessId

    @property
    def alive(self) -> bool: ...

    def ask_to_stop(self, stop_signal: str, pids: Collection[int]) -> None:
        """Signal these processes of its tree. It may have ended itself."""

    def kill(self) -> None: ...

    async def ended(self) -> None: ...

    def exit_status(self) -> int | None:
        """Return how it ended, as a shell would, or None if nobody can tell us."""

    def close(self) -> None: ...


class HeldProcess(Protocol):
    """A new process that runs nothing until it is opened."""

    @property
    def handle(self) -> ProcessHandle: ...

    async def open(self, spec: ExecSpec) -> str:
        """Let the command run. Return why it could not, or nothing."""

    def close(self) -> None:
        """Let go of the process. If it is still held, it leaves its record and exits."""


class ExitRecords:
    """The files that tell an agent what became of processes while it was not looking.

    A process that never ran leaves one named after its pid. A command that ended leaves one
    with its exit status.
    """

    def __init__(self, folders: Folders) -> None:
        self.held, self.exits = folders.held, folders.exits

    def never_ran(self, process: ProcessId) -> bool:
        return (self.held / str(process.pid)).exists()

    def exit_status(self, process: ProcessId) -> int | None:
        with suppress(OSError, ValueError):
            return int((self.exits / tree_mark(process)).read_bytes())
        return None

    def discard(self, process: ProcessId) -> None:
        for note in self._of(process):
            note.unlink(missing_ok=True)

    def keep_only(self, processes: Iterable[ProcessId | None]) -> None:
        known = {note for process in processes if process for note in self._of(process)}
        for note in {*self.held.glob("*"), *self.exits.glob("*")} - known:
            note.unlink(missing_ok=True)

    def _of(self, process: ProcessId) -> tuple[Path, Path]:
        return self.held / str(process.pid), self.exits / tree_mark(process)


class Launcher(Protocol):
    """Starts processes in such a way that they outlive the agent."""

    exit_records: ExitRecords

    async def run(self) -> None:
        """Look after whatever stands in for the agent when that has gone."""

    async def start_held(self, name: str, passed: Iterable[int]) -> HeldProcess:
        """The command writes to the instance's log, and inherits the descriptors in `passed`."""

    def prepare(
        self, workload: Workload, inherited: Mapping[str, str], own: Mapping[str, str]
    ) -> ExecSpec:
        """`own` has the variables that say where it runs."""

    def check(self, spec: ExecSpec) -> str:
        """Return why its command could not be started, as far as that shows without starting it."""

    async def flush(self, name: str) -> None:
        """Wait until the output and the status of an instance that has ended are written."""

    def on_agent_exit(self, command: Sequence[str]) -> None:
        """Have this run if the agent ends, however it does. An empty one cancels the last."""

    def follow_agent(self) -> None:
        """Keep the agent's helpers on the CPUs that it has now."""

    def close(self) -> None:
        """End the agent's helpers. No workload is left."""
