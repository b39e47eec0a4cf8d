"""Set the replicas of a finished packing apart, by zone and then by node, at no cost in nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np

from corelot.allocate.node_state import NodeState
from corelot.auction.filter_masks import Mask
from corelot.auction.node_fit import fit
from corelot.auction.pack.rebalance import ReplicaCounts, is_replica
from corelot.auction.pack.vectors import ResourceVectors
from corelot.auction.prefilter import Floats
from corelot.auction.snapshot import ClusterSnapshot
from corelot.auction.types import Assignment, AuctionResult, NodeInfo, PendingInstance
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import Qos

_EFFORT = 60_000  # In admissions, or steps that cost about as much.
_NODES_A_STEP, _ITEMS_A_STEP = 512, 8
_NODES_TRIED, _SWAPS_TRIED = 6, 2

Swap = dict[int, list[PendingInstance]]
"""What some nodes would hold afterwards, in the order of admission."""


def swap_replicas(
    result: AuctionResult,
    items: Mapping[str, PendingInstance],
    node_infos: Sequence[NodeInfo],
    scale: ResourceVectors,
) -> AuctionResult:
    placed = [items[name] for name in result.assignments if is_replica(items[name])]
    replicas = Counter(item.workload.name for item in placed)
    for info in node_infos:
        replicas.update(info.instances)
    replicated = [item for item in placed if replicas[item.workload.name] > 1]
    if not replicated:
        return result
    # The fewer replicas a service has, the more of it one failure takes.
    replicated.sort(key=lambda item: replicas[item.workload.name])
    search = _Search(result, items, node_infos, scale)
    while sum(search.move_apart(item) for item in replicated):
        pass
    return AuctionResult(search.assignments(), result.refusals, search.node_states())


class _Search:
    def __init__(
        self,
        result: AuctionResult,
        items: Mapping[str, PendingInstance],
        node_infos: Sequence[NodeInfo],
        scale: ResourceVectors,
    ) -> None:
        self._node_infos, self._scale, self._effort = node_infos, scale, _EFFORT
        untouched = ClusterSnapshot(node_infos)
        self._masks, self._tradable = untouched.masks, ~_contested(untouched, result, items)
        self._states = [result.node_states[each.name] for each in node_infos]
        self._rooms = np.array([scale.room(each) for each in self._states], dtype=np.float64)
        self._in_use = np.array([bool(each.allocations) for each in self._states])
        self._counts = ReplicaCounts(node_infos)
        self._held: list[list[PendingInstance]] = [[] for _ in node_infos]
        positions = {each.name: node for node, each in enumerate(node_infos)}
        for name, assignment in result.assignments.items():
            self._held[positions[assignment.node]].append(items[name])
            self._counts.put(items[name], positions[assignment.node])

    def assignments(self) -> dict[str, Assignment]:
        return {
            item.name: Assignment(info.name, state.allocations[item.name])
            for info, state, held in zip(self._node_infos, self._states, self._held, strict=True)
            for item in held
        }

    def node_states(self) -> dict[str, NodeState]:
        return {b.name: state for b, state in zip(self._node_infos, self._states, strict=True)}

    def move_apart(self, item: PendingInstance) -> bool:
        """Try for one trade that leaves replicas less crowded in all; tell whether it was made."""
        here = self._counts.node_of[item.name]
        if self._effort <= 0 or not self._tradable[here] or not self._counts.rivals(item, here):
            return False
        self._effort -= 1 + len(self._node_infos) // _NODES_A_STEP
        trades = chain(self._moves_and_swaps(item, here), self._changes_of_machine(item, here))
        return any(map(self._make, trades))

    def _moves_and_swaps(self, item: PendingInstance, here: int) -> Iterator[Swap]:
        rivals, held = self._counts.rivals_everywhere(item), self._held
        better = np.flatnonzero(self._in_use & self._allowed(item) & (rivals < rivals[here]))
        # Equally good nodes are tried from a new start each time, so all get their turn.
        better = np.roll(better, self._effort)
        better = better[rivals[better].argsort(kind="stable")]
        roomy = better[(self._rooms[better] >= self._sizes([item])).all(axis=1)]
        # Merely evening out the counts would scatter the free room that packing has gathered.
        for there in self._counts.without_replica(item, roomy)[:_NODES_TRIED].tolist():
            yield {there: [*held[there], item], here: [x for x in held[here] if x is not item]}
        for there in better[:_NODES_TRIED].tolist():
            for other in islice(self._partners(item, here, there), _SWAPS_TRIED):
                yield {
                    there: [item if each is other else each for each in held[there]],
                    here: [other if each is item else each for each in held[here]],
                }

    def _partners(self, item: PendingInstance, here: int, there: int) -> Iterator[PendingInstance]:
        """Yield what could change places with the item, and would lose less than that gains."""
        others = [each for each in self._held[there] if each.workload.name != item.workload.name]
        self._effort -= 1 + len(others) // _ITEMS_A_STEP
        if not others:
            return
        rivals = self._counts.rivals
        gain = rivals(item, here) - rivals(item, there)
        growth = self._sizes(others) - self._sizes([item])
        fits = (growth <= self._rooms[here]) & (-growth <= self._rooms[there])
        for position in np.flatnonzero(fits.all(axis=1)):
            other = others[position]
            if rivals(other, here) - rivals(other, there) < gain and self._allowed(other)[here]:
                yield other

    def _changes_of_machine(self, item: PendingInstance, here: int) -> Iterator[Swap]:
        """Yield moves of all that a newly opened node holds to an empty one in another zone."""
        candidates, held = ~self._in_use & self._allowed(item), self._held[here]
        if self._node_infos[here].node_state.allocations or not candidates.any():
            return
        self._effort -= len(held)
        for other in held:
            candidates &= self._allowed(other)
        gains = self._counts.gains_of_moving(held, here)
        better = np.flatnonzero(candidates & (gains > 0))
        better = better[(self._rooms[better] >= self._sizes(held).sum(axis=0)).all(axis=1)]
        for there in better[(-gains[better]).argsort(kind="stable")][:_NODES_TRIED].tolist():
            yield {there: held, here: []}

    def _make(self, offered: Swap) -> bool:
        after = []
        for node, held in offered.items():
            in_order = sorted(held, key=lambda item: item.workload.request.qos is Qos.RECLAIMED)
            if (state := self._admitting(node, in_order)) is None:
                return False
            after.append((node, in_order, state))
        for node, held, state in after:
            self._held[node], self._states[node] = held, state
            self._rooms[node] = self._scale.room(state)
            self._in_use[node] = bool(state.allocations)
            for item in held:
                self._counts.put(item, node)
        return True

    def _admitting(self, node: int, held: Sequence[PendingInstance]) -> NodeState | None:
        """Admit a node's instances again from the start: one change can alter all later CPUs."""
        state = self._node_infos[node].node_state
        for item in held:
            self._effort -= 1
            allocation = fit(state, item.workload.request)
            if isinstance(allocation, Refusal):
                return None
            state = state.with_allocation(item.name, allocation)
        return state

    def _allowed(self, item: PendingInstance) -> Mask:
        allowed: Mask = self._tradable & self._masks.allowed(item.workload.constraints)
        return allowed

    def _sizes(self, items: Sequence[PendingInstance]) -> Floats:
        return np.array([self._scale.size(item.workload.request) for item in items], np.float64)


def _contested(
    untouched: ClusterSnapshot, result: AuctionResult, items: Mapping[str, PendingInstance]
) -> Mask:
    """Return the nodes where a trade could make room for someone who has been refused."""
    refused = {
        (items[name].workload.constraints, items[name].workload.request)
        for name, refusal in result.refusals.items()
        if refusal.reason not in (Reason.MAX_STARTING, Reason.UNSUPPORTED)
    }
    contested = np.zeros(len(untouched.node_states), dtype=np.bool_)
    for constraints, request in refused:
        contested |= untouched.masks.allowed(constraints) & untouched.room.may_fit(request)
    return contested
