"""Make several attempts at a batch, each through real admission, and keep the best."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby

from msgspec.structs import replace

from corelot.auction.order import Groups
from corelot.auction.pack.best_fit import BestFit
from corelot.auction.pack.item_classes import divide
from corelot.auction.pack.local_search import swap_replicas
from corelot.auction.pack.planner import Planner
from corelot.auction.pack.rebalance import rebalance_zones
from corelot.auction.pack.vectors import ResourceVectors
from corelot.auction.spread.strategy import spread
from corelot.auction.strategy import already_starting, place_all, pod_filter_for
from corelot.auction.types import AuctionResult, NodeInfo, PendingInstance
from corelot.model.pod_constraints import PodIdentity
from corelot.model.settings import AuctionConfig
from corelot.model.workload import Qos

_SMALLEST_STAGE = 1 / 16  # Of the batch. Planning a stage costs a pass over all nodes.
# A plan for so many instances takes seconds, which the last half percent is not worth.
_HUGE, _HUGE_TOLERANCE = 20_000, 0.005


def pack(ordered: Groups, node_infos: Sequence[NodeInfo], config: AuctionConfig) -> AuctionResult:
    """Place node-bound instances, then pack the rest as if a node with only those were empty."""
    node_bound = [group for group in ordered if group[0].node_bound]
    if not node_bound and not any(each.node_bound for each in node_infos):
        return _pack(ordered, node_infos, config)
    first = spread(node_bound, node_infos, config)
    pods = {item.name: item.pod for item in chain(*node_bound) if item.pod}
    bare = [_without_node_bound(each, first, pods) for each in node_infos]
    rest = _pack([group for group in ordered if not group[0].node_bound], bare, config)
    states = {
        node: replace(each, allocations={**first.node_states[node].allocations, **each.allocations})
        for node, each in rest.node_states.items()
    }
    return AuctionResult(
        first.assignments | rest.assignments, first.refusals | rest.refusals, states
    )


def _without_node_bound(
    info: NodeInfo, placed: AuctionResult, pods: Mapping[str, PodIdentity]
) -> NodeInfo:
    """Hide them from the list of allocations. What they take stays counted."""
    state, before = placed.node_states[info.name], info.node_state.allocations
    others = {name: each for name, each in before.items() if name not in info.node_bound}
    starting = info.starting + len(state.allocations) - len(before)
    return replace(
        info,
        node_state=replace(state, allocations=others),
        starting=starting,
        pods=[*info.pods, *(pods[name] for name in state.allocations if name in pods)],
    )


def _pack(ordered: Groups, node_infos: Sequence[NodeInfo], config: AuctionConfig) -> AuctionResult:
    if not ordered:
        return AuctionResult({}, {}, {each.name: each.node_state for each in node_infos})
    items = {item.name: item for item in chain(*ordered)}
    requests = (item.workload.request for item in items.values())
    scale = ResourceVectors(requests, [each.node_state for each in node_infos])
    batch = _Batch(ordered, node_infos, config, scale)
    if pod_filter := pod_filter_for(ordered, node_infos):  # Plans and trades know nothing of that.
        return place_all(
            batch.largest_first, BestFit(node_infos, scale), node_infos, config, pod_filter
        )
    packed = batch.best_attempt()
    return swap_replicas(rebalance_zones(packed, items, node_infos), items, node_infos, scale)


class _Batch:
    def __init__(
        self,
        ordered: Groups,
        node_infos: Sequence[NodeInfo],
        config: AuctionConfig,
        scale: ResourceVectors,
    ) -> None:
        self._ordered, self._node_infos = ordered, node_infos
        self._config, self._scale = config, scale
        self._tiers = [list(tier) for _, tier in groupby(ordered, key=_tier)]

    def best_attempt(self) -> AuctionResult:
        # Any attempt shows who fits nowhere, so begin with the one that is likely to be needed.
        hopeless = self._hopeless(self._decreasing if self._fewest_nodes(set()) else self._fair)
        attempts: list[AuctionResult] = []
        if fewest := self._fewest_nodes(hopeless):
            attempts = [first := self._decreasing]
            if hopeless.issuperset(first.refusals) and _is_close_enough(first, fewest):
                return first
            attempts += self._planned(hopeless, hopeless)
        if not any(hopeless.issuperset(attempt.refusals) for attempt in attempts):
            # Someone must go without, and the order of service says who.
            attempts += [self._fair, *self._planned(set(self._fair.refusals), hopeless)]
        return min(attempts, key=self._cost)

    @property
    def largest_first(self) -> Groups:
        return [group for tier in self._tiers for group in self._largest_first(tier)]

    @cached_property
    def _decreasing(self) -> AuctionResult:
        return self._best_fit(self.largest_first)

    @cached_property
    def _fair(self) -> AuctionResult:
        return self._best_fit(self._ordered)

    def _best_fit(self, ordered: Groups) -> AuctionResult:
        return place_all(
            ordered, BestFit(self._node_infos, self._scale), self._node_infos, self._config
        )

    def _planned(self, left_out: set[str], hopeless: set[str]) -> list[AuctionResult]:
        """Plan all but those left out, who get what remains. Return nothing if the plan fails."""
        strategy = BestFit(self._node_infos, self._scale)

        def groups() -> Iterator[list[PendingInstance]]:
            for stage in _stages(self._tiers, left_out - hopeless):
                wanted = self._largest_first(
                    [group for group in stage if group[0].name not in left_out]
                )
                if len(wanted) >= _SMALLEST_STAGE * len(self._ordered):
                    yield from ([item] for item in _as_planned(list(chain(*wanted)), strategy))
                else:
                    yield from wanted
                yield from (group for group in stage if group[0].name in left_out)

        result = place_all(groups(), strategy, self._node_infos, self._config)
        # The plan disregards gangs and priorities, which is sound only if none of it is refused.
        return [result] if left_out.issuperset(result.refusals) else []

    def _largest_first(self, groups: Groups) -> Groups:
        if not groups:
            return []
        bulks = self._scale.bulk([self._scale.size(group[0].workload.request) for group in groups])
        by_bulk = [groups[position] for position in (-bulks).argsort(kind="stable")]
        return sorted(by_bulk, key=_freedom)

    def _hopeless(self, result: AuctionResult) -> set[str]:
        """Return those of the refused that no node would take even if they came first."""
        if not result.refusals:
            return set()
        untouched = BestFit(self._node_infos, self._scale)
        return {
            item.name
            for group in self._ordered
            if group[0].name in result.refusals
            and not untouched.search(group[0].workload.constraints, group[0].workload.request)
            for item in group
        }

    def _fewest_nodes(self, left_out: set[str]) -> int | None:
        """Return a lower bound for placing all the others, or None if they plainly cannot be."""
        wanted = [item for item in chain(*self._ordered) if item.name not in left_out]
        starting = already_starting(self._node_infos, self._config) + len(wanted)
        if not wanted or 0 < self._config.max_starting < starting:
            return None
        fewest = self._scale.fewest_nodes(item.workload.request for item in wanted)
        return fewest if fewest <= len(self._node_infos) else None

    def _cost(self, result: AuctionResult) -> tuple[list[bool], int, int]:
        """Who is refused counts first, in the order of service; then machines; then NUMA nodes."""
        in_use = [each for each in result.node_states.values() if each.allocations]
        broken = sum(
            bool(each.numa_free[node].bound) or not cell.cpus <= each.unallocated
            for each in in_use
            for node, cell in each.allocatable.numa.items()
        )
        return [group[0].name in result.refusals for group in self._ordered], len(in_use), broken


def _is_close_enough(result: AuctionResult, fewest: int) -> bool:
    tolerance = _HUGE_TOLERANCE if len(result.assignments) > _HUGE else 0
    in_use = sum(bool(each.allocations) for each in result.node_states.values())
    return in_use <= fewest * (1 + tolerance)


def _as_planned(items: Sequence[PendingInstance], strategy: BestFit) -> Iterator[PendingInstance]:
    """Yield the items to place. Each is placed before the next is asked for."""
    irregular, regular = divide(items, strategy)
    yield from irregular
    if not regular:
        return
    planner, misfits = Planner(regular, strategy), []
    for item, node in planner.placements():
        if strategy.reserve(item, node):
            yield item
        else:
            misfits.append(item)  # It waits, lest it take the place planned for another.
    yield from misfits + planner.left_over


def _stages(tiers: Sequence[Groups], contending: set[str]) -> Iterator[Groups]:
    """Join tiers to be planned together, but never past one in which someone may go without."""
    stage: Groups = []
    for tier in tiers:
        if stage and _is_reclaimed(tier[0]) != _is_reclaimed(stage[0]):
            yield stage
            stage = []
        stage += tier
        if any(group[0].name in contending for group in tier):
            yield stage
            stage = []
    yield stage


def _freedom(group: list[PendingInstance]) -> int:
    """Explicit placement goes before whatever might take that, and named CPUs before all."""
    explicit = group[0].workload.request.explicit
    return 2 if explicit is None else 0 if explicit.cpus else 1


def _tier(group: list[PendingInstance]) -> tuple[int, bool]:
    return group[0].workload.priority, _is_reclaimed(group)


def _is_reclaimed(group: list[PendingInstance]) -> bool:
    return group[0].workload.request.qos is Qos.RECLAIMED
