from dataclasses import replace

from corelot.allocate.hotplug import heal, refit, refit_after_reboot
from corelot.allocate.placement import place
from corelot.allocate.pools.layout import lay_out
from corelot.model.quantity import GIB, MIB
from tests.support.machines import cpus, dedicated, even, holding, node_state_of, request, without


def unplug(node_state, topology, offline):
    return refit(
        node_state_of(without(topology, cpus(offline))).allocatable, node_state.allocations
    )


def placed(node_state, name):
    found = place(node_state, lay_out(node_state, {}), node_state.allocations[name])
    return str(found.cpus), found.degraded


def test_only_the_lost_cpu_is_replaced_and_it_does_not_move_back():
    machine = even(2, 4, 1)
    node_state = unplug(holding(node_state_of(machine), db=dedicated(2)), machine, "1")
    assert placed(node_state, "db") == ("2-3", False)
    assert placed(unplug(node_state, machine, ""), "db") == ("2-3", False)


def test_a_replacement_is_on_a_free_core_and_not_that_of_cpu_0():
    machine = even(1, 4, 2)
    node_state = holding(node_state_of(machine), a=dedicated(1), b=dedicated(1))
    assert (placed(node_state, "a"), placed(node_state, "b")) == (("1", False), ("2", False))
    assert placed(unplug(node_state, machine, "2,6"), "b") == ("3", False)
    assert placed(unplug(node_state, machine, "2-3,6-7"), "b") == ("4", False)


def test_with_no_cpu_on_its_node_it_is_degraded_until_one_returns():
    machine = even(2, 2, 1)
    node_state = unplug(holding(node_state_of(machine), db=dedicated(2)), machine, "3")
    assert placed(node_state, "db") == ("2", True)
    assert placed(unplug(node_state, machine, ""), "db") == ("2-3", False)


def test_a_degraded_instance_heals_when_a_neighbour_leaves():
    machine = even(1, 2, 1)
    node_state = unplug(
        holding(node_state_of(machine), a=dedicated(1), b=dedicated(1)), machine, "1"
    )
    assert placed(node_state, "a") == ("", True)
    assert placed(heal(node_state.without("b")), "a") == ("0", False)


def test_a_replacement_never_takes_the_last_shared_cpu():
    machine = even(1, 2, 1)
    node_state = unplug(
        holding(node_state_of(machine), db=dedicated(1), web=request()), machine, "1"
    )
    assert placed(node_state, "db") == ("0", True)
    assert not node_state.allocations["db"].cpus


def test_a_sibling_that_returns_to_a_whole_core_goes_to_nobody_else():
    machine = even(1, 4, 2)
    node_state = unplug(
        holding(node_state_of(machine), db=dedicated(2, whole_cores=True)), machine, "5"
    )
    node_state = unplug(node_state, machine, "")
    assert (placed(node_state, "db"), node_state.unallocated) == (("1-2", False), cpus("0,3-4,7"))


def test_a_restart_keeps_eight_of_fourteen_cpus():
    node_state = holding(node_state_of(even(1, 7, 2)), db=dedicated(8, whole_cores=True))
    assert (
        refit(node_state.allocatable, node_state.allocations).allocations == node_state.allocations
    )


def test_memory_that_moved_over_a_reboot_costs_only_the_allocations_that_no_longer_fit():
    machine = even(2, 4, memory=8 * GIB)
    node_state = holding(
        node_state_of(machine),
        full=dedicated(2, numa="bind", memory=8 * GIB),
        half=dedicated(2, numa="bind", memory=4 * GIB),
        loose=dedicated(1, memory=GIB),
    )
    first, second = machine.numa
    moved = replace(first, memory=8 * GIB - 4 * MIB), replace(second, memory=8 * GIB + 4 * MIB)
    after = refit_after_reboot(
        node_state_of(replace(machine, numa=moved)).allocatable, node_state.allocations
    )
    assert after.allocations == node_state.without("full").allocations
