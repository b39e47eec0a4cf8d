"""The cache as the queue's cluster. A commit takes the room at once, and binds in the background.

So no node is ever missing from a round, and the rules between pods always see all of them.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from corelot.allocate.node_state import Allocation
from corelot.allocate.scheduler_assignment import admit_assigned, assignment_of
from corelot.auction.node_filters import mismatch
from corelot.auction.types import NodeInfo
from corelot.formats.kubernetes.index import Key
from corelot.formats.kubernetes.pods.pod import Pod, PodRef
from corelot.kube.client.api import ApiError
from corelot.kube.scheduler.binder import Binder
from corelot.kube.scheduler.cache import AssumedBinding, Cache
from corelot.kube.scheduler.gangs import Gangs
from corelot.kube.scheduler.node_poller import Commit
from corelot.model.refusal import Reason, Refusal

_OUTDATED = Refusal(Reason.NO_NODES, lambda: "the node or the pod changed during the round")
_GANG_SECONDS = 2.0  # For the commits of its other members, which are of the same round.

Outcome = Callable[[PodRef, AssumedBinding, str], None]
"""It is told of each bind, and why that failed if it did."""

_Members = list[tuple[Pod, AssumedBinding]]


def binding_for(cache: Cache, pod: Pod, node: str, allocation: Allocation) -> AssumedBinding:
    return AssumedBinding(
        node, assignment_of(allocation) if cache.is_pinned_on(node, pod) else None
    )


class CachedCluster:
    """It binds no pod of a gang until all have room, and the API server would take them all."""

    def __init__(self, cache: Cache, binder: Binder, gangs: Gangs, outcome: Outcome) -> None:
        self._cache, self._binder, self._gangs, self._outcome = cache, binder, gangs, outcome
        self._node_infos: dict[str, NodeInfo] = {}
        self._incomplete: defaultdict[Key, _Members] = defaultdict(list)
        self._complete: asyncio.Queue[_Members] = asyncio.Queue()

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
                binding = binding_for(cache, pod := cache.pods[item.name], node, allocation)
                (self._hold if item.workload.gang else self.bind)(pod, binding)
        return {}

    async def confirm(self, commit: Commit) -> Iterable[str]:
        return [item.name for item, _ in commit.work if not self._cache.is_waiting(item.name)]

    def bind(self, pod: Pod, binding: AssumedBinding) -> None:
        self._binder.bind(pod.uid, binding, partial(self._outcome, pod.ref, binding))

    async def run(self) -> None:
        while True:
            members = await self._complete.get()
            rehearsals = (self._binder.rehearse(*each) for each in members)
            answers = await asyncio.gather(*rehearsals, return_exceptions=True)
            if error := next((each for each in answers if isinstance(each, ApiError)), None):
                self._release(members, f"a pod of its gang cannot be bound: {error}")
            elif all(pod.uid in self._cache.pods for pod, _ in members):
                for member in members:
                    self.bind(*member)
            else:
                self._release(members, "a pod of its gang is gone")

    def _hold(self, pod: Pod, binding: AssumedBinding) -> None:
        if not pod.gang:
            self.bind(pod, binding)
            return
        self._cache.assume(pod.uid, binding)
        (members := self._incomplete[key := pod.gang.key]).append((pod, binding))
        if not self._gangs.missing(pod.gang):
            self._complete.put_nowait(self._incomplete.pop(key))
        elif len(members) == 1:
            asyncio.get_running_loop().call_later(_GANG_SECONDS, self._give_up, key, members)

    def _give_up(self, key: Key, members: _Members) -> None:
        if self._incomplete.get(key) is members:
            self._release(self._incomplete.pop(key), "the rest of its gang lost its room")

    def _release(self, members: _Members, why: str) -> None:
        for pod, binding in members:
            if (known := self._cache.pods.get(pod.uid)) and not known.template.node:
                self._cache.forget(pod.uid)
                self._outcome(pod.ref, binding, why)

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
