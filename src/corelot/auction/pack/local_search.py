"""Set the replicas of a finished packing apart, by zone and then by node, at no cost in nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np

from corelot.allocate.node_state import Ledger
from corelot.auction.filter_masks import Mask
from corelot.auction.filters import fit
from corelot.auction.pack.rebalance import Crowding, is_replica
from corelot.auction.pack.vectors import Scale
from corelot.auction.prefilter import Floats
from corelot.auction.snapshot import Fleet
from corelot.auction.types import Award, Bidder, Item, Result
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import Qos

_EFFORT = 60_000  # In admissions, or steps that cost about as much.
_NODES_A_STEP, _ITEMS_A_STEP = 512, 8
_NODES_TRIED, _SWAPS_TRIED = 6, 2

Trade = dict[int, list[Item]]
"""What some nodes would hold afterwards, in the order of admission."""


def trade(
    result: Result, items: Mapping[str, Item], bidders: Sequence[Bidder], scale: Scale
) -> Result:
    placed = [items[name] for name in result.awards if is_replica(items[name])]
    replicas = Counter(item.workload.name for item in placed)
    for bidder in bidders:
        replicas.update(bidder.instances)
    restless = [item for item in placed if replicas[item.workload.name] > 1]
    if not restless:
        return result
    # The fewer replicas a service has, the more of it one failure takes.
    restless.sort(key=lambda item: replicas[item.workload.name])
    floor = _Floor(result, items, bidders, scale)
    while sum(floor.rehouse(item) for item in restless):
        pass
    return Result(floor.awards(), result.refusals, floor.ledgers())


class _Floor:
    def __init__(
        self, result: Result, items: Mapping[str, Item], bidders: Sequence[Bidder], scale: Scale
    ) -> None:
        self._bidders, self._scale, self._effort = bidders, scale, _EFFORT
        untouched = Fleet(bidders)
        self._matcher, self._tradable = untouched.matcher, ~_contested(untouched, result, items)
        self._ledgers = [result.ledgers[bidder.name] for bidder in bidders]
        self._rooms = np.array([scale.room(each) for each in self._ledgers], dtype=np.float64)
        self._in_use = np.array([bool(ledger.grants) for ledger in self._ledgers])
        self._crowding = Crowding(bidders)
        self._held: list[list[Item]] = [[] for _ in bidders]
        positions = {bidder.name: node for node, bidder in enumerate(bidders)}
        for name, award in result.awards.items():
            self._held[positions[award.node]].append(items[name])
            self._crowding.put(items[name], positions[award.node])

    def awards(self) -> dict[str, Award]:
        return {
            item.name: Award(bidder.name, ledger.grants[item.name])
            for bidder, ledger, held in zip(self._bidders, self._ledgers, self._held, strict=True)
            for item in held
        }

    def ledgers(self) -> dict[str, Ledger]:
        return {b.name: ledger for b, ledger in zip(self._bidders, self._ledgers, strict=True)}

    def rehouse(self, item: Item) -> bool:
        """Try for one trade that leaves replicas less crowded in all; tell whether it was made."""
        here = self._crowding.node_of[item.name]
        if self._effort <= 0 or not self._tradable[here] or not self._crowding.rivals(item, here):
            return False
        self._effort -= 1 + len(self._bidders) // _NODES_A_STEP
        trades = chain(self._moves_and_swaps(item, here), self._changes_of_machine(item, here))
        return any(map(self._make, trades))

    def _moves_and_swaps(self, item: Item, here: int) -> Iterator[Trade]:
        rivals, held = self._crowding.rivals_everywhere(item), self._held
        better = np.flatnonzero(self._in_use & self._allowed(item) & (rivals < rivals[here]))
        # Equally good nodes are tried from a new start each time, so all get their turn.
        better = np.roll(better, self._effort)
        better = better[rivals[better].argsort(kind="stable")]
        roomy = better[(self._rooms[better] >= self._sizes([item])).all(axis=1)]
        # Merely evening out the counts would scatter the free room that packing has gathered.
        for there in self._crowding.without_replica(item, roomy)[:_NODES_TRIED].tolist():
            yield {there: [*held[there], item], here: [x for x in held[here] if x is not item]}
        for there in better[:_NODES_TRIED].tolist():
            for other in islice(self._partners(item, here, there), _SWAPS_TRIED):
                yield {
                    there: [item if each is other else each for each in held[there]],
                    here: [other if each is item else each for each in held[here]],
                }

    def _partners(self, item: Item, here: int, there: int) -> Iterator[Item]:
        """Yield what could change places with the item, and would lose less than that gains."""
        others = [each for each in self._held[there] if each.workload.name != item.workload.name]
        self._effort -= 1 + len(others) // _ITEMS_A_STEP
        if not others:
            return
        rivals = self._crowding.rivals
        gain = rivals(item, here) - rivals(item, there)
        growth = self._sizes(others) - self._sizes([item])
        fits = (growth <= self._rooms[here]) & (-growth <= self._rooms[there])
        for position in np.flatnonzero(fits.all(axis=1)):
            other = others[position]
            if rivals(other, here) - rivals(other, there) < gain and self._allowed(other)[here]:
                yield other

    def _changes_of_machine(self, item: Item, here: int) -> Iterator[Trade]:
        """Yield moves of all that a newly opened node holds to an empty one in another zone."""
        candidates, held = ~self._in_use & self._allowed(item), self._held[here]
        if self._bidders[here].ledger.grants or not candidates.any():
            return
        self._effort -= len(held)
        for other in held:
            candidates &= self._allowed(other)
        gains = self._crowding.gains_of_moving(held, here)
        better = np.flatnonzero(candidates & (gains > 0))
        better = better[(self._rooms[better] >= self._sizes(held).sum(axis=0)).all(axis=1)]
        for there in better[(-gains[better]).argsort(kind="stable")][:_NODES_TRIED].tolist():
            yield {there: held, here: []}

    def _make(self, offered: Trade) -> bool:
        after = []
        for node, held in offered.items():
            in_order = sorted(held, key=lambda item: item.workload.request.qos is Qos.RECLAIMED)
            if (ledger := self._admitting(node, in_order)) is None:
                return False
            after.append((node, in_order, ledger))
        for node, held, ledger in after:
            self._held[node], self._ledgers[node] = held, ledger
            self._rooms[node], self._in_use[node] = self._scale.room(ledger), bool(ledger.grants)
            for item in held:
                self._crowding.put(item, node)
        return True

    def _admitting(self, node: int, held: Sequence[Item]) -> Ledger | None:
        """Admit a node's awards again from the start, since one change can alter all later CPUs."""
        ledger = self._bidders[node].ledger
        for item in held:
            self._effort -= 1
            grant = fit(ledger, item.workload.request)
            if isinstance(grant, Refusal):
                return None
            ledger = ledger.with_grant(item.name, grant)
        return ledger

    def _allowed(self, item: Item) -> Mask:
        allowed: Mask = self._tradable & self._matcher.allowed(item.workload.needs)
        return allowed

    def _sizes(self, items: Sequence[Item]) -> Floats:
        return np.array([self._scale.size(item.workload.request) for item in items], np.float64)


def _contested(untouched: Fleet, result: Result, items: Mapping[str, Item]) -> Mask:
    """Return the nodes where a trade could make room for someone who has been refused."""
    refused = {
        (items[name].workload.needs, items[name].workload.request)
        for name, refusal in result.refusals.items()
        if refusal.reason not in (Reason.MAX_STARTING, Reason.UNSUPPORTED)
    }
    contested = np.zeros(len(untouched.ledgers), dtype=np.bool_)
    for needs, request in refused:
        contested |= untouched.matcher.allowed(needs) & untouched.room.may_fit(request)
    return contested
