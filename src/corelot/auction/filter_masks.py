"""Run the node filters on all nodes at once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, lru_cache, reduce
from operator import and_
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from corelot.auction.node_filters import FILTERS, PerNode, SingleNode
from corelot.auction.types import NodeInfo
from corelot.model.node import NodeAttributes
from corelot.model.node_constraints import NodeConstraints, Operator, Requirement
from corelot.model.refusal import Reason

Mask = NDArray[np.bool_]
T = TypeVar("T", bound=Hashable)

_CACHED_CONSTRAINTS = 1024


class Column(Generic[T]):
    """One attribute of every node. A test runs once for each distinct value."""

    def __init__(self, values: Iterable[T]) -> None:
        self.distinct: dict[T, int] = {}
        codes = [self.distinct.setdefault(value, len(self.distinct)) for value in values]
        self.codes = np.array(codes, dtype=np.intp)

    def where(self, test: Callable[[T], bool]) -> Mask:
        return np.array([test(value) for value in self.distinct], dtype=np.bool_)[self.codes]

    def among(self, values: Iterable[T]) -> Mask:
        wanted = np.zeros(len(self.distinct), dtype=np.bool_)
        wanted[[self.distinct[value] for value in values if value in self.distinct]] = True
        return wanted[self.codes]


class FilterMasks:
    """A cluster as `Nodes`, and the filters' results for recent constraints."""

    def __init__(self, node_infos: Sequence[NodeInfo]) -> None:
        self._nodes = [SingleNode(each.name, each.attributes) for each in node_infos]
        self.column = cache(lambda key: Column(node.label(key) for node in self._nodes))
        self._attribute = cache(
            lambda name: Column(getattr(n.attributes, name) for n in self._nodes)
        )
        self._numbers = cache(lambda read: np.array([read(n.attributes) for n in self._nodes]))
        self.steps = lru_cache(_CACHED_CONSTRAINTS)(self._steps)

    def allowed(self, constraints: NodeConstraints) -> Mask:
        return self.steps(constraints)[-1][1]

    def passing(self, constraints: NodeConstraints, *reasons: Reason) -> PerNode:
        """Return the nodes that pass the filters of these reasons, whatever the others say."""
        return reduce(and_, (f.passes(self, constraints) for f in FILTERS if f.reason in reasons))

    def where(self, attribute: str, test: Callable[[Any], bool]) -> Mask:
        return self._attribute(attribute).where(test)

    def having(self, requirement: Requirement) -> Mask:
        column = self.column(requirement.key)
        # Host names have as many values as there are nodes.
        if requirement.operator is Operator.IN:
            return column.among(requirement.values)
        return column.where(requirement.holds_for)

    def number(self, read: Callable[[NodeAttributes], int]) -> NDArray[np.int64]:
        return self._numbers(read)

    def _steps(self, constraints: NodeConstraints) -> list[tuple[Reason, Mask]]:
        """Return the nodes that are still in after each filter."""
        steps, allowed = [], np.ones(len(self._nodes), dtype=np.bool_)
        for each in FILTERS:
            if (passes := each.passes(self, constraints)) is not True:
                allowed = allowed & passes
            steps.append((each.reason, allowed))
        return steps
