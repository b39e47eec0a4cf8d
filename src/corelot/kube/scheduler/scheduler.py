"""The scheduler while it leads. It begins with an empty cache, as the last leader may bind on."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from corelot.auction.types import PendingInstance
from corelot.daemon.metrics import Metric
from corelot.formats.kubernetes import volumes
from corelot.formats.kubernetes.index import Key, Kind, path_of
from corelot.formats.kubernetes.pods.pod import read_served_pod
from corelot.formats.kubernetes.scheduler_contract import SCHEDULER_NAME
from corelot.kube.client.api import Api, Object
from corelot.kube.client.events import Events
from corelot.kube.client.informer import Informer
from corelot.kube.scheduler.binder import Binder
from corelot.kube.scheduler.cache import Cache
from corelot.kube.scheduler.conditions import ConditionWriter
from corelot.kube.scheduler.node_poller import Timeouts
from corelot.kube.scheduler.queue import QueueFullError, RoundResult, SchedulingQueue
from corelot.kube.scheduler.tsc_labels import TscLabeller
from corelot.model.backoff import Backoff
from corelot.model.errors import InputError
from corelot.model.refusal import Reason, Refusal
from corelot.model.selectors import Labels
from corelot.model.settings import AuctionConfig

log = logging.getLogger(__name__)

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
# The cache answers at once, so a node could only be late because the process is busy.
_TIMEOUTS = Timeouts(grace=60.0, deadline=120.0, retry=Backoff(0.25, 30.0))
_MOST_IN_ROUND = 3000  # The Lease has to be renewed between rounds.
_REST_PER_WORK, _LONGEST_REST = 4, 1.0
_AFTER_FAILED_BIND = Backoff(0.5, 60.0)
_CLOSING_SECONDS = 5.0


@dataclass(frozen=True)
class SchedulerOptions:
    """What the flags of `corelot kube scheduler` say."""

    auction: AuctionConfig = field(default_factory=AuctionConfig)
    node_selector: Labels = field(default_factory=dict)
    tsc_labels: bool = False


class Scheduler:
    """Follows the cluster into the cache, and keeps the queue in step with the waiting pods."""

    def __init__(
        self, api: Api, options: SchedulerOptions, identity: str, leads: Callable[[], bool]
    ) -> None:
        self.cache = cache = Cache(options.node_selector)
        self._events = Events(api, SCHEDULER_NAME, identity)
        self._conditions = ConditionWriter(api, cache, self._events)
        self.binder = Binder(api, cache, self._events, leads, self._back_off)
        self.queue = SchedulingQueue(
            self.binder,
            self._take_report,
            config=options.auction,
            timeouts=_TIMEOUTS,
            most_in_round=_MOST_IN_ROUND,
        )
        self._labels = (
            TscLabeller(api, cache, options.node_selector) if options.tsc_labels else None
        )
        self._keys: dict[str, Key] = {}
        self._informers = [
            Informer(api, path_of(Kind.POD), self._take_pod, fieldSelector=_UNFINISHED),
            *(
                Informer(
                    api, path_of(kind), partial(self._take, kind), optional=kind is Kind.TOPOLOGY
                )
                for kind in (Kind.NODE, Kind.TOPOLOGY, *volumes.KINDS)
            ),
        ]
        self._queued: dict[str, PendingInstance] = {}
        self._changed: dict[str, None] = {}
        """The pods whose place in the queue is out of date."""
        self._backoffs: dict[str, tuple[int, float]] = {}
        """How many binds of a pod have failed, and until when it is kept out of the queue."""
        self._room_appeared = self._pods_came = self._all_changed = False
        self._news = asyncio.Event()

    @property
    def problems(self) -> list[str]:
        return [informer.problem for informer in self._all_informers if informer.problem]

    @property
    def waiting(self) -> int:
        return sum(map(self.cache.is_waiting, self.cache.pods))

    def metrics(self) -> Iterator[Metric]:
        binds = {outcome: self.binder.outcomes[outcome] for outcome in ("bound", "failed")}
        yield Metric("scheduler_nodes", "Nodes known.", len(self.cache.nodes))
        yield Metric("scheduler_waiting", "Pods with no node.", self.waiting)
        yield Metric("scheduler_binds_total", "Binds.", binds, ("outcome",))
        yield Metric("auction_rounds_total", "Rounds.", self.queue.metrics.rounds)
        yield Metric("auction_seconds", "The last round.", self.queue.metrics.auction_seconds)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for informer in self._all_informers:
                group.create_task(informer.run())
            for informer in self._informers:
                await informer.synced.wait()
            log.info(
                "scheduling on %d nodes, with %d pods waiting", len(self.cache.nodes), self.waiting
            )
            for part in (self.queue, self.binder, self._conditions, self._events):
                group.create_task(part.run())
            group.create_task(self._keep_queue())
            if self._labels:
                for informer in self._labels.informers:
                    await informer.synced.wait()
                await self._labels.run()

    async def close(self) -> bool:
        """Tell whether every bind is over, so that another may lead at once."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await self.binder.close()
                return True
        return False

    @property
    def _all_informers(self) -> Sequence[Informer]:
        return [*self._informers, *(self._labels.informers if self._labels else ())]

    def _take(self, kind: Kind, uid: str, value: Object | None) -> None:
        if value:
            self._keys[uid] = Key(
                kind, value["metadata"].get("namespace", ""), value["metadata"]["name"]
            )
        key = self._keys[uid] if value else self._keys.pop(uid)
        if not value and key in self._keys.values():
            return  # After a gap in the watch, its successor is listed before it is missed.
        try:
            if kind in volumes.KINDS:
                news = self.cache.take_volume_object(key, value)
            else:
                take = self.cache.take_node if kind is Kind.NODE else self.cache.take_topology
                news = take(key.name, value)
        except InputError as error:
            log.warning("%s %s is left out: %s", kind, key.title, error)
            news = True
        if news:
            self._room_appeared = self._all_changed = True
            self._news.set()

    def _take_pod(self, uid: str, value: Object | None) -> None:
        pod = read_served_pod(value) if value else None
        self._room_appeared |= self.cache.take_pod(uid, pod)
        self._pods_came |= bool(pod and pod.template.node)
        if uid in self._queued or self.cache.is_waiting(uid):
            self._changed[uid] = None
        if not (pod and pod.schedulable):
            self._conditions.forget(uid)
            self._backoffs.pop(uid, None)
        if self._changed or self._queued:
            self._news.set()

    async def _keep_queue(self) -> None:
        """A round costs a pass over all nodes, so changes gather for a few rounds' time."""
        while True:
            await self._news.wait()
            self._news.clear()
            if any(informer.problem for informer in self._informers):  # The cache is out of date.
                self._news.set()
                await asyncio.sleep(_AFTER_FAILED_BIND.first)
                continue
            self._update_queue()
            metrics = self.queue.metrics
            rest = _REST_PER_WORK * (metrics.fetch_seconds + metrics.auction_seconds)
            await asyncio.sleep(min(rest, _LONGEST_REST))

    def _update_queue(self) -> None:
        changed = {**self._changed, **(self._queued if self._all_changed else {})}
        self._changed, self._all_changed = {}, False
        for uid in changed:
            self._requeue(uid)
        wants_company = (
            i.pod.pod_constraints.affinity or i.pod.pod_constraints.spreads
            for i in self._queued.values()
            if i.pod
        )
        if self._room_appeared or (self._pods_came and any(wants_company)):
            self.queue.room_appeared()
        self._room_appeared = self._pods_came = False

    def _requeue(self, uid: str) -> None:
        cache, old = self.cache, self._queued.pop(uid, None)
        due = cache.is_waiting(uid) and self._backoffs.get(uid, (0, 0))[1] <= time.monotonic()
        new = cache.item(uid) if due else None
        if old and new and (old.workload, old.pod) == (new.workload, new.pod):
            self._queued[uid] = old
            return
        self.queue.withdraw([uid])
        if new:
            try:
                self.queue.submit([new])
                self._queued[uid] = new
            except QueueFullError as error:
                self._back_off(uid, str(error))

    def _take_report(self, report: RoundResult) -> None:
        for uid in report.placed:
            self._queued.pop(uid, None)
        for uid, refusal in report.refused.items():
            self._conditions.refuse(uid, refusal)

    def _back_off(self, uid: str, why: str) -> None:
        failures = self._backoffs.get(uid, (0, 0))[0] + 1
        seconds = _AFTER_FAILED_BIND.after(failures)
        self._backoffs[uid] = failures, time.monotonic() + seconds
        self._conditions.refuse(uid, Refusal(Reason.BINDING, lambda: why))
        self._room_appeared = True
        self._news.set()

        def try_again() -> None:
            if uid in self._backoffs:
                self._backoffs[uid] = failures, 0
            self._changed[uid] = None
            self._news.set()

        asyncio.get_running_loop().call_later(seconds, try_again)
