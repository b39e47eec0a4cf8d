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
    holding,
    ledger_of,
    request,
    site,
    without,
)

EMPTY_SERVER = ledger_of(TUNED, "0,8")


def placed(ledger, name="w"):
    return place(ledger, lay_out(ledger, {}), ledger.grants[name])


@pytest.mark.parametrize(
    ("wanted", "own", "nodes"),
    [
        (dedicated(2, site=site(near="eth1")), "4,12", "1"),
        (dedicated(2, site=site(near="0000:81:00.0", isolated=True)), "6,14", "1"),
        (dedicated(2, site=site(near="bond0")), "4,12", "0-1"),
        (dedicated(2, site=site(isolated=True)), "6,14", "0-1"),
        (dedicated(2, numa="bind", site=site(isolated=True)), "6,14", "1"),
        (dedicated(2, numa="bind", site=site(numa_nodes="0")), "1,9", "0"),
        (dedicated(1, numa="exclusive", site=site(numa_nodes="0")), "1-3,9-11", "0"),
        (dedicated(2, site=site(cpus="3-4")), "3-4", "0-1"),
        (dedicated(1, numa="bind", site=site(cpus="5")), "5", "1"),
        (dedicated(1, site=site(cpus="15", isolated=True)), "15", "0-1"),
        (request(cpu=1, site=site(near="eth1")), "4-5,12-13", "1"),
        (request("reclaimed", site=site(near="eth0")), "1-3,9-11", "0"),
    ],
)
def test_it_gets_just_what_it_names(wanted, own, nodes):
    found = placed(holding(EMPTY_SERVER, w=wanted))
    assert (str(found.cpus), str(found.nodes), found.warning) == (own, nodes, "")


@pytest.mark.parametrize(
    ("wanted", "reason", "words"),
    [
        (dedicated(1, site=site(near="eth11")), "device", "3 devices is called that; did you mean"),
        (dedicated(4, site=site(near="eth1")), "numa", "on NUMA node 1, near eth1; node 1 has 3"),
        (request(memory=9 * GIB, site=site(near="eth0")), "numa", "node 0 has 8Gi"),
        (request(numa="bind", site=site(numa_nodes="1-2")), "numa", "node 2; the machine has 0-1"),
        (dedicated(4, site=site(isolated=True)), "cpu", "4 CPUs (6-7,14-15), 1 dedicated"),
        (dedicated(1, site=site(isolated=True, near="eth0")), "numa", "1 free isolated CPU on"),
        (dedicated(2, site=site(cpus="3-4")), "cpu", "needs CPU 3-4; CPU 4 is db's"),
        (dedicated(1, site=site(cpus="6", isolated=True)), "cpu", "CPU 6 is fast's"),
        (dedicated(1, site=site(cpus="0")), "cpu", "CPU 0 is reserved"),
        (dedicated(1, site=site(cpus="16")), "cpu", "not among the machine's usable ones, 0-15"),
        (dedicated(1, site=site(cpus="7")), "cpu", "add `isolated: true`"),
        (dedicated(1, site=site(cpus="5", isolated=True)), "cpu", "kernel isolates 6-7,14-15"),
        (dedicated(1, whole_cores=True, site=site(cpus="5")), "cpu", "would take CPU 13 too"),
        (dedicated(1, site=site(cpus="3", near="eth1")), "numa", "near eth1; CPU 3 is not on it"),
        (dedicated(3, site=site(cpus="5,12-13")), "cpu", "node 1 needs 1 CPU, and would have 0"),
    ],
)
def test_a_refusal_has_the_numbers(wanted, reason, words):
    ledger = holding(
        EMPTY_SERVER,
        db=dedicated(1, site=site(cpus="4")),
        fast=dedicated(1, site=site(isolated=True)),
    )
    if wanted.named_cpus:
        ledger = holding(ledger, web=request(site=site(near="eth1")))
    refusal = admit(ledger, wanted)
    assert refusal.reason == reason
    assert words in refusal.message


def test_isolated_work_takes_nothing_from_the_pools_but_its_siblings_from_reclaim():
    ledger = ledger_of(replace(even(1, 2), isolated=cpus("3")))
    ledger = holding(ledger, web=request(cpu=3), w=dedicated(1, site=site(isolated=True)))
    assert lay_out(ledger, {}) == {
        "reserve": cpus(""),
        "share": cpus("0-2"),
        "reclaim": cpus("0,2"),
    }


def test_a_node_that_is_had_whole_has_no_isolated_work():
    whole, fast = dedicated(1, numa="exclusive", site=site(numa_nodes="1")), site(isolated=True)
    assert admit(holding(EMPTY_SERVER, db=whole), dedicated(1, site=fast)).reason == "cpu"
    assert "in use" in admit(holding(EMPTY_SERVER, w=dedicated(1, site=fast)), whole).message


@pytest.mark.parametrize(
    ("machine", "cause"), [(TUNED, "does not report one"), (even(), "lists no devices")]
)
def test_an_unknown_node_gives_a_warning_and_binds_nothing(machine, cause):
    found = placed(holding(ledger_of(machine), w=dedicated(9, site=site(near="eth2"))))
    assert (found.nodes, found.policy) == (cpus("0-1"), None)
    assert cause in found.warning


def test_preferred_memory_may_use_every_node_and_counts_against_its_own():
    wanted = request(memory=6 * GIB, site=site(near="eth1"), memory_policy=MemoryPolicy.PREFERRED)
    ledger = holding(EMPTY_SERVER, w=wanted)
    assert (placed(ledger).nodes, placed(ledger).policy_nodes) == (cpus("0-1"), cpus("1"))
    assert admit(ledger, wanted).reason == "numa"


@pytest.mark.parametrize(
    ("where", "lost", "meanwhile", "afterwards"),
    [(site(isolated=True), "6", "7,14", "7,14"), (site(cpus="4-5"), "4", "5", "4-5")],
)
def test_a_cpu_that_goes_offline_is_replaced_in_kind(where, lost, meanwhile, afterwards):
    grants = holding(EMPTY_SERVER, w=dedicated(2, site=where)).grants
    grants = refit(ledger_of(without(TUNED, cpus(lost)), "0,8").capacity, grants).grants
    assert (str(grants["w"].cpus), is_short(grants["w"])) == (meanwhile, bool(where.cpus))
    assert str(refit(EMPTY_SERVER.capacity, grants).grants["w"].cpus) == afterwards


def test_work_stays_and_can_grow_when_its_card_loses_its_name():
    grants = holding(EMPTY_SERVER, w=dedicated(2, site=site(near="eth1"))).grants
    unnamed = replace(TUNED, devices=(card("0000:81:00.0", 1),))
    ledger = refit(ledger_of(unnamed, "0,8").capacity, grants)
    assert "no longer has a device called eth1" in placed(ledger).warning
    assert resize(ledger, "w", dedicated(4, site=site(near="eth1"))).cpus == cpus("4-5,12-13")


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({}, {"near", "fast"}),
        ({"isolated": cpus("")}, {"near"}),
        ({"devices": (card("0000:01:00.0", 0, "eth1"),)}, {"fast"}),
    ],
)
def test_after_a_reboot_only_a_place_that_is_still_right_is_kept(changes, kept):
    near, fast = dedicated(2, site=site(near="eth1")), dedicated(2, site=site(isolated=True))
    grants = holding(EMPTY_SERVER, near=near, fast=fast).grants
    capacity = ledger_of(replace(TUNED, **changes), "0,8").capacity
    assert refit_after_reboot(capacity, grants).grants == {name: grants[name] for name in kept}
