"""Pods, and the templates that controllers make them from."""

from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from corelot.allocate.numa_assignment import NumaAssignment
from corelot.formats.config.workloads import read_labels
from corelot.formats.kubernetes.contract import SCHEDULER_NAME, read_assignment
from corelot.formats.kubernetes.fields import memoize, optional, required
from corelot.formats.kubernetes.index import Key, Kind, is_stored, is_terminating, read_owner
from corelot.formats.kubernetes.pods.annotations import (
    OURS,
    Annotations,
    describe,
    read_annotations,
)
from corelot.formats.kubernetes.pods.node_constraints import read_node_constraints
from corelot.formats.kubernetes.pods.pod_constraints import read_pod_constraints
from corelot.formats.kubernetes.pods.requests import (
    PodRequests,
    read_requests,
    read_requests_leniently,
)
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value
from corelot.model.errors import InputError
from corelot.model.node_constraints import NodeConstraints
from corelot.model.pod_constraints import PodConstraints
from corelot.model.selectors import Labels
from corelot.model.workload import Workload

_MIRROR = "kubernetes.io/config.mirror"
_TAKING_ROOM = "nodeName", "containers", "initContainers", "resources", "overhead", "hostNetwork"
_NO_CONSTRAINTS = NodeConstraints()

_read_labels = memoize()(read_labels)


class Template(Struct, frozen=True, eq=False, gc=False):
    workload: Workload
    """It has no name yet; equal pods share it."""
    demand: PodRequests
    labels: Labels
    node: str
    pod_constraints: PodConstraints
    claims: tuple[str, ...]
    annotations: Annotations
    fault: str
    """What could not be read of a pod in a cluster. If it is pending, it is not placed."""
    priority_class: str
    priority: int | None
    """As the server filled it in from the class."""
    runtime_class: str
    milli_bytes: bool
    """It has a size such as `512m`, which is half a byte."""


class Pod(Struct, frozen=True, eq=False, gc=False):
    key: Key
    template: Template
    owner: Key | None
    phase: str
    terminating: bool
    static: bool
    numa_assignment: NumaAssignment | None
    """What our scheduler fixed for it. None if its node's agent is to treat it as any pod."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


def read_pod(key: Key, value: Value) -> Pod:
    """Whatever a server has accepted is read, if only in part: it takes room all the same."""
    try:
        return _read_pod(key, value)
    except FieldError as error:
        if not optional(value, "metadata", is_stored, False):
            raise
        fault = str(error)
    *careful, last = _reductions(value)
    for reduced in careful:
        with suppress(FieldError):
            return _with_fault(_read_pod(key, reduced), fault)
    return _with_fault(_read_pod(key, last), fault)


def _reductions(pod: Any) -> list[Value]:
    """Return a pod without its owners, then with only what takes room, then as a whole node."""
    metadata = {**pod["metadata"], "ownerReferences": None}
    spec = optional(pod, "spec", fields.mapping, None) or {}
    node = {"nodeName": spec.get("nodeName")}
    phase = {"phase": optional(pod, "status.phase", fields.text, "")}
    everything: Any = {"containers": [{"resources": {"requests": {"cpu": "1E", "memory": "1E"}}}]}
    return [
        {**pod, "metadata": metadata},
        {**pod, "metadata": metadata, "spec": {key: spec.get(key) for key in _TAKING_ROOM}},
        {"metadata": {"uid": ""}, "spec": {**node, **everything}, "status": dict(phase)},
    ]


def _with_fault(pod: Pod, fault: str) -> Pod:
    workload = pod.template.workload
    barred = replace(workload, constraints=replace(workload.constraints, unsupported=(fault,)))
    return replace(pod, template=replace(pod.template, workload=barred, fault=fault))


def _read_pod(key: Key, value: Value) -> Pod:
    metadata = required(value, "metadata", fields.mapping, "{name: web}")
    owner = fields.under("metadata", partial(read_owner, namespace=key.namespace), metadata)
    annotations = optional(value, "metadata.annotations", fields.mapping, ())
    template = read_template(value, namespace=key.namespace, stored=is_stored(metadata))
    numa_assignment = None
    if annotations and optional(value, "spec.schedulerName", fields.text, "") == SCHEDULER_NAME:
        with suppress(InputError):  # The agent reports it.
            numa_assignment = read_assignment(annotations, template.node)
    return Pod(
        key=key,
        template=template,
        numa_assignment=numa_assignment,
        owner=owner,
        phase=optional(value, "status.phase", fields.text, ""),
        terminating=is_terminating(metadata),
        static=_MIRROR in annotations or (owner is not None and owner.kind == Kind.NODE),
    )


def read_template(value: Value, *, namespace: str, stored: bool) -> Template:
    try:
        demand, milli_bytes = read_requests(value), False
    except FieldError:
        if not stored:
            raise
        # The server took it, and one tenant's slip must not stop the plan for a whole cluster.
        demand, milli_bytes = read_requests_leniently(value), True
    constraints = optional(value, "spec", read_node_constraints, _NO_CONSTRAINTS)
    priority = optional(value, "spec.priority", fields.integer, None)
    annotations, fault = optional(value, "metadata.annotations", read_annotations, ()), ""
    try:
        workload = describe(demand, constraints, priority or 0, annotations)
    except FieldError as error:
        located = FieldError(error.cause, "metadata", "annotations", *error.path)
        if not stored:
            raise located from None
        fault = str(located)
        barred = replace(constraints, unsupported=(*constraints.unsupported, fault))
        workload = describe(demand, barred, priority or 0, ())
    labels: Labels = optional(value, "metadata.labels", _read_labels, {})
    overridden = f"{OURS}priority" in dict(annotations)
    return Template(
        workload=workload,
        demand=demand,
        labels=labels,
        node=optional(value, "spec.nodeName", _name, ""),
        pod_constraints=required(
            value, "spec", partial(read_pod_constraints, namespace, labels), "{containers: [...]}"
        ),
        claims=tuple(filter(None, optional(value, "spec.volumes", fields.list_of(_claim), ()))),
        annotations=annotations,
        fault=fault,
        priority_class="" if overridden else optional(value, "spec.priorityClassName", _name, ""),
        priority=priority,
        runtime_class=optional(value, "spec.runtimeClassName", _name, ""),
        milli_bytes=milli_bytes,
    )


def _claim(volume: Value) -> str:
    return optional(volume, "persistentVolumeClaim.claimName", fields.word, "")


def _name(value: Value) -> str:
    return "" if value == "" else fields.word(value)
