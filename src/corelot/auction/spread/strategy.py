"""The `spread` strategy: the zone with the fewest replicas, then the node with the lowest score.

The best node nearly always has room, so nodes are ruled out for room only after one has refused.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from corelot.allocate.node_state import Allocation, NodeState
from corelot.auction.filter_masks import Column
from corelot.auction.order import Groups
from corelot.auction.pod_filters import FilterResult
from corelot.auction.prefilter import Floats
from corelot.auction.snapshot import ClusterSnapshot
from corelot.auction.spread.fast_path import FastPath
from corelot.auction.spread.replicas import Replicas
from corelot.auction.spread.score import TIE
from corelot.auction.spread.scorer import Scorer
from corelot.auction.strategy import place_all, pod_filter_for
from corelot.auction.types import AuctionResult, NodeInfo, PendingInstance
from corelot.model.node_constraints import NodeConstraints
from corelot.model.refusal import Refusal
from corelot.model.settings import AuctionConfig
from corelot.model.workload import Qos, Request, WorkloadType

_CACHED_BARRIERS = 256
_ALL_ZONES = -1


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
        workload, snapshot = item.workload, self._snapshot
        constraints, request = workload.constraints, workload.request
        if refusal := snapshot.known_refusal(constraints, request):
            return refusal
        is_task = workload.type is WorkloadType.TASK
        replicas = None if is_task else self._replicas_of(workload.name)
        scores = self._scorer(request.qos, is_task).scores(request)
        for result in pod_results:
            scores = np.where(result.allowed, scores, np.inf)
        found = None
        if request.power:  # Even an optional profile is had where it can be.
            able = np.where(snapshot.room.with_profile(request.power), scores, np.inf)
            found = self._search(able, constraints, request, replicas)
        found = found or self._search(scores, constraints, request, replicas)
        return found or self._fast_path.flushed().refuse(constraints, request, pod_results)

    def give(self, item: PendingInstance, node: int, allocation: Allocation) -> None:
        self._fast_path.give(item, node, allocation)
        self._count(item, node, 1)

    def take_back(self, item: PendingInstance, node: int) -> None:
        self._fast_path.take_back(item, node)
        self._count(item, node, -1)

    def _search(
        self,
        scores: Floats,
        constraints: NodeConstraints,
        request: Request,
        replicas: Replicas | None,
    ) -> tuple[int, Allocation] | None:
        # Penalties only raise scores, so they can wait until the best node is one that has them.
        rivals, refused = replicas, False
        for zones in replicas.zones_by_need() if replicas else (_ALL_ZONES,):
            barrier = self._barrier(constraints, zones)
            while (node := self._lowest(scores, barrier)) is not None:
                if rivals and rivals.on_node.get(node):
                    rivals.penalise(scores)
                    rivals = None
                    continue
                allocation = self._fast_path.fit(node, request)
                if not isinstance(allocation, Refusal):
                    return node, allocation
                self._fast_path.flushed().rule_out(scores, node, request, again=refused)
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

    def _make_barrier(self, constraints: NodeConstraints, zones: int) -> Floats | None:
        """Return infinity for each node that is out of the question, or None if none is."""
        allowed = self._snapshot.masks.allowed(constraints)
        if zones != _ALL_ZONES:
            packed = zones.to_bytes(len(self._zones.distinct) // 8 + 1, "little")
            bits = np.unpackbits(np.frombuffer(packed, dtype=np.uint8), bitorder="little")
            allowed = allowed & bits.view(np.bool_)[self._zones.codes]
        return None if allowed.all() else np.where(allowed, 0.0, np.inf)

    def _scorer(self, qos: Qos, is_task: bool) -> Scorer:
        kind = Qos.SHARED if qos is Qos.DEDICATED else qos, is_task
        if (scorer := self._scorers.get(kind)) is None:
            rivals = self._tasks if is_task else None
            scorer = Scorer(self._fast_path, self._config, kind[0], self._starting, rivals)
            self._scorers[kind] = scorer
        return scorer

    def _count(self, item: PendingInstance, node: int, change: int) -> None:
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
