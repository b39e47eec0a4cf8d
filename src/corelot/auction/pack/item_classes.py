"""Sort instances into shapes, within which a plan need not tell them apart."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from corelot.auction.filter_masks import Mask
from corelot.auction.pack.best_fit import BestFit
from corelot.auction.pack.column_generation import MOST_SHAPES
from corelot.auction.pack.patterns import Shapes
from corelot.auction.pack.vectors import CPU, ResourceVectors
from corelot.auction.prefilter import Floats
from corelot.auction.types import PendingInstance
from corelot.model.node_constraints import NodeConstraints
from corelot.model.quantity import MILLI
from corelot.model.workload import NumaPolicy, Qos, Request

_STEPS = (1e-12, 0.001, 0.002, 0.005, 0.01, 0.02, 0.04)  # Coarser ones waste what a plan wins.


def near_equals(
    vectors: Floats | Sequence[Floats], tags: Sequence[Hashable], most: int
) -> list[list[int]] | None:
    """Return the positions in each group, by the finest step that leaves at most `most` groups.

    Vectors with different tags stay apart. None means that they are too diverse.
    """
    for step in _STEPS:
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for position, tag in enumerate(tags):
            groups[tag, np.floor(np.log1p(vectors[position]) / step).tobytes()].append(position)
            if len(groups) > most:
                break
        else:
            return list(groups.values())
    return None


_MOST_CONSTRAINTS = 256
_LARGE_FIRST = 1.2  # Prices grow faster than bulk, so small pieces are saved for the gaps.


class ItemClasses(NamedTuple):
    """Shapes, dearest first."""

    shapes: Shapes
    items: list[list[PendingInstance]]
    allowed: Mask
    """For each of the distinct constraints, the nodes that meet them."""


def divide(
    items: Sequence[PendingInstance], strategy: BestFit
) -> tuple[list[PendingInstance], list[PendingInstance]]:
    """Return the items that patterns cannot describe, and the others.

    The first take whole or several NUMA nodes, have rare constraints among very many, name a power
    profile or a place that a node with room may yet lack, or need a shared CPU beside their own.
    """
    constraints = Counter(item.workload.constraints for item in items)
    common = {each for each, _ in constraints.most_common(_MOST_CONSTRAINTS)}
    scale, states = strategy.scale, strategy.node_states
    cells = [room for each in states for room in scale.cell_rooms(each)]
    largest = [max(rooms) for rooms in zip(*cells, strict=True)] or [-1] * len(scale.cell_axes)

    def is_regular(request: Request) -> bool:
        if request.power or request.also_shares or request.explicit:
            return False
        if request.numa in (NumaPolicy.ANY, NumaPolicy.EXCLUSIVE):
            return request.numa is NumaPolicy.ANY
        size = scale.size(request)
        return all(size[axis] <= most for axis, most in zip(scale.cell_axes, largest, strict=True))

    parts: tuple[list[PendingInstance], list[PendingInstance]] = [], []
    for item in items:
        is_common = item.workload.constraints in common
        parts[is_common and is_regular(item.workload.request)].append(item)
    return parts


def classify(items: Sequence[PendingInstance], strategy: BestFit) -> ItemClasses:
    equals: defaultdict[tuple[NodeConstraints, Request], list[PendingInstance]] = defaultdict(list)
    for item in items:
        equals[item.workload.constraints, item.workload.request].append(item)
    constraints = {each: n for n, each in enumerate(dict.fromkeys(each for each, _ in equals))}
    allowed = np.array([strategy.snapshot.masks.allowed(each) for each in constraints])
    threads = max(each.topology.threads_per_core for each in strategy.node_states)
    sizes = np.array([_size(request, strategy.scale, threads) for _, request in equals], np.float64)
    kinds = np.array([constraints[each] for each, _ in equals])
    # Work that few nodes welcome must win those nodes from work that can go anywhere.
    choosiness = len(strategy.node_states) / np.maximum(allowed.sum(axis=1), 1)
    shapes = Shapes(
        sizes=sizes,
        bound=np.array([request.numa is not NumaPolicy.ANY for _, request in equals]),
        constraints=kinds,
        prices=strategy.scale.bulk(sizes) ** _LARGE_FIRST * choosiness[kinds],
    )
    # Equal prices go by size, so that the order of submission does not matter.
    order = np.lexsort((shapes.bound, *sizes.T, -shapes.prices))
    queues = list(equals.values())
    return _coarsened(ItemClasses(shapes.only(order), [queues[shape] for shape in order], allowed))


def _coarsened(exact: ItemClasses) -> ItemClasses:
    """Merge shapes that are nearly equal, if that leaves few enough to plan all at once."""
    shapes = exact.shapes
    tags = list(zip(shapes.bound.tolist(), shapes.constraints.tolist(), strict=True))
    if (groups := near_equals(shapes.sizes, tags, MOST_SHAPES)) is None:
        return exact
    dearest = shapes.only(np.array([group[0] for group in groups]))
    largest = np.array([shapes.sizes[group].max(axis=0) for group in groups])
    items = [[item for shape in group for item in exact.items[shape]] for group in groups]
    return ItemClasses(dearest._replace(sizes=largest), items, exact.allowed)


def _size(request: Request, scale: ResourceVectors, threads: int) -> list[int]:
    size = scale.size(request)
    if request.whole_cores:
        size[CPU] += -size[CPU] % (threads * MILLI)
    elif request.qos is Qos.SHARED:
        size[CPU] = size[CPU] or 1  # Even a request for none keeps a CPU from dedicated work.
    return size
