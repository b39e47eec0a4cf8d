"""Follow the cluster into the cache, for the scheduler and for the extender."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from functools import partial

from corelot.formats.kubernetes import volumes
from corelot.formats.kubernetes.index import Key, Kind, path_of
from corelot.formats.kubernetes.pods.pod import Pod, read_served_pod
from corelot.formats.kubernetes.scheduler_contract import HEARTBEAT, SILENT_SECONDS, seconds_since
from corelot.kube.client.api import Api, Object
from corelot.kube.client.informer import Informer
from corelot.kube.scheduler.budgets import Budgets
from corelot.kube.scheduler.cache import Cache
from corelot.model.errors import InputError

log = logging.getLogger(__name__)

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class ClusterWatch:
    """It keeps the cache and the budgets up to date, and notices agents that fall silent."""

    def __init__(
        self,
        api: Api,
        cache: Cache,
        volume_kinds: Iterable[Kind],
        on_pod: Callable[[str, Pod | None, bool], None],
        on_other: Callable[[], None],
        victim_seconds: float = 0.0,
    ) -> None:
        """`on_pod` is also told whether room has appeared.

        A pod that kube-scheduler has preempted counts for `victim_seconds` after it is gone.
        """
        self._victim_seconds = victim_seconds
        self._cache, self._on_pod, self._on_other = cache, on_pod, on_other
        self.budgets = Budgets()
        self.pods = Informer(api, path_of(Kind.POD), self._take_pod, fieldSelector=_UNFINISHED)
        self.informers = [
            self.pods,
            Informer(api, path_of(Kind.BUDGET), self._take_budget),
            *(
                Informer(api, path_of(k), partial(self._take, k), optional=k is Kind.TOPOLOGY)
                for k in (Kind.NODE, Kind.TOPOLOGY, *volume_kinds)
            ),
        ]
        self._keys: dict[str, Key] = {}
        self._heartbeats: dict[str, tuple[str, asyncio.TimerHandle | None]] = {}
        """The last of each agent, and its timer unless that has run out."""

    @property
    def problems(self) -> list[str]:
        return [informer.problem for informer in self.informers if informer.problem]

    @property
    def is_current(self) -> bool:
        return all(each.synced.is_set() and not each.problem for each in self.informers)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for informer in self.informers:
                group.create_task(informer.run())

    async def until_synced(self) -> None:
        for informer in self.informers:
            await informer.synced.wait()

    def _take(self, kind: Kind, uid: str, value: Object | None) -> None:
        if value:
            metadata = value["metadata"]
            self._keys[uid] = Key(kind, metadata.get("namespace", ""), metadata["name"])
        key = self._keys[uid] if value else self._keys.pop(uid)
        if not value and key in self._keys.values():
            return  # After a gap in the watch, its successor is listed before it is missed.
        try:
            if kind in volumes.KINDS:
                news = self._cache.take_volume_object(key, value)
            elif kind is Kind.NODE:
                news = self._cache.take_node(key.name, value)
            else:
                is_alive = self._is_alive(key.name, value)
                news = self._cache.take_topology(key.name, value if is_alive else None)
        except InputError as error:
            log.warning("%s %s is left out: %s", kind, key.title, error)
            news = True
        if news:
            self._on_other()

    def _is_alive(self, node: str, topology: Object | None) -> bool:
        """The agent's clock counts only for the first heartbeat, when ours has seen no change."""
        attributes = (topology or {}).get("attributes") or ()
        beat = next((each["value"] for each in attributes if each.get("name") == HEARTBEAT), "")
        last, timer = self._heartbeats.get(node, ("", None))
        if beat and beat == last:
            return timer is not None
        if timer:
            timer.cancel()
        if not beat:  # An agent of the last release has none.
            self._heartbeats.pop(node, None)
            return True
        left = SILENT_SECONDS - (0 if last else seconds_since(beat, time.time()))
        loop = asyncio.get_running_loop()
        self._heartbeats[node] = (
            beat,
            loop.call_later(left, self._fall_silent, node) if left > 0 else None,
        )
        return left > 0

    def _fall_silent(self, node: str) -> None:
        log.warning("the agent on %s is silent, so no pod that needs pinning goes there", node)
        self._heartbeats[node] = self._heartbeats[node][0], None
        self._cache.take_topology(node, None)
        self._on_other()

    def _take_budget(self, uid: str, value: Object | None) -> None:
        self.budgets.take(uid, value)
        self._on_other()

    def _take_pod(self, uid: str, value: Object | None) -> None:
        known = self._cache.pods.get(uid)
        if value is None and known and known.preempted and self._victim_seconds:
            asyncio.get_running_loop().call_later(self._victim_seconds, self._put_pod, uid, None)
        else:
            self._put_pod(uid, read_served_pod(value) if value else None)

    def _put_pod(self, uid: str, pod: Pod | None) -> None:
        self._on_pod(uid, pod, self._cache.take_pod(uid, pod))
