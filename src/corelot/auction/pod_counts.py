"""How many pods of some kind each node has, kept up to date during an auction."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from corelot.auction.filter_masks import FilterMasks, Mask
from corelot.auction.types import NodeInfo
from corelot.model.node_constraints import NodeConstraints
from corelot.model.pod_constraints import PodIdentity, PodSelector, TopologySpread
from corelot.model.refusal import Reason
from corelot.model.selectors import SelectorIndex, fixed_labels

Counts = NDArray[np.int64]
ByNode = Counter[int]
T = TypeVar("T")


class PodGroup(NamedTuple):
    """The pods that match all of these selectors."""

    selectors: tuple[PodSelector, ...]
    lasting: bool = False
    """Only those that are not terminating."""

    def includes(self, pod: PodIdentity) -> bool:
        return not (self.lasting and pod.terminating) and all(
            each.includes(pod) for each in self.selectors
        )


class RuleIndex(Generic[T]):
    """The rules that pods on the nodes have about newcomers, each with where those pods are."""

    def __init__(self) -> None:
        self._on_nodes: dict[T, ByNode] = {}
        self._index: SelectorIndex[tuple[PodSelector, T]] = SelectorIndex()

    def count(self, about: PodSelector, rule: T, node: int, change: int) -> None:
        if about.selector is not None and rule not in self._on_nodes:
            self._index.add(about.selector, (about, rule))
        self._on_nodes.setdefault(rule, Counter())[node] += change

    def about(self, pod: PodIdentity) -> Iterator[tuple[T, ByNode]]:
        for pod_selector, rule in self._index.selecting(pod.label_map):
            if pod_selector.includes(pod):
                yield rule, self._on_nodes[rule]


class PodCounts:
    """Counts pods by selector, node and topology domain."""

    def __init__(self, node_infos: Sequence[NodeInfo]) -> None:
        self.size, self.masks = len(node_infos), FilterMasks(node_infos)
        self._pods: dict[PodIdentity, ByNode] = {}
        self._with_label: defaultdict[tuple[str, str], list[PodIdentity]] = defaultdict(list)
        self._members: dict[PodGroup, ByNode] = {}
        self._groups: SelectorIndex[PodGroup] = SelectorIndex()

    def count(self, pod: PodIdentity, node: int, change: int) -> None:
        if pod not in self._pods:
            self._pods[pod] = Counter()
            for label in pod.labels:
                self._with_label[label].append(pod)
        self._pods[pod][node] += change
        for group in self._groups.selecting(pod.label_map):
            if group.includes(pod):
                self._members[group][node] += change

    def of(self, group: PodGroup) -> Counts:
        """A group is counted when it is first asked for, and then kept up to date."""
        if group not in self._members:
            members = self._members[group] = Counter[int]()
            selector = group.selectors[0].selector or ()
            having = [self._with_label.get(each, []) for each in fixed_labels(selector).items()]
            for pod in filter(group.includes, min(having, key=len) if having else self._pods):
                members.update(self._pods[pod])
            self._groups.add(selector, group)
        return self.per_node([self._members[group]])

    def spread(
        self, spread: TopologySpread, all_spreads: Sequence[TopologySpread], wanted: NodeConstraints
    ) -> tuple[Mask, Counts]:
        """Return the nodes that count for a spread, and the matching pods in each one's domain."""
        pod_selector = spread.term.pod_selector
        eligible = np.logical_and.reduce([self.has(each.term.key) for each in all_spreads])
        if spread.honours_affinity:
            eligible = eligible & self.masks.passing(wanted, Reason.OS, Reason.SELECTOR)
        if spread.honours_taints:
            eligible = eligible & self.masks.passing(wanted, Reason.TAINTS)
        # An empty selector counts no pod, though it selects the newcomer.
        lasting = self.of(PodGroup((pod_selector,), lasting=True)) * bool(pod_selector.selector)
        return eligible, self.per_domain(spread.term.key, lasting * eligible)

    def has(self, key: str) -> Mask:
        return ~self.masks.column(key).among([None])

    def per_node(self, counters: Iterable[ByNode]) -> Counts:
        counts = np.zeros(self.size, dtype=np.int64)
        for counter in counters:
            counts[list(counter)] += np.fromiter(counter.values(), np.int64, len(counter))
        return counts

    def per_domain(self, key: str, per_node: Counts) -> Counts:
        """Give each node the sum over its domain. A node without the label is in none."""
        codes = self.masks.column(key).codes
        sums: Counts = np.bincount(codes, per_node).astype(np.int64)[codes] * self.has(key)
        return sums
