"""Which nodes a workload may go to, for all nodes at once. It mirrors `constraints.mismatch`."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from corelot.auction.filters import label
from corelot.auction.types import NodeInfo
from corelot.model.node_constraints import NodeConstraints, NodeTerms, Operator, Requirement, Taint
from corelot.model.refusal import Reason
from corelot.model.tsc import whole_khz

Mask = NDArray[np.bool_]
T = TypeVar("T", bound=Hashable)

_CACHED_CONSTRAINTS = 1024


class Column(Generic[T]):
    """One trait of every node. A test runs once for each distinct value."""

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
    def __init__(self, node_infos: Sequence[NodeInfo]) -> None:
        self._node_infos = node_infos
        self._systems = Column(node_info.attributes.os for node_info in node_infos)
        self._taints = Column(node_info.attributes.taints for node_info in node_infos)
        self.column = cache(self._read_label)
        self.steps = lru_cache(_CACHED_CONSTRAINTS)(self._steps)

    def allowed(self, constraints: NodeConstraints) -> Mask:
        return self.steps(constraints)[-1][1]

    def selected(self, constraints: NodeConstraints) -> Mask:
        return dict(self.steps(constraints))[Reason.SELECTOR]

    def tolerated(self, constraints: NodeConstraints) -> Mask:
        def tolerates(taints: tuple[Taint, ...]) -> bool:
            return all(
                any(each.covers(taint) for each in constraints.tolerations) for taint in taints
            )

        return self._taints.where(tolerates)

    def _steps(self, constraints: NodeConstraints) -> list[tuple[Reason, Mask]]:
        """Return the nodes that are still in after each check."""
        system = self._systems.where(lambda found: constraints.os in (None, found))
        selected = system.copy()
        for key, value in constraints.selector:
            selected &= self.column(key).among([value])
        if constraints.terms is not None:
            selected &= self._meeting(constraints.terms)
        allowed = selected & self.tolerated(constraints)
        steps = [(Reason.OS, system), (Reason.SELECTOR, selected), (Reason.TAINTS, allowed)]
        if constraints.agent:
            allowed = allowed & np.array(
                [node_info.attributes.agent for node_info in self._node_infos]
            )
            steps.append((Reason.AGENT, allowed))
        for terms in constraints.volumes:
            allowed = allowed & self._meeting(terms)
            steps.append((Reason.VOLUMES, allowed))
        if constraints.invtsc or constraints.tsc_hz:
            steps.append((Reason.TSC, allowed & self._giving(constraints.tsc_hz)))
        return steps

    def _meeting(self, terms: NodeTerms) -> Mask:
        met = np.zeros(len(self._node_infos), dtype=np.bool_)
        for term in filter(None, terms):
            met |= np.all([*map(self._holds, term)], axis=0)
        return met

    def _giving(self, rate: int | None) -> Mask:
        starts, stops = self._spans
        found: Mask = (starts <= whole_khz(rate)) & (rate < stops) if rate else starts < stops
        return found

    @cached_property
    def _spans(self) -> NDArray[np.int64]:
        spans = (b.attributes.tsc.span if b.attributes.tsc else range(0) for b in self._node_infos)
        return np.array([(span.start, span.stop) for span in spans], dtype=np.int64).T.copy()

    def _holds(self, requirement: Requirement) -> Mask:
        column = self.column(requirement.key)
        # Host names have as many values as there are nodes.
        if requirement.operator is Operator.IN:
            return column.among(requirement.values)
        return column.where(requirement.holds_for)

    def _read_label(self, key: str | None) -> Column[str | None]:
        return Column(
            b.name if key is None else label(b.name, b.attributes, key) for b in self._node_infos
        )
