"""Best fit: the tightest place on a node in use, and only failing that an empty node."""

from collections.abc import Sequence
from operator import mul

import numpy as np

from corelot.allocate.node_state import Grant
from corelot.auction.filters import fit
from corelot.auction.pack.vectors import Scale
from corelot.auction.pod_filters import Ban
from corelot.auction.prefilter import Floats
from corelot.auction.snapshot import Fleet
from corelot.auction.spread.score import ranks
from corelot.auction.types import Bidder, Item
from corelot.model.node_constraints import Needs
from corelot.model.refusal import Refusal
from corelot.model.workload import NumaPolicy, Qos, Request

# Penalties, each beyond any score below it.
_ACROSS_CELLS = 1e5
_EMPTY = 1e6


def opening_order(bidders: Sequence[Bidder], scale: Scale) -> list[int]:
    """Return the nodes in use, then the others, largest first. Equals take turns by zone."""
    in_use_first = sorted(range(len(bidders)), key=lambda node: not bidders[node].ledger.grants)
    turns = dict(zip(in_use_first, ranks([bidders[node] for node in in_use_first]), strict=True))
    bulks = scale.bulk([scale.room(bidder.ledger) for bidder in bidders]).tolist()
    return sorted(turns, key=lambda n: (not bidders[n].ledger.grants, -bulks[n], turns[n]))


class BestFit:
    def __init__(self, bidders: Sequence[Bidder], scale: Scale) -> None:
        self.fleet, self.scale = Fleet(bidders), scale
        self.ledgers = self.fleet.ledgers
        self.opening_order = opening_order(bidders, scale)
        self._turns: list[int] = np.argsort(self.opening_order).tolist()
        self._weights: list[float] = scale.weights.tolist()
        self._cell_weights = [self._weights[axis] for axis in scale.cell_axes]
        nodes, cells = len(bidders), max(len(ledger.cells) for ledger in self.ledgers)
        # Nodes last, so that each comparison runs over contiguous memory.
        self._rooms, self._slack = np.empty((len(self._weights), nodes)), np.empty(nodes)
        self._cell_rooms = np.empty((len(scale.cell_axes), cells, nodes))
        self._cell_slack = np.zeros((cells, nodes))
        self._stale = set(range(nodes))
        self._earmarked: dict[str, tuple[int, Grant]] = {}

    def earmark(self, item: Item, node: int) -> bool:
        """Have the very next `find` choose this node, and tell whether it takes the item."""
        grant = fit(self.ledgers[node], item.workload.request)
        if isinstance(grant, Refusal):
            return False
        self._earmarked[item.name] = node, grant
        return True

    def find(self, item: Item, bans: Sequence[Ban] = ()) -> tuple[int, Grant] | Refusal:
        if earmarked := self._earmarked.pop(item.name, None):
            return earmarked
        needs, request, fleet = item.workload.needs, item.workload.request, self.fleet
        known = fleet.known_refusal(needs, request)
        return known or self.search(needs, request, bans) or fleet.refuse(needs, request, bans)

    def give(self, item: Item, node: int, grant: Grant) -> None:
        self.fleet.give(item, node, grant)
        self._stale.add(node)

    def take_back(self, item: Item, node: int) -> None:
        self.fleet.take_back(item, node)
        self._stale.add(node)

    def search(
        self, needs: Needs, request: Request, bans: Sequence[Ban] = ()
    ) -> tuple[int, Grant] | None:
        if needs.unsupported:
            return None
        scores, refused = self._scores(needs, request), False
        for ban in bans:
            scores[~ban.allowed] = np.inf
        while scores[node := int(scores.argmin())] < np.inf:
            grant = fit(self.ledgers[node], request)
            if not isinstance(grant, Refusal):
                return node, grant
            self.fleet.rule_out(scores, node, request, again=refused)
            refused = True
        return None

    def _scores(self, needs: Needs, request: Request) -> Floats:
        while self._stale:
            self._measure(self._stale.pop())
        size = self.scale.size(request)
        fits = self.fleet.matcher.allowed(needs).copy()
        for rooms, amount in zip(self._rooms, size, strict=True):
            if amount:
                fits &= rooms >= amount
        scores = np.full(len(fits), np.inf)
        nodes = fits.nonzero()[0]
        scores[nodes] = self._slack[nodes]
        if request.qos is Qos.DEDICATED or request.numa is not NumaPolicy.ANY:
            # The tightest NUMA node of the fleet, so that whole ones are broken last.
            nodes = nodes[scores[nodes] < _EMPTY]
            slack = self._cell_slack.take(nodes, axis=1)
            for rooms, axis in zip(self._cell_rooms, self.scale.cell_axes, strict=True):
                np.putmask(slack, rooms.take(nodes, axis=1) < size[axis], np.inf)
            scores[nodes] = np.minimum(slack.min(axis=0), scores[nodes] + _ACROSS_CELLS)
        return scores

    def _measure(self, node: int) -> None:
        ledger = self.ledgers[node]
        self._rooms[:, node] = room = self.scale.room(ledger)
        if not ledger.grants:
            self._slack[node] = _EMPTY + self._turns[node]
            return
        self._slack[node] = sum(map(mul, room, self._weights))
        self._cell_rooms[:, :, node] = -1
        for cell, room in enumerate(self.scale.cell_rooms(ledger)):
            self._cell_rooms[:, cell, node] = room
            self._cell_slack[cell, node] = sum(map(mul, room, self._cell_weights))
