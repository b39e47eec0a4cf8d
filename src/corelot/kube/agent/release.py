"""Hand a node back to the kubelet: no cpusets, its own quotas and weights, the power as found."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial

from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature, restore_all
from corelot.agent.store.state_store import Store
from corelot.formats.kubernetes.pods.pod import Pod, read_served_pod
from corelot.formats.report.entries import Json
from corelot.kube.agent import node_objects
from corelot.kube.agent.cgroups import PodCgroups
from corelot.kube.agent.container_resources import Container, ContainerResources, as_kubelet_set
from corelot.kube.agent.enforcer import restore_quota
from corelot.kube.agent.kubelet import conflicting_policy
from corelot.kube.agent.nri import convert, messages as nri
from corelot.kube.agent.nri.connection import UpdateConnection
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.agent.publisher import own_objects, patch_node
from corelot.kube.client.api import Api
from corelot.kube.client.informer import list_all
from corelot.model.errors import CorelotError, explain

_TIMEOUT_SECONDS, _LOOK_SECONDS = 30.0, 0.1

Features = Sequence[HostFeature[BaseController]]


async def release(api: Api, store: Store, features: Features, options: NodeAgentOptions) -> Json:
    """Do all that can be done, and say under `problems` what is left. It can be run again."""
    problems: list[str] = []
    unpinned: list[str] = []
    # First, so that the scheduler assigns nothing more.
    steps: tuple[Callable[[], Awaitable[None]], ...] = (
        *(each.remove for each in own_objects(api, options.node)),
        partial(_clean_node, api, options),
        partial(_unpin, api, options, unpinned),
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
    return {"node": options.node, "containers": len(unpinned), "problems": problems}


async def _clean_node(api: Api, options: NodeAgentOptions) -> None:
    await patch_node(
        api, options, node_objects.node_patch(await api.get(options.node_path), {}, None)
    )


async def _unpin(api: Api, options: NodeAgentOptions, unpinned: list[str]) -> None:
    if conflicting_policy(options.kubelet_dir):  # The cpusets are the kubelet's own.
        return
    pods: dict[str, Pod] = {}
    async for page in list_all(api, "/api/v1/pods", fieldSelector=options.own_pods):
        read = (read_served_pod(each) for each in page.get("items") or ())
        pods |= {pod.uid: pod for pod in read}
    cgroups, parts = PodCgroups(options.root), []
    anywhere = ContainerResources(*cgroups.usable())  # An empty cpuset would mean no change.
    due: list[tuple[Container, ContainerResources]] = []

    def answer(payload: bytes) -> nri.Updates:
        parts.append(part := nri.decode(nri.Listing, payload))
        for each in () if part.more else convert.live_containers(parts):
            pod = pods.get(each.pod)
            resources = anywhere.over(as_kubelet_set(each, pod))
            touched = each.resources.cpus and (
                not each.opts_out or (pod and pod.numa_assignment is not None)
            )
            if touched and resources.over(each.resources) != each.resources:
                due.append((each, resources))
        return nri.Updates(convert.updates_of({each.id: t for each, t in due}), more=part.more)

    with closing(UpdateConnection(options.nri_socket)) as updater:
        await updater.deliver(answer)
        for each, _ in due:
            if each.pod in pods:
                restore_quota(cgroups, pods[each.pod], [each])
        for each, resources in due:
            await _see_applied(cgroups, each, resources)
            unpinned.append(each.id)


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
