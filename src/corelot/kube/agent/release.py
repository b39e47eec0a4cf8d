"""Hand a node back to the kubelet: no pins, its own quotas and weights, the power as found."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from corelot.agent.features.base import restore_all
from corelot.agent.store.state_store import Store
from corelot.formats.kubernetes.index import Kind, is_terminating, path_of
from corelot.formats.kubernetes.pods.pinning import needs_pinning
from corelot.formats.kubernetes.pods.pod import Pod, read_served_pod
from corelot.formats.report.entries import Json
from corelot.kube.agent import node_objects
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import (
    Namespaces,
)
from corelot.kube.agent.host import Features, NodeHost
from corelot.kube.agent.kubelet import conflicting_policy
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
from corelot.model.errors import CorelotError, explain
from corelot.model.refusal import some_of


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
    api: Api, store: Store, host: NodeHost, features: Features, options: NodeAgentOptions
) -> Json:
    """Do all that can be done, and say under `problems` what is left. It can be run again.

    The cache of a running agent serves if the API server does not.
    """
    problems: list[str] = []
    unpinned: list[str] = []
    notes: list[str] = []
    # First, so that the scheduler assigns nothing more.
    steps: tuple[Callable[[], Awaitable[None]], ...] = (
        *(each.remove for each in own_objects(api, options.node)),
        partial(_clean_node, api, options),
        partial(_unpin, api, host, options, unpinned, notes),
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
    api: Api, host: NodeHost, options: NodeAgentOptions, unpinned: list[str], notes: list[str]
) -> None:
    if conflicting_policy(options.kubelet_dir):  # The pins are the kubelet's own.
        return
    list_pods = partial(_pods_and_namespaces, api, options, host.cache)
    await host.unpin(list_pods, unpinned)
    pods, _ = await list_pods()
    for pod in pods:
        await clear_status(api, pod)
    waiting = [p.key.title for p in pods if p.requires_plugins and needs_pinning(p.template)]
    if waiting and host.enforcer.interface == "nri":
        notes.append(
            f"recreate {some_of(waiting)}, since containerd may restart them only with the agent"
        )


async def _pods_and_namespaces(
    api: Api, options: NodeAgentOptions, cache: NodeCache
) -> tuple[list[Pod], Namespaces]:
    try:
        pods = await _items(api, Kind.POD, fieldSelector=options.own_pods)
        listed = [each["metadata"] for each in await _items(api, Kind.NAMESPACE)]
    except ApiError:
        if cache.pods:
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


async def _restore(features: Features) -> None:
    if left := restore_all(features):
        raise CorelotError("; ".join(left))
