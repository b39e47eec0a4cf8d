"""Evict reclaimed pods for a pod of another class that fits nowhere."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from corelot.allocate.node_state import Allocation
from corelot.allocate.preemption import admitting, choose_victims, reason_for_eviction
from corelot.auction.batch import hold_auction
from corelot.auction.node_fit import fit
from corelot.auction.order import rank
from corelot.auction.types import PendingInstance
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.kube.client.api import NOT_FOUND, Api, ApiError
from corelot.kube.client.events import Event, Events
from corelot.kube.client.pods import evict
from corelot.kube.scheduler.budgets import Budgets
from corelot.kube.scheduler.cache import Cache
from corelot.kube.scheduler.cached_cluster import CachedCluster, Outcome, binding_for
from corelot.model.settings import AuctionConfig
from corelot.model.workload import Qos, Workload

_MOST_TRIED = 16  # After each round. A try costs a pass over all nodes.
_LOOK_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 600.0
_LOWEST = -(2**31)


class Room(NamedTuple):
    """Where a pod fits once the victims are gone."""

    node: str
    allocation: Allocation
    victims: list[Pod]


def find_room(
    cache: Cache, budgets: Budgets, item: PendingInstance, config: AuctionConfig
) -> Room | None:
    """Hold an auction without the reclaimed pods that may go, and then spare all that can stay."""
    evictable = {node: budgets.evictable(_reclaimed_on(cache, node)) for node in cache.nodes}
    emptied = [
        replace(info, node_state=info.node_state.without_all(pod.uid for pod in pods))
        if pods
        else info
        for node, pods in evictable.items()
        for info in [cache.node_info(node)]
    ]
    if not (won := hold_auction([item], emptied, config).assignments.get(item.name)):
        return None
    request, pods = item.workload.request, evictable[won.node]
    state = cache.node_info(won.node).node_state
    candidates = {pod.uid: _as_victim(pod) for pod in pods}
    chosen = choose_victims(state, candidates, admitting({item.name: request}))
    allocation = fit(state.without_all(chosen), request)
    victims = [cache.pods[uid] for uid in chosen]
    return (
        Room(won.node, allocation, victims)
        if victims and isinstance(allocation, Allocation)
        else None
    )


def _as_victim(pod: Pod) -> Workload:
    """One that is ending anyway goes before all others."""
    workload = pod.template.workload
    return replace(workload, gang=False, priority=_LOWEST if pod.terminating else workload.priority)


def _reclaimed_on(cache: Cache, node: str) -> list[Pod]:
    """Return them with the least important first."""
    found = (
        pod
        for pod in cache.pods_on(node)
        if pod.template.workload.request.qos is Qos.RECLAIMED and pod.template.node
    )
    return sorted(found, key=lambda pod: pod.template.workload.priority)


class Evictor:
    """The pod takes its room in the cache first, so that nothing else fills that meanwhile."""

    def __init__(
        self,
        api: Api,
        cache: Cache,
        budgets: Budgets,
        cluster: CachedCluster,
        events: Events,
        outcome: Outcome,
    ) -> None:
        self._api, self._cache, self._budgets = api, cache, budgets
        self._cluster, self._events, self._outcome = cluster, events, outcome
        self._started: asyncio.Queue[tuple[Pod, PendingInstance, Room]] = asyncio.Queue()

    def make_room(self, refused: Iterable[PendingInstance], config: AuctionConfig) -> list[str]:
        """Return the pods that now wait for their victims."""
        cache, started, hopeless = self._cache, [], set()
        others = [
            e
            for e in refused
            if e.workload.request.qos is not Qos.RECLAIMED and not e.workload.gang
        ]
        if not others or not any(_reclaimed_on(cache, node) for node in cache.nodes):
            return []
        for item in sorted(others, key=lambda each: rank(each.workload)):
            kind = item.workload.constraints, item.workload.request, item.pod
            if kind in hopeless or not (
                cache.is_waiting(item.name) and cache.pods[item.name].preempts
            ):
                continue
            if room := find_room(cache, self._budgets, item, config):
                pod = cache.pods[item.name]
                cache.assume(pod.uid, binding_for(cache, pod, room.node, room.allocation))
                self._started.put_nowait((pod, item, room))
                started.append(pod.uid)
            else:
                hopeless.add(kind)
            if len(started) + len(hopeless) == _MOST_TRIED:
                break
        return started

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._replace(*await self._started.get()))

    async def _replace(self, pod: Pod, item: PendingInstance, room: Room) -> None:
        cache, why = self._cache, await self._clear(pod, room)
        if not (known := cache.pods.get(pod.uid)) or known.template.node:
            return
        cache.forget(pod.uid)
        if not why and room.node in cache.nodes:
            info = cache.node_info(room.node)
            if won := hold_auction(
                [replace(item, pod=None)], [info], AuctionConfig()
            ).assignments.get(pod.uid):
                self._cluster.bind(known, binding_for(cache, known, room.node, won.allocation))
                return
        lost = f"the room that was made for it on {room.node} is gone"
        self._outcome(pod.ref, binding_for(cache, known, room.node, room.allocation), why or lost)

    async def _clear(self, pod: Pod, room: Room) -> str:
        """Return why the victims are not gone."""
        for victim in (each for each in room.victims if not each.terminating):
            try:
                await evict(self._api, victim.ref)
            except ApiError as error:
                if error.status != NOT_FOUND:
                    return f"{victim.key.title} cannot be evicted for it: {error}"
            note = reason_for_eviction(pod.key.title)
            self._events.emit(Event(victim.ref, "Preempted", "Evict", note, warning=True))
        pods = self._cache.pods
        try:
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                while pod.uid in pods and any(each.uid in pods for each in room.victims):
                    await asyncio.sleep(_LOOK_SECONDS)
        except TimeoutError:
            return f"the pods that were evicted for it on {room.node} do not end"
        return ""
