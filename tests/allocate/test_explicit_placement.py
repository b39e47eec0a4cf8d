"""Work that names its CPUs, its NUMA nodes or a device, or asks for isolated CPUs."""

from dataclasses import replace

import pytest

from corelot.allocate.admission import admit, resize
from corelot.allocate.hotplug import is_short, refit, refit_after_reboot
from corelot.allocate.placement import place
from corelot.allocate.pools.layout import lay_out
from corelot.model.quantity import GIB
from corelot.model.workload import MemoryPolicy
from tests.support.machines import (
    TUNED,
    card,
    cpus,
    dedicated,
    even,
    explicit,
    holding,
    node_state_of,
    request,
    without,
)

EMPTY_SERVER = node_state_of(TUNED, "0,8")


def placed(node_state, name="w"):
    return place(node_state, lay_out(node_state, {}), node_state.allocations[name])


@pytest.mark.parametrize(
    ("wanted", "own", "nodes"),
    [
        (dedicated(2, explicit=explicit(near="eth1")), "4,12", "1"),
        (dedicated(2, explicit=explicit(near="0000:81:00.0", isolated=True)), "6,14", "1"),
        (dedicated(2, explicit=explicit(near="bond0")), "4,12", "0-1"),
        (dedicated(2, explicit=explicit(isolated=True)), "6,14", "0-1"),
        (dedicated(2, numa="bind", explicit=explicit(isolated=True)), "6,14", "1"),
        (dedicated(2, numa="bind", explicit=explicit(numa_nodes="0")), "1,9", "0"),
        (dedicated(1, numa="exclusive", explicit=explicit(numa_nodes="0")), "1-3,9-11", "0"),
        (dedicated(2, explicit=explicit(cpus="3-4")), "3-4", "0-1"),
        (dedicated(1, numa="bind", explicit=explicit(cpus="5")), "5", "1"),
        (dedicated(1, explicit=explicit(cpus="15", isolated=True)), "15", "0-1"),
        (request(cpu=1, explicit=explicit(near="eth1")), "4-5,12-13", "1"),
        (request("reclaimed", explicit=explicit(near="eth0")), "1-3,9-11", "0"),
    ],
)
def test_it_gets_just_what_it_names(wanted, own, nodes):
    found = placed(holding(EMPTY_SERVER, w=wanted))
    assert (str(found.cpus), str(found.numa_nodes), found.warning) == (own, nodes, "")


@pytest.mark.parametrize(
    ("wanted", "reason", "words"),
    [
        (
            dedicated(1, explicit=explicit(near="eth11")),
            "device",
            "3 devices is called that; did you mean",
        ),
        (
            dedicated(4, explicit=explicit(near="eth1")),
            "numa",
            "on NUMA node 1, near eth1; node 1 has 3",
        ),
        (request(memory=9 * GIB, explicit=explicit(near="eth0")), "numa", "node 0 has 8Gi"),
        (
            request(numa="bind", explicit=explicit(numa_nodes="1-2")),
            "numa",
            "node 2; the machine has 0-1",
        ),
        (dedicated(4, explicit=explicit(isolated=True)), "cpu", "4 CPUs (6-7,14-15), 1 dedicated"),
        (
            dedicated(1, explicit=explicit(isolated=True, near="eth0")),
            "numa",
            "1 free isolated CPU on",
        ),
        (dedicated(2, explicit=explicit(cpus="3-4")), "cpu", "needs CPU 3-4; CPU 4 is db's"),
        (dedicated(1, explicit=explicit(cpus="6", isolated=True)), "cpu", "CPU 6 is fast's"),
        (dedicated(1, explicit=explicit(cpus="0")), "cpu", "CPU 0 is reserved"),
        (
            dedicated(1, explicit=explicit(cpus="16")),
            "cpu",
            "not among the machine's usable ones, 0-15",
        ),
        (dedicated(1, explicit=explicit(cpus="7")), "cpu", "add `isolated: true`"),
        (
            dedicated(1, explicit=explicit(cpus="5", isolated=True)),
            "cpu",
            "kernel isolates 6-7,14-15",
        ),
        (
            dedicated(1, whole_cores=True, explicit=explicit(cpus="5")),
            "cpu",
            "would take CPU 13 too",
        ),
        (
            dedicated(1, explicit=explicit(cpus="3", near="eth1")),
            "numa",
            "near eth1; CPU 3 is not on it",
        ),
        (
            dedicated(3, explicit=explicit(cpus="5,12-13")),
            "cpu",
            "node 1 needs 1 CPU, and would have 0",
        ),
    ],
)
def test_a_refusal_has_the_numbers(wanted, reason, words):
    node_state = holding(
        EMPTY_SERVER,
        db=dedicated(1, explicit=explicit(cpus="4")),
        fast=dedicated(1, explicit=explicit(isolated=True)),
    )
    if wanted.named_cpus:
        node_state = holding(node_state, web=request(explicit=explicit(near="eth1")))
    refusal = admit(node_state, wanted)
    assert refusal.reason == reason
    assert words in refusal.message


def test_isolated_work_takes_nothing_from_the_pools_but_its_siblings_from_reclaim():
    node_state = node_state_of(replace(even(1, 2), isolated=cpus("3")))
    node_state = holding(
        node_state, web=request(cpu=3), w=dedicated(1, explicit=explicit(isolated=True))
    )
    assert lay_out(node_state, {}) == {
        "reserve": cpus(""),
        "share": cpus("0-2"),
        "reclaim": cpus("0,2"),
    }


def test_a_node_that_is_had_whole_has_no_isolated_work():
    whole, fast = (
        dedicated(1, numa="exclusive", explicit=explicit(numa_nodes="1")),
        explicit(isolated=True),
    )
    assert admit(holding(EMPTY_SERVER, db=whole), dedicated(1, explicit=fast)).reason == "cpu"
    assert "in use" in admit(holding(EMPTY_SERVER, w=dedicated(1, explicit=fast)), whole).message


@pytest.mark.parametrize(
    ("machine", "cause"), [(TUNED, "does not report one"), (even(), "lists no devices")]
)
def test_an_unknown_node_gives_a_warning_and_binds_nothing(machine, cause):
    found = placed(holding(node_state_of(machine), w=dedicated(9, explicit=explicit(near="eth2"))))
    assert (found.numa_nodes, found.policy) == (cpus("0-1"), None)
    assert cause in found.warning


def test_preferred_memory_may_use_every_node_and_counts_against_its_own():
    wanted = request(
        memory=6 * GIB, explicit=explicit(near="eth1"), memory_policy=MemoryPolicy.PREFERRED
    )
    node_state = holding(EMPTY_SERVER, w=wanted)
    assert (placed(node_state).numa_nodes, placed(node_state).policy_nodes) == (
        cpus("0-1"),
        cpus("1"),
    )
    assert admit(node_state, wanted).reason == "numa"


@pytest.mark.parametrize(
    ("where", "lost", "meanwhile", "afterwards"),
    [(explicit(isolated=True), "6", "7,14", "7,14"), (explicit(cpus="4-5"), "4", "5", "4-5")],
)
def test_a_cpu_that_goes_offline_is_replaced_in_kind(where, lost, meanwhile, afterwards):
    allocations = holding(EMPTY_SERVER, w=dedicated(2, explicit=where)).allocations
    allocations = refit(
        node_state_of(without(TUNED, cpus(lost)), "0,8").allocatable, allocations
    ).allocations
    assert (str(allocations["w"].cpus), is_short(allocations["w"])) == (meanwhile, bool(where.cpus))
    assert str(refit(EMPTY_SERVER.allocatable, allocations).allocations["w"].cpus) == afterwards


def test_work_stays_and_can_grow_when_its_card_loses_its_name():
    allocations = holding(EMPTY_SERVER, w=dedicated(2, explicit=explicit(near="eth1"))).allocations
    unnamed = replace(TUNED, devices=(card("0000:81:00.0", 1),))
    node_state = refit(node_state_of(unnamed, "0,8").allocatable, allocations)
    assert "no longer has a device called eth1" in placed(node_state).warning
    assert resize(node_state, "w", dedicated(4, explicit=explicit(near="eth1"))).cpus == cpus(
        "4-5,12-13"
    )


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({}, {"near", "fast"}),
        ({"isolated": cpus("")}, {"near"}),
        ({"devices": (card("0000:01:00.0", 0, "eth1"),)}, {"fast"}),
    ],
)
def test_after_a_reboot_only_a_place_that_is_still_right_is_kept(changes, kept):
    near, fast = (
        dedicated(2, explicit=explicit(near="eth1")),
        dedicated(2, explicit=explicit(isolated=True)),
    )
    allocations = holding(EMPTY_SERVER, near=near, fast=fast).allocations
    allocatable = node_state_of(replace(TUNED, **changes), "0,8").allocatable
    assert refit_after_reboot(allocatable, allocations).allocations == {
        name: allocations[name] for name in kept
    }
