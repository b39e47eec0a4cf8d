"""The sweep, over made-up interrupts. tests/lab has it against the kernel."""

import pytest

from corelot.allocate.fence.cpuset_plan import Fence
from corelot.host.conflicts import BACKOFF_SECONDS, REPAIRS, ConflictBackoff
from corelot.host.linux.fence import host_fence as module
from corelot.host.linux.fence.host_fence import HostFence, why_off
from corelot.model.cpuset import EMPTY
from corelot.model.errors import CorelotError
from corelot.model.node import AgentSettings
from tests.support.machines import cpus

ALL, DEDICATED, REST = cpus("0-3"), cpus("2-3"), cpus("0-1")


class Interrupts(dict):
    writes = 0

    def masks(self, ours):
        return dict(self)

    def move(self, key, move):
        self.writes += 1
        if key == "caged":
            raise OSError(22, "Invalid argument")
        self[key] = ALL if key == "timer" else move.cpus
        return key != "timer"

    def within(self, key, cpus):
        return cpus

    def describe(self, key):
        return key


def sweeper(strays, remember=lambda records: None):
    isolation = HostFence({}, remember, {"interrupts": strays}, ban=lambda *_: None)
    return isolation, lambda avoid=DEDICATED: isolation.sweep(Fence(avoid, ALL - avoid), set)


def test_a_second_sweep_moves_nothing_and_only_real_obstacles_are_reported():
    strays = Interrupts(disk=ALL, timer=ALL, caged=DEDICATED)
    isolation, sweep = sweeper(strays)
    sweep()
    sweep()
    assert (strays["disk"], strays.writes) == (REST, 4)  # Only the caged one is tried again.
    assert isolation.problems() == ["cannot move caged: Invalid argument"]
    assert (isolation.problems(cpus("2")), isolation.problems(REST)) == (isolation.problems(), [])
    sweep(EMPTY)
    assert (strays["disk"], isolation.records, isolation.problems()) == (ALL, {}, [])


def test_nothing_moves_unless_the_way_back_is_stored():
    def refuse(records):
        raise CorelotError("the disk is full")

    _, sweep = sweeper(strays := Interrupts(disk=ALL), refuse)
    with pytest.raises(CorelotError):
        sweep()
    assert strays == {"disk": ALL}


def test_what_keeps_being_rewritten_is_reported_and_left_alone():
    isolation, sweep = sweeper(strays := Interrupts(card=ALL, disk=ALL))
    for _ in range(REPAIRS + 5):
        strays["card"] = cpus("3")
        sweep()
    assert (strays, strays.writes) == ({"card": cpus("3"), "disk": REST}, 2 + REPAIRS)
    [problem] = isolation.problems()
    assert "keeps rewriting the CPUs of card" in problem


def test_a_truce_ends_and_rare_repairs_never_make_one():
    now = 0.0
    conflicts = ConflictBackoff(lambda: now)
    for _ in range(REPAIRS * 2):
        now += 300
        conflicts.repaired("rare")
    for _ in range(REPAIRS):
        conflicts.repaired("often")
    assert conflicts.yielded() == {"often"}
    now += BACKOFF_SECONDS
    conflicts.repaired("often")
    assert conflicts.yielded() == set()


@pytest.mark.parametrize(
    ("settings", "machine", "cause"),
    [
        ({}, "root systemd", None),
        ({"isolate_host": False}, "root systemd", "isolate_host is false"),
        ({"observe": True}, "root systemd", "the agent only observes"),
        ({}, "systemd", "only root can move other processes"),
        ({}, "root", "isolate_host is off without systemd"),
        ({}, "root systemd container", "isolate_host is off in a container"),
        ({}, "root systemd variable", "CORELOT_ISOLATE_HOST is false"),
        ({"isolate_host": True}, "root container variable", None),
    ],
)
def test_only_root_on_a_systemd_host_fences_unasked(monkeypatch, settings, machine, cause):
    monkeypatch.setattr(module.os, "geteuid", lambda: 0 if "root" in machine else 1000)
    monkeypatch.setattr(module.systemd, "is_running", lambda: "systemd" in machine)
    monkeypatch.setattr(module, "in_container", lambda: "container" in machine)
    monkeypatch.setenv("CORELOT_ISOLATE_HOST", "false" * ("variable" in machine))
    off = why_off(AgentSettings(**settings))
    assert (off and off.cause) == cause
