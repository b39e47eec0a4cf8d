"""One SQLite file of the agent's. docs/operations.md describes the schema."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from corelot.host.cli_platform import cli_platform
from corelot.model.errors import CorelotError, explain

SCHEMA_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE machine (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE instances (name TEXT PRIMARY KEY, instance TEXT NOT NULL, granted TEXT);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_SUFFIXES = "-shm", "-wal", ""
_ROOM_BYTES, _JOURNAL_PAGES = 1 << 20, 128  # The journal starts over well within that room.
_INDEX_BYTES = 32 << 10
_SIGNS_OF_DAMAGE = sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB

Statement = tuple[str, Sequence[object]]


class StoreError(CorelotError):
    """The state cannot be read or written."""


class CorruptDatabaseError(StoreError):
    """A state file is damaged."""

    def __init__(self, path: Path, cause: object) -> None:
        self.finding = f"{path} is damaged ({cause})"
        super().__init__(f"{self.finding}; end the agent, and the next one recovers")


class Database:
    """A connection whose errors name the file and the cause."""

    def __init__(self, path: Path, *, read_only: bool = False, durable: bool = True) -> None:
        """Each write of a durable one is on the disk when it returns."""
        self.path = path
        with self._explaining("open"):
            if not read_only:  # SQLite gives its other files the same mode.
                os.close(cli_platform.open_private(path, os.O_RDONLY))
            address = f"file:{quote(os.fsencode(path))}?mode={'ro' if read_only else 'rw'}"
            self._connection = sqlite3.connect(address, uri=True)
        try:
            self._check_version()
            if not read_only:
                self._prepare(durable)
        except StoreError:
            self.close()
            raise
        self._inodes = self._find_inodes()

    @property
    def size(self) -> int:
        return int(self.read("PRAGMA page_count")[0][0]) * self._page_size

    @property
    def version(self) -> int:
        """That of the schema, or 0 while there is none."""
        return int(self.read("PRAGMA user_version")[0][0])

    def read(self, query: str, *values: object) -> list[Any]:
        with self._explaining("read"):
            return self._connection.execute(query, values).fetchall()

    def write(self, *statements: Statement) -> None:
        """All of them, or none."""
        with self._explaining("write"), self._connection:
            for statement in statements:
                self._connection.execute(*statement)

    def is_in_place(self) -> bool:
        """Tell whether its files are still those that were opened."""
        return self._find_inodes() == self._inodes

    def limit_size(self, most_bytes: int) -> None:
        self.read(f"PRAGMA max_page_count = {most_bytes // self._page_size}")

    def shrink(self) -> None:
        self.read("VACUUM")
        self.read("PRAGMA wal_checkpoint(TRUNCATE)")

    def check(self) -> None:
        [(finding,)] = self.read("PRAGMA integrity_check(1)")
        if finding != "ok":
            raise CorruptDatabaseError(self.path, finding.splitlines()[-1])

    def copy_from(self, source: "Database") -> None:
        with self._explaining("write"):
            source._connection.backup(self._connection)

    def reserve_room(self) -> None:
        """Grow the file and its journal, which never shrink, so that a full disk stops no write."""
        self.write(("REPLACE INTO machine VALUES ('room', zeroblob(?))", [_ROOM_BYTES]))
        try:
            self.read("PRAGMA wal_checkpoint")
        finally:
            self.write(("DELETE FROM machine WHERE key = 'room'", ()))

    def close(self) -> None:
        self._connection.close()

    def keep_room(self) -> None:
        """Once closed, take back the journal's room, so that the next agent has it on a full disk.

        SQLite takes a journal of zeros for an empty one.
        """
        for suffix, size in (("-wal", _ROOM_BYTES), ("-shm", _INDEX_BYTES)):
            with suppress(OSError, AttributeError):  # Windows has no such call.
                allocate = os.posix_fallocate
                descriptor = cli_platform.open_private(Path(f"{self.path}{suffix}"), os.O_WRONLY)
                try:
                    allocate(descriptor, 0, size)
                finally:
                    os.close(descriptor)

    @property
    def _page_size(self) -> int:
        return int(self.read("PRAGMA page_size")[0][0])

    def _find_inodes(self) -> list[int]:
        with suppress(OSError):
            return [os.stat(f"{self.path}{suffix}").st_ino for suffix in ("", "-wal")]
        return []

    def _check_version(self) -> None:
        if (version := self.version) > SCHEMA_VERSION:
            raise StoreError(
                f"{self.path} has schema {version}, and this corelot reads up to "
                f"{SCHEMA_VERSION}; upgrade corelot. The file is untouched"
            )

    def _prepare(self, durable: bool) -> None:
        with self._explaining("open"):
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute(f"PRAGMA wal_autocheckpoint = {_JOURNAL_PAGES}")
            if not self.version:
                self._connection.executescript(_SCHEMA)

    @contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot {verb} {explain(error)}") from None
        except UnicodeDecodeError:  # SQLite's message quotes the damage.
            raise CorruptDatabaseError(self.path, "its schema is not text") from None
        except sqlite3.DatabaseError as error:
            # Python's own error, for text that is not UTF-8, has no code and quotes the text.
            if not (code := getattr(error, "sqlite_errorcode", 0)):
                raise CorruptDatabaseError(self.path, "a row is not text") from None
            if code & 0xFF in _SIGNS_OF_DAMAGE:
                raise CorruptDatabaseError(self.path, error) from None
            raise StoreError(f"cannot {verb} {self.path}: {error}") from None


def files_of(path: Path) -> list[Path]:
    """Return a database's files that exist. Its own is last: no journal must outlast it."""
    return [each for suffix in _SUFFIXES if (each := Path(f"{path}{suffix}")).exists()]
