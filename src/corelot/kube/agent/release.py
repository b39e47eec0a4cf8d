"""Hand a node back to the kubelet: no cpusets, its own quotas and weights, the power as found."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature, restore_all
from corelot.agent.store.state_store import Store
from corelot.formats.kubernetes.index import Kind, is_terminating, path_of
from corelot.formats.kubernetes.pods.pinning import kubelet_request, needs_pinning, wants_pinning
from corelot.formats.kubernetes.pods.pod import Pod, read_served_pod
from corelot.formats.report.entries import Json
from corelot.kube.agent import node_objects
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.cgroups import PodCgroups
from corelot.kube.agent.container_resources import (
    Container,
    ContainerResources,
    Namespaces,
    from_spec,
)
from corelot.kube.agent.kubelet import conflicting_policy
from corelot.kube.agent.nri import convert, messages as nri
from corelot.kube.agent.nri.connection import TOLERATED_WAIT_SECONDS, ignore, join, slow_to_stop
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.agent.pod_status import clear_status
from corelot.kube.agent.publisher import own_objects, patch_node
from corelot.kube.client.api import (
    FORBIDDEN,
    NOT_FOUND,
    UNAUTHORIZED,
    Api,
    ApiError,
    Object,
    connect,
)
from corelot.kube.client.informer import list_all
from corelot.kube.manifests.parts import Component
from corelot.model.cpuset import EMPTY
from corelot.model.errors import CorelotError, explain
from corelot.model.refusal import some_of
from corelot.model.workload import NumaPolicy, Qos

_TIMEOUT_SECONDS, _LOOK_SECONDS = 30.0, 0.1
_STOP_SECONDS = 60.0  # Half of the grace period that the preStop hook has.
_AGENT_LABELS = Component("agent", "").labels

Features = Sequence[HostFeature[BaseController]]


async def is_still_installed(kubeconfig: Path | None, node: str, namespace: str, name: str) -> bool:
    """Tell whether a DaemonSet will put another agent on the node. When in doubt, it will."""
    async with connect(kubeconfig) as api:
        try:
            found = await api.get(f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}")
            labels = (await api.get(f"{path_of(Kind.NODE)}/{node}"))["metadata"].get("labels", {})
        except ApiError as error:  # Its account and rights may have been deleted with it.
            return error.status not in (UNAUTHORIZED, FORBIDDEN, NOT_FOUND)
    selector = found["spec"]["template"]["spec"].get("nodeSelector", {})
    return selector.items() <= labels.items() and not is_terminating(found["metadata"])


async def release(
    api: Api,
    store: Store,
    features: Features,
    options: NodeAgentOptions,
    cache: NodeCache | None = None,
) -> Json:
    """Do all that can be done, and say under `problems` what is left. It can be run again.

    The `cache` of a running agent serves if the API server does not.
    """
    problems: list[str] = []
    unpinned: list[str] = []
    notes: list[str] = []
    # First, so that the scheduler assigns nothing more.
    steps: tuple[Callable[[], Awaitable[None]], ...] = (
        *(each.remove for each in own_objects(api, options.node)),
        partial(_clean_node, api, options),
        partial(_unpin, api, options, cache, unpinned, notes),
        partial(_restore, features),
    )
    for step in steps:
        try:
            await step()
        except CorelotError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(explain(error))
    if not problems:
        store.clear()
    return {"node": options.node, "containers": len(unpinned), "problems": problems, "notes": notes}


async def _clean_node(api: Api, options: NodeAgentOptions) -> None:
    await patch_node(
        api, options, node_objects.node_patch(await api.get(options.node_path), {}, None)
    )


async def _unpin(
    api: Api,
    options: NodeAgentOptions,
    cache: NodeCache | None,
    unpinned: list[str],
    notes: list[str],
) -> None:
    if conflicting_policy(options.kubelet_dir):  # The cpusets are the kubelet's own.
        return
    pods, namespaces = await _pods_and_namespaces(api, options, cache)
    by_uid = {pod.mirrors or pod.uid: pod for pod in pods}
    cgroups, parts = PodCgroups(options.root), []
    if _stopping(pods):
        if cache:  # An uninstall has one try, so the cgroups do not wait for the runtime.
            _unpin_cgroups(cgroups, cache)
        await _until_stopped(api, options, cache)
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
    talk = await join(
        options.nri_socket, "51", [nri.Event.REMOVE_POD], answer, {"StateChange": ignore}
    )
    try:
        for each, resources in due:
            await _see_applied(cgroups, each, resources)
            _restore_pod(cgroups, by_uid.get(each.pod), each)
            unpinned.append(each.id)
    finally:
        talk.cancel()
        await asyncio.gather(talk, return_exceptions=True)
    for pod in pods:
        await clear_status(api, pod)
    if waiting := [
        pod.key.title for pod in pods if pod.requires_plugins and needs_pinning(pod.template)
    ]:
        notes.append(
            f"recreate {some_of(waiting)}, since containerd may restart them only with the agent"
        )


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


async def _until_stopped(api: Api, options: NodeAgentOptions, cache: NodeCache | None) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    while slow := _stopping((await _pods_and_namespaces(api, options, cache))[0]):
        if time.monotonic() > deadline:
            raise CorelotError(
                f"the runtime takes no updates until {slow[0].key.title} has stopped"
            )
        await asyncio.sleep(1)


async def _pods_and_namespaces(
    api: Api, options: NodeAgentOptions, cache: NodeCache | None
) -> tuple[list[Pod], Namespaces]:
    try:
        pods = await _items(api, Kind.POD, fieldSelector=options.own_pods)
        listed = [each["metadata"] for each in await _items(api, Kind.NAMESPACE)]
    except ApiError:
        if cache and cache.pods:
            return list(cache.pods.values()), cache.namespaces
        raise
    labels = {each["name"]: each.get("labels", {}) for each in listed}
    return [*map(read_served_pod, pods)], Namespaces(labels, {})


async def _items(api: Api, kind: Kind, **selectors: str) -> list[Object]:
    return [
        each
        async for page in list_all(api, path_of(kind), **selectors)
        for each in page.get("items") or ()
    ]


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


async def _restore(features: Features) -> None:
    if left := restore_all(features):
        raise CorelotError("; ".join(left))
