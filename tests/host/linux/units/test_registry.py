"""Units, with a stand-in for systemd that can fail at any call. tests/lab has the real one."""

import asyncio
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from corelot.agent.features.units import UnitsFeature
from corelot.host.enforcer import NOBODY, ResourceSpec
from corelot.host.linux.affinity import preserve_masks
from corelot.host.linux.systemd import daemon_reload
from corelot.host.linux.systemd.manager import INFINITY
from corelot.host.linux.units import oom_check, properties as unit_properties, registry
from corelot.host.linux.units.managed_unit import ManagedUnit
from corelot.host.linux.units.overrides import UnitOverrides
from corelot.host.linux.units.properties import (
    CPUS,
    IO_ACCOUNTING,
    MEMORY,
    MEMORY_LOW,
    NODES,
    QUOTA,
    SWAP,
    WEIGHT,
)
from corelot.host.undo_journal import UndoJournal
from corelot.model.backoff import Backoff
from corelot.model.cpuset import EMPTY
from corelot.model.errors import CorelotError, InputError
from corelot.model.quantity import GIB
from corelot.model.workload import Limits
from tests.support.machines import cpus

OWN = {
    CPUS: 0,
    NODES: 0,
    WEIGHT: 77,
    QUOTA: INFINITY,
    MEMORY: 8 * GIB,
    SWAP: INFINITY,
    MEMORY_LOW: 0,
    IO_ACCOUNTING: 0,
}


class Database:
    """It has no processes, so nothing on this machine is touched."""

    name, section, exists, cgroup, cpus, slices = "db.service", "Service", True, "", EMPTY, ()
    default_weight = 100
    members, check = staticmethod(list), staticmethod(list)

    def __init__(self, folder):
        self.drop_ins, self.properties, self.history = str(folder / "db.service.d"), dict(OWN), []
        self.stored, self.calls_left, self.reloads = {}, float("inf"), []

    def call(self, *_):
        self.calls_left -= 1
        if self.calls_left < 0:
            raise CorelotError("systemd cannot be reached")

    def read(self, names):
        self.call()
        return {name: self.properties[name] for name in names}

    def write(self, properties):
        self.call()
        self.properties |= properties
        self.history.append(properties)
        Path(self.drop_ins).mkdir(exist_ok=True)
        for name in properties:
            Path(self.drop_ins, unit_properties.file_of(name)).touch()

    def close(self):
        pass

    def remember(self, originals):
        self.call()
        self.stored = originals

    def is_as_found(self):
        return (self.properties, self.stored, Path(self.drop_ins).exists()) == (OWN, {}, False)


@pytest.fixture
def db(tmp_path, monkeypatch):
    unit = Database(tmp_path)
    monkeypatch.setattr(registry, "Unit", lambda manager, name: unit)
    monkeypatch.setattr(registry, "Manager", lambda of_user: unit)
    monkeypatch.setattr(registry.UnitRegistry, "_check_machine", lambda self: None)
    monkeypatch.setattr(registry.UnitRegistry, "_version", 252)
    monkeypatch.setattr(daemon_reload, "reload_unless_edited", unit.reloads.append)
    monkeypatch.setattr(preserve_masks, "are_at_risk", lambda: False)
    return unit


def agent(db):
    return registry.UnitRegistry(
        UnitOverrides(UndoJournal(db.stored, db.remember), "/home"), observe=False
    )


def take_down(enforcer):
    warnings = enforcer.restore_all_but({})
    enforcer.close()
    return warnings


def on(allowed, **keys):
    where = {"cpus": cpus(allowed), "numa_nodes": cpus("0")}
    return {"db.0": ResourceSpec(process=NOBODY, unit=Database.name, **where, **keys)}


def test_the_next_agent_restores_a_unit_wherever_the_last_one_broke_off(db):
    for calls in count():
        first, db.calls_left = agent(db), calls
        first.grow(on("0-3", limits=Limits(memory=GIB)))
        first.grow(on("1", idle=True, paused=True))
        take_down(first)
        finished, db.calls_left = db.calls_left >= 0, float("inf")
        assert (take_down(agent(db)), db.is_as_found()) == ([], True)
        if finished:
            break
    assert calls > 8


def test_an_owner_holds_exactly_what_it_last_asked_for_and_never_reloads(db):
    enforcer = agent(db)
    enforcer.hold("fence", {db.name: {CPUS: 0b11, QUOTA: 50_000}})
    enforcer.hold("other", {db.name: {WEIGHT: 0}})
    enforcer.hold("fence", {db.name: {CPUS: 0b01}})
    assert db.properties == OWN | {CPUS: 0b01, WEIGHT: 0}
    db.calls_left = 0
    enforcer.hold("fence", {db.name: {CPUS: 0b01}})
    assert (enforcer.restore_all_but({}), enforcer.own_value(db.name, WEIGHT)) == ([], 77)
    with pytest.raises(CorelotError, match="cannot be reached"):
        enforcer.hold("fence", {})
    db.calls_left = float("inf")
    enforcer.hold("fence", {})
    assert db.properties == OWN | {WEIGHT: 0}
    enforcer.hold("other", {})
    assert (db.properties, Path(db.drop_ins).exists(), db.reloads) == (OWN, False, [])
    assert (take_down(agent(db)), db.is_as_found(), len(db.reloads)) == ([], True, 1)


def test_a_workload_outranks_an_owner_and_neither_is_taken_for_the_original(db):
    enforcer = agent(db)
    enforcer.hold("fence", {db.name: {CPUS: 0b11}})
    enforcer.grow(on("2", idle=True))
    enforcer.hold("fence", {db.name: {CPUS: 0b01}})
    assert (db.properties[CPUS], enforcer.own_value(db.name, CPUS)) == (0b100, 0)
    enforcer.release("db.0")
    assert db.properties == OWN | {CPUS: 0b01}
    assert (take_down(agent(db)), db.is_as_found()) == ([], True)


def test_taking_cpus_from_a_unit_leaves_its_weight_and_limits_alone(db, monkeypatch):
    enforcer = agent(db)
    enforcer.grow(on("0-3", idle=True, limits=Limits(memory=GIB)))
    monkeypatch.setattr(ManagedUnit, "_cpuset", lambda self, file: cpus("0-3"))
    enforcer.shrink(on("0-1", idle=True, limits=Limits(memory=GIB)))
    assert db.history[1:] == [{CPUS: 0b11}]


def test_a_unit_never_gets_more_memory_than_its_own_limit(db):
    enforcer = agent(db)
    for asked, given in ((16, 8), (4, 4), (16, 8), (4, 4), (0, 8)):
        enforcer.grow(on("0", limits=Limits(memory=asked * GIB or None)))
        assert db.properties[MEMORY] == given * GIB


def test_a_second_agent_does_not_take_the_first_ones_settings_for_the_units_own(db):
    agent(db).grow(on("0"))
    second = registry.UnitRegistry(UnitOverrides(UndoJournal(), "/other"), observe=False)
    with pytest.raises(InputError, match="the agent of /home has changed db"):
        second.check({"db": db.name}, ["db"], None)
    assert "the agent of /home" in second.grow(on("1")).problems["db.0"]
    assert db.properties[CPUS] == 0b1


def test_a_unit_that_is_placed_under_an_alias_is_no_leftover(db):
    agent(db).grow(on("0"))
    assert (agent(db).restore_all_but({"db.0": "alias.service"}), db.properties[CPUS]) == ([], 1)


def test_a_unit_that_was_let_go_while_systemd_was_away_is_reported_and_restored(db, monkeypatch):
    monkeypatch.setattr("corelot.agent.features.units._RETRY", Backoff(0, 0))
    (enforcer := agent(db)).grow(on("0", paused=True))
    db.calls_left, noted = 0, []

    def note(subject, problem):
        noted.append(problem)
        db.calls_left = float("inf")

    async def next_change():
        raise EOFError

    state, problems = SimpleNamespace(units={}), SimpleNamespace(set=note)
    home, store = SimpleNamespace(path="/home"), SimpleNamespace(undo_journal=lambda *_: None)
    feature = UnitsFeature(home, store, "boot", observe=False)
    feature.registry = enforcer
    feature.start(SimpleNamespace(state=state, problems=problems, next_change=next_change))
    with pytest.raises(EOFError):
        asyncio.run(feature._retry_restoring())
    assert noted == ["db.service cannot be restored (systemd cannot be reached)", ""]
    enforcer.close()
    assert db.is_as_found()


@pytest.mark.parametrize(
    ("wanted", "fatal"),
    [
        ({MEMORY: 6 * GIB, NODES: 0b11}, []),
        ({MEMORY: 5 * GIB}, [MEMORY]),
        ({NODES: 0b01}, [NODES]),
        ({NODES: 0b10}, []),
    ],
)
def test_what_a_unit_holds_has_to_fit_but_for_its_cache(tmp_path, wanted, fatal):
    (tmp_path / "memory.stat").write_text(f"anon {2 * GIB}\nfile {30 * GIB}\nshmem {4 * GIB}")
    by_node = (
        f"anon N0={GIB} N1={GIB}\nfile N0={15 * GIB} N1={15 * GIB}\nshmem N0={GIB} N1={3 * GIB}"
    )
    (tmp_path / "memory.numa_stat").write_text(by_node)
    for node in (0, 1):
        (tmp_path / f"node{node}").mkdir()
        sizes = {"MemTotal": 64, "MemFree": 1, "Inactive(anon)": 9, "Inactive(file)": 2}
        lines = (f"Node {node} {key}:  {size << 20} kB\n" for key, size in sizes.items())
        (tmp_path / f"node{node}/meminfo").write_text("".join(lines))
    assert list(oom_check.fatal(str(tmp_path), wanted, str(tmp_path))) == fatal
