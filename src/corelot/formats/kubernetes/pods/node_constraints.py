"""What a pod asks of a node, and the names of the hard constraints that we cannot evaluate."""

from collections.abc import Iterator
from typing import Any, TypedDict

from msgspec.structs import replace

from corelot.formats.config.workloads import KEYS, read_label_pairs
from corelot.formats.kubernetes.fields import memoize, one_of, read_requirement, required
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value, optional
from corelot.model.node_constraints import (
    NO_EXECUTE,
    NO_SCHEDULE,
    PREFER_NO_SCHEDULE,
    NodeConstraints,
    NodeTerms,
    Operator,
    Requirement,
    Toleration,
)

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

_UNSUPPORTED_LISTS = ("resourceClaims", "schedulingGates")
_UNSUPPORTED_REFERENCES = ("workloadRef", "schedulingGroup")


class _Present(TypedDict):
    """It matters only that the field is there."""


class _BindingVolumes(TypedDict, total=False):
    """Disks that attach to only so many nodes, or only within a zone."""

    awsElasticBlockStore: _Present
    azureDisk: _Present
    cinder: _Present
    gcePersistentDisk: _Present
    iscsi: _Present
    portworxVolume: _Present
    rbd: _Present
    vsphereVolume: _Present


class _SpecFields(TypedDict, total=False):
    nodeSelector: Any
    affinity: Any
    tolerations: Any
    os: Any
    volumes: list[_BindingVolumes]
    resourceClaims: list[_Present]
    schedulingGates: list[_Present]
    workloadRef: _Present
    schedulingGroup: _Present


@memoize(_SpecFields)
def read_node_constraints(spec: Value) -> NodeConstraints:
    tolerations = optional(spec, "tolerations", _read_tolerations, ())
    unsupported = list(_unsupported(spec))
    if None in tolerations:
        unsupported.append("tolerations.operator")
    return NodeConstraints(
        selector=optional(spec, "nodeSelector", read_label_pairs, ()),
        terms=optional(spec, f"affinity.nodeAffinity.{REQUIRED}", read_terms, None),
        tolerations=tuple(filter(None, tolerations)),
        os=optional(spec, "os.name", KEYS["os"], None),
        unsupported=tuple(dict.fromkeys(unsupported)),
    )


def read_effect(value: Value) -> str:
    return one_of(NO_SCHEDULE, NO_EXECUTE, PREFER_NO_SCHEDULE)(value)


def named(node: str) -> Requirement:
    return Requirement(None, Operator.IN, (node,))


def only_node(constraints: NodeConstraints) -> str | None:
    """Return the node that an affinity names, if it is written as a DaemonSet writes it."""
    match constraints.terms:
        case [[Requirement(None, Operator.IN, [node])]]:
            return node
    return None


def assigned_to(node: str, constraints: NodeConstraints) -> NodeConstraints:
    """Apply a template's `nodeName`. Such pods meet no scheduler, so NoSchedule lets them by."""
    terms = tuple((*term, named(node)) for term in constraints.terms or () if term)
    return replace(
        constraints,
        terms=((named(node),),) if constraints.terms is None else terms,
        tolerations=(*constraints.tolerations, Toleration("", None, NO_SCHEDULE)),
    )


def read_terms(value: Value) -> NodeTerms:
    example = "[{matchExpressions: [...]}]"
    return required(value, "nodeSelectorTerms", fields.list_of(read_node_term), example)


def read_node_term(term: Value) -> tuple[Requirement, ...]:
    def read_field(field: Value) -> Requirement:
        required(field, "key", one_of("metadata.name"), "metadata.name")
        return replace(read_requirement(field), key=None)

    on_labels = optional(term, "matchExpressions", fields.list_of(read_requirement), ())
    return on_labels + optional(term, "matchFields", fields.list_of(read_field), ())


@memoize()
def _read_tolerations(value: Value) -> tuple[Toleration | None, ...]:
    return fields.list_of(_read_toleration)(value)


def _read_toleration(value: Value) -> Toleration | None:
    """Return None for one that compares numbers."""
    stated: Value = {key: each for key, each in fields.mapping(value).items() if each != ""}
    operator = optional(stated, "operator", one_of("Equal", "Exists", "Lt", "Gt"), "Equal")
    key = optional(stated, "key", fields.word, "")
    effect = optional(stated, "effect", read_effect, "")
    if operator == "Exists":
        return Toleration(key, None, effect)
    if not key:
        raise FieldError("name a key, or tolerate all of them with `operator: Exists`")
    wanted = optional(stated, "value", fields.text, "")
    return Toleration(key, wanted, effect) if operator == "Equal" else None


def _unsupported(spec: Value) -> Iterator[str]:
    entries = fields.list_of(fields.mapping)
    for volume in optional(spec, "volumes", entries, ()):
        sources = (key for key, source in volume.items() if source is not None)
        yield from (f"volumes.{key}" for key in sources if key in _BindingVolumes.__optional_keys__)
    for field in _UNSUPPORTED_LISTS:
        if optional(spec, field, entries, ()):
            yield field
    for field in _UNSUPPORTED_REFERENCES:
        if optional(spec, field, fields.mapping, None) is not None:
            yield field
