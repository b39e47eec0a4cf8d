"""Events about pods, written in the background. Losing one holds nothing up."""

import asyncio
import logging
import secrets
from collections import OrderedDict
from typing import NamedTuple

from corelot.formats.kubernetes.pods.pod import PodRef
from corelot.kube.client.api import MERGE, NOT_FOUND, Api, ApiError, now

log = logging.getLogger(__name__)

_WRITERS = 12
_MOST_QUEUED, _MOST_REMEMBERED = 100_000, 4096
_LONGEST_NOTE, _LONGEST_INSTANCE, _LONGEST_PREFIX = 1024, 128, 230


class Event(NamedTuple):
    """A Kubernetes Event about a pod."""

    pod: PodRef
    reason: str
    action: str
    note: str
    warning: bool = False


class Events:
    """A queue of Events, and its writers."""

    def __init__(self, api: Api, controller: str, instance: str) -> None:
        self._api, self._controller, self._instance = api, controller, instance[:_LONGEST_INSTANCE]
        self._queue: asyncio.Queue[tuple[Event, str]] = asyncio.Queue(_MOST_QUEUED)
        self._written: OrderedDict[Event, tuple[str, int]] = OrderedDict()
        """The name and count of recent warnings, so that a repeat becomes a series."""
        self._last_failure: int | None = None

    def emit(self, event: Event) -> None:
        if not self._queue.full():
            self._queue.put_nowait((event, now()))

    async def run(self) -> None:
        await asyncio.gather(*(self._keep_writing() for _ in range(_WRITERS)))

    async def _keep_writing(self) -> None:
        while True:
            event, time = await self._queue.get()
            try:
                await self._write(event, time)
            except ApiError as error:
                if self._last_failure != error.status:  # Once for each kind of failure.
                    log.warning("an Event was lost: %s", error)
                self._last_failure = error.status

    async def _write(self, event: Event, time: str) -> None:
        pod = event.pod
        path = f"/apis/events.k8s.io/v1/namespaces/{pod.namespace}/events"
        name, count = self._written.pop(event, ("", 0))
        if name:
            try:
                series = {"series": {"count": count + 1, "lastObservedTime": time}}
                await self._api.call("PATCH", f"{path}/{name}", series, kind=MERGE)
            except ApiError as error:
                if error.status != NOT_FOUND:  # They expire after an hour.
                    raise
                name, count = "", 0
        if not name:
            name = f"{pod.name[:_LONGEST_PREFIX].rstrip('.-')}.{secrets.token_hex(8)}"
            body = {
                "metadata": {"name": name},
                "eventTime": time,
                "type": "Warning" if event.warning else "Normal",
                "reason": event.reason,
                "action": event.action,
                "note": event.note.encode()[:_LONGEST_NOTE].decode(errors="ignore"),
                "reportingController": self._controller,
                "reportingInstance": self._instance,
                "regarding": {"apiVersion": "v1", "kind": "Pod", **pod._asdict()},
            }
            await self._api.create(path, body)
        if event.warning:
            self._written[event] = name, count + 1
            if len(self._written) > _MOST_REMEMBERED:
                self._written.popitem(last=False)
