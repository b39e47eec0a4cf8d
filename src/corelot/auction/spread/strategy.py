"""The `spread` strategy: the zone with the fewest replicas, then the node with the lowest score.

The best node nearly always has room, so nodes are ruled out for room only after one has refused.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from corelot.allocate.node_state import Grant, Ledger
from corelot.auction.filter_masks import Column
from corelot.auction.order import Lots
from corelot.auction.pod_filters import Ban
from corelot.auction.prefilter import Floats
from corelot.auction.snapshot import Fleet
from corelot.auction.spread.fast_path import Tabs
from corelot.auction.spread.replicas import Replicas
from corelot.auction.spread.score import TIE
from corelot.auction.spread.scorer import Board
from corelot.auction.strategy import neighbourhood_for, sell
from corelot.auction.types import Bidder, Item, Result
from corelot.model.node_constraints import Needs
from corelot.model.refusal import Refusal
from corelot.model.settings import Rules
from corelot.model.workload import Qos, Request, WorkloadType

_CACHED_BARRIERS = 256
_ALL_ZONES = -1


def spread(ordered: Lots, bidders: Sequence[Bidder], rules: Rules) -> Result:
    return sell(
        ordered, _Spread(bidders, rules), bidders, rules, neighbourhood_for(ordered, bidders)
    )


class _Spread:
    def __init__(self, bidders: Sequence[Bidder], rules: Rules) -> None:
        self._fleet, self._rules = Fleet(bidders), rules
        self._tabs = Tabs(self._fleet)
        self._zones = Column(bidder.traits.zone for bidder in bidders)
        self._zone_of: list[int] = self._zones.codes.tolist()
        self._starting = [bidder.starting for bidder in bidders]
        self._tasks = [bidder.tasks for bidder in bidders]
        self._boards: dict[tuple[Qos, bool], Board] = {}
        self._barrier = lru_cache(_CACHED_BARRIERS)(self._make_barrier)
        self._buffer = np.empty(len(bidders))
        self._replicas: dict[str, Replicas] = {}
        # Until a workload's next turn, where its instances are is only noted. Many have none.
        self._noted: dict[str, list[tuple[int, int]]] = {}
        for node, bidder in enumerate(bidders):
            for workload, count in bidder.instances.items():
                self._noted.setdefault(workload, []).append((node, count))

    @property
    def ledgers(self) -> list[Ledger]:
        return self._tabs.settled().ledgers

    def find(self, item: Item, bans: Sequence[Ban] = ()) -> tuple[int, Grant] | Refusal:
        workload, fleet = item.workload, self._fleet
        needs, request = workload.needs, workload.request
        if refusal := fleet.known_refusal(needs, request):
            return refusal
        is_task = workload.type is WorkloadType.TASK
        replicas = None if is_task else self._replicas_of(workload.name)
        scores = self._board(request.qos, is_task).scores(request)
        for ban in bans:
            scores = np.where(ban.allowed, scores, np.inf)
        found = None
        if request.power:  # Even an optional profile is had where it can be.
            able = np.where(fleet.room.honouring(request.power), scores, np.inf)
            found = self._search(able, needs, request, replicas)
        found = found or self._search(scores, needs, request, replicas)
        return found or self._tabs.settled().refuse(needs, request, bans)

    def give(self, item: Item, node: int, grant: Grant) -> None:
        self._tabs.give(item, node, grant)
        self._count(item, node, 1)

    def take_back(self, item: Item, node: int) -> None:
        self._tabs.take_back(item, node)
        self._count(item, node, -1)

    def _search(
        self, scores: Floats, needs: Needs, request: Request, replicas: Replicas | None
    ) -> tuple[int, Grant] | None:
        # Penalties only raise scores, so they can wait until the best node is one that has them.
        rivals, refused = replicas, False
        for zones in replicas.zones_by_need() if replicas else (_ALL_ZONES,):
            barrier = self._barrier(needs, zones)
            while (node := self._lowest(scores, barrier)) is not None:
                if rivals and rivals.on_node.get(node):
                    rivals.penalise(scores)
                    rivals = None
                    continue
                grant = self._tabs.fit(node, request)
                if not isinstance(grant, Refusal):
                    return node, grant
                self._tabs.settled().rule_out(scores, node, request, again=refused)
                refused = True
        return None

    def _lowest(self, scores: Floats, barrier: Floats | None) -> int | None:
        if barrier is not None:
            scores = np.add(scores, barrier, out=self._buffer)
        node = int(scores.argmin())
        best = scores.item(node)
        if best == math.inf:
            return None
        earlier = scores[:node]
        if node and earlier.item(earlier.argmin()) <= best + TIE:
            return int((earlier <= best + TIE).argmax())
        return node

    def _make_barrier(self, needs: Needs, zones: int) -> Floats | None:
        """Return infinity for each node that is out of the question, or None if none is."""
        allowed = self._fleet.matcher.allowed(needs)
        if zones != _ALL_ZONES:
            packed = zones.to_bytes(len(self._zones.distinct) // 8 + 1, "little")
            bits = np.unpackbits(np.frombuffer(packed, dtype=np.uint8), bitorder="little")
            allowed = allowed & bits.view(np.bool_)[self._zones.codes]
        return None if allowed.all() else np.where(allowed, 0.0, np.inf)

    def _board(self, qos: Qos, is_task: bool) -> Board:
        kind = Qos.SHARED if qos is Qos.DEDICATED else qos, is_task
        if (board := self._boards.get(kind)) is None:
            rivals = self._tasks if is_task else None
            board = Board(self._tabs, self._rules, kind[0], self._starting, rivals)
            self._boards[kind] = board
        return board

    def _count(self, item: Item, node: int, change: int) -> None:
        self._starting[node] += change
        if item.workload.type is WorkloadType.TASK:
            self._tasks[node] += change
        elif replicas := self._replicas.get(item.workload.name):
            replicas.add(node, self._zone_of[node], change)
        else:
            self._noted.setdefault(item.workload.name, []).append((node, change))

    def _replicas_of(self, workload: str) -> Replicas | None:
        if workload in self._noted:
            self._replicas[workload] = Replicas(len(self._zones.distinct))
            for node, count in self._noted.pop(workload):
                self._replicas[workload].add(node, self._zone_of[node], count)
        return self._replicas.get(workload)
