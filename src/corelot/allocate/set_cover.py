"""Find a few NUMA nodes that together hold a request.

This is a covering problem in several dimensions. Trying every subset is what stalls the kubelet
on large machines, so small searches are exact and large ones are bounded. A bounded search can
miss a fit that exists; it never returns a set that does not fit.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, combinations
from math import comb
from operator import ge, sub

Vector = tuple[int, ...]
Rooms = Mapping[int, Vector]
Distance = Callable[[int, int], int]

_MOST_SUBSETS = 300  # Every width on 10 nodes, and every pair of 24.
_MOST_STEPS = 2000


def fewest(rooms: Rooms, need: Vector) -> int | None:
    """Return how many nodes it takes to cover the need, or None if all together do not."""
    if any(covers(room, need) for room in rooms.values()):
        return 1
    if not covers(total(rooms, rooms), need):
        return None
    # More nodes never hurt, so halving finds the width in a few searches.
    too_few, enough = 1, len(rooms)
    while enough - too_few > 1:
        width = (too_few + enough) // 2
        if _any_cover(rooms, need, width):
            enough = width
        else:
            too_few = width
    return enough


def closest(
    rooms: Rooms, need: Vector, width: int, distance: Distance, *, beside: Sequence[int] = ()
) -> tuple[int, ...]:
    """Return `width` nodes that cover the need and lie closest together; the fullest on a tie.

    `beside` are nodes that the workload has already. The result is empty when nothing fits.
    """
    some = _any_cover(rooms, need, width)
    if not some:
        return ()

    def cost(nodes: tuple[int, ...]) -> tuple[int, Vector, tuple[int, ...]]:
        pairs = combinations((*beside, *nodes), 2)
        return sum(distance(a, b) for a, b in pairs), total(rooms, nodes), nodes

    useful = _useful(rooms, need, width)
    candidates: Iterable[tuple[int, ...]]
    if comb(len(useful), width) <= _MOST_SUBSETS:
        candidates = combinations(useful, width)
    else:
        candidates = {some, *_neighbourhoods(useful, width, distance)}
    return min((nodes for nodes in candidates if covers(total(rooms, nodes), need)), key=cost)


def covers(room: Vector, need: Vector) -> bool:
    return all(map(ge, room, need))


def total(rooms: Rooms, nodes: Iterable[int]) -> Vector:
    return tuple(map(sum, zip(*(rooms[node] for node in nodes), strict=True)))


def _useful(rooms: Rooms, need: Vector, width: int) -> list[int]:
    """Leave out the nodes that fall short even beside the best of the others."""
    columns = zip(*rooms.values(), strict=True)
    best_others = (sum(sorted(column, reverse=True)[: width - 1]) for column in columns)
    least = tuple(map(sub, need, best_others))
    return sorted(node for node, room in rooms.items() if covers(room, least))


def _neighbourhoods(nodes: list[int], width: int, distance: Distance) -> Iterator[tuple[int, ...]]:
    for centre in nodes:
        nearest = sorted((distance(centre, node), abs(node - centre), node) for node in nodes)
        yield tuple(sorted(node for _, _, node in nearest[:width]))


def _any_cover(rooms: Rooms, need: Vector, width: int) -> tuple[int, ...]:
    """Search depth first, leaving a branch as soon as its best possible end falls short."""
    if width > len(rooms):
        return ()
    scored, goal = _with_score(rooms, need)
    order = sorted(scored, key=lambda node: (scored[node][-1], scored[node], -node), reverse=True)
    vectors = [scored[node] for node in order]
    ceilings = _ceilings(vectors, width)
    # Each entry: the next position to try, the positions chosen, and what is still missing.
    stack: list[tuple[int, tuple[int, ...], Vector]] = [(0, (), goal)]
    for _ in range(_MOST_STEPS):
        if not stack:
            break
        position, chosen, missing = stack.pop()
        left = width - len(chosen)
        if left > len(order) - position or not covers(ceilings[position][left], missing):
            continue
        if not left:
            return tuple(sorted(order[each] for each in chosen))
        # Passing over a node passes over its equals too: they would lead to the same sums.
        unlike = position + 1
        while unlike < len(order) and vectors[unlike] == vectors[position]:
            unlike += 1
        stack.append((unlike, chosen, missing))
        rest = tuple(map(sub, missing, vectors[position]))
        stack.append((position + 1, (*chosen, position), rest))
    return ()


def _with_score(rooms: Rooms, need: Vector) -> tuple[dict[int, Vector], Vector]:
    """Add a dimension that sums each node's part of every need.

    It orders the search, and it cuts it short when CPUs are free only where memory is not.
    """
    scale = 1 << 20
    scored = {}
    for node, room in rooms.items():
        capped = tuple(map(min, room, need))
        parts = (-(-has * scale // wants) for has, wants in zip(capped, need, strict=True) if wants)
        scored[node] = (*capped, sum(parts))
    return scored, (*need, scale * sum(map(bool, need)))


def _ceilings(vectors: list[Vector], width: int) -> list[list[Vector]]:
    """For each position and count, the most that so many later nodes give in each dimension."""
    ceilings = []
    columns = list(zip(*vectors, strict=True))
    for position in range(len(vectors) + 1):
        best = (sorted(column[position:], reverse=True)[:width] for column in columns)
        ceilings.append(list(zip(*(accumulate(each, initial=0) for each in best), strict=True)))
    return ceilings
