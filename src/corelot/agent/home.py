"""The folder with an agent's state, socket and logs, and its runtime folder elsewhere."""

import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from corelot.host.cli_platform import cli_platform
from corelot.host.enforcer import ProcessId
from corelot.host.launcher import Folders
from corelot.model.errors import CorelotError


class PidFile(NamedTuple):
    """Who has the home."""

    process: ProcessId
    serves: bool
    """It is an agent, and not the process that resumes paused work in place of one."""
    limited: bool = False
    """It has limits from the command that started it, which it could not lift."""


class Home:
    """The paths of one agent."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.socket = self.path / "agent.sock"
        self.state = self.path / "state.db"
        self.spare = self.path / "spare.db"
        self.damaged = self.path / "state.db.damaged"
        """How the names of state files that were put aside begin."""
        self.agent_log = self.path / "agent.log"
        self.events = self.path / "events.jsonl"
        self.load_events = self.path / "load-events.jsonl"
        self.logs = self.path / "logs"
        self.held = self.path / "gates"
        self.monitors = self.path / "qmp"

    @classmethod
    def from_environment(cls) -> "Home":
        return cls(Path(os.environ.get("CORELOT_HOME") or cli_platform.default_home()))

    @cached_property
    def name(self) -> str:
        """That of its cgroups, its claims and its runtime folder."""
        return f"corelot-{_digest(os.fsencode(self.path))[:10]}"

    @cached_property
    def runtime(self) -> Path:
        """It has what must outlast the home itself, for as long as anything runs or is changed."""
        return cli_platform.runtime_folder(self.name) or self.path / "run"

    @property
    def runtime_spare(self) -> Path:
        return self.runtime / "spare.db"

    @property
    def pid_file(self) -> Path:
        return self.runtime / "agent.pid"

    @property
    def folders(self) -> Folders:
        return Folders(self.held, self.logs, self.runtime, self.agent_log)

    def log_of(self, instance: str) -> Path:
        return self.logs / f"{instance}.log"

    def monitor_of(self, instance: str) -> Path:
        """A name can be longer than a socket's address."""
        return self.monitors / _digest(instance.encode())[:20]

    def prepare(self) -> None:
        """Create it. Whoever can write the state chooses what the agent runs, so check that too."""
        try:
            cli_platform.make_private_folder(self.path)
            if not cli_platform.is_ours(self.path, alone=False):
                raise self._not_ours(self.path)
            cli_platform.protect_home(self.path)
            for folder in (folders := (self.logs, self.held, self.monitors)):
                cli_platform.make_private_folder(folder)
            files = *self.path.glob("*.db*"), *self.path.glob("*.lock"), *self.path.glob("*.jsonl")
            for entry in (*folders, *files, self.agent_log):
                with suppress(FileNotFoundError):
                    if not cli_platform.is_ours(entry, alone=True):
                        raise self._not_ours(entry)
        except OSError as error:
            cause = f"cannot use {self.path}: {error.strerror}"
            raise CorelotError(f"{cause}; set CORELOT_HOME to a folder of your own") from None

    def prepare_runtime(self) -> None:
        cli_platform.make_private_folder(self.runtime)
        if not cli_platform.is_ours(self.runtime, alone=True):
            raise CorelotError(f"{self.runtime} is another user's, or open to others; try again")

    def lock(self, name: str, *, wait: bool) -> int | None:
        """Take a lock that lasts until its descriptor is closed, or return None if it is held."""
        descriptor = cli_platform.open_private(self.path / f"{name}.lock", os.O_RDWR)
        if cli_platform.lock(descriptor, wait=wait):
            return descriptor
        os.close(descriptor)
        return None

    def write_pid_file(self, content: PidFile) -> None:
        row = content.process.pid, content.process.started, content.serves, content.limited
        with open(cli_platform.open_private(self.pid_file, os.O_WRONLY | os.O_TRUNC), "w") as file:
            json.dump(row, file)

    def read_pid_file(self) -> PidFile | None:
        """Return nothing unless its process lives."""
        with suppress(OSError, ValueError, TypeError):
            pid, started, serves, limited = json.loads(self.pid_file.read_bytes())
            if cli_platform.is_alive(process := ProcessId(pid, started)):
                return PidFile(process, serves, limited)
        return None

    def _not_ours(self, path: Path) -> CorelotError:
        return CorelotError(
            f"{path} is another user's, or open to all or to a group; "
            "set CORELOT_HOME to a folder of your own"
        )


def _digest(data: bytes) -> str:
    import hashlib  # It would slow every `run`.

    return hashlib.sha256(data).hexdigest()
