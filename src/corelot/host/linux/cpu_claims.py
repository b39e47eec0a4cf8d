"""How the agents of one machine tell each other which CPUs they have dedicated.

Each keeps a file in a folder that every user can write. A claim counts while its agent or its
workload lives, so neither a crash nor a file left behind misleads anyone. Root's agents heed only
each other, and depend on no name or lock that another user could take first.
"""

import fcntl
import os
import random
import secrets
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from corelot.formats.text.struct_codec import decode, encode
from corelot.host.enforcer import CpuClaim, ProcessId
from corelot.host.linux import procfs, pseudofs
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError

_SUFFIX, _LOCK_SUFFIX = ".corelot-claims", ".corelot-lock"
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC
_MOST_BYTES = 1 << 20
_LOCK_PAUSE, _LOCK_TRIES = 0.005, 100  # Whoever holds the lock may hang, so nobody waits for long.
_MOST_SWEPT, _MOST_SWEPT_BYTES = 32, 8 << 10  # What root reads of other users' files at a time.
_ROOT = 0


class _Claims(Struct, frozen=True):
    boot: str
    claims: tuple[CpuClaim, ...]


class _File(NamedTuple):
    """One version of a file."""

    name: str
    owner: int
    size: int
    inode: int
    changed: int


class CpuClaimFiles:
    """The claim files of all agents, as one of them sees them."""

    def __init__(self, name: str) -> None:
        self.folder = os.environ.get("CORELOT_CLAIMS") or "/dev/shm"
        self._name, self._boot, self._user = name, procfs.boot_id(), os.geteuid()
        self._useless: set[_File] = set()
        """Those that claim nothing and are not ours to remove. Each is read only once."""

    def others(self) -> CpuSet:
        """Return what other agents claim, and remove the files of those that are gone."""
        files = {each for each in self._files(_SUFFIX) if not self._is_own(each)}
        self._useless &= files
        files -= self._useless
        heeded = {each for each in files if self._user != _ROOT or each.owner == _ROOT}
        unheeded = [each for each in files - heeded if each.size <= _MOST_SWEPT_BYTES]
        for each in random.sample(unheeded, min(len(unheeded), _MOST_SWEPT)):
            self._living(each)
        return CpuSet.union(claim.cpus for each in heeded for claim in self._living(each))

    def post(self, claims: Sequence[CpuClaim]) -> None:
        """Write only if the file says something else: logind removes it when its owner logs out."""
        own = sorted(filter(self._is_own, self._files(_SUFFIX)))
        wanted = _Claims(self._boot, tuple(claims))
        if claims and not (own and self._read(own[0]) == wanted):
            name = own[0].name if own else f"{self._name}~{secrets.token_hex(8)}{_SUFFIX}"
            self._write(name, wanted)
        for surplus in own[bool(claims) :]:
            with suppress(FileNotFoundError):
                os.unlink(f"{self.folder}/{surplus.name}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other agents from posting between our look and our post."""
        with ExitStack() as stack:
            folder = os.open(self.folder, os.O_RDONLY | os.O_CLOEXEC)
            stack.callback(os.close, folder)
            for _ in range(_LOCK_TRIES):
                if self._lock_among_root(stack) if self._user == _ROOT else _try_lock(folder):
                    break
                time.sleep(random.uniform(0, 2 * _LOCK_PAUSE))
            _try_lock(folder)  # Other users' agents wait for root's, but not the other way round.
            yield

    def _lock_among_root(self, stack: ExitStack) -> bool:
        """Lock a new file that only root can open, and give way if there is another such."""
        with ExitStack() as attempt:
            descriptor, draft = tempfile.mkstemp(dir=self.folder, prefix=".corelot-")
            attempt.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # Before it is seen, or it would look stale.
            name = f"{secrets.token_hex(8)}{_LOCK_SUFFIX}"
            os.rename(draft, f"{self.folder}/{name}")
            attempt.callback(self._remove, name)
            others = (f for f in self._files(_LOCK_SUFFIX) if f.owner == _ROOT and f.name != name)
            if any(self._is_locked(each.name) for each in others):
                return False
            stack.enter_context(attempt.pop_all())
            return True

    def _is_locked(self, name: str) -> bool:
        """One that is not was left by an agent that died, and is removed."""
        with suppress(OSError):
            descriptor = os.open(f"{self.folder}/{name}", _READING)
            try:
                if os.fstat(descriptor).st_uid == _ROOT and not _try_lock(descriptor):
                    return True
                self._remove(name)
            finally:
                os.close(descriptor)
        return False

    def _files(self, suffix: str) -> Iterator[_File]:
        names = []
        with suppress(FileNotFoundError, PermissionError):
            names = [name for name in os.listdir(self.folder) if name.endswith(suffix)]
        return filter(None, map(self._look_at, names))

    def _look_at(self, name: str) -> _File | None:
        with suppress(OSError):
            if stat.S_ISREG((found := os.lstat(f"{self.folder}/{name}")).st_mode):
                return _File(name, found.st_uid, found.st_size, found.st_ino, found.st_ctime_ns)
        return None

    def _is_own(self, file: _File) -> bool:
        stem = file.name.removesuffix(_SUFFIX)
        return file.owner == self._user and self._name in (stem, stem.rpartition("~")[0])

    def _living(self, file: _File) -> list[CpuClaim]:
        """Return its claims that still count. A file that has none is removed, if we may."""
        try:
            found = self._read(file)
        except OSError:  # That says nothing of what it holds, so it is tried again.
            return []
        claims = found.claims if found and found.boot == self._boot else ()
        if living := [claim for claim in claims if any(map(_lives, claim.holders))]:
            return living
        self._useless.add(file)
        # What we cannot read may be a later version's, and a new agent may have replaced the file.
        if found and self._look_at(file.name) == file:
            self._remove(file.name)
        return []

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(f"{self.folder}/{name}")

    def _write(self, name: str, claims: _Claims) -> None:
        descriptor, draft = tempfile.mkstemp(dir=self.folder, prefix=".corelot-")
        try:
            with open(descriptor, "w") as file:
                os.fchmod(descriptor, 0o644)
                file.write(encode(claims))
            os.replace(draft, f"{self.folder}/{name}")
        except OSError:
            os.unlink(draft)
            raise

    def _read(self, file: _File) -> _Claims | None:
        """Anyone may have put anything there, also since the folder was listed."""
        with suppress(
            FileNotFoundError, ValueError, msgspec.DecodeError, InputError, RecursionError
        ):
            descriptor = os.open(f"{self.folder}/{file.name}", _READING)
            try:
                opened = os.fstat(descriptor)
                if stat.S_ISREG(opened.st_mode) and opened.st_uid == file.owner:
                    return decode(os.read(descriptor, _MOST_BYTES).decode(), _Claims)
            finally:
                os.close(descriptor)
        return None


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _lives(process: ProcessId) -> bool:
    if process.pid <= 0:
        return False
    if pseudofs.read_or_empty(f"/proc/{process.pid}/stat"):
        return procfs.is_alive(process)
    try:
        os.kill(process.pid, 0)
    except PermissionError:  # /proc hides other users' processes.
        return True
    except (ProcessLookupError, OverflowError):
        pass
    return False
