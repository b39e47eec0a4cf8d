"""Which nodes the pods that are there leave open to a newcomer, by kube-scheduler's rules."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from corelot.auction.filter_masks import Mask
from corelot.auction.new_claims import ClaimBinder
from corelot.auction.pod_counts import ByNode, PodCounts, PodGroup, RuleIndex
from corelot.auction.preferences import Found, PreferenceScorer, most_preferred
from corelot.auction.types import NodeInfo, PendingInstance
from corelot.model.node_constraints import NodeConstraints
from corelot.model.pod_constraints import (
    ANY_ADDRESS,
    HostPort,
    PodAffinityTerm,
    PodIdentity,
    TopologySpread,
)
from corelot.model.refusal import Reason, Refusal, counted


class FilterResult(NamedTuple):
    """The nodes that one rule between pods allows."""

    reason: Reason
    allowed: Mask
    explain: Callable[[int], str]
    """Why a node is not among them."""


class PodFilter:
    """Follows affinity, spread, host ports and volumes, and then the pod's preferences."""

    def __init__(self, node_infos: Sequence[NodeInfo]) -> None:
        self._counts = counts = PodCounts(node_infos)
        self._scorer = PreferenceScorer(node_infos, counts)
        self._ports: defaultdict[tuple[int, str], dict[str, ByNode]] = defaultdict(dict)
        self._claims: Counter[str] = Counter()
        self._binder = ClaimBinder(counts.masks, counts.size)
        self._anti_affinity: RuleIndex[PodAffinityTerm] = RuleIndex()
        self._users: defaultdict[tuple[str, str], ByNode] = defaultdict(ByNode)
        """The pods that use each volume."""
        self._free_attachments = cache(
            lambda driver: np.array(
                [dict(each.attributes.volume_limits).get(driver, np.inf) for each in node_infos]
            )
        )
        for node, info in enumerate(node_infos):
            for pod in info.pods:
                self.count(pod, node, 1)

    def count(self, pod: PodIdentity | None, node: int, change: int) -> None:
        if pod is None:
            return
        self._counts.count(pod, node, change)
        self._scorer.count(pod, node, change)
        own = pod.pod_constraints
        for port in own.ports:
            by_address = self._ports[port.number, port.protocol]
            by_address.setdefault(port.address, ByNode()).add(node, change)
        for claim in own.sole_claims:
            self._claims[claim] += change
        if own.new_claims:
            self._binder.count(own.new_claims, node, change)
        for term in own.anti_affinity:
            self._anti_affinity.count(term.pod_selector, term, node, change)
        for volume in own.attachments:
            before = self._users[volume].counts[node]
            self._users[volume].add(node, change)
            self._free_attachments(volume[0])[node] -= bool(before + change) - bool(before)

    def results(self, item: PendingInstance) -> list[FilterResult]:
        if (pod := item.pod) is None:
            return []
        own = pod.pod_constraints
        results = [
            *map(self._for_port, own.ports),
            *(self._for_claim(claim) for claim in own.sole_claims if self._claims[claim]),
            *(self._for_attachments(driver, own.attachments) for driver in dict(own.attachments)),
            *(self._for_spread(each, pod, item.workload.constraints) for each in own.spreads),
            *self._for_affinity(pod),
            *map(self._for_anti_affinity, own.anti_affinity),
            *(self._against(*rule) for rule in self._anti_affinity.about(pod)),
        ]
        for allowed, why in self._binder.allowed(own.new_claims) if own.new_claims else ():
            results.append(FilterResult(Reason.VOLUMES, allowed, _saying(why)))
        return [each for each in results if not each.allowed.all()]

    def find(
        self, item: PendingInstance, find: Callable[[Sequence[FilterResult]], Found | Refusal]
    ) -> Found | Refusal:
        """Have a strategy choose among the nodes that the item may go to and likes best."""
        if isinstance(found := find(results := self.results(item)), Refusal):
            return found
        allowed = self._counts.masks.allowed(item.workload.constraints)
        scores = self._scorer.scores(item, reduce(and_, (r.allowed for r in results), allowed))
        if scores is None:
            return found
        explain = _saying("it prefers other machines")
        return most_preferred(
            scores, found, lambda nodes: find([FilterResult(Reason.AFFINITY, nodes, explain)])
        )

    def _for_attachments(self, driver: str, volumes: Sequence[tuple[str, str]]) -> FilterResult:
        users = [
            self._counts.per_node([self._users[each]]) for each in volumes if each[0] == driver
        ]
        new, free = np.sum([each == 0 for each in users], axis=0), self._free_attachments(driver)

        def explain(node: int) -> str:
            wanted = counted(int(new[node]), "volume")
            return (
                f"needs {wanted} of {driver}; the machine can attach {max(free[node], 0):.0f} more"
            )

        return FilterResult(Reason.VOLUMES, (new == 0) | (new <= free), explain)

    def _for_port(self, port: HostPort) -> FilterResult:
        users = self._ports[port.number, port.protocol].items()
        clashing = (
            on for at, on in users if at == port.address or ANY_ADDRESS in (at, port.address)
        )
        message = f"needs host port {port.number}/{port.protocol}, which is taken"
        return FilterResult(Reason.PORTS, self._counts.per_node(clashing) == 0, _saying(message))

    def _for_claim(self, claim: str) -> FilterResult:
        message = f"needs the ReadWriteOncePod claim {claim}, which another pod has"
        return FilterResult(
            Reason.VOLUMES, np.zeros(self._counts.size, dtype=np.bool_), _saying(message)
        )

    def _for_spread(
        self, spread: TopologySpread, pod: PodIdentity, constraints: NodeConstraints
    ) -> FilterResult:
        key, pod_selector, spreads = (
            spread.term.key,
            spread.term.pod_selector,
            pod.pod_constraints.spreads,
        )
        eligible, domains, counts = self._counts.spread(spread, spreads, constraints)
        fewest = int(counts[eligible].min()) if domains >= max(spread.min_domains, 1) else 0
        allowed = self._counts.has(key) & (
            counts <= spread.max_skew + fewest - pod_selector.includes(pod)
        )

        def explain(node: int) -> str:
            if not self._counts.has(key)[node]:
                return f"is spread over {key}, and the machine has no such label"
            return (
                f"is spread over {key} with a skew of at most {spread.max_skew}; the machine's has "
                f"{counted(int(counts[node]), 'such pod')}, and the emptiest counts as {fewest}"
            )

        return FilterResult(Reason.SPREAD, allowed, explain)

    def _for_affinity(self, pod: PodIdentity) -> Iterator[FilterResult]:
        """Only a pod that meets all the terms counts for any of them."""
        if not (terms := pod.pod_constraints.affinity):
            return
        matching = self._counts.of(group := PodGroup(tuple(term.pod_selector for term in terms)))
        near = [self._counts.per_domain(term.key, matching) > 0 for term in terms]
        is_first = group.includes(pod) and not np.any(near)
        for term, allowed in zip(terms, near, strict=True):
            message = f"needs a pod with {term.pod_selector} in the same {term.key}"
            yield FilterResult(
                Reason.AFFINITY,
                self._counts.has(term.key) if is_first else allowed,
                _saying(message),
            )

    def _for_anti_affinity(self, term: PodAffinityTerm) -> FilterResult:
        matching = self._counts.of(PodGroup((term.pod_selector,)))
        message = f"avoids pods with {term.pod_selector}, and there is one in the same {term.key}"
        return FilterResult(
            Reason.AFFINITY, self._counts.per_domain(term.key, matching) == 0, _saying(message)
        )

    def _against(self, term: PodAffinityTerm, averse: ByNode) -> FilterResult:
        allowed = self._counts.per_domain(term.key, averse.array(self._counts.size)) == 0
        message = f"a pod in the same {term.key} keeps away pods with {term.pod_selector}"
        return FilterResult(Reason.AFFINITY, allowed, _saying(message))


def _saying(message: str) -> Callable[[int], str]:
    return lambda _: message
