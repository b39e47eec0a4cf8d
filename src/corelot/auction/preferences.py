"""How much a pod would like each node, by the rules and weights of kube-scheduler."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from corelot.allocate.node_state import Allocation
from corelot.auction.filter_masks import Column, Mask
from corelot.auction.node_filters import untolerated
from corelot.auction.pod_counts import PodCounts, PodGroup, RuleIndex
from corelot.auction.prefilter import Floats
from corelot.auction.types import NodeInfo, PendingInstance
from corelot.model.node_constraints import NodeConstraints
from corelot.model.pod_constraints import PodAffinityTerm, PodIdentity, Preferences
from corelot.model.refusal import Refusal

Found = tuple[int, Allocation]

_TAINT_WEIGHT, _OTHER_WEIGHT = 3, 2
_DECIMALS = 6  # Rounding must not decide a tie.
_NONE = Preferences()


class PreferenceScorer:
    """Scores preferred affinity, `ScheduleAnyway` spread and `PreferNoSchedule` taints."""

    def __init__(self, node_infos: Sequence[NodeInfo], counts: PodCounts) -> None:
        self._counts = counts
        self._taints = Column(each.attributes.soft_taints for each in node_infos)
        self._of_others: RuleIndex[tuple[int, PodAffinityTerm]] = RuleIndex()

    def count(self, pod: PodIdentity, node: int, change: int) -> None:
        for weight, term in (pod.pod_constraints.preferences or _NONE).pods:
            self._of_others.count(term.pod_selector, (weight, term), node, change)

    def scores(self, item: PendingInstance, allowed: Mask) -> Floats | None:
        """Higher is better. Return None if all the allowed nodes are alike."""
        total = None
        for weight, raw in self._kinds(item.pod, item.workload.constraints):
            if (low := raw[allowed].min()) < (high := raw[allowed].max()):
                part = weight * (raw - low) / (high - low)
                total = part if total is None else total + part
        return None if total is None else np.where(allowed, total.round(_DECIMALS), -np.inf)

    def _kinds(
        self, pod: PodIdentity | None, wanted: NodeConstraints
    ) -> Iterator[tuple[int, Floats]]:
        counts = self._counts
        if any(self._taints.distinct):
            against = [
                sum(bool(untolerated((taint,), wanted)) for taint in taints)
                for taints in self._taints.distinct
            ]
            yield _TAINT_WEIGHT, -np.array(against, dtype=np.float64)[self._taints.codes]
        if pod is None:
            return
        own = pod.pod_constraints.preferences or _NONE
        met = [
            weight * np.logical_and.reduce([counts.masks.having(each) for each in term])
            for weight, term in own.nodes
        ]
        near = [
            weight * counts.per_domain(term.key, counts.of(PodGroup((term.pod_selector,))))
            for weight, term in own.pods
        ]
        near += [
            weight * counts.per_domain(term.key, counts.per_node([on_nodes]))
            for (weight, term), on_nodes in self._of_others.about(pod)
        ]
        crowds = [counts.spread(each, own.spreads, wanted) for each in own.spreads]
        apart = [-np.where(eligible, pods, pods.max() + 1) for eligible, _, pods in crowds]
        for terms in filter(None, (met, near, apart)):
            yield _OTHER_WEIGHT, np.sum(terms, axis=0, dtype=np.float64)


def most_preferred(
    scores: Floats, found: Found, find_among: Callable[[Mask], Found | Refusal]
) -> Found:
    """Improve on a strategy's own choice. It still chooses among nodes of the same score."""
    better = np.unique(scores[scores > scores[found[0]]])
    level = len(better) - 1  # The best nodes mostly have room. If not, halve what is left.
    while len(better):
        if isinstance(attempt := find_among(scores >= better[level]), Refusal):
            better = better[:level]
        else:
            found, better = attempt, better[better > scores[attempt[0]]]
        level = len(better) // 2
    return found
