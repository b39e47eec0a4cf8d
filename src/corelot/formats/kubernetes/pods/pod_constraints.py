"""A pod's constraints that depend on other pods, and its preferences."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypedDict, TypeVar

from corelot.formats.kubernetes.fields import memoize, one_of, read_selector, required
from corelot.formats.kubernetes.pods.node_constraints import REQUIRED, read_node_term
from corelot.formats.kubernetes.pods.requests import is_sidecar
from corelot.formats.text import fields
from corelot.formats.text.fields import Reader, Value, optional
from corelot.model.node_constraints import Operator, Requirement
from corelot.model.pod_constraints import (
    ANY_ADDRESS,
    HostPort,
    PodAffinityTerm,
    PodConstraints,
    PodSelector,
    Preferences,
    TopologySpread,
)
from corelot.model.selectors import Labels, Selector

T = TypeVar("T")

_NO_POD_CONSTRAINTS, _NO_PREFERENCES = PodConstraints(), Preferences()
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_POLICY = one_of("Honor", "Ignore")
_EXAMPLE_KEY = "kubernetes.io/hostname"


class _ContainerFields(TypedDict, total=False):
    ports: Any
    restartPolicy: Any


class _PortFields(TypedDict, total=False):
    hostNetwork: Any
    containers: list[_ContainerFields]
    initContainers: list[_ContainerFields]


def read_pod_constraints(namespace: str, labels: Labels, spec: Value) -> PodConstraints:
    ports, found = _read_ports(spec), fields.mapping(spec)
    if not (ports or found.get("affinity") or found.get("topologySpreadConstraints")):
        return _NO_POD_CONSTRAINTS
    read_term = partial(_read_term, namespace, labels)
    terms, read_spreads = (
        fields.list_of(read_term),
        fields.list_of(partial(_read_spread, namespace, labels)),
    )
    spreads = optional(spec, "topologySpreadConstraints", read_spreads, ())
    avoided = _weighted(spec, "podAntiAffinity", "podAffinityTerm", read_term)
    preferences = Preferences(
        nodes=tuple(
            e for e in _weighted(spec, "nodeAffinity", "preference", read_node_term) if e[1]
        ),
        pods=(
            *_weighted(spec, "podAffinity", "podAffinityTerm", read_term),
            *((-weight, term) for weight, term in avoided),
        ),
        spreads=tuple(each for each, is_hard in spreads if not is_hard),
    )
    return PodConstraints(
        ports=ports,
        affinity=optional(spec, f"affinity.podAffinity.{REQUIRED}", terms, ()),
        anti_affinity=optional(spec, f"affinity.podAntiAffinity.{REQUIRED}", terms, ()),
        spreads=tuple(each for each, is_hard in spreads if is_hard),
        preferences=None if preferences == _NO_PREFERENCES else preferences,
    )


def _weighted(spec: Value, kind: str, key: str, read: Reader[T]) -> tuple[tuple[int, T], ...]:
    def read_entry(entry: Value) -> tuple[int, T]:
        return required(entry, "weight", fields.count, "100"), required(entry, key, read, "{...}")

    return optional(spec, f"affinity.{kind}.{_PREFERRED}", fields.list_of(read_entry), ())


def _read_term(namespace: str, labels: Labels, term: Value) -> PodAffinityTerm:
    named = optional(term, "namespaces", fields.list_of(fields.word), ())
    chosen = optional(term, "namespaceSelector", read_selector, None)
    own = () if named or chosen is not None else (namespace,)
    pod_selector = PodSelector(_read_pod_selector(labels, term), named + own, chosen)
    return PodAffinityTerm(pod_selector, required(term, "topologyKey", fields.word, _EXAMPLE_KEY))


def _read_spread(namespace: str, labels: Labels, value: Value) -> tuple[TopologySpread, bool]:
    """Also tell whether it must hold."""
    known = one_of("DoNotSchedule", "ScheduleAnyway")
    pod_selector = PodSelector(_read_pod_selector(labels, value), (namespace,))
    spread = TopologySpread(
        PodAffinityTerm(pod_selector, required(value, "topologyKey", fields.word, _EXAMPLE_KEY)),
        max_skew=optional(value, "maxSkew", fields.count, 1),
        min_domains=optional(value, "minDomains", fields.count, 1),
        honours_affinity=optional(value, "nodeAffinityPolicy", _POLICY, "Honor") == "Honor",
        honours_taints=optional(value, "nodeTaintsPolicy", _POLICY, "Ignore") == "Honor",
    )
    return spread, optional(value, "whenUnsatisfiable", known, None) != "ScheduleAnyway"


def _read_pod_selector(labels: Labels, rule: Value) -> Selector | None:
    """The server merges the label keys into a pod's selector, but not into a template's."""
    selector = optional(rule, "labelSelector", read_selector, None)
    if selector is None:
        return None
    merged = {(each.key, each.operator) for each in selector if len(each.values) == 1}
    return selector + tuple(
        Requirement(key, operator, (labels[key],))
        for field, operator in (
            ("matchLabelKeys", Operator.IN),
            ("mismatchLabelKeys", Operator.NOT_IN),
        )
        for key in optional(rule, field, fields.list_of(fields.word), ())
        if key in labels and (key, operator) not in merged
    )


@memoize(_PortFields)
def _read_ports(spec: Value) -> tuple[HostPort, ...]:
    on_host_network = optional(spec, "hostNetwork", fields.boolean, False)

    def read_port(port: Value) -> HostPort:
        number = optional(port, "hostPort", fields.count, 0)
        return HostPort(
            number or optional(port, "containerPort", fields.count, 0) * on_host_network,
            optional(port, "protocol", fields.text, "") or "TCP",
            optional(port, "hostIP", fields.text, "") or ANY_ADDRESS,
        )

    def of_container(container: Value) -> tuple[HostPort, ...]:
        return optional(container, "ports", fields.list_of(read_port), ())

    def lasting() -> Iterator[tuple[HostPort, ...]]:
        yield from optional(spec, "containers", fields.list_of(of_container), ())
        sidecars = fields.list_of(lambda each: of_container(each) if is_sidecar(each) else ())
        yield from optional(spec, "initContainers", sidecars, ())

    return tuple(port for ports in lasting() for port in ports if port.number)
