"""What a pod asks of the pods around it, and what they see of it."""

from __future__ import annotations

from functools import cached_property

from msgspec import Struct
from msgspec.structs import astuple

from corelot.model.node_constraints import NodeTerms, Requirement
from corelot.model.selectors import Labels, Selector, selects

ANY_ADDRESS = "0.0.0.0"


class HostPort(Struct, frozen=True):
    """A port of the node that only one pod can have."""

    number: int
    protocol: str = "TCP"
    address: str = ANY_ADDRESS


class PodSelector(Struct, frozen=True):
    """The pods that a rule is about."""

    selector: Selector | None
    """None selects no pod."""
    namespaces: tuple[str, ...]
    namespace_selector: Selector | None = None

    def includes(self, pod: PodIdentity) -> bool:
        if self.selector is None or not selects(self.selector, pod.label_map):
            return False
        return pod.namespace in self.namespaces or (
            self.namespace_selector is not None
            and selects(self.namespace_selector, dict(pod.namespace_labels))
        )

    def __str__(self) -> str:
        if self.selector is None:
            return "no pod"
        return " and ".join(map(str, self.selector)) or "any labels"


class PodAffinityTerm(Struct, frozen=True):
    """Nodes with the same value for the label `key` are one domain."""

    pod_selector: PodSelector
    key: str


class TopologySpread(Struct, frozen=True):
    """A `topologySpreadConstraint`."""

    term: PodAffinityTerm
    max_skew: int = 1
    min_domains: int = 1
    honours_affinity: bool = True
    honours_taints: bool = False


class Preferences(Struct, frozen=True, kw_only=True):
    """Where a pod would rather be. Each term comes with its weight."""

    nodes: tuple[tuple[int, tuple[Requirement, ...]], ...] = ()
    pods: tuple[tuple[int, PodAffinityTerm], ...] = ()
    """Anti-affinity has a negative weight."""
    spreads: tuple[TopologySpread, ...] = ()


class VolumePool(Struct, frozen=True, eq=False):
    """The unclaimed volumes of a class for which nothing makes more."""

    storage_class: str
    volumes: tuple[tuple[int, tuple[NodeTerms, ...]], ...]
    """The size of each, and what a node must meet to reach it. The smallest comes first."""


class NewClaim(Struct, frozen=True):
    """A claim that gets its volume where its first pod goes."""

    name: str
    size: int = 0
    one_node: bool = False
    """It is ReadWriteOnce, so all its pods must share a node."""
    pool: VolumePool | None = None


class PodConstraints(Struct, frozen=True, kw_only=True):
    """A pod's constraints that depend on other pods, and its preferences."""

    ports: tuple[HostPort, ...] = ()
    sole_claims: tuple[str, ...] = ()
    """The claims that only one pod may use, each as NAMESPACE/NAME."""
    affinity: tuple[PodAffinityTerm, ...] = ()
    anti_affinity: tuple[PodAffinityTerm, ...] = ()
    spreads: tuple[TopologySpread, ...] = ()
    attachments: tuple[tuple[str, str], ...] = ()
    """The CSI driver and the handle of each volume whose driver has a limit on some node."""
    new_claims: tuple[NewClaim, ...] = ()
    preferences: Preferences | None = None

    def __bool__(self) -> bool:
        return any(astuple(self))


class PodIdentity(Struct, frozen=True, kw_only=True, dict=True, cache_hash=True):
    """A pod as the constraints of other pods see it."""

    namespace: str
    labels: tuple[tuple[str, str], ...] = ()
    namespace_labels: tuple[tuple[str, str], ...] = ()
    terminating: bool = False
    pod_constraints: PodConstraints = PodConstraints()

    @cached_property
    def label_map(self) -> Labels:
        return dict(self.labels)
