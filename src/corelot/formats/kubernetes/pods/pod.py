"""Pods, and the templates that controllers make them from."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from corelot.allocate.scheduler_assignment import NumaAssignment
from corelot.formats.config.workloads import read_labels
from corelot.formats.kubernetes.fields import memoize, required
from corelot.formats.kubernetes.index import Key, Kind, is_stored, is_terminating, read_owner
from corelot.formats.kubernetes.pods.annotations import (
    Annotations,
    describe,
    read_annotations,
)
from corelot.formats.kubernetes.pods.claims import ClaimTemplates, claim_name, ephemeral_claim
from corelot.formats.kubernetes.pods.gang import Gang, read_gang
from corelot.formats.kubernetes.pods.node_constraints import read_node_constraints
from corelot.formats.kubernetes.pods.pod_constraints import read_pod_constraints
from corelot.formats.kubernetes.pods.requests import (
    PodRequests,
    read_requests,
    read_requests_leniently,
)
from corelot.formats.kubernetes.scheduler_contract import (
    OPT_OUT,
    PINNED,
    REQUIRED_PLUGINS,
    SCHEDULER_NAME,
    read_assignment,
)
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value, optional
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.node_constraints import NodeConstraints
from corelot.model.pod_constraints import PodConstraints
from corelot.model.selectors import Labels
from corelot.model.workload import Workload

_MIRROR = "kubernetes.io/config.mirror"
_TAKING_ROOM = "nodeName", "containers", "initContainers", "resources", "overhead", "hostNetwork"
_NO_CONSTRAINTS = NodeConstraints()

_read_labels = memoize()(read_labels)


class Template(Struct, frozen=True, eq=False, gc=False):
    """What the spec and the annotations of a pod ask for."""

    workload: Workload
    """It has no name yet; equal pods share it."""
    requests: PodRequests
    node: str
    labels: Labels = {}
    pod_constraints: PodConstraints = PodConstraints()
    claims: tuple[str, ...] = ()
    ephemeral: ClaimTemplates = ()
    """By volume. For a pod, the claims that are made from these are among `claims`."""
    annotations: Annotations = ()
    fault: str = ""
    """What could not be read of a pod in a cluster. If it is pending, it is not placed."""
    priority: int | None = None
    """As the server filled it in from the class."""
    milli_bytes: bool = False
    """It has a size such as `512m`, which is half a byte."""


class PodRef(NamedTuple):
    """What names a pod to the API server."""

    namespace: str
    name: str
    uid: str

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"


class Pod(Struct, frozen=True, eq=False, gc=False):
    """A pod, as `plan`, the scheduler and the node agent all read it."""

    key: Key
    uid: str
    version: str
    created: str
    template: Template
    owner: Key | None
    phase: str
    terminating: bool
    static: bool
    mirrors: str
    """The uid under which the runtime knows a static pod."""
    ours: bool
    """Its scheduler is corelot."""
    opts_out: bool = False
    gated: bool = False
    preempts: bool = True
    unschedulable: str = ""
    """The message of its PodScheduled condition, if that is false."""
    nominated: str = ""
    """The node on which a scheduler has preempted others for it."""
    gang: Gang | None = None
    requires_plugins: bool = False
    """It names NRI plugins that it must not start without."""
    numa_assignment: NumaAssignment | None = None
    assigned_cpus: CpuSet = EMPTY
    pinned: bool | None = None
    pinned_message: str = ""
    """These two are its agent's condition."""
    preempted: bool = False
    resizing: bool = False
    killed_at: str = ""
    """When its grace period ends, if it is terminating."""
    addresses: tuple[str, ...] = ()
    """Its IP addresses. They are read only if it has a latency target."""

    @property
    def ref(self) -> PodRef:
        return PodRef(self.key.namespace, self.key.name, self.uid)

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def schedulable(self) -> bool:
        return self.ours and not (self.template.node or self.terminating or self.gated)


def read_served_pod(value: Any) -> Pod:
    """Read a pod that comes from the API server."""
    return read_pod(Key(Kind.POD, value["metadata"]["namespace"], value["metadata"]["name"]), value)


def read_pod(key: Key, value: Value) -> Pod:
    """Whatever a server has accepted is read, if only in part: it takes room all the same."""
    metadata = required(value, "metadata", fields.mapping, "{name: web}")
    stored = is_stored(metadata)
    try:
        owner = fields.under("metadata", partial(read_owner, namespace=key.namespace), metadata)
        template = read_template(value, namespace=key.namespace, stored=stored, pod=key.name)
    except FieldError as error:
        if not stored:
            raise
        owner, template = None, _barred(_readable_part(value, key.namespace), str(error))
    annotations = found if isinstance(found := metadata.get("annotations"), dict) else {}
    pod = Pod(
        key=key,
        uid=str(metadata.get("uid", "")),
        version=str(metadata.get("resourceVersion", "")),
        created=str(metadata.get("creationTimestamp") or ""),
        template=template,
        owner=owner,
        phase=optional(value, "status.phase", fields.text, ""),
        terminating=is_terminating(metadata),
        static=_MIRROR in annotations or (owner is not None and owner.kind == Kind.NODE),
        mirrors=str(annotations.get(_MIRROR, "")),
        ours=optional(value, "spec.schedulerName", fields.text, "") == SCHEDULER_NAME,
    )
    # Only what a cluster has stored has conditions, and most plans have many other pods.
    if not (stored or annotations or pod.ours):
        return pod
    listed = optional(value, "status.conditions", fields.list_of(fields.mapping), ())
    conditions = {str(each.get("type")): each for each in listed}
    pod = replace(
        pod,
        opts_out=annotations.get(OPT_OUT) == "true",
        requires_plugins=REQUIRED_PLUGINS in annotations,
        gang=read_gang(pod.owner or key, template.labels, annotations) if pod.ours else None,
    )
    if template.node:
        return _as_bound(pod, value, annotations, conditions)
    scheduled = conditions.get("PodScheduled", {})
    return replace(
        pod,
        gated=optional(value, "spec.schedulingGates", bool, False),
        preempts=optional(value, "spec.preemptionPolicy", fields.text, "") != "Never",
        unschedulable=str(scheduled.get("message", "")) * (scheduled.get("status") == "False"),
        nominated=optional(value, "status.nominatedNodeName", fields.text, ""),
    )


def _as_bound(
    pod: Pod, value: Value, annotations: dict[str, Value], conditions: dict[str, dict[str, Value]]
) -> Pod:
    if pod.template.workload.latency:
        listed = optional(value, "status.podIPs", fields.list_of(fields.mapping), ())
        pod = replace(pod, addresses=tuple(str(each.get("ip")) for each in listed))
    assigned, cpus = read_assignment(annotations, pod.template.node)
    pinned = conditions.get(PINNED, {})
    return replace(
        pod,
        numa_assignment=assigned,
        assigned_cpus=cpus,
        pinned=pinned.get("status") == "True" if pinned else None,
        pinned_message=str(pinned.get("message", "")),
        preempted=conditions.get("DisruptionTarget", {}).get("reason") == "PreemptionByScheduler",
        resizing="PodResizeInProgress" in conditions,
        killed_at=optional(value, "metadata.deletionTimestamp", fields.text, ""),
    )


def _readable_part(value: Value, namespace: str) -> Template:
    """Leave out ever more: of the spec all that takes no room, and then the metadata."""
    pod, spec = fields.mapping(value), optional(value, "spec", fields.mapping, None) or {}
    room: Value = {key: spec.get(key) for key in _TAKING_ROOM}
    for part in (pod, {**pod, "spec": room}, {**pod, "spec": room, "metadata": None}):
        with suppress(FieldError):
            return read_template(part, namespace=namespace, stored=True)
    node = optional(value, "spec.nodeName", _name, "")
    return Template(Workload(name=""), PodRequests(known=False), node)


def _barred(template: Template, fault: str) -> Template:
    return replace(template, workload=template.workload.barred(fault), fault=fault)


def read_template(value: Value, *, namespace: str, stored: bool, pod: str = "") -> Template:
    """`pod` is the name of the pod, unless this is a controller's template."""
    try:
        requests, milli_bytes = read_requests(value), False
    except FieldError:
        if not stored:
            raise
        # The server took it, and one user's mistake must not stop the plan for a whole cluster.
        requests, milli_bytes = read_requests_leniently(value), True
    constraints = optional(value, "spec", read_node_constraints, _NO_CONSTRAINTS)
    priority = optional(value, "spec.priority", fields.integer, None)
    annotations, fault = optional(value, "metadata.annotations", read_annotations, ()), ""
    try:
        workload = describe(requests, constraints, priority or 0, annotations)
    except FieldError as error:
        located = FieldError(error.cause, "metadata", "annotations", *error.path)
        if not stored:
            raise located from None
        fault = str(located)
        read = partial(describe, requests, constraints, priority or 0)
        workload = _with_valid_annotations(read, annotations).barred(fault)
    labels: Labels = optional(value, "metadata.labels", _read_labels, {})
    claims = optional(value, "spec.volumes", fields.list_of(claim_name), ())
    ephemeral = optional(value, "spec.volumes", fields.list_of(ephemeral_claim), ())
    claims += tuple(f"{pod}-{each[0]}" for each in ephemeral if each and pod)
    return Template(
        workload=workload,
        requests=requests,
        labels=labels,
        node=optional(value, "spec.nodeName", _name, ""),
        pod_constraints=required(
            value, "spec", partial(read_pod_constraints, namespace, labels), "{containers: [...]}"
        ),
        claims=tuple(filter(None, claims)),
        ephemeral=tuple(filter(None, ephemeral)),
        annotations=annotations,
        fault=fault,
        priority=priority,
        milli_bytes=milli_bytes,
    )


def _with_valid_annotations(
    read: Callable[[Annotations], Workload], given: Annotations
) -> Workload:
    """A pod that runs still holds what its other annotations gave it."""
    try:
        return read(given)
    except FieldError as error:
        rest = tuple(each for each in given if each[0] != error.path[0])
        return _with_valid_annotations(read, rest) if len(rest) < len(given) else read(())


def _name(value: Value) -> str:
    return "" if value == "" else fields.word(value)
