from itertools import combinations

from hypothesis import given, strategies as st

from corelot.host.shrink_first import shrink_first
from corelot.model.cpuset import EMPTY, CpuSet

cpusets = st.integers(1, 63).map(CpuSet)
changes = st.dictionaries(st.sampled_from("abcde"), st.tuples(cpusets, cpusets))


def parsed(**lists):
    return {name: CpuSet.parse(text) for name, text in lists.items()}


@given(changes)
def test_no_cpu_is_shared_on_the_way_unless_both_owners_move_outright(changes):
    actual, wanted = ({name: pair[side] for name, pair in changes.items()} for side in (0, 1))
    moving = {name for name in actual if not actual[name] & wanted[name]}
    now = dict(actual)
    for name, cpus in [*shrink_first(actual, wanted).items(), *wanted.items()]:
        assert cpus
        now[name] = cpus
        for a, b in combinations(now, 2):
            shared_anyway = actual[a] & actual[b] | wanted[a] & wanted[b]
            assert now[a] & now[b] <= shared_anyway or {a, b} <= moving


@given(changes)
def test_exactly_the_owners_that_lose_a_cpu_are_written_and_only_once(changes):
    actual, wanted = ({name: pair[side] for name, pair in changes.items()} for side in (0, 1))
    writes = shrink_first(actual, wanted)
    assert writes.keys() == {name for name in actual if actual[name] - wanted[name]}
    assert all(cpus <= wanted[name] for name, cpus in writes.items())
    assert shrink_first(actual | writes, wanted) == {}


def test_an_owner_that_keeps_no_cpu_moves_after_the_others_have_shrunk():
    writes = shrink_first(parsed(db="0", web="1-2", job="3"), parsed(db="1", web="2", job="0,3"))
    assert list(writes.items()) == list(parsed(web="2", db="1").items())


def test_an_owner_that_wants_no_cpus_is_left_and_one_that_has_none_is_moved():
    actual = {"paused": CpuSet(1), "unlisted": CpuSet(1), "new": EMPTY}
    assert shrink_first(actual, {"paused": EMPTY, "new": CpuSet(2)}) == {"new": CpuSet(2)}
