"""How many pods of some kind each node has, kept up to date during an auction."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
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
T = TypeVar("T")


_CACHED_SPREADS = 256
_DENSE_FROM = 64  # Pods on one node in so many are kept as an array too.


class ByNode:
    """A count for each node."""

    __slots__ = ("_array", "counts")

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self._array: Counts | None = None

    def add(self, node: int, change: int) -> None:
        self.counts[node] += change
        if self._array is not None:
            self._array[node] += change

    def array(self, size: int) -> Counts:
        """The result holds until the next change, and must not be written to."""
        if self._array is not None:
            return self._array
        array = np.zeros(size, dtype=np.int64)
        array[list(self.counts)] = list(self.counts.values())
        if len(self.counts) * _DENSE_FROM >= size:
            self._array = array
        return array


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
        self._on_nodes: defaultdict[T, ByNode] = defaultdict(ByNode)
        self._index: SelectorIndex[tuple[PodSelector, T]] = SelectorIndex()

    def count(self, about: PodSelector, rule: T, node: int, change: int) -> None:
        if about.selector is not None and rule not in self._on_nodes:
            self._index.add(about.selector, (about, rule))
        self._on_nodes[rule].add(node, change)

    def about(self, pod: PodIdentity) -> Iterator[tuple[T, ByNode]]:
        for pod_selector, rule in self._index.selecting(pod.label_map):
            if pod_selector.includes(pod):
                yield rule, self._on_nodes[rule]


class PodCounts:
    """Counts pods by selector, node and topology domain."""

    def __init__(self, node_infos: Sequence[NodeInfo]) -> None:
        self.size, self.masks = len(node_infos), FilterMasks(node_infos)
        self._pods: dict[PodIdentity, Counter[int]] = {}
        self._with_label: defaultdict[tuple[str, str], list[PodIdentity]] = defaultdict(list)
        self._members: dict[PodGroup, ByNode] = {}
        self._groups: SelectorIndex[PodGroup] = SelectorIndex()
        self.has = cache(lambda key: ~self.masks.column(key).among([None]))
        self._domains = lru_cache(_CACHED_SPREADS)(self._find_domains)

    def count(self, pod: PodIdentity, node: int, change: int) -> None:
        if pod not in self._pods:
            self._pods[pod] = Counter()
            for label in pod.labels:
                self._with_label[label].append(pod)
        self._pods[pod][node] += change
        for group in self._groups.selecting(pod.label_map):
            if group.includes(pod):
                self._members[group].add(node, change)

    def of(self, group: PodGroup) -> Counts:
        """A group is counted when it is first asked for, and then kept up to date."""
        if group not in self._members:
            members = self._members[group] = ByNode()
            selector = group.selectors[0].selector or ()
            having = [self._with_label.get(each, []) for each in fixed_labels(selector).items()]
            for pod in filter(group.includes, min(having, key=len) if having else self._pods):
                members.counts.update(self._pods[pod])
            self._groups.add(selector, group)
        return self._members[group].array(self.size)

    def spread(
        self, spread: TopologySpread, all_spreads: Sequence[TopologySpread], wanted: NodeConstraints
    ) -> tuple[Mask, int, Counts]:
        """Return the nodes that count for a spread, their domains, and the pods in each one's."""
        key, pod_selector = spread.term.key, spread.term.pod_selector
        honoured = (Reason.OS, Reason.SELECTOR) * spread.honours_affinity
        honoured += (Reason.TAINTS,) * spread.honours_taints
        keys = tuple(each.term.key for each in all_spreads)
        eligible, domains = self._domains(key, keys, wanted, honoured)
        # An empty selector counts no pod, though it selects the newcomer.
        counted = eligible if pod_selector.selector else 0
        lasting = self.of(PodGroup((pod_selector,), lasting=True))
        return eligible, domains, self.per_domain(key, lasting * counted)

    def per_node(self, counters: Iterable[ByNode]) -> Counts:
        return sum((each.array(self.size) for each in counters), np.zeros(self.size, np.int64))

    def per_domain(self, key: str, per_node: Counts) -> Counts:
        """Give each node the sum over its domain. A node without the label is in none."""
        column = self.masks.column(key)
        if len(column.distinct) < self.size:
            per_node = np.bincount(column.codes, per_node).astype(np.int64)[column.codes]
        return per_node * self.has(key) if None in column.distinct else per_node

    def _find_domains(
        self, key: str, keys: Sequence[str], wanted: NodeConstraints, honoured: Sequence[Reason]
    ) -> tuple[Mask, int]:
        eligible = np.logical_and.reduce([*map(self.has, keys)])
        if honoured:
            eligible = eligible & self.masks.passing(wanted, *honoured)
        return eligible, len(np.unique(self.masks.column(key).codes[eligible]))
