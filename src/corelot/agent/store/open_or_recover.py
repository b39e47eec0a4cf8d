"""Find out whether the state file is sound and is this home's, and replace a damaged one."""

import logging
import os
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from corelot.agent.home import Home
from corelot.agent.store.database import CorruptDatabaseError, Database, StoreError, files_of
from corelot.agent.store.state_store import Header, Store, Stored, read_stored
from corelot.host.platform import platform
from corelot.model.errors import CorelotError

log = logging.getLogger(__name__)


class StateFiles(NamedTuple):
    """What the state files of a home hold, and what is wrong with them."""

    stored: Stored
    """The best that is left."""
    damage: str = ""
    spare: Path | None = None
    """Where `stored` is from, if there is damage and a spare is sound."""
    copy: str = ""
    """Why they must not be used: they are of another home, whose work is still in place."""
    discarded: bool = False
    """Someone deleted them, and nothing of theirs runs. Only what is to be undone counts."""


def inspect_state_files(home: Home) -> StateFiles:
    """Change nothing. An agent may be running."""
    spare, source = Stored(), None
    for path in (home.spare, home.runtime_spare):  # Written last, so read first they are not ahead.
        with suppress(StoreError):
            if (found := read_stored(path)).writes > spare.writes:
                spare, source = found, path
    if source == home.runtime_spare and not files_of(home.state) and not any_alive(spare):
        spare.header, spare.instances, spare.allocations = Header(), {}, {}
        return StateFiles(spare, spare=source, discarded=True)
    try:
        stored = read_stored(home.state)
        # SQLite takes an empty file for a new one, and drops a damaged journal without a word.
        if stored.writes < spare.writes:
            raise CorruptDatabaseError(home.state, "its last changes are missing")
    except CorruptDatabaseError as error:
        damage = error.finding if files_of(home.state) else f"{home.state} is missing"
        return StateFiles(spare, damage, source, _why_not_ours(home, spare))
    return StateFiles(stored, copy=_why_not_ours(home, stored))


def any_alive(stored: Stored) -> bool:
    processes = filter(None, (each.process for each in stored.instances.values()))
    return stored.header.boot == platform.boot_id() and any(map(platform.is_alive, processes))


def open_store(home: Home) -> Store:
    """Only for the one agent of a home."""
    found = inspect_state_files(home)
    if found.copy:
        raise CorelotError(found.copy)
    warnings = [_put_aside(home, found)] if found.damage else []
    for warning in warnings:
        log.warning("%s", warning)
    if found.spare == home.spare:  # That takes no room on the disk.
        for file in files_of(home.spare):
            file.replace(f"{home.state}{file.name.removeprefix(home.spare.name)}")
    elif found.spare:
        with (
            closing(Database(found.spare, read_only=True)) as spare,
            closing(Database(home.state)) as state,
        ):
            state.copy_from(spare)
    runtime_spare = home.runtime_spare if home.runtime.exists() else None
    store = Store(home.state, spare=home.spare, runtime_spare=runtime_spare, warnings=warnings)
    try:
        if found.discarded:
            store.forget_workloads()
        if runtime_spare and found.stored.home != str(home.path):
            store.save_home(home.path)
    except StoreError:
        store.close()
        raise
    return store


def _why_not_ours(home: Home, stored: Stored) -> str:
    if not stored.home or stored.is_clear:
        return ""
    first = Home(Path(stored.home))
    with suppress(OSError):
        if first.path.samefile(home.path):
            return ""
    return (
        f"{home.path} was copied or moved from {first.path}, whose work is still in place. "
        f"Use CORELOT_HOME={first.path}, or run `corelot down` with that first; "
        "both work even if that folder is gone"
    ) * first.runtime.exists()


def _put_aside(home: Home, found: StateFiles) -> str:
    aside = f"{home.damaged}-{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}"
    files = files_of(home.state)
    for file in files:
        file.replace(aside + file.name.removeprefix(home.state.name))
    told = found.damage + f", and is kept as {aside}" * bool(files)
    if found.spare:
        return f"{told}. The state was recovered from {found.spare}"
    return f"{told}. There is no sound spare, so its workloads are forgotten; apply them again"
