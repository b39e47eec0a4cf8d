"""One agent for each home, also when the home or its lock is deleted."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.agent.store.database import StoreError
from corelot.agent.store.open_or_recover import open_store
from corelot.agent.store.state_store import Store
from corelot.daemon.logging import log_to_standard_error
from corelot.host.cli_platform import cli_platform
from corelot.host.platform import platform
from corelot.model.errors import CorelotError

_LOCK = "agent.lock"
_TIMEOUT_SECONDS, _RETRY_SECONDS = 60, 0.05


class AlreadyRunningError(CorelotError):
    """Another agent has the home."""

    def __init__(self, home: Home) -> None:
        holder = cli_platform.name_lock_holder(home.name)
        which = f", as process {holder.pid}" if holder and holder.pid != os.getpid() else ""
        super().__init__(f"an agent is running in {home.path} already{which}")


class Locks:
    """One by name, one in the runtime folder and one in the home. Each keeps a second agent out.

    A name cannot be deleted, and only the files reach into other network namespaces.
    """

    def __init__(self, home: Home) -> None:
        self._home = home
        self._descriptors: dict[Path, int] = {}
        self._free_name: Callable[[], None] | None = None
        self.paths = home.runtime / _LOCK, home.path / _LOCK

    def take(self) -> bool:
        """Also take them anew where their files have been deleted."""
        self._free_name = self._free_name or cli_platform.lock_name(self._home.name)
        if not self._free_name:
            return False
        self._home.prepare()
        try:
            self._home.prepare_runtime()
            return all(map(self._take, self.paths))
        except FileNotFoundError:  # The last agent is removing the runtime folder.
            return False

    def wait_for(self) -> None:
        """Wait for an agent that is coming or going, and end what stood in for the last."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not self.take():
            if (holder := self._home.read_pid_file()) and not holder.serves:
                with closing(platform.watch(holder.process)) as handle:
                    handle.kill()
            elif Client(self._home).is_running() or time.monotonic() > deadline:
                raise AlreadyRunningError(self._home)
            time.sleep(_RETRY_SECONDS)

    @contextmanager
    def store(self) -> Iterator[Store]:
        """Open the state. If that is clear in the end, the runtime folder goes."""
        store, is_clear = _open_store(self._home), False
        try:
            yield store
        finally:
            with suppress(StoreError):
                stored = store.load()  # That of a Kubernetes agent was refused, and needs none.
                is_clear = stored.is_clear or any(each.pod for each in stored.instances.values())
            store.close()
            if is_clear:
                self._remove_runtime_folder()

    def _remove_runtime_folder(self) -> None:
        """The lock goes last, so that nothing of the next agent's is removed."""
        lock = self.paths[0]
        with suppress(OSError):
            for entry in set(lock.parent.iterdir()) - {lock}:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            lock.unlink()
            os.close(self._descriptors.pop(lock))
            lock.parent.rmdir()

    def close(self) -> None:
        """A runtime folder that has only our lock was made for nothing."""
        lock = self.paths[0]
        if lock in self._descriptors and list(lock.parent.glob("*")) == [lock]:
            self._remove_runtime_folder()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        if self._free_name:
            self._free_name()

    def _take(self, path: Path) -> bool:
        # It may be deleted between opening and locking, so look again afterwards.
        while not self._holds(path):
            descriptor = cli_platform.open_private(path, os.O_RDWR)
            if not cli_platform.lock(descriptor, wait=False):
                os.close(descriptor)
                return False
            if path in self._descriptors:
                os.close(self._descriptors[path])
            self._descriptors[path] = descriptor
        return True

    def _holds(self, path: Path) -> bool:
        with suppress(KeyError, FileNotFoundError):
            return os.path.samestat(os.fstat(self._descriptors[path]), path.stat())
        return False


@contextmanager
def lock_home(home: Home) -> Iterator[Store]:
    """Become the one agent of a home, with no runtime folder: on Kubernetes that would not last."""
    home.prepare()
    if home.lock("agent", wait=False) is None:  # Held until the process ends, however it does.
        raise AlreadyRunningError(home)
    with closing(_open_store(home)) as store:
        yield store


def _open_store(home: Home) -> Store:
    log_to_standard_error()
    os.chdir("/")
    return open_store(home)
