"""A pod of this node, as the API server tells of it."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from corelot.allocate.numa_assignment import NumaAssignment
from corelot.formats.kubernetes.contract import (
    SCHEDULER_NAME,
    read_assignment,
    unmanaged,
    unrequested_cpus_error,
)
from corelot.formats.kubernetes.index import Key, Kind, is_terminating
from corelot.formats.kubernetes.pods.pod import read_pod
from corelot.formats.kubernetes.pods.requests import (
    PodRequests,
    is_sidecar,
    read_requests_leniently,
)
from corelot.formats.kubernetes.resource_list import CPU
from corelot.kube.client.api import Object
from corelot.kube.client.events import PodRef
from corelot.model.errors import InputError
from corelot.model.workload import Workload

OPT_OUT = "agent.corelot/opt-out"

_MIRROR = "kubernetes.io/config.mirror"


class ContainerSpec(NamedTuple):
    name: str
    millicores: int
    limit: int = 0
    """In millicores; 0 for none."""
    init: bool = False
    """It has ended before the next one starts, which a sidecar has not."""


class BoundPod(Struct, frozen=True, kw_only=True):
    ref: PodRef
    workload: Workload
    numa_assignment: NumaAssignment | None = None
    """None unless the agent is to manage it."""
    fault: str = ""
    """Why its annotations cannot be followed."""
    ours: bool = False
    """Its scheduler is corelot."""
    containers: tuple[ContainerSpec, ...] = ()
    """In the order in which they start."""
    main: str = ""
    limit: int = 0
    created: str = ""
    finished: bool = False
    terminating: bool = False
    mirrors: str = ""
    """The uid under which the runtime knows a static pod."""


def read_bound_pod(value: Object, node: str) -> BoundPod:
    metadata, spec = value["metadata"], value["spec"]
    annotations = metadata.get("annotations") or {}
    ref = PodRef(metadata["namespace"], metadata["name"], metadata["uid"])
    demand = _demand(value)
    pod = BoundPod(
        ref=ref,
        workload=_local(unmanaged(Workload(name=""), demand)),
        created=metadata.get("creationTimestamp", ""),
        finished=value.get("status", {}).get("phase") in ("Succeeded", "Failed"),
        terminating=is_terminating(metadata),
        mirrors=annotations.get(_MIRROR, ""),
    )
    if spec.get("schedulerName") != SCHEDULER_NAME:
        return pod
    containers, main = _containers(value), spec["containers"][0]["name"]
    pod = replace(pod, ours=True, containers=containers, main=main, limit=_pod_limit(spec))
    try:
        if (numa_assignment := read_assignment(annotations, node)) is None:
            return pod
        template = read_pod(Key(Kind.POD, ref.namespace, ref.name), value).template
    except InputError as error:
        return replace(pod, fault=str(error))
    if fault := template.fault or unrequested_cpus_error(template.workload, demand):
        return replace(pod, fault=fault)
    return replace(pod, workload=_local(template.workload), numa_assignment=numa_assignment)


def _local(workload: Workload) -> Workload:
    """The scheduler has seen to the constraints, and the kubelet counts disk and devices."""
    request = replace(workload.request, disk=0, resources=(), pins_vcpus=False)
    return Workload(name="", priority=workload.priority, request=request)


def _demand(pod: Object) -> PodRequests:
    try:
        return read_requests_leniently(pod)
    except InputError:  # It runs all the same.
        return PodRequests((), guaranteed=False, pinned_millicores=0)


def _millicores(spec: Object, status: Object | None = None) -> int:
    return dict(_demand({"spec": spec, "status": status}).amounts).get(CPU, 0)


def _containers(pod: Object) -> tuple[ContainerSpec, ...]:
    spec = pod["spec"]
    init = [(each, not is_sidecar(each)) for each in spec.get("initContainers", ())]
    return tuple(
        ContainerSpec(
            each["name"],
            _millicores({"containers": [each]}, pod.get("status")),
            _limit(each) or _limit(spec),
            ends,
        )
        for each, ends in [*init, *((each, False) for each in spec["containers"])]
    )


def _at_limits(owner: Object) -> Object:
    return {**owner, "resources": {"requests": owner.get("resources", {}).get("limits")}}


def _limit(owner: Object) -> int:
    return _millicores({"containers": [{"resources": _at_limits(owner)["resources"]}]})


def _pod_limit(spec: Object) -> int:
    """The kubelet limits a pod that has a limit of its own, or one on every container."""
    lists = {key: spec.get(key, ()) for key in ("initContainers", "containers")}
    if not _limit(spec) and not all(_limit(each) for listed in lists.values() for each in listed):
        return 0
    limited = {key: [*map(_at_limits, listed)] for key, listed in lists.items()}
    return _millicores({**_at_limits(spec), **limited})
