"""The part of an auction that is the same for every strategy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Protocol

from corelot.allocate.node_state import Allocation, NodeState
from corelot.auction.node_fit import try_node
from corelot.auction.types import (
    Assignment,
    AuctionResult,
    NodeInfo,
    PendingInstance,
    Unschedulable,
)
from corelot.model.pod_constraints import PodIdentity, PodSelector
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.selectors import SelectorIndex
from corelot.model.settings import AuctionConfig

if TYPE_CHECKING:  # It loads NumPy.
    from corelot.auction.pod_filters import FilterResult, PodFilter


class Strategy(Protocol):
    """The nodes during one auction. They are known by their position among the nodes."""

    @property
    def node_states(self) -> list[NodeState]: ...

    def find(
        self, item: PendingInstance, pod_results: Sequence[FilterResult] = ()
    ) -> tuple[int, Allocation] | Refusal:
        """Return the best node for an item and what it would allocate, and change nothing."""

    def give(self, item: PendingInstance, node: int, allocation: Allocation) -> None: ...

    def take_back(self, item: PendingInstance, node: int) -> None: ...


class OneNode:
    """With nothing to choose between, there is no score, and no need to load NumPy."""

    def __init__(self, info: NodeInfo) -> None:
        self._node_info = info
        self.node_states = [info.node_state]

    def find(
        self, item: PendingInstance, pod_results: Sequence[FilterResult] = ()
    ) -> tuple[int, Allocation] | Refusal:
        node, workload = self._node_info, item.workload
        wanted = workload.constraints, workload.request, pod_refusal(pod_results, 0)
        answer = try_node(node.name, node.attributes, self.node_states[0], *wanted)
        return answer if isinstance(answer, Refusal) else (0, answer)

    def give(self, item: PendingInstance, node: int, allocation: Allocation) -> None:
        self.node_states[node] = self.node_states[node].with_allocation(item.name, allocation)

    def take_back(self, item: PendingInstance, node: int) -> None:
        self.node_states[node] = self.node_states[node].without(item.name)


def place_all(
    ordered: Iterable[list[PendingInstance]],
    strategy: Strategy,
    node_infos: Sequence[NodeInfo],
    config: AuctionConfig,
    pod_filter: PodFilter | None = None,
) -> AuctionResult:
    """Place the groups one at a time, each seeing those before it, and each whole or not at all."""
    names = [each.name for each in node_infos]
    starting = already_starting(node_infos, config)
    assignments: dict[str, Assignment] = {}
    refusals: dict[str, Refusal] = {}
    if pod_filter:
        strategy = _WithPodFilter(strategy, pod_filter)
        ordered = _with_second_tries(ordered, refusals)
    for group in ordered:
        if 0 < config.max_starting < starting + len(assignments) + len(group):
            refusal = _too_many_starting(
                starting + len(assignments), len(group), config.max_starting
            )
            refusals.update((item.name, refusal) for item in group)
            continue
        given: list[int] = []
        for item in group:
            found = strategy.find(item)
            if isinstance(found, Refusal):
                for member, node in zip(group, given, strict=False):
                    strategy.take_back(member, node)
                    del assignments[member.name]
                refusal = _gang_fails(len(given), len(group), found) if given else found
                refusals.update((member.name, refusal) for member in group)
                break
            node, allocation = found
            strategy.give(item, node, allocation)
            given.append(node)
            assignments[item.name] = Assignment(names[node], allocation)
    return AuctionResult(assignments, refusals, dict(zip(names, strategy.node_states, strict=True)))


def pod_filter_for(
    ordered: Iterable[list[PendingInstance]], node_infos: Sequence[NodeInfo]
) -> PodFilter | None:
    """Return None if nothing is preferred, and no pod's place depends on another's."""
    pods = {item.pod for item in chain.from_iterable(ordered) if item.pod}
    if not (
        any(each.attributes.soft_taints for each in node_infos) or _has_rules(pods, node_infos)
    ):
        return None
    from corelot.auction.pod_filters import PodFilter

    return PodFilter(node_infos)


def _has_rules(pods: Set[PodIdentity], node_infos: Sequence[NodeInfo]) -> bool:
    if not pods or any(pod.pod_constraints for pod in pods):
        return bool(pods)
    present = {pod.pod_constraints for each in node_infos for pod in each.pods}
    terms = {term for each in present for term in each.anti_affinity}
    terms |= {term for each in present if each.preferences for _, term in each.preferences.pods}
    return any(term.pod_selector.includes(pod) for term in terms for pod in pods)


def pod_refusal(pod_results: Iterable[FilterResult], node: int) -> Refusal | None:
    for result in pod_results:
        if not result.allowed[node]:
            return Refusal(result.reason, partial(result.explain, node))
    return None


class _WithPodFilter:
    """A strategy in which each pod sees the winners before it."""

    def __init__(self, strategy: Strategy, pod_filter: PodFilter) -> None:
        self._strategy, self._pod_filter = strategy, pod_filter
        self._refusals: dict[object, Refusal] = {}
        """Those since anything was last placed."""

    @property
    def node_states(self) -> list[NodeState]:
        return self._strategy.node_states

    def find(
        self, item: PendingInstance, pod_results: Sequence[FilterResult] = ()
    ) -> tuple[int, Allocation] | Refusal:
        kind = item.pod, item.workload.constraints, item.workload.request
        found = self._refusals.get(kind) or self._pod_filter.find(
            item, lambda more: self._strategy.find(item, [*pod_results, *more])
        )
        if isinstance(found, Refusal):
            self._refusals[kind] = found
        return found

    def give(self, item: PendingInstance, node: int, allocation: Allocation) -> None:
        self._strategy.give(item, node, allocation)
        self._pod_filter.count(item.pod, node, 1)
        self._refusals.clear()

    def take_back(self, item: PendingInstance, node: int) -> None:
        self._strategy.take_back(item, node)
        self._pod_filter.count(item.pod, node, -1)
        self._refusals.clear()


def _with_second_tries(
    ordered: Iterable[list[PendingInstance]], refusals: dict[str, Refusal]
) -> Iterator[list[PendingInstance]]:
    """A pod that wants company, or an even spread, is tried again once such a pod is placed."""
    groups, waiting = list(ordered), dict[PodIdentity, list[int]]()
    awaited: SelectorIndex[tuple[PodSelector, PodIdentity]] = SelectorIndex()
    turns: Sequence[int] = range(len(groups))
    while turns:
        woken: list[int] = []
        for turn in turns:
            for item in groups[turn]:
                refusals.pop(item.name, None)
            yield (group := groups[turn])
            if group[0].name not in refusals:
                for pod in {item.pod for item in group if item.pod} if waiting else ():
                    for selector, waiter in awaited.selecting(pod.label_map):
                        if waiting[waiter] and selector.includes(pod):
                            woken += waiting[waiter]
                            waiting[waiter] = []
            elif refused := group[0].pod:
                own = refused.pod_constraints
                terms = (*own.affinity, *(spread.term for spread in own.spreads))
                for selector in () if refused in waiting else (t.pod_selector for t in terms):
                    awaited.add(selector.selector or (), (selector, refused))
                waiting.setdefault(refused, []).append(turn)
        turns = sorted(woken)


def already_starting(node_infos: Sequence[NodeInfo], config: AuctionConfig) -> int:
    return config.starting_elsewhere + sum(each.starting for each in node_infos)


def _too_many_starting(starting: int, more: int, limit: int) -> Refusal:
    def explain() -> str:
        together = f", and its gang of {more} starts together" if more > 1 else ""
        return f"max_starting is {limit}, with {counted(starting, 'instance')} starting{together}"

    return Refusal(Reason.MAX_STARTING, explain)


def _gang_fails(fitted: int, size: int, cause: Refusal) -> Refusal:
    def explain() -> str:
        return f"only {fitted} of its gang of {size} fit; the next: {cause.message}"

    if isinstance(cause, Unschedulable):
        return Unschedulable(Reason.GANG, explain, cause.counts, cause.nearest)
    return Refusal(Reason.GANG, explain)
