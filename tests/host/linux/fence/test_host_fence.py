"""The sweep, over made-up interrupts. tests/lab has it against the kernel."""

from types import SimpleNamespace

import pytest

from corelot.allocate.fence.cpuset_plan import Fence
from corelot.host.conflicts import BACKOFF_SECONDS, REPAIRS, ConflictBackoff
from corelot.host.linux.fence import host_fence as module
from corelot.host.linux.fence.host_fence import HostFence, why_off
from corelot.host.linux.owner_file import OwnerFile
from corelot.host.undo_journal import UndoJournal
from corelot.model.cpuset import EMPTY
from corelot.model.errors import CorelotError
from corelot.model.node import AgentSettings
from tests.support.machines import cpus

ALL, DEDICATED, REST = cpus("0-3"), cpus("2-3"), cpus("0-1")


class Interrupts(dict):
    writes = 0

    def masks(self, ours):
        return {key: mask for key, mask in self.items() if key not in ours}

    def parents(self):
        return {}

    def exists(self, key):
        return key in self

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


def sweeper(interrupts, remember=lambda records: None):
    owner_file = SimpleNamespace(take=lambda: True, drop=lambda: None)
    journal = UndoJournal({}, remember)
    fence = HostFence(journal, owner_file, {"interrupts": interrupts}, ban=lambda *_: None)
    return fence, lambda avoid=DEDICATED: fence.sweep(Fence(avoid, ALL - avoid), set)


def test_a_second_sweep_moves_nothing_and_only_real_obstacles_are_reported():
    interrupts = Interrupts(disk=ALL, timer=ALL, caged=DEDICATED)
    fence, sweep = sweeper(interrupts)
    sweep()
    sweep()
    assert (interrupts["disk"], interrupts.writes) == (
        REST,
        4,
    )  # Only the caged one is tried again.
    assert fence.problems() == ["cannot move caged: Invalid argument"]
    assert (fence.problems(cpus("2")), fence.problems(REST)) == (fence.problems(), [])
    sweep(EMPTY)
    assert (interrupts["disk"], fence.journal, fence.problems()) == (ALL, {}, [])


def test_what_was_a_workloads_for_a_while_gets_its_own_mask_back():
    fence, sweep = sweeper(interrupts := Interrupts(disk=ALL, card=ALL, pinned=cpus("2")))
    sweep()
    fence.sweep(fence.fence, lambda: {"pinned"})
    sweep()
    sweep(EMPTY)
    assert (interrupts["pinned"], fence.journal) == (cpus("2"), {})


def test_nothing_moves_unless_the_way_back_is_stored():
    def refuse(records):
        raise CorelotError("the disk is full")

    _, sweep = sweeper(interrupts := Interrupts(disk=ALL), refuse)
    with pytest.raises(CorelotError):
        sweep()
    assert interrupts == {"disk": ALL}


def test_what_keeps_being_rewritten_is_reported_and_left_alone():
    fence, sweep = sweeper(interrupts := Interrupts(card=ALL, disk=ALL))
    for _ in range(REPAIRS + 5):
        interrupts["card"] = cpus("3")
        sweep()
    assert (interrupts, interrupts.writes) == ({"card": cpus("3"), "disk": REST}, 2 + REPAIRS)
    [problem] = fence.problems()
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


def test_only_one_agent_fences_the_host(tmp_path):
    tasks = [Interrupts(disk=ALL), Interrupts(disk=ALL)]
    first, second = (
        HostFence(
            UndoJournal(), OwnerFile(tmp_path / "owner", home), {"interrupts": own}, lambda *_: None
        )
        for home, own in zip("ab", tasks, strict=True)
    )
    first.sweep(Fence(DEDICATED, REST), set)
    second.release()
    with pytest.raises(CorelotError, match="the agent of a isolates the host"):
        second.sweep(Fence(DEDICATED, REST), set)
    assert (second.journal, tasks[1]["disk"]) == ({}, ALL)
    first.sweep(Fence(), set)
    second.sweep(Fence(DEDICATED, REST), set)
    assert tasks[1]["disk"] == REST
