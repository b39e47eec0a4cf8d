import pytest
from hypothesis import given, strategies as st

from corelot.allocate.fence.mask_plan import OriginalMasks, plan_masks
from corelot.formats.text.struct_codec import decode, encode
from corelot.model.cpuset import EMPTY, CpuSet
from tests.support.machines import cpus

ALL = cpus("0-3")
masks = st.integers(1, ALL.mask).map(CpuSet)


def sweep(record, actual, avoid, done=lambda key: True, offline=EMPTY, **options):
    """As Linux 6.1 does, this drops offline CPUs from the masks that are written."""
    record, moves = plan_masks(
        record,
        actual,
        avoid=avoid,
        housekeeping=lambda _: ALL - avoid,
        offline=offline,
        **options,
    )
    actual.update({key: move.cpus - offline for key, move in moves.items() if done(key)})
    return decode(encode(record), OriginalMasks)


def test_each_loses_only_the_avoided_cpus_unless_it_has_no_others():
    actual = {"init": ALL, "wide": cpus("1-2"), "pinned": cpus("2"), "apart": cpus("0")}
    sweep(OriginalMasks(), actual, cpus("2-3"))
    assert actual == {
        "init": cpus("0-1"),
        "wide": cpus("1"),
        "pinned": cpus("0-1"),
        "apart": cpus("0"),
    }


def test_a_child_gets_back_what_its_parent_had():
    actual = {"init": ALL, "shell": ALL, "chose": cpus("0-1")}
    record = sweep(OriginalMasks(), actual, cpus("2-3"))
    actual["child"] = actual["shell"]
    sweep(sweep(record, actual, cpus("3")), actual, EMPTY)
    assert actual == {"init": ALL, "shell": ALL, "chose": cpus("0-1"), "child": ALL}


def test_the_child_of_a_pinned_process_stays_pinned_though_all_had_its_mask_meanwhile():
    parents = {"shell": "init", "pinned": "init", "child": "pinned", "grandchild": "child"}
    actual = {"init": ALL, "shell": ALL, "pinned": cpus("0-1")}
    record = sweep(OriginalMasks(), actual, cpus("2-3"), parents=parents)
    actual["grandchild"] = actual["child"] = actual["pinned"]
    sweep(record, actual, EMPTY, parents=parents)
    assert {key for key, mask in actual.items() if mask == ALL} == {"init", "shell"}


def test_a_new_pin_is_not_mistaken_for_the_mask_that_another_process_was_given():
    actual = {"init": ALL, "shell": ALL, "wide": cpus("1-2")}
    record = sweep(OriginalMasks(), actual, cpus("2-3"))
    actual["taskset"] = actual["wide"]
    sweep(record, actual, EMPTY, parents={"taskset": "shell"})
    assert (actual["wide"], actual["taskset"]) == (cpus("1-2"), cpus("1"))


def test_a_later_choice_of_its_own_is_not_undone():
    actual = {"init": ALL, "server": ALL}
    record = sweep(OriginalMasks(), actual, cpus("3"))
    actual["server"] = cpus("1")
    sweep(record, actual, EMPTY)
    assert actual == {"init": ALL, "server": cpus("1")}


@pytest.mark.parametrize("offline_in", ["a", "b", "c", "ab", "bc", "abc"])
def test_a_cpu_that_is_offline_for_a_while_returns_to_every_mask(offline_in):
    first = {"init": ALL, "shell": ALL, "narrower": cpus("1-3"), "same": cpus("0-2")}
    actual, record = dict(first), OriginalMasks()
    for step, avoid in zip("abcd", (cpus("3"), cpus("2-3"), EMPTY, EMPTY), strict=True):
        for _ in range(3):
            record = sweep(record, actual, avoid, offline=cpus("1" * (step in offline_in)))
    assert actual == first


def test_a_mask_from_which_the_kernel_took_an_offline_cpu_is_still_known():
    actual, offline = {"init": ALL, "narrower": cpus("1-3")}, cpus("1")
    record = sweep(OriginalMasks(), actual, cpus("3"))
    actual = {key: mask - offline for key, mask in actual.items()}
    sweep(sweep(record, actual, cpus("3"), offline=offline), actual, EMPTY)
    assert actual == {"init": ALL, "narrower": cpus("1-3")}


@given(st.dictionaries(st.sampled_from("abcdef"), masks), masks, st.sets(st.sampled_from("abcdef")))
def test_all_return_home_though_the_kernel_reset_them_and_the_agent_died(first, reset, victims):
    actual = dict(first)
    record = sweep(OriginalMasks(), actual, cpus("3"), resets=[reset])
    actual |= dict.fromkeys(victims & actual.keys(), reset)
    sweep(record, actual, EMPTY)
    assert actual == first


@given(
    st.dictionaries(st.sampled_from("abcdef"), masks),
    st.lists(st.tuples(masks, st.sets(st.sampled_from("abcdef")))),
    st.sampled_from([{}, dict.fromkeys("bcdef", "a"), dict(zip("bcdef", "abcde", strict=True))]),
)
def test_all_return_home_whatever_was_avoided_and_wherever_a_sweep_broke_off(first, steps, parents):
    actual, record = dict(first), OriginalMasks()
    for avoid, missed in steps:
        record = sweep(record, actual, avoid, lambda key: key not in missed, parents=parents)  # noqa: B023
        moved = (mask for key, mask in actual.items() if key not in missed)
        assert avoid == ALL or all(mask.isdisjoint(avoid) for mask in moved)
    sweep(record, actual, EMPTY, parents=parents)
    assert actual == first
