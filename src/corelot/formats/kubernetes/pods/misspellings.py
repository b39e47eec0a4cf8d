"""Refuse written fields that would otherwise drop a request or a constraint in silence.

Kubernetes keeps gaining fields, so most unknown ones pass. These do not: one that is nearly a field
that decides placement, one that belongs a level up or down, and any where the set has long been
closed.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from corelot.formats.kubernetes.fields import misspelling_of
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value
from corelot.model.errors import suggest


class _Level(NamedTuple):
    """The fields of one mapping that decide placement, each with the level below it."""

    known: Mapping[str, "_Level | None"]
    closed: bool = False
    misplaced: Mapping[str, str] = {}
    """Fields that belong elsewhere, and where."""


def _only(*plain: str, **nested: _Level) -> _Level:
    return _Level({**dict.fromkeys(plain), **nested}, closed=True)


def _among_others(*plain: str, **nested: _Level) -> _Level:
    return _only(*plain, **nested)._replace(closed=False)


def _affinity(required: _Level, preferred: _Level) -> _Level:
    return _only(
        requiredDuringSchedulingIgnoredDuringExecution=required,
        preferredDuringSchedulingIgnoredDuringExecution=preferred,
    )


_REQUIREMENT = _only("key", "operator", "values")
_SELECTOR = _only("matchLabels", matchExpressions=_REQUIREMENT)
_NODE_TERM = _only(matchExpressions=_REQUIREMENT, matchFields=_REQUIREMENT)
_POD_TERM = _only(
    *("topologyKey", "namespaces", "matchLabelKeys", "mismatchLabelKeys"),
    labelSelector=_SELECTOR,
    namespaceSelector=_SELECTOR,
)
_POD_AFFINITY = _affinity(_POD_TERM, _only("weight", podAffinityTerm=_POD_TERM))
_PLACING = {
    "nodeSelector": None,
    "priorityClassName": None,
    "tolerations": _only("key", "operator", "value", "effect", "tolerationSeconds"),
    "affinity": _only(
        nodeAffinity=_affinity(
            _only(nodeSelectorTerms=_NODE_TERM), _only("weight", preference=_NODE_TERM)
        ),
        podAffinity=_POD_AFFINITY,
        podAntiAffinity=_POD_AFFINITY,
    ),
    "topologySpreadConstraints": _among_others(
        *("maxSkew", "minDomains", "topologyKey", "whenUnsatisfiable", "matchLabelKeys"),
        *("nodeAffinityPolicy", "nodeTaintsPolicy"),
        labelSelector=_SELECTOR,
    ),
}
_RESOURCES = _only("requests", "limits", "claims")
_CONTAINER = _among_others(ports=_among_others("hostPort"), resources=_RESOURCES)._replace(
    misplaced=dict.fromkeys(_PLACING, "the pod's spec")
    | dict.fromkeys(("requests", "limits"), "`resources`")
)
_POD = _among_others(
    *("nodeName", "runtimeClassName", "hostNetwork", "resourceClaims", "volumes", "overhead"),
    containers=_CONTAINER,
    initContainers=_CONTAINER,
    resources=_RESOURCES,
)
_IN_AFFINITY = dict.fromkeys(("nodeAffinity", "podAffinity", "podAntiAffinity"), "`affinity`")
POD_SPEC = _Level(
    {**_POD.known, **_PLACING},
    misplaced=_IN_AFFINITY | dict.fromkeys(("requests", "limits"), "a container's `resources`"),
)
_CPU = _among_others(
    "sockets", "cores", "threads", "dedicatedCpuPlacement", "isolateEmulatorThread"
)
_DOMAIN = _among_others(
    cpu=_CPU,
    memory=_among_others("guest", "hugepages"),
    resources=_only("requests", "limits", "overcommitGuestOverhead"),
)._replace(
    misplaced=dict.fromkeys(_PLACING, "the spec, beside `domain`")
    | dict.fromkeys(_CPU.known, "`cpu`")
    | dict.fromkeys(("requests", "limits"), "`resources`")
    | {"hugepages": "`memory`"}
)
VM_SPEC = _Level(
    {"domain": _DOMAIN, "resourceClaims": None, **_PLACING},
    misplaced=_IN_AFFINITY | dict.fromkeys(_DOMAIN.known, "`domain`"),
)
TEMPLATE = _Level({}, misplaced=dict.fromkeys((*_PLACING, *_POD.known), "the template's spec"))
CONTROLLER_SPEC = _among_others(
    "replicas", "parallelism", "completions", "volumeClaimTemplates"
)._replace(misplaced=dict.fromkeys((*_PLACING, "resources"), "the template's spec"))


def check_fields(level: _Level, value: Value) -> None:
    """A value of the wrong type is left to its reader."""
    if isinstance(value, list):
        fields.list_of(partial(check_fields, level))(value)
    for key, item in value.items() if isinstance(value, dict) else ():
        if key in level.known:
            if below := level.known[key]:
                fields.under(key, partial(check_fields, below), item)
        elif home := level.misplaced.get(key):
            raise FieldError(f"Kubernetes has no such field here; move it into {home}", key)
        elif meant := misspelling_of(key, *level.known):
            raise FieldError(f"Kubernetes has no such field; did you mean {meant!r}?", key)
        elif level.closed:
            raise FieldError(f"Kubernetes has no such field; {suggest(key, level.known)}", key)
