import random
from itertools import combinations

from hypothesis import given, strategies as st

from corelot.allocate.set_cover import closest, covers, fewest, total

vectors = st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 3))


def distance(a, b):
    return (a ^ b).bit_count()


@given(st.lists(vectors, min_size=1, max_size=9), vectors, st.integers(1, 3))
def test_small_searches_agree_with_trying_every_subset(listed, unit, times):
    rooms, need = dict(enumerate(listed)), tuple(times * part for part in unit)
    fitting = [
        nodes
        for width in range(1, len(rooms) + 1)
        for nodes in combinations(rooms, width)
        if covers(total(rooms, nodes), need)
    ]
    width = fewest(rooms, need)
    assert width == min(map(len, fitting), default=None)
    if width:
        found = closest(rooms, need, width, distance)
        spans = {
            n: sum(distance(*p) for p in combinations(n, 2)) for n in fitting if len(n) == width
        }
        assert spans[found] == min(spans.values())


def test_a_fit_among_64_nodes_that_needs_two_kinds_of_node_is_found():
    rooms = {node: (8, 0) if node < 32 else (0, 8) for node in range(64)}
    assert fewest(rooms, (80, 80)) == 20
    assert total(rooms, closest(rooms, (80, 80), 20, distance)) == (80, 80)
    assert closest(rooms, (80, 80), 19, distance) == ()


def test_large_searches_return_only_sets_that_fit():
    chance = random.Random(1)
    for _ in range(20):
        rooms = {node: (chance.randint(0, 16), chance.randint(0, 64)) for node in range(64)}
        need = (chance.randint(20, 300), chance.randint(80, 1200))
        width = fewest(rooms, need)
        nodes = closest(rooms, need, width, distance)
        assert len(nodes) == width
        assert covers(total(rooms, nodes), need)
