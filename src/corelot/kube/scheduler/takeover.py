"""Void the binds that an earlier leader may still have on their way.

A Lease does not stop a leader that was frozen in the middle of a request. But each bind names the
version of its pod, so the next leader changes every waiting pod before it counts anything.
"""

import asyncio
import logging
from collections.abc import Iterator

from corelot.formats.kubernetes.index import Kind, path_of
from corelot.formats.kubernetes.pods.pod import PodRef
from corelot.formats.kubernetes.scheduler_contract import SCHEDULER_NAME
from corelot.kube.client.api import NOT_FOUND, Api, ApiError
from corelot.kube.client.informer import list_all
from corelot.kube.client.pods import touch

log = logging.getLogger(__name__)

_TAKEOVER = "scheduler.corelot/takeover"
_WAITING = f"spec.schedulerName={SCHEDULER_NAME},spec.nodeName="
_WRITES_AT_ONCE, _RETRY_SECONDS = 20, 1.0


async def void_earlier_binds(api: Api) -> None:
    while True:
        try:
            pods = [
                PodRef(*(each["metadata"][key] for key in PodRef._fields))
                async for page in list_all(api, path_of(Kind.POD), fieldSelector=_WAITING)
                for each in page.get("items") or ()
            ]
            break
        except ApiError as error:
            log.warning("%s", error)
            await asyncio.sleep(_RETRY_SECONDS)
    due = iter(pods)
    await asyncio.gather(*(_touch_each(api, due) for _ in range(_WRITES_AT_ONCE)))


async def _touch_each(api: Api, pods: Iterator[PodRef]) -> None:
    """One that a webhook protects must not keep all others waiting."""
    for pod in pods:
        try:
            await touch(api, pod, _TAKEOVER)
        except ApiError as error:
            if error.status != NOT_FOUND:
                log.warning("the last leader could still bind %s: %s", pod.name, error)
