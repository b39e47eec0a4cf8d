"""A copy of the state file that gets each write too."""

from contextlib import suppress
from pathlib import Path

from corelot.agent.store.database import Database, Statement, StoreError, files_of


class Backup:
    """It is either up to date or absent: one that is behind would undo what was applied."""

    def __init__(self, path: Path, most_bytes: int | None = None) -> None:
        self._path, self._most_bytes = path, most_bytes
        self._database: Database | None = None

    def write(self, *statements: Statement) -> None:
        try:
            if self._database:
                self._database.write(*statements)
        except StoreError:
            self.drop()

    def repair(self, source: Database) -> None:
        """Make it anew if it is absent. While all is well, this does nothing."""
        if self._database and self._database.is_in_place():
            return
        self.drop()
        try:
            if self._most_bytes is None or source.size <= self._most_bytes:
                self._database = Database(self._path, durable=False)
                self._database.copy_from(source)
                if self._most_bytes:
                    self._database.limit_size(self._most_bytes)
        except StoreError:
            self.drop()

    def drop(self) -> None:
        self.close()
        with suppress(OSError):
            for file in files_of(self._path):
                file.unlink()

    def close(self) -> None:
        database, self._database = self._database, None
        if database:
            database.close()
