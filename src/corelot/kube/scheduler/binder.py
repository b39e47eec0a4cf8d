"""The cache as the queue's cluster. A commit takes the room at once, and binds in the background.

So no node is ever missing from a round, and the rules between pods always see all of them.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from corelot.allocate.scheduler_assignment import admit_assigned, assignment_of
from corelot.auction.node_filters import mismatch
from corelot.auction.types import NodeInfo
from corelot.formats.kubernetes.pods.pod import PodRef
from corelot.formats.kubernetes.scheduler_contract import NUMA_ASSIGNMENT, write_assignment
from corelot.kube.client.api import CONFLICT, NOT_FOUND, Api, ApiError
from corelot.kube.client.events import Event, Events
from corelot.kube.scheduler.cache import AssumedBinding, Cache
from corelot.kube.scheduler.node_poller import Commit
from corelot.model.backoff import Backoff
from corelot.model.refusal import Reason, Refusal

_BINDS_AT_ONCE = 20
_RETRY = Backoff(0.2, 5.0)
_WEBHOOK_FAILED = 500  # Unlike a timeout, it says that the server is done with the request.
_OUTDATED = Refusal(Reason.NO_NODES, lambda: "the node or the pod changed during the round")


class _Bind(NamedTuple):
    pod: PodRef
    binding: AssumedBinding
    unanswered: int = 0
    """How many earlier tries had no answer."""


class Binder:
    """Assumes pods in the cache, and binds them through the API server."""

    def __init__(
        self,
        api: Api,
        cache: Cache,
        events: Events,
        may_write: Callable[[], bool],
        failed: Callable[[str, str], None],
    ) -> None:
        """`failed` is told of a pod whose bind has failed, and why."""
        self._api, self._cache, self._events = api, cache, events
        self._may_write, self._failed = may_write, failed
        self._queue: asyncio.Queue[_Bind] = asyncio.Queue()
        self._in_flight, self._closing = 0, False
        self._node_infos: dict[str, NodeInfo] = {}
        self.outcomes: Counter[str] = Counter()

    async def nodes(self) -> Sequence[str]:
        self._node_infos = {name: self._cache.node_info(name) for name in self._cache.nodes}
        return list(self._node_infos)

    async def state(self, node: str) -> NodeInfo:
        return self._node_infos[node]

    async def commit(self, commit: Commit) -> Mapping[str, Refusal]:
        cache, node = self._cache, commit.node
        if node not in cache.nodes or not self._still_fits(commit, cache.node_info(node)):
            return {item.name: _OUTDATED for item, _ in commit.work}
        for item, allocation in commit.work:
            if cache.is_waiting(item.name):
                binding = AssumedBinding(
                    node, assignment_of(allocation) if cache.nodes[node].attributes.agent else None
                )
                cache.assume(item.name, binding)
                self._queue.put_nowait(_Bind(cache.pods[item.name].ref, binding))
        return {}

    async def confirm(self, commit: Commit) -> Iterable[str]:
        return [item.name for item, _ in commit.work if not self._cache.is_waiting(item.name)]

    async def run(self) -> None:
        await asyncio.gather(*(self._keep_binding() for _ in range(_BINDS_AT_ONCE)))

    async def close(self) -> None:
        """Start no more binds, and wait for those that are on their way."""
        self._closing = True
        while self._in_flight:
            await asyncio.sleep(0.02)

    def _still_fits(self, commit: Commit, now: NodeInfo) -> bool:
        if now is self._node_infos.get(commit.node):
            return True
        node_state = now.node_state
        for item, won in commit.work:
            workload = item.workload
            allocation = mismatch(now.name, now.attributes, workload.constraints) or admit_assigned(
                node_state, workload.request, assignment_of(won)
            )
            if isinstance(allocation, Refusal):
                return False
            node_state = node_state.with_allocation(item.name, allocation)
        return True

    async def _keep_binding(self) -> None:
        while True:
            bind = await self._queue.get()
            pod, binding = bind.pod, bind.binding
            if not self._is_unbound(pod):  # Then the watch has told what became of it.
                continue
            try:
                why = await self._bind(bind)
            except ApiError as error:  # It keeps its room, but no worker, until that is known.
                self._events.emit(Event(pod, "FailedScheduling", "Binding", str(error), True))
                again = bind._replace(unanswered=bind.unanswered + 1)
                pause = _RETRY.after(again.unanswered)
                asyncio.get_running_loop().call_later(pause, self._queue.put_nowait, again)
                continue
            self.outcomes["bound" if why is None else "failed"] += 1
            if why is None:
                numa_nodes = ",".join(map(str, binding.numa_assignment or ()))
                where = numa_nodes and f" on NUMA node {numa_nodes}"
                note = f"Assigned {pod.namespace}/{pod.name} to {binding.node}{where}"
                self._events.emit(Event(pod, "Scheduled", "Binding", note))
            elif self._is_unbound(pod):
                self._cache.forget(pod.uid)
                self._failed(pod.uid, why)

    def _is_unbound(self, pod: PodRef) -> bool:
        cached = self._cache.pods.get(pod.uid)
        return cached is not None and not cached.template.node

    async def _bind(self, bind: _Bind) -> str | None:
        """Return why the pod is not bound to its node, or raise if that cannot be known yet."""
        pod, binding = bind.pod, bind.binding
        metadata: dict[str, object] = {"name": pod.name, "uid": pod.uid}
        if binding.numa_assignment is not None:
            metadata["annotations"] = {
                NUMA_ASSIGNMENT: write_assignment(binding.node, binding.numa_assignment)
            }
        try:
            if binding.node not in self._cache.nodes:  # The server would not notice.
                raise ApiError(f"the node {binding.node} is gone", NOT_FOUND)
            target = {"kind": "Node", "name": binding.node}
            await self._post(f"{pod.path}/binding", {"metadata": metadata, "target": target})
        except ApiError as error:
            if not error.is_final and error.status != _WEBHOOK_FAILED:
                raise
            is_certain = error.is_final and error.status != CONFLICT and not bind.unanswered
            return str(error) if is_certain or await self._node_of(pod) != binding.node else None
        return None

    async def _post(self, path: str, binding: object) -> None:
        while self._closing or not self._may_write():
            await asyncio.sleep(0.1)  # Whoever leads next lists the pods anew.
        self._in_flight += 1
        try:
            await self._api.create(path, binding)
        finally:
            self._in_flight -= 1

    async def _node_of(self, pod: PodRef) -> str:
        found = await self._api.find(pod.path)
        is_same = found and found["metadata"]["uid"] == pod.uid
        return str(found["spec"].get("nodeName", "")) if found and is_same else ""
