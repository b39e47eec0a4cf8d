"""Bind pods through the API server. Each takes its room in the cache at once."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple
from weakref import WeakValueDictionary

from corelot.formats.kubernetes.pods.pinning import needs_pinning
from corelot.formats.kubernetes.pods.pod import Pod, PodRef
from corelot.formats.kubernetes.scheduler_contract import (
    NUMA_ASSIGNMENT,
    PLUGIN_NAME,
    REQUIRED_PLUGINS,
    write_assignment,
)
from corelot.kube.client.api import CONFLICT, NOT_FOUND, Api, ApiError, Object
from corelot.kube.scheduler.cache import AssumedBinding, Cache
from corelot.model.backoff import Backoff

log = logging.getLogger(__name__)

Done = Callable[[str], None]
"""It is told why the pod was not bound, or nothing if it was."""

_BINDS_AT_ONCE = 20
_RETRY = Backoff(0.2, 5.0)
_WEBHOOK_FAILED = 500  # Unlike a timeout, it says that the server is done with the request.


class _Bind(NamedTuple):
    pod: PodRef
    binding: AssumedBinding
    done: Done
    unanswered: int = 0
    """How many earlier tries had no outcome."""


class Binder:
    """A queue of binds, and its workers."""

    def __init__(self, api: Api, cache: Cache, leads: Callable[[], bool] | None = None) -> None:
        """With `leads`, it binds only while that holds, and only the version of a pod that it knew.

        So the next leader can void whatever is still on its way, by touching the pods.
        """
        self._api, self._cache, self._leads = api, cache, leads
        self._queue: asyncio.Queue[_Bind] = asyncio.Queue()
        self._in_flight, self._closing = 0, False
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.outcomes: Counter[str] = Counter()

    def bind(self, uid: str, binding: AssumedBinding, done: Done) -> None:
        self._cache.forget(uid)
        self._cache.assume(uid, binding)
        self._queue.put_nowait(_Bind(self._cache.pods[uid].ref, binding, done))

    async def rehearse(self, pod: Pod, binding: AssumedBinding) -> None:
        """Raise if the API server would refuse the bind."""
        path, query = f"{pod.ref.path}/binding", {"dryRun": "All"}
        await self._api.call("POST", path, _binding_object(pod, binding), query=query)

    async def run(self) -> None:
        await asyncio.gather(*(self._keep_binding() for _ in range(_BINDS_AT_ONCE)))

    async def close(self) -> None:
        """Start no more binds, and wait for those that are on their way."""
        self._closing = True
        while self._in_flight:
            await asyncio.sleep(0.02)

    async def _keep_binding(self) -> None:
        while True:
            bind = await self._queue.get()
            node = bind.binding.node
            # An agent must hear of pods in the order in which their CPUs were chosen.
            is_ordered = bind.binding.numa_assignment
            async with (
                self._turns.setdefault(node, asyncio.Lock()) if is_ordered else nullcontext()
            ):
                why = await self._try(bind)
            if why is None:  # It keeps its room, but no worker, until its outcome is known.
                again = bind._replace(unanswered=bind.unanswered + 1)
                pause = _RETRY.after(again.unanswered)
                asyncio.get_running_loop().call_later(pause, self._queue.put_nowait, again)
                continue
            self.outcomes["failed" if why else "bound"] += 1
            if why and (pod := self._cache.pods.get(bind.pod.uid)) and not pod.template.node:
                self._cache.forget(pod.uid)
            bind.done(why)

    async def _try(self, bind: _Bind) -> str | None:
        """Return why the pod is not bound to its node, or None if that cannot be known yet."""
        while self._closing or (self._leads and not self._leads()):
            await asyncio.sleep(0.1)  # Whoever leads next lists the pods anew.
        pod, node = self._cache.pods.get(bind.pod.uid), bind.binding.node
        if pod is None or pod.template.node:  # The watch has told what became of it.
            return "" if pod and pod.template.node == node else "it is gone, or bound elsewhere"
        body = _binding_object(pod, bind.binding)
        if self._leads:
            body["metadata"]["resourceVersion"] = pod.version
        self._in_flight += 1
        try:
            if node not in self._cache.nodes:  # The server would not notice.
                raise ApiError(f"the node {node} is gone", NOT_FOUND)
            await self._api.create(f"{pod.ref.path}/binding", body)
        except ApiError as error:
            return await self._outcome_after(error, bind, pod)
        finally:
            self._in_flight -= 1
        return ""

    async def _outcome_after(self, error: ApiError, bind: _Bind, pod: Pod) -> str | None:
        if error.is_final and error.status != CONFLICT and not bind.unanswered:
            return str(error)
        try:
            if not error.is_final and error.status != _WEBHOOK_FAILED:
                raise error
            found = await self._api.find(pod.ref.path)
        except ApiError as unanswered:
            log.warning("%s may or may not be bound: %s", pod.key.title, unanswered)
            return None
        if not found or found["metadata"]["uid"] != pod.uid:
            return str(error)
        if node := found["spec"].get("nodeName"):
            return "" if node == bind.binding.node else str(error)
        was_outdated = (
            error.status == CONFLICT and found["metadata"]["resourceVersion"] != pod.version
        )
        return None if was_outdated else str(error)


def _binding_object(pod: Pod, binding: AssumedBinding) -> Object:
    metadata: Object = {"name": pod.ref.name, "uid": pod.uid}
    if binding.numa_assignment is not None:
        annotations = {NUMA_ASSIGNMENT: write_assignment(binding.node, binding.numa_assignment)}
        if needs_pinning(pod.template) and not pod.requires_plugins:
            annotations[REQUIRED_PLUGINS] = f'["{PLUGIN_NAME}"]'
        metadata["annotations"] = annotations
    return {"metadata": metadata, "target": {"kind": "Node", "name": binding.node}}
