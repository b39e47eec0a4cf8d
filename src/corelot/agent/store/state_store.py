"""The agent's state as rows of a database, and of its spare copies."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Instance
from corelot.agent.store.database import (
    CorruptDatabaseError,
    Database,
    Statement,
    StoreError,
    files_of,
)
from corelot.agent.store.spare_writer import Backup
from corelot.allocate.node_state import Allocation
from corelot.allocate.pools.advice import NO_ADVICE, Advice
from corelot.formats.text.struct_codec import decode, encode
from corelot.host.linux.cgroup.root import CgroupRoot
from corelot.host.undo_journal import UndoJournal
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import InputError
from corelot.model.node import AgentSettings
from corelot.model.quantity import MIB

T = TypeVar("T")

_MOST_RUNTIME_BYTES = 32 * MIB  # That folder is in memory, and the whole host needs its room.
_USUAL_BYTES = 8 * MIB
_OWN_KEYS = {"header", "cgroups", "writes", "home", "room"}  # Any other is an undo journal.

_DROP_INSTANCE = "DELETE FROM instances WHERE name = ?"
# An update keeps the row id, which is the order of submission.
_PUT_INSTANCE = """
INSERT INTO instances VALUES (?, ?, ?)
ON CONFLICT (name) DO UPDATE SET instance = excluded.instance, granted = excluded.granted
"""


class Header(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The stored part of the state that belongs to no instance."""

    boot: str = ""
    settings: AgentSettings = AgentSettings()
    default_reserved: CpuSet = EMPTY
    pools: dict[str, CpuSet] = {}
    advice: Advice = NO_ADVICE


def header_of(state: State) -> Header:
    return Header(
        boot=state.boot,
        settings=state.settings,
        default_reserved=state.default_reserved,
        pools=dict(state.unsuppressed_pools),
        advice=state.advice,
    )


class _StoredJournal(Struct):
    boot: str
    originals: msgspec.Raw


@dataclass
class Stored:
    """All that a state file holds."""

    header: Header = field(default_factory=Header)
    cgroups: CgroupRoot | None = None
    instances: dict[str, Instance] = field(default_factory=dict)
    allocations: dict[str, Allocation] = field(default_factory=dict)
    journals: dict[str, _StoredJournal] = field(default_factory=dict)
    """The undo journals of the host features, by name. An empty one is not stored."""
    writes: int = 0
    home: str = ""
    """The one in which it was written, by which a copy is known."""

    @property
    def is_clear(self) -> bool:
        """Whether nothing is placed, and nothing is left to undo."""
        return not (self.instances or self.cgroups or self.journals)


class Store:
    """Each write is one transaction, and is on the disk when it returns."""

    def __init__(
        self,
        path: Path,
        *,
        spare: Path | None = None,
        runtime_spare: Path | None = None,
        warnings: Sequence[str] = (),
    ) -> None:
        self.warnings = warnings
        self.problem: str | None = None
        """Why the last write failed."""
        self._database = Database(path)
        bounds = (spare, None), (runtime_spare, _MOST_RUNTIME_BYTES)
        self._spares = [Backup(each, most_bytes) for each, most_bytes in bounds if each]
        try:
            self._saved = _read(self._database)
        except StoreError:
            self._database.close()
            raise
        self._writes, self._has_room = self._saved.writes, False
        self.repair()

    def load(self) -> Stored:
        self._saved = _read(self._database)
        return self._saved

    def save(self, state: State) -> None:
        """Write what differs from the last state that was loaded or saved."""
        old, header, allocations = self._saved, header_of(state), dict(state.allocations)
        changed = [
            (_PUT_INSTANCE, (name, encode(each), allocation and encode(allocation)))
            for name, each in state.instances.items()
            for allocation in [allocations.get(name)]
            if (each, allocation) != (old.instances.get(name), old.allocations.get(name))
        ]
        gone = [(_DROP_INSTANCE, [name]) for name in old.instances if name not in state.instances]
        if changed or gone or header != old.header:
            self._write(_put("header", header), *changed, *gone)
        self._saved = Stored(header, None, dict(state.instances), allocations)

    def save_cgroups(self, root: CgroupRoot | None) -> None:
        self._write(_put("cgroups", root))

    def save_home(self, home: Path) -> None:
        self._write(_put("home", str(home)))

    def undo_journal(self, name: str, boot: str, kind: type[T]) -> UndoJournal[T]:
        """That of an earlier boot is dropped, since the reboot has restored everything."""

        def save(originals: dict[str, T]) -> None:
            journal = _StoredJournal(boot, msgspec.Raw(encode(originals)))
            self._write(_put(name, journal if originals else None))

        for (text,) in self._database.read("SELECT value FROM machine WHERE key = ?", name):
            if (found := _decode(self._database, text, _StoredJournal)).boot == boot:
                raw = _decode(self._database, bytes(found.originals), dict[str, msgspec.Raw])
                originals = {k: _decode(self._database, bytes(v), kind) for k, v in raw.items()}
                return UndoJournal(originals, save)
            save({})
        return UndoJournal({}, save)

    def clear(self, *, keeping: AgentSettings | None = None) -> None:
        """The undo journals stay until their features have emptied them."""
        header = Header(settings=keeping) if keeping else None
        self._write(_put("header", header), _put("cgroups", None), ("DELETE FROM instances", ()))
        self._saved = Stored()
        with suppress(StoreError):
            if self._database.size > _USUAL_BYTES:
                self._has_room = False
                for spare in self._spares:
                    spare.drop()
                self._database.shrink()

    def forget_workloads(self) -> None:
        """And the settings. All that is to be undone stays."""
        self._write(_put("header", None), ("DELETE FROM instances", ()))
        self._saved = Stored()

    def repair(self) -> None:
        """Make anew what was deleted, and try again what the disk has refused."""
        with suppress(StoreError, OSError):
            if not self._database.is_in_place():
                self._replace_database()
            if self.problem:
                self._write()
            if not self._has_room:
                self._database.reserve_room()
                self._has_room = True
        for spare in self._spares:
            spare.repair(self._database)

    def close(self) -> None:
        is_needed = False
        with suppress(StoreError):
            is_needed = self._database.is_in_place() and not _read(self._database).is_clear
        for spare in self._spares:
            spare.close()
        self._database.close()
        if is_needed:
            self._database.keep_room()

    def _replace_database(self) -> None:
        """The files that were deleted are still open here, and have everything."""
        path = self._database.path
        draft = path.with_name(f"{path.name}.new")
        for file in files_of(draft):
            file.unlink()
        with closing(Database(draft)) as database:
            database.copy_from(self._database)
        self._database.close()
        for file in files_of(path):
            file.unlink()
        draft.replace(path)
        self._database, self._has_room = Database(path), False

    def _write(self, *statements: Statement) -> None:
        counted = *statements, _put("writes", self._writes + 1)
        try:
            self._database.write(*counted)
        except StoreError as error:
            self.problem = str(error)
            raise
        self._writes, self.problem = self._writes + 1, None
        for spare in self._spares:
            spare.write(*counted)


def read_stored(path: Path) -> Stored:
    """Check a whole file, and leave it as it is. One that does not exist holds nothing."""
    if not path.exists():
        return Stored()
    with closing(Database(path, read_only=True)) as database:
        database.check()
        return _read(database) if database.version else Stored()


def _read(database: Database) -> Stored:
    machine = dict(database.read("SELECT key, value FROM machine"))
    journals = machine.keys() - _OWN_KEYS
    stored = Stored(
        header=_decode(database, machine.get("header", "{}"), Header),
        journals={key: _decode(database, machine[key], _StoredJournal) for key in journals},
        writes=_decode(database, machine.get("writes", "0"), int),
        home=_decode(database, machine.get("home", '""'), str),
    )
    if "cgroups" in machine:
        stored.cgroups = _decode(database, machine["cgroups"], CgroupRoot)
    rows = database.read("SELECT name, instance, granted FROM instances ORDER BY rowid")
    for name, instance, granted in rows:
        stored.instances[name] = _decode(database, instance, Instance)
        if granted:
            stored.allocations[name] = _decode(database, granted, Allocation)
    return stored


def _decode(database: Database, text: str | bytes, kind: type[T]) -> T:
    try:
        return decode(text, kind)
    except (msgspec.DecodeError, InputError, TypeError, UnicodeDecodeError) as error:
        raise CorruptDatabaseError(database.path, error) from None


def _put(key: str, value: object) -> Statement:
    if value is None:
        return "DELETE FROM machine WHERE key = ?", [key]
    return "REPLACE INTO machine VALUES (?, ?)", (key, encode(value))
