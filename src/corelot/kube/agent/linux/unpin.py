"""Give the containers all CPUs and memory nodes, and the kubelet's own quotas and weights."""

import asyncio
import time
from pathlib import Path

from msgspec.structs import replace

from corelot.formats.kubernetes.pods.pinning import kubelet_request, wants_pinning
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import Container, ContainerResources, from_spec
from corelot.kube.agent.host import ListPods
from corelot.kube.agent.linux.cgroups import PodCgroups
from corelot.kube.agent.linux.nri import convert, messages as nri
from corelot.kube.agent.linux.nri.connection import (
    TOLERATED_WAIT_SECONDS,
    ignore,
    join,
    slow_to_stop,
)
from corelot.kube.manifests.parts import Component
from corelot.model.cpuset import EMPTY
from corelot.model.errors import CorelotError
from corelot.model.workload import NumaPolicy, Qos

_TIMEOUT_SECONDS, _LOOK_SECONDS = 30.0, 0.1
_STOP_SECONDS = 60.0  # Half of the grace period that the preStop hook has.
_AGENT_LABELS = Component("agent", "").labels


async def unpin(
    cgroups: PodCgroups, socket: Path, cache: NodeCache, list_pods: ListPods, unpinned: list[str]
) -> None:
    pods, namespaces = await list_pods()
    by_uid, parts = {pod.mirrors or pod.uid: pod for pod in pods}, []
    if _stopping(pods):
        _unpin_cgroups(cgroups, cache)  # An uninstall has one try, so this waits for no runtime.
        await _until_stopped(list_pods)
    due: list[tuple[Container, ContainerResources]] = []

    def answer(payload: bytes) -> nri.Updates:
        parts.append(part := nri.decode(nri.Listing, payload))
        for each in () if part.more else convert.live_containers(parts):
            if not namespaces.leaves_alone(each) and (
                resources := _undone(cgroups, each, by_uid.get(each.pod))
            ):
                due.append((each, resources))
        return nri.Updates(convert.updates_of({each.id: t for each, t in due}), more=part.more)

    # No events at all would mean all of them.
    talk = await join(socket, "51", [nri.Event.REMOVE_POD], answer, {"StateChange": ignore})
    try:
        for each, resources in due:
            await _see_applied(cgroups, each, resources)
            _restore_pod(cgroups, by_uid.get(each.pod), each)
            unpinned.append(each.id)
    finally:
        talk.cancel()
        await asyncio.gather(talk, return_exceptions=True)


async def _until_stopped(list_pods: ListPods) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    while slow := _stopping((await list_pods())[0]):
        if time.monotonic() > deadline:
            raise CorelotError(
                f"the runtime takes no updates until {slow[0].key.title} has stopped"
            )
        await asyncio.sleep(1)


def _unpin_cgroups(cgroups: PodCgroups, cache: NodeCache) -> None:
    for uid, containers in cache.by_pod().items():
        pod = cache.pods.get(uid)
        for each in containers:
            if not cache.namespaces.leaves_alone(each) and (due := _undone(cgroups, each, pod)):
                cgroups.write(each.cgroup, due)
                _restore_pod(cgroups, pod, each)


def _stopping(pods: list[Pod]) -> list[Pod]:
    others = (pod for pod in pods if not _AGENT_LABELS.items() <= pod.template.labels.items())
    return slow_to_stop(others, TOLERATED_WAIT_SECONDS)


def _undone(
    cgroups: PodCgroups, container: Container, pod: Pod | None
) -> ContainerResources | None:
    """The runtime may not have heard of the agent's last changes, so the cgroup counts too."""
    cpus, mems = cgroups.usable()  # An empty cpuset would mean no change.
    is_bound = pod is None or pod.template.workload.request.numa is not NumaPolicy.ANY
    resources = ContainerResources(cpus, mems if is_bound else EMPTY)
    if pod and wants_pinning(pod.template.workload.request):
        own = from_spec(container, pod)
        resources = replace(
            resources, shares=own.shares, quota=own.quota * bool(container.resources.quota)
        )
    is_touched = container.resources.cpus or cgroups.cpus(container.cgroup) not in (EMPTY, cpus)
    differs = resources.over(container.resources) != container.resources or cgroups.drift(
        container.cgroup, resources
    )
    return resources if is_touched and differs else None


def _restore_pod(cgroups: PodCgroups, pod: Pod | None, container: Container) -> None:
    if pod is None:
        return
    requests, qos = pod.template.requests, pod.template.workload.request.qos
    if qos is Qos.DEDICATED and requests.cpu_limit and container.resources.quota:
        cgroups.limit_pod(container.pod_cgroup, requests.cpu_limit)
    if qos is Qos.RECLAIMED and container.pod_cgroup:
        cgroups.end_idle(container.pod_cgroup, kubelet_request(requests).millicores)


async def _see_applied(
    cgroups: PodCgroups, container: Container, resources: ContainerResources
) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while drift := cgroups.drift(container.cgroup, resources):
        if time.monotonic() > deadline:
            raise CorelotError(f"the runtime has not updated {container.id[:12]}: {drift}")
        await asyncio.sleep(_LOOK_SECONDS)
