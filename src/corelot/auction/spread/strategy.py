"""The `spread` strategy: the zone with the fewest replicas, then the node with the lowest score.

The best node nearly always has room, so it is asked first. Only if it refuses are all nodes scored,
and ruled out for room.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from corelot.allocate.node_state import Allocation, NodeState
from corelot.auction.filter_masks import Column, Mask
from corelot.auction.order import Groups
from corelot.auction.pod_filters import FilterResult
from corelot.auction.prefilter import Floats
from corelot.auction.snapshot import ClusterSnapshot
from corelot.auction.spread.fast_path import FastPath
from corelot.auction.spread.node_queues import ALL_ZONES, in_zones
from corelot.auction.spread.replicas import Replicas
from corelot.auction.spread.score import TIE, numa_nodes_chosen
from corelot.auction.spread.scorer import Scorer
from corelot.auction.strategy import place_all, pod_filter_for
from corelot.auction.types import AuctionResult, NodeInfo, PendingInstance
from corelot.model.node_constraints import NodeConstraints
from corelot.model.refusal import Refusal
from corelot.model.settings import AuctionConfig
from corelot.model.workload import QOS_DEDICATED, QOS_SHARED, TASK, Qos, Request

_CACHED_BARRIERS, _COMMON_SHARE = 256, 0.25
_NO_RIVALS: dict[int, int] = {}


def spread(ordered: Groups, node_infos: Sequence[NodeInfo], config: AuctionConfig) -> AuctionResult:
    return place_all(
        ordered,
        _Spread(node_infos, config),
        node_infos,
        config,
        pod_filter_for(ordered, node_infos),
    )


class _Spread:
    def __init__(self, node_infos: Sequence[NodeInfo], config: AuctionConfig) -> None:
        self._snapshot, self._config = ClusterSnapshot(node_infos), config
        self._fast_path = FastPath(self._snapshot)
        self._zones = Column(each.attributes.zone for each in node_infos)
        self._zone_of: list[int] = self._zones.codes.tolist()
        self._starting = [each.starting for each in node_infos]
        self._tasks = [each.tasks for each in node_infos]
        self._scorers: dict[tuple[Qos, bool], Scorer] = {}
        self._barrier = lru_cache(_CACHED_BARRIERS)(self._make_barrier)
        self._allowed = lru_cache(_CACHED_BARRIERS)(self._make_allowed)
        self._buffer = np.empty(len(node_infos))
        self._replicas: dict[str, Replicas] = {}
        # Until a workload's next turn, where its instances are is only noted. Many have none.
        self._noted: dict[str, list[tuple[int, int]]] = {}
        for node, info in enumerate(node_infos):
            for workload, count in info.instances.items():
                self._noted.setdefault(workload, []).append((node, count))

    @property
    def node_states(self) -> list[NodeState]:
        return self._fast_path.flushed().node_states

    def find(
        self, item: PendingInstance, pod_results: Sequence[FilterResult] = ()
    ) -> tuple[int, Allocation] | Refusal:
        workload = item.workload
        constraints, request = workload.constraints, workload.request
        if refusal := self._snapshot.known_refusal(constraints, request):
            return refusal
        is_task = workload.type is TASK
        replicas = self._replicas.get(workload.name)
        if is_task:
            replicas = None
        elif workload.name in self._noted:
            replicas = self._count_noted(workload.name)
        scorer = self._scorers.get((request.qos, is_task)) or self._scorer(request.qos, is_task)
        if scorer.queues and not (pod_results or request.power):
            zones, rivals = ALL_ZONES, _NO_RIVALS
            if replicas:
                zones, rivals = replicas.neediest_zones(), replicas.on_node
            is_common, allowed = self._allowed(constraints)
            node = (
                scorer.queues.lowest(scorer.asked(request), zones, rivals, allowed)
                if is_common
                else None
            )
            if node is not None:
                allocation = self._fast_path.fit(node, request)
                if not isinstance(allocation, Refusal) and len(allocation.amounts) <= 1:
                    return node, allocation
        return self._among_all(scorer.scores(request), constraints, request, replicas, pod_results)

    def give(self, item: PendingInstance, node: int, allocation: Allocation) -> None:
        self._fast_path.give(item, node, allocation)
        self._count(item, node, 1)

    def take_back(self, item: PendingInstance, node: int) -> None:
        self._fast_path.take_back(item, node)
        self._count(item, node, -1)

    def _among_all(
        self,
        scores: Floats,
        constraints: NodeConstraints,
        request: Request,
        replicas: Replicas | None,
        pod_results: Sequence[FilterResult],
    ) -> tuple[int, Allocation] | Refusal:
        for result in pod_results:
            np.putmask(scores, ~result.allowed, np.inf)
        found = None
        if request.power:  # Even an optional profile is had where it can be.
            able = np.where(self._snapshot.room.with_profile(request.power), scores, np.inf)
            found = self._search(able, constraints, request, replicas)
        found = found or self._search(scores, constraints, request, replicas)
        return found or self._fast_path.flushed().refuse(constraints, request, pod_results)

    def _search(
        self,
        scores: Floats,
        constraints: NodeConstraints,
        request: Request,
        replicas: Replicas | None,
    ) -> tuple[int, Allocation] | None:
        # Penalties only raise scores, so they can wait until the best node is one that has them.
        rivals, refused = replicas, False
        for zones in replicas.zones_by_need() if replicas else (ALL_ZONES,):
            barrier, best = self._barrier(constraints, zones), None
            while (node := self._lowest(scores, barrier)) is not None:
                if rivals and rivals.on_node.get(node):
                    rivals.penalise(scores)
                    rivals = None
                    continue
                allocation = self._fast_path.fit(node, request)
                if isinstance(allocation, Refusal):
                    self._fast_path.flushed().rule_out(scores, node, request, again=refused)
                    refused = True
                    continue
                if len(allocation.amounts) <= 1 or (spanned := numa_nodes_chosen(allocation)) == 1:
                    return node, allocation
                if best is None or spanned < numa_nodes_chosen(best[1]):
                    best, fewest = (
                        (node, allocation),
                        self._snapshot.room.fewest_numa_nodes(request),
                    )
                    np.putmask(scores, fewest >= spanned, np.inf)
                scores[node] = np.inf
            if best:
                return best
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

    def _make_barrier(self, constraints: NodeConstraints, zones: int) -> Floats | None:
        """Return infinity for each node that is out of the question, or None if none is."""
        allowed = self._snapshot.masks.allowed(constraints)
        if zones != ALL_ZONES:
            allowed = allowed & in_zones(zones, self._zones.codes)
        return None if allowed.all() else np.where(allowed, 0.0, np.inf)

    def _make_allowed(self, constraints: NodeConstraints) -> tuple[bool, Mask | None]:
        """Tell whether many nodes pass the filters, and which if not all do."""
        allowed = self._snapshot.masks.allowed(constraints)
        share = int(np.count_nonzero(allowed)) / len(allowed)
        return share >= _COMMON_SHARE, None if share == 1 else allowed

    def _scorer(self, qos: Qos, is_task: bool) -> Scorer:
        rivals = self._tasks if is_task else None
        scorer = Scorer(
            self._fast_path, self._config, qos, self._starting, rivals, self._zones.codes
        )
        for alike in (QOS_SHARED, QOS_DEDICATED) if qos in (QOS_SHARED, QOS_DEDICATED) else (qos,):
            self._scorers[alike, is_task] = scorer
        return scorer

    def _count(self, item: PendingInstance, node: int, change: int) -> None:
        self._starting[node] += change
        if item.workload.type is TASK:
            self._tasks[node] += change
        elif replicas := self._replicas.get(item.workload.name):
            replicas.add(node, self._zone_of[node], change)
        else:
            self._noted.setdefault(item.workload.name, []).append((node, change))

    def _count_noted(self, workload: str) -> Replicas:
        replicas = self._replicas[workload] = Replicas(len(self._zones.distinct))
        for node, count in self._noted.pop(workload):
            replicas.add(node, self._zone_of[node], count)
        return replicas
