"""What a pod asks of the pods around it, and what they see of it."""

from __future__ import annotations

from functools import cached_property

from msgspec import Struct

from corelot.model.selectors import Labels, Selector, selects

ANY_ADDRESS = "0.0.0.0"


class HostPort(Struct, frozen=True):
    number: int
    protocol: str = "TCP"
    address: str = ANY_ADDRESS


class Kin(Struct, frozen=True):
    """The pods that a rule is about."""

    selector: Selector | None
    """None selects no pod."""
    namespaces: tuple[str, ...]
    namespace_selector: Selector | None = None

    def includes(self, pod: Persona) -> bool:
        if self.selector is None or not selects(self.selector, pod.label_map):
            return False
        return pod.namespace in self.namespaces or (
            self.namespace_selector is not None
            and selects(self.namespace_selector, dict(pod.namespace_labels))
        )

    def __str__(self) -> str:
        return (
            "no pod"
            if self.selector is None
            else " and ".join(map(str, self.selector)) or "any labels"
        )


class Term(Struct, frozen=True):
    """Nodes with the same value for the label `key` are one domain."""

    kin: Kin
    key: str


class Spread(Struct, frozen=True):
    term: Term
    max_skew: int = 1
    min_domains: int = 1
    heeds_affinity: bool = True
    heeds_taints: bool = False


class Ties(Struct, frozen=True, kw_only=True):
    ports: tuple[HostPort, ...] = ()
    sole_claims: tuple[str, ...] = ()
    """The claims that only one pod may use, each as NAMESPACE/NAME."""
    attractions: tuple[Term, ...] = ()
    aversions: tuple[Term, ...] = ()
    spreads: tuple[Spread, ...] = ()

    def __bool__(self) -> bool:
        return bool(
            self.ports or self.sole_claims or self.attractions or self.aversions or self.spreads
        )


class Persona(Struct, frozen=True, kw_only=True, dict=True, cache_hash=True):
    namespace: str
    labels: tuple[tuple[str, str], ...] = ()
    namespace_labels: tuple[tuple[str, str], ...] = ()
    terminating: bool = False
    ties: Ties = Ties()

    @cached_property
    def label_map(self) -> Labels:
        return dict(self.labels)
