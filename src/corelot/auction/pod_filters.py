"""Which nodes the pods that are there leave open to a newcomer, by kube-scheduler's rules."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corelot.auction.filter_masks import FilterMasks, Mask
from corelot.auction.types import NodeInfo, PendingInstance
from corelot.model.node_constraints import NodeConstraints
from corelot.model.pod_constraints import (
    ANY_ADDRESS,
    HostPort,
    PodAffinityTerm,
    PodIdentity,
    PodSelector,
    TopologySpread,
)
from corelot.model.refusal import Reason, counted
from corelot.model.selectors import SelectorIndex, fixed_labels

_Counts = NDArray[np.int64]
_ByNode = Counter[int]


class FilterResult(NamedTuple):
    """The nodes that one rule between pods allows."""

    reason: Reason
    allowed: Mask
    explain: Callable[[int], str]
    """Why a node is not among them."""


class _Group(NamedTuple):
    """The pods that match all of these selectors."""

    selectors: tuple[PodSelector, ...]
    lasting: bool = False
    """Only those that are not terminating."""

    def includes(self, pod: PodIdentity) -> bool:
        return not (self.lasting and pod.terminating) and all(
            each.includes(pod) for each in self.selectors
        )


class PodFilter:
    """Counts the pods on each node, for affinity, spread, host ports and sole claims."""

    def __init__(self, node_infos: Sequence[NodeInfo]) -> None:
        self._size, self._masks = len(node_infos), FilterMasks(node_infos)
        self._pods: dict[PodIdentity, _ByNode] = {}
        self._with_label: defaultdict[tuple[str, str], list[PodIdentity]] = defaultdict(list)
        self._ports: defaultdict[tuple[int, str], dict[str, _ByNode]] = defaultdict(dict)
        self._claims: Counter[str] = Counter()
        self._averse: dict[PodAffinityTerm, _ByNode] = {}
        self._anti_affinity: SelectorIndex[PodAffinityTerm] = SelectorIndex()
        self._members: dict[_Group, _ByNode] = {}
        self._groups: SelectorIndex[_Group] = SelectorIndex()
        for node, info in enumerate(node_infos):
            for pod in info.pods:
                self.count(pod, node, 1)

    def count(self, pod: PodIdentity | None, node: int, change: int) -> None:
        if pod is None:
            return
        if pod not in self._pods:
            self._pods[pod] = Counter()
            for label in pod.labels:
                self._with_label[label].append(pod)
        self._pods[pod][node] += change
        for group in self._groups.selecting(pod.label_map):
            if group.includes(pod):
                self._members[group][node] += change
        for port in pod.pod_constraints.ports:
            by_address = self._ports[port.number, port.protocol]
            by_address.setdefault(port.address, Counter())[node] += change
        for claim in pod.pod_constraints.sole_claims:
            self._claims[claim] += change
        for term in pod.pod_constraints.anti_affinity:
            if term.pod_selector.selector is not None and term not in self._averse:
                self._anti_affinity.add(term.pod_selector.selector, term)
            self._averse.setdefault(term, Counter())[node] += change

    def results(self, item: PendingInstance) -> list[FilterResult]:
        if (pod := item.pod) is None:
            return []
        own, averse = pod.pod_constraints, self._anti_affinity.selecting(pod.label_map)
        results = [
            *map(self._for_port, own.ports),
            *(self._for_claim(claim) for claim in own.sole_claims if self._claims[claim]),
            *(self._for_spread(each, pod, item.workload.constraints) for each in own.spreads),
            *self._for_affinity(pod),
            *map(self._for_anti_affinity, own.anti_affinity),
            *(self._against(term) for term in averse if term.pod_selector.includes(pod)),
        ]
        return [each for each in results if not each.allowed.all()]

    def _for_port(self, port: HostPort) -> FilterResult:
        users = self._ports[port.number, port.protocol].items()
        clashing = (
            on for at, on in users if at == port.address or ANY_ADDRESS in (at, port.address)
        )
        message = f"needs host port {port.number}/{port.protocol}, which is taken"
        return FilterResult(Reason.PORTS, self._per_node(clashing) == 0, _saying(message))

    def _for_claim(self, claim: str) -> FilterResult:
        message = f"needs the ReadWriteOncePod claim {claim}, which another pod has"
        return FilterResult(Reason.VOLUMES, np.zeros(self._size, dtype=np.bool_), _saying(message))

    def _for_spread(
        self, spread: TopologySpread, pod: PodIdentity, constraints: NodeConstraints
    ) -> FilterResult:
        masks, key, pod_selector = self._masks, spread.term.key, spread.term.pod_selector
        eligible = np.logical_and.reduce(
            [self._has(each.term.key) for each in pod.pod_constraints.spreads]
        )
        if spread.honours_affinity:
            eligible = eligible & masks.passing(constraints, Reason.OS, Reason.SELECTOR)
        if spread.honours_taints:
            eligible = eligible & masks.passing(constraints, Reason.TAINTS)
        # An empty selector counts no pod, though it selects the newcomer.
        lasting = self._count_of(_Group((pod_selector,), lasting=True)) * bool(
            pod_selector.selector
        )
        counts = self._per_domain(key, lasting * eligible)
        domains = len(np.unique(masks.column(key).codes[eligible]))
        fewest = int(counts[eligible].min()) if domains >= max(spread.min_domains, 1) else 0
        allowed = self._has(key) & (counts + pod_selector.includes(pod) - fewest <= spread.max_skew)

        def explain(node: int) -> str:
            if not self._has(key)[node]:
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
        matching = self._count_of(group := _Group(tuple(term.pod_selector for term in terms)))
        near = [self._per_domain(term.key, matching) > 0 for term in terms]
        is_first = group.includes(pod) and not np.any(near)
        for term, allowed in zip(terms, near, strict=True):
            message = f"needs a pod with {term.pod_selector} in the same {term.key}"
            yield FilterResult(
                Reason.AFFINITY, self._has(term.key) if is_first else allowed, _saying(message)
            )

    def _for_anti_affinity(self, term: PodAffinityTerm) -> FilterResult:
        matching = self._count_of(_Group((term.pod_selector,)))
        message = f"avoids pods with {term.pod_selector}, and there is one in the same {term.key}"
        return FilterResult(
            Reason.AFFINITY, self._per_domain(term.key, matching) == 0, _saying(message)
        )

    def _against(self, term: PodAffinityTerm) -> FilterResult:
        allowed = self._per_domain(term.key, self._per_node([self._averse[term]])) == 0
        message = f"a pod in the same {term.key} keeps away pods with {term.pod_selector}"
        return FilterResult(Reason.AFFINITY, allowed, _saying(message))

    def _count_of(self, group: _Group) -> _Counts:
        """A group is counted when it is first asked for, and then kept up to date."""
        if group not in self._members:
            members = self._members[group] = Counter[int]()
            selector = group.selectors[0].selector or ()
            having = [self._with_label.get(each, []) for each in fixed_labels(selector).items()]
            for pod in filter(group.includes, min(having, key=len) if having else self._pods):
                members.update(self._pods[pod])
            self._groups.add(selector, group)
        return self._per_node([self._members[group]])

    def _has(self, key: str) -> Mask:
        return ~self._masks.column(key).among([None])

    def _per_node(self, counters: Iterable[_ByNode]) -> _Counts:
        counts = np.zeros(self._size, dtype=np.int64)
        for counter in counters:
            counts[list(counter)] += np.fromiter(counter.values(), np.int64, len(counter))
        return counts

    def _per_domain(self, key: str, per_node: _Counts) -> _Counts:
        """Give each node the sum over its domain. A node without the label is in none."""
        codes = self._masks.column(key).codes
        sums: _Counts = np.bincount(codes, per_node).astype(np.int64)[codes] * self._has(key)
        return sums


def _saying(message: str) -> Callable[[int], str]:
    return lambda _: message
