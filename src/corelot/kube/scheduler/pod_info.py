"""A pod as the scheduler counts it. No I/O."""

from functools import lru_cache
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from corelot.auction.types import PendingInstance
from corelot.formats.kubernetes.contract import SCHEDULER_NAME, unmanaged
from corelot.formats.kubernetes.fields import REMEMBERED
from corelot.formats.kubernetes.index import Key, Kind
from corelot.formats.kubernetes.pods.annotations import KATALYST, OURS
from corelot.formats.kubernetes.pods.pod import Pod, read_pod
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.resource_list import CPU
from corelot.formats.kubernetes.volumes import VolumeIndex
from corelot.kube.client.api import Object
from corelot.kube.client.events import PodRef
from corelot.model.workload import SHARE, NumaPolicy, Qos, Request, Workload, WorkloadType

Name = TypeVar("Name", int, str)

KUBELET_CPU = "allocatable millicores"
"""The kubelet counts every pod's CPU request, whatever its class here, and fails those too many."""


class PodInfo(NamedTuple):
    ref: PodRef
    version: str
    pod: Pod
    ours: bool
    waits: bool
    """It is ours, and can be placed now."""
    verdict: str
    """The message of its PodScheduled condition, if that is false."""


def read_pod_info(value: Object) -> PodInfo:
    metadata, spec = value["metadata"], value["spec"]
    key = Key(Kind.POD, metadata["namespace"], metadata["name"])
    pod = read_pod(key, value)
    held_back = pod.template.node or pod.terminating or spec.get("schedulingGates")
    conditions = value.get("status", {}).get("conditions", ())
    messages = (
        c.get("message", "")
        for c in conditions
        if (c["type"], c["status"]) == ("PodScheduled", "False")
    )
    return PodInfo(
        PodRef(key.namespace, key.name, metadata["uid"]),
        metadata["resourceVersion"],
        pod,
        ours=(ours := spec.get("schedulerName") == SCHEDULER_NAME),
        waits=ours and not held_back,
        verdict=next(messages, ""),
    )


def item_of(pod_info: PodInfo, around: VolumeIndex, *, managed: bool) -> PendingInstance:
    """`managed` is whether its annotations count. Pods are known by uid, since names recur."""
    pod, template = pod_info.pod, pod_info.pod.template
    workload = template.workload if managed else unmanaged(template.workload, template.demand)
    owner = pod.owner or pod.key
    workload = replace(
        workload,
        name=owner.title,
        type=WorkloadType.TASK if owner.kind == Kind.JOB else workload.type,
        request=_for_kubelet(workload.request, template.demand),
    )
    identity = around.identity(pod.key.namespace, template, terminating=pod.terminating)
    return PendingInstance(pod_info.ref.uid, workload, 0, pod=identity)


def needs_pinning(request: Request) -> bool:
    return (request.qos, request.numa, request.pool) != (Qos.SHARED, NumaPolicy.ANY, SHARE)


def is_dedicated_unasked(pod: Pod) -> bool:
    """A Guaranteed pod of whole CPUs gets its own where it can, but has not asked for them."""
    template = pod.template
    if any(name in (f"{OURS}qos", f"{KATALYST}qos_level") for name, _ in template.annotations):
        return False
    plain = unmanaged(template.workload, template.demand).request
    return template.workload.request == replace(plain, qos=Qos.DEDICATED)


@lru_cache(maxsize=REMEMBERED)
def _for_kubelet(request: Request, demand: PodRequests) -> Request:
    """Annotations can ask for more than the pod's requests, but never hide those."""
    own = unmanaged(Workload(name=""), demand).request

    def most(*amounts: tuple[tuple[Name, int], ...]) -> tuple[tuple[Name, int], ...]:
        return tuple(dict(sorted(pair for each in amounts for pair in each if pair[1])).items())

    return replace(
        request,
        memory=max(request.memory, own.memory),
        disk=max(request.disk, own.disk),
        hugepages=most(request.hugepages, own.hugepages),
        resources=most(
            request.resources, own.resources, ((KUBELET_CPU, dict(demand.amounts).get(CPU, 0)),)
        ),
    )
