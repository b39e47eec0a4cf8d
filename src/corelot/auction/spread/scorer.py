"""The score of `spread` for all nodes at once.

It is linear in the request, so it is one small matrix product: each node's score before the
request, and what each unit of CPU, memory and disk adds there.
"""

import numpy as np
from numpy.typing import NDArray

from corelot.auction.node_fit import headroom
from corelot.auction.prefilter import Floats
from corelot.auction.spread.fast_path import FastPath
from corelot.auction.spread.node_queues import NodeQueues
from corelot.auction.spread.score import DIVISOR, RIVAL_WEIGHT, per_unit, ranks, totals
from corelot.model.settings import AuctionConfig
from corelot.model.workload import Qos, Request

QUEUED_FROM = 8000  # With fewer nodes, it is as quick to score them all.

_FIELDS = ("millicores", "memory", "disk")


class Scorer:
    """For one class of work. `tasks` is None for services. The caller updates both lists."""

    def __init__(
        self,
        fast_path: FastPath,
        config: AuctionConfig,
        qos: Qos,
        starting: list[int],
        tasks: list[int] | None,
        zones: NDArray[np.intp],
    ) -> None:
        snapshot = fast_path.flushed()
        states, self._fast_path = snapshot.node_states, fast_path
        self._changes, self._seen = snapshot.changes, len(snapshot.changes)
        self._reclaimed, self._starting, self._tasks = qos is Qos.RECLAIMED, starting, tasks
        self._starting_weight = config.starting_weight
        self._rank_terms = [rank * config.first_fit_weight for rank in ranks(snapshot.node_infos)]
        sizes = {each: totals(each) for each in {each.allocatable for each in states}}
        scales = {each: (*s, *(per_unit(t) / DIVISOR for t in s)) for each, s in sizes.items()}
        self._scales: list[tuple[float, ...]] = [scales[each.allocatable] for each in states]
        per_unit_of = dict(zip(_FIELDS, np.array(self._scales, dtype=float).T[4:7], strict=True))
        if qos is Qos.SYSTEM:
            per_unit_of["millicores"] *= [not each.allocatable.reserved for each in states]
        # What adds the same to every node changes no choice. Headroom may come to differ.
        differs = {field: row for field, row in per_unit_of.items() if row.min() < row.max()}
        if self._reclaimed:
            differs = {"millicores": per_unit_of["millicores"], **differs}
        self._fields = list(enumerate(differs, start=1))
        self._matrix = np.array([np.zeros(len(states)), *differs.values()])
        self._base: Floats = self._matrix[0]
        self._asked, self._scores = np.ones(len(self._matrix)), np.empty(len(states))
        self._base[:] = [*map(self._score, range(len(states)))]
        is_worth_it = len(states) >= QUEUED_FROM and not self._reclaimed
        self.queues = NodeQueues(self._matrix, zones) if is_worth_it else None

    def asked(self, request: Request) -> Floats:
        """Catch up with the nodes, and return the request as a vector."""
        for node in self._changes[self._seen :]:
            self._base[node] = score = self._score(node)
            if self.queues:
                self.queues.update(node, score)
        self._seen, asked = len(self._changes), self._asked
        for row, field in self._fields:
            asked[row] = getattr(request, field)
        return asked

    def scores(self, request: Request) -> Floats:
        """Return the scores, less a constant. The caller may write on them until the next call."""
        asked = self.asked(request)
        if not self._fields:
            return self._base.copy()
        asked.dot(self._matrix, self._scores)
        return self._scores

    def _score(self, node: int) -> float:
        free_cpu, free_memory, free_disk, free_slots = self._fast_path.left[node]
        cpu, memory, disk, slots, per_cpu, per_memory, per_disk, per_slot = self._scales[node]
        if self._reclaimed:
            state = self._fast_path.node_state(node)
            per_cpu = self._matrix[1, node] = per_unit(headroom(state)) / DIVISOR
            used: float = state.reclaimed
        else:
            used = cpu - free_cpu
        return (
            used * per_cpu
            + (memory - free_memory) * per_memory
            + (disk - free_disk) * per_disk
            + (slots - free_slots + 1) * per_slot
            + self._starting[node] * self._starting_weight
            + (self._rank_terms[node] if self._tasks is None else self._tasks[node] * RIVAL_WEIGHT)
        )
