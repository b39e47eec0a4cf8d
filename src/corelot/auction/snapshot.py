"""Many nodes during one auction: what every strategy needs besides its own choice."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from corelot.allocate.node_state import Allocation
from corelot.auction.filter_masks import FilterMasks
from corelot.auction.node_filters import FILTERS, is_cordoned, unsupported
from corelot.auction.node_fit import try_node
from corelot.auction.pod_filters import FilterResult
from corelot.auction.prefilter import Floats, ResourcePrefilter
from corelot.auction.strategy import pod_refusal
from corelot.auction.types import NodeInfo, PendingInstance, Unschedulable
from corelot.model.node_constraints import NodeConstraints
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import NumaPolicy, Qos, Request

_TIE_BREAK = 1e-9  # A node whose GPUs are taken is nearer than one that has none.
_SUMMARIES = {
    **{each.reason: each.summary for each in FILTERS},
    Reason.PORTS: "with its host port taken",
    Reason.SPREAD: "against its spread",
    Reason.AFFINITY: "against pod affinity",
    Reason.NUMA: "no NUMA fit",
    Reason.DEVICE: "without its device",
    Reason.POWER: "without its power profile",
}


class ClusterSnapshot:
    """The node states as the auction changes them, with its filters and refusals."""

    def __init__(self, node_infos: Sequence[NodeInfo]) -> None:
        self.node_infos = node_infos
        self.node_states = [each.node_state for each in node_infos]
        self.changes: list[int] = []
        """The position of a node, each time that its node state changed."""
        self.masks = FilterMasks(node_infos)
        # Nodes only fill up, so a refusal holds until something is taken back.
        self._hopeless: dict[tuple[NodeConstraints, Request], Refusal] = {}
        self._turned_down: dict[Request, list[int]] = {}

    @cached_property
    def room(self) -> ResourcePrefilter:
        return ResourcePrefilter(self.node_states, self.changes)

    def give(self, item: PendingInstance, node: int, allocation: Allocation) -> None:
        self.node_states[node] = self.node_states[node].with_allocation(item.name, allocation)
        self.changes.append(node)

    def take_back(self, item: PendingInstance, node: int) -> None:
        self.node_states[node] = self.node_states[node].without(item.name)
        self.changes.append(node)
        self._hopeless.clear()
        self._turned_down.clear()

    def rule_out(self, scores: Floats, node: int, request: Request, *, again: bool) -> None:
        """A node has refused. The first time for an item, also strike all that plainly would."""
        scores[node] = np.inf
        if again:  # The arrays let it through, so only this note spares asking it next time.
            self._turned_down.setdefault(request, []).append(node)
        else:
            np.putmask(scores, ~self.room.may_fit(request), np.inf)
            scores[self._turned_down.get(request, [])] = np.inf

    def known_refusal(self, constraints: NodeConstraints, request: Request) -> Refusal | None:
        """Return why no node takes the work, if that is clear without a search."""
        if constraints.unsupported:
            return unsupported(constraints)
        return self._hopeless.get((constraints, request)) if self._hopeless else None

    def refuse(
        self,
        constraints: NodeConstraints,
        request: Request,
        pod_results: Sequence[FilterResult] = (),
    ) -> Refusal:
        """Say why no node takes the work, which the caller has found to be so."""
        refusal = self._unschedulable(constraints, request, pod_results)
        if not pod_results:
            self._hopeless[constraints, request] = refusal
        return refusal

    def _unschedulable(
        self, constraints: NodeConstraints, request: Request, pod_results: Sequence[FilterResult]
    ) -> Unschedulable:
        counts: Counter[Reason] = Counter()
        left = np.ones(len(self.node_states), dtype=np.bool_)
        # The nearest miss passes the most filters, and then has most of what is asked.
        closeness = np.zeros(len(self.node_states))
        for reason, allowed in (
            *self.masks.steps(constraints),
            *(result[:2] for result in pod_results),
        ):
            counts[reason] += int(np.count_nonzero(left & ~allowed))
            passing = left & allowed
            left, closeness = passing, closeness + 2 * passing
        least = np.ones(len(self.node_states))
        for reason, coverage in self.room.coverages(request):
            counts[reason] += int(np.count_nonzero(left & (coverage < 1)))
            left, least = left & (coverage >= 1), np.minimum(least, coverage)
        # What the arrays cannot see is the shape of the free CPUs.
        by_cpu = request.numa is NumaPolicy.ANY and request.qos is Qos.DEDICATED
        counts[Reason.CPU if by_cpu else Reason.NUMA] += int(np.count_nonzero(left))
        closeness += np.maximum(least, 0) + _TIE_BREAK * self.room.could_ever_fit(request)
        node = int(closeness.argmax())
        info = self.node_infos[node]
        wanted = constraints, request, pod_refusal(pod_results, node)
        nearest = try_node(info.name, info.attributes, self.node_states[node], *wanted)
        assert isinstance(nearest, Refusal)
        found = {reason: count for reason, count in counts.most_common() if count}

        def explain() -> str:
            texts = Counter({_SUMMARIES.get(why, f"short of {why}"): n for why, n in found.items()})
            cordoned = self._cordoned(constraints) if Reason.TAINTS in found else 0
            texts.update({"cordoned": cordoned, _SUMMARIES[Reason.TAINTS]: -cordoned})
            parts = (f"{count:,} {text}" for text, count in texts.most_common() if count)
            return (
                f"fits none of {sum(found.values()):,} nodes ({', '.join(parts)}); "
                f"on the nearest miss, {info.name}: {nearest.message}"
            )

        return Unschedulable(nearest.reason, explain, found, info.name)

    def _cordoned(self, constraints: NodeConstraints) -> int:
        """Count those that no earlier filter has ruled out."""
        selected = dict(self.masks.steps(constraints))[Reason.SELECTOR]
        infos = (self.node_infos[node] for node in np.flatnonzero(selected).tolist())
        return sum(is_cordoned(each.attributes, constraints) for each in infos)
