"""What the scheduler counts a pod as requesting. No I/O."""

from functools import lru_cache
from typing import TypeVar

from msgspec.structs import replace

from corelot.auction.types import PendingInstance
from corelot.formats.kubernetes.fields import REMEMBERED
from corelot.formats.kubernetes.index import Kind
from corelot.formats.kubernetes.pods.pinning import kubelet_request, unmanaged, within_requests
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.resource_list import CPU
from corelot.formats.kubernetes.volumes import VolumeIndex
from corelot.model.workload import Request, WorkloadType

Name = TypeVar("Name", int, str)

KUBELET_CPU = "allocatable millicores"
"""The kubelet counts every pod's CPU request, whatever its class here, and fails those too many."""


def item_of(pod: Pod, volume_index: VolumeIndex, *, managed: bool) -> PendingInstance:
    """`managed` is whether its annotations count. Pods are known by uid, since names recur."""
    template = pod.template
    workload = (
        within_requests(template.workload)
        if managed
        else unmanaged(template.workload, template.requests)
    )
    owner = pod.owner or pod.key
    workload = replace(
        workload,
        name=owner.title,
        type=WorkloadType.TASK if owner.kind == Kind.JOB else workload.type,
        request=_for_kubelet(workload.request, template.requests),
    )
    identity = volume_index.identity(pod.key.namespace, template, terminating=pod.terminating)
    return PendingInstance(pod.uid, workload, 0, pod=identity)


@lru_cache(maxsize=REMEMBERED)
def _for_kubelet(request: Request, requests: PodRequests) -> Request:
    """Annotations never hide what the pod requests."""
    own = kubelet_request(requests)

    def most(*amounts: tuple[tuple[Name, int], ...]) -> tuple[tuple[Name, int], ...]:
        return tuple(dict(sorted(pair for each in amounts for pair in each if pair[1])).items())

    return replace(
        request,
        memory=max(request.memory, own.memory),
        disk=max(request.disk, own.disk),
        hugepages=most(request.hugepages, own.hugepages),
        resources=most(
            request.resources, own.resources, ((KUBELET_CPU, dict(requests.amounts).get(CPU, 0)),)
        ),
    )
