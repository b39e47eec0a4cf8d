import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from corelot.agent.home import Home
from corelot.agent.state import transitions
from corelot.agent.store.database import StoreError
from corelot.agent.store.open_or_recover import inspect_state_files, open_store
from corelot.agent.store.state_store import header_of, read_stored
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.machines import dedicated, request

STATE = running(workload("db", dedicated(2), 2), workload("web", request(pool="p")))


@pytest.fixture
def home(tmp_path):
    """As an agent leaves it that is killed: the last change is only in the journal."""
    (live := Home(tmp_path / "live")).prepare()
    with closing(open_store(live)) as store:
        store.save(transitions.stop_all(STATE))
    with closing(open_store(live)) as store:
        store.save(STATE)
        return Home(shutil.copytree(live.path, tmp_path / "home"))


def journal(home):
    return home.path / "state.db-wal"


def overwrite(home):
    for file in (home.state, journal(home)):
        file.write_bytes(b"junk" * 2000)


def empty(home):
    home.state.write_bytes(b"")


def cut_short(home):
    sql("PRAGMA wal_checkpoint")(home)
    home.state.write_bytes(home.state.read_bytes()[:6000])


def lose_the_journal(home):
    journal(home).write_bytes(b"junk" * 2000)


def sql(statement):
    def execute(home):
        with closing(sqlite3.connect(home.state)) as database, database:
            database.execute(statement)

    return execute


@pytest.mark.parametrize(
    "damage",
    [
        *(overwrite, empty, cut_short, lose_the_journal),
        sql("DROP TABLE instances"),
        sql("UPDATE instances SET granted = '{\"cpus\": 5'"),
        sql("UPDATE instances SET instance = CAST(x'ff00' AS TEXT)"),
        sql("INSERT INTO machine VALUES ('units', '[]')"),
    ],
)
def test_a_damaged_file_is_put_aside_and_the_spare_takes_its_place(home, damage):
    damage(home)
    damaged = home.state.read_bytes()
    assert inspect_state_files(home).stored.instances == STATE.instances
    with closing(open_store(home)) as store:
        stored, [warning] = store.load(), store.warnings
    assert (stored.instances, stored.allocations) == (STATE.instances, STATE.node_state.allocations)
    assert stored.header == header_of(STATE)
    aside = min(home.path.glob("state.db.damaged-*"))
    assert (aside.read_bytes(), str(aside) in warning) == (damaged, True)
    with closing(open_store(home)) as store:
        assert not store.warnings


def test_a_damaged_spare_is_made_anew(home):
    for file in home.path.glob("spare.db*"):
        file.write_bytes(b"junk" * 2000)
    with closing(open_store(home)) as store:
        assert (store.load().instances, store.warnings) == (STATE.instances, [])
    overwrite(home)
    assert inspect_state_files(home).stored.instances == STATE.instances


def test_a_spare_that_misses_a_write_is_never_used(home, monkeypatch):
    def refuse(*_):
        raise StoreError("no room")

    with closing(open_store(home)) as store:
        monkeypatch.setattr(store._spares[0]._database, "write", refuse)
        store.save(stopping := transitions.stop_all(STATE))
        assert not home.spare.exists()
        store.repair()
    overwrite(home)
    assert inspect_state_files(home).stored.instances == stopping.instances


def test_any_damage_is_recovered_from_or_leaves_a_state_that_loads(home):
    sql("VACUUM")(home)
    sound, chance, noticed = home.state.read_bytes(), random.Random(0), 0
    for _ in range(150):
        start, size = chance.randrange(64, len(sound)), chance.choice([1, 16, 4096])
        home.state.write_bytes(sound[:start] + chance.randbytes(size) + sound[start + size :])
        found = inspect_state_files(home)
        noticed += bool(found.damage)
        assert not found.damage or found.stored.instances == STATE.instances
    assert noticed > 30


@pytest.mark.parametrize("pattern", ["state.db", "state.db-wal", "*.db*"])
def test_files_that_are_deleted_under_an_agent_are_made_anew(home, pattern):
    with closing(open_store(home)) as store:
        for file in home.path.glob(pattern):
            file.unlink()
        store.save(stopping := transitions.stop_all(STATE))
        store.repair()
        store.save_home(home.path)
        found = [read_stored(path) for path in (home.state, home.spare)]
    assert [(each.instances, each.home) for each in found] == [
        (stopping.instances, str(home.path))
    ] * 2


def test_a_large_state_gives_its_room_back_once_it_is_cleared(home):
    with closing(open_store(home)) as store:
        journal = store.undo_journal("units", "boot", str)
        journal.record({"large": "x" * (20 << 20)})
        journal.record({"large": None})
        store.clear()
    assert sum(file.stat().st_size for file in home.path.glob("*.db*")) < 3 << 20
