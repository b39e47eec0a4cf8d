"""Requests about one pod that several components make."""

from corelot.formats.kubernetes.pods.pod import PodRef
from corelot.kube.client.api import MERGE, Api, now


async def evict(api: Api, pod: PodRef, labels: dict[str, str] | None = None) -> None:
    """The API server refuses this if a disruption budget forbids it."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace, "labels": labels},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    await api.call("POST", f"{pod.path}/eviction", eviction)


async def touch(api: Api, pod: PodRef, annotation: str) -> None:
    """Give a pod a new version, by writing the time into an annotation."""
    await api.call(
        "PATCH",
        f"{pod.path}/status",
        {"metadata": {"annotations": {annotation: now()}}},
        kind=MERGE,
    )
