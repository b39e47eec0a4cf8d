"""The scheduler while it leads. It begins with an empty cache."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from corelot.auction.types import PendingInstance
from corelot.daemon.metrics import Histogram, Metric
from corelot.formats.kubernetes import volumes
from corelot.formats.kubernetes.index import Key, Kind, path_of
from corelot.formats.kubernetes.pods.pod import Pod, PodRef, read_served_pod
from corelot.formats.kubernetes.scheduler_contract import SCHEDULER_NAME
from corelot.kube.client.api import Api, Object
from corelot.kube.client.events import Event, Events
from corelot.kube.client.informer import LONG_WATCH, Informer
from corelot.kube.scheduler.binder import Binder
from corelot.kube.scheduler.cache import AssumedBinding, Cache
from corelot.kube.scheduler.cached_cluster import CachedCluster
from corelot.kube.scheduler.cluster_watch import ClusterWatch
from corelot.kube.scheduler.conditions import ConditionWriter
from corelot.kube.scheduler.evictor import Evictor
from corelot.kube.scheduler.gangs import POD_GROUPS, Gangs
from corelot.kube.scheduler.node_poller import Timeouts
from corelot.kube.scheduler.queue import QueueFullError, RoundResult, SchedulingQueue
from corelot.kube.scheduler.tsc_labels import TscLabeller
from corelot.model.backoff import Backoff
from corelot.model.refusal import Reason, Refusal
from corelot.model.selectors import Labels
from corelot.model.settings import AuctionConfig

log = logging.getLogger(__name__)

# The cache answers at once, so a node could only be late because the process is busy.
_SUCCEEDED = f"spec.schedulerName={SCHEDULER_NAME},status.phase=Succeeded"
_TIMEOUTS = Timeouts(grace=60.0, deadline=120.0, retry=Backoff(0.25, 30.0))
_MOST_IN_ROUND = 3000  # The Lease has to be renewed between rounds.
_REST_PER_WORK, _LONGEST_REST = 4, 1.0
_AFTER_FAILED_BIND = Backoff(0.5, 60.0)
_CLOSING_SECONDS = 5.0
_VICTIM_SECONDS = 2.0  # kube-scheduler can delete a victim before it names the preemptor.
_LATENCY_EDGES = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000
_USE_KUBE_SCHEDULER = "; leave out schedulerName to have kube-scheduler place it"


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
        self._watch = ClusterWatch(
            api, cache, volumes.KINDS, self._on_pod, self._on_other, _VICTIM_SECONDS
        )
        self._events = events = Events(api, SCHEDULER_NAME, identity)
        self._conditions = ConditionWriter(api, cache, events)
        self._binder, self._gangs = Binder(api, cache, leads), Gangs(cache)
        self._cluster = cluster = CachedCluster(cache, self._binder, self._gangs, self._on_bind)
        self._evictor = Evictor(api, cache, self._watch.budgets, cluster, events, self._on_bind)
        self.queue = SchedulingQueue(
            cluster,
            self._take_report,
            config=options.auction,
            timeouts=_TIMEOUTS,
            most_in_round=_MOST_IN_ROUND,
        )
        self._labels = (
            TscLabeller(api, cache, options.node_selector) if options.tsc_labels else None
        )
        self._optional = [
            Informer(api, path_of(Kind.POD), self._take_succeeded, fieldSelector=_SUCCEEDED),
            *(
                Informer(api, path, self._take_group, optional=True, watch_seconds=LONG_WATCH)
                for path in POD_GROUPS
            ),
            *(self._labels.informers if self._labels else ()),
        ]
        self._queued: dict[str, PendingInstance] = {}
        self._changed: dict[str, None] = {}
        """The pods whose place in the queue is out of date."""
        self._changed_gangs: set[Key] = set()
        self._since: dict[str, float] = {}
        """When each waiting pod was first seen."""
        self._backoffs: dict[str, tuple[int, float]] = {}
        """How many binds of a pod have failed, and until when it is kept out of the queue."""
        self._latency = Histogram(_LATENCY_EDGES)
        self._room_appeared = self._pods_came = self._all_changed = False
        self._news = asyncio.Event()

    @property
    def problems(self) -> list[str]:
        return [*self._watch.problems, *(each.problem for each in self._optional if each.problem)]

    @property
    def waiting(self) -> int:
        return sum(map(self.cache.is_waiting, self.cache.pods))

    def metrics(self) -> Iterator[Metric]:
        binds = {outcome: self._binder.outcomes[outcome] for outcome in ("bound", "failed")}
        waiting = filter(self.cache.is_waiting, self.cache.pods)
        reasons = Counter(str(self._conditions.reasons.get(uid, "queued")) for uid in waiting)
        yield Metric("scheduler_nodes", "Nodes known.", len(self.cache.nodes))
        yield Metric("scheduler_waiting", "Pods with no node.", reasons.total())
        yield Metric("scheduler_pending_pods", "The same, by why.", reasons, ("reason",))
        yield Metric("scheduler_binds_total", "Binds.", binds, ("outcome",))
        yield Metric(
            "scheduler_latency_seconds", "From first seeing a pod to its bind.", self._latency
        )
        yield Metric("auction_rounds_total", "Rounds.", self.queue.metrics.rounds)
        yield Metric("auction_seconds", "The last round.", self.queue.metrics.auction_seconds)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._watch.run())
            for informer in self._optional:
                group.create_task(informer.run())
            await self._watch.until_synced()
            log.info(
                "scheduling on %d nodes, with %d pods waiting", len(self.cache.nodes), self.waiting
            )
            writers = self._binder, self._cluster, self._evictor, self._conditions, self._events
            for run in (self.queue.run, self._keep_queue, *(each.run for each in writers)):
                group.create_task(run())
            if self._labels:
                for informer in self._labels.informers:
                    await informer.synced.wait()
                await self._labels.run()

    async def close(self) -> bool:
        """Tell whether every bind is over, so that another may lead at once."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await self._binder.close()
                return True
        return False

    def _on_other(self) -> None:
        self._room_appeared = self._all_changed = True
        self._news.set()

    def _take_group(self, uid: str, value: Object | None) -> None:
        self._changed_gangs.add(self._gangs.take_group(uid, value))
        self._news.set()

    def _take_succeeded(self, uid: str, value: Object | None) -> None:
        pod = read_served_pod(value) if value else None
        if gangs := self._gangs.take_succeeded(uid, pod):
            self._changed_gangs |= gangs
            self._news.set()

    def _on_pod(self, uid: str, pod: Pod | None, room_appeared: bool) -> None:
        self._room_appeared |= room_appeared
        self._pods_came |= bool(pod and pod.template.node)
        self._changed_gangs |= self._gangs.take_pod(uid, pod)
        if uid in self._queued or self.cache.is_waiting(uid):
            self._changed[uid] = None
        if pod and pod.schedulable:
            self._since.setdefault(uid, time.monotonic())
        else:
            if (since := self._since.pop(uid, None)) and pod and pod.template.node:
                self._latency.observe(time.monotonic() - since)
            self._conditions.forget(uid)
            self._backoffs.pop(uid, None)
        if self._changed or self._queued or self._changed_gangs:
            self._news.set()

    async def _keep_queue(self) -> None:
        """A round costs a pass over all nodes, so changes gather for a few rounds' time."""
        while True:
            await self._news.wait()
            self._news.clear()
            if not self._watch.is_current:
                self._news.set()
                await asyncio.sleep(_AFTER_FAILED_BIND.first)
                continue
            self._update_queue()
            metrics = self.queue.metrics
            rest = _REST_PER_WORK * (metrics.fetch_seconds + metrics.auction_seconds)
            await asyncio.sleep(min(rest, _LONGEST_REST))

    def _update_queue(self) -> None:
        changed = {**self._changed, **dict.fromkeys(self._since if self._all_changed else ())}
        gangs, self._changed, self._changed_gangs = self._changed_gangs, {}, set()
        self._all_changed = False
        for uid in changed:
            if self.cache.is_waiting(uid) and (gang := self.cache.pods[uid].gang):
                gangs.add(gang.key)
            else:
                self._requeue(uid)
        for key in gangs:
            self._requeue_gang(self._gangs.waiting(key))
        wants_company = (
            i.pod.pod_constraints.affinity or i.pod.pod_constraints.spreads
            for i in self._queued.values()
            if i.pod
        )
        if self._room_appeared or (self._pods_came and any(wants_company)):
            self.queue.room_appeared()
        self._room_appeared = self._pods_came = False

    def _requeue(self, uid: str) -> None:
        old, new = self._queued.get(uid), self._item(uid)
        if not (old and new and (old.workload, old.pod) == (new.workload, new.pod)):
            self._withdraw(uid)
            self._submit([new] if new else [])

    def _requeue_gang(self, waiting: list[Pod]) -> None:
        """Those that it lacks go into one round together. The others follow one by one."""
        if not waiting or not (gang := waiting[0].gang):
            return
        missing, objection = self._gangs.missing(gang), self._gangs.objection(gang, len(waiting))
        if not (missing or objection):
            for pod in waiting:
                self._requeue(pod.uid)
            return
        items = [] if objection else [self._item(pod.uid) for pod in waiting[:missing]]
        for pod in waiting:
            self._withdraw(pod.uid)
        if objection or not all(items):
            why = objection or "another pod of its gang cannot be placed"
            for pod in waiting:
                if objection or self._item(pod.uid):
                    self._refuse(pod.uid, Reason.GANG, why)
            return
        name = f"{gang.key.kind}:{gang.key.title}"
        self._submit(
            [replace(i, workload=replace(i.workload, name=name, gang=True)) for i in items if i]
        )
        for pod in waiting[missing:]:
            self._refuse(pod.uid, Reason.GANG, f"the first {missing} pods of its gang go first")

    def _item(self, uid: str) -> PendingInstance | None:
        """Return None for a pod that is not to be auctioned now."""
        if not self.cache.is_waiting(uid) or self._backoffs.get(uid, (0, 0))[1] > time.monotonic():
            return None
        if objection := self.cache.objection(self.cache.pods[uid]):
            self._refuse(uid, Reason.UNSUPPORTED, objection)
            return None
        return self.cache.item(uid)

    def _submit(self, items: list[PendingInstance]) -> None:
        try:
            if items:
                self.queue.submit(items)
                self._queued |= {item.name: item for item in items}
        except QueueFullError as error:
            for item in items:
                self._back_off(item.name, str(error))

    def _withdraw(self, uid: str) -> None:
        self._queued.pop(uid, None)
        self.queue.withdraw([uid])

    def _refuse(self, uid: str, reason: Reason, message: str) -> None:
        self._conditions.refuse(uid, Refusal(reason, lambda: message))

    def _take_report(self, report: RoundResult) -> None:
        for uid in report.placed:
            self._queued.pop(uid, None)
        for uid, refusal in report.refused.items():
            if refusal.reason is Reason.UNSUPPORTED:
                self._refuse(uid, refusal.reason, refusal.message + _USE_KUBE_SCHEDULER)
            else:
                self._conditions.refuse(uid, refusal)
        if report.refused:
            refused = [self._queued[uid] for uid in report.refused if uid in self._queued]
            # Once the commits of this round have taken their room.
            asyncio.get_running_loop().call_soon(self._make_room, refused)

    def _make_room(self, refused: list[PendingInstance]) -> None:
        for uid in self._evictor.make_room(refused, self.queue.config):
            self._withdraw(uid)

    def _on_bind(self, pod: PodRef, binding: AssumedBinding, why_not: str) -> None:
        if not why_not:
            numa_nodes = ",".join(map(str, binding.numa_assignment or ()))
            where = numa_nodes and f" on NUMA node {numa_nodes}"
            note = f"Assigned {pod.namespace}/{pod.name} to {binding.node}{where}"
            self._events.emit(Event(pod, "Scheduled", "Binding", note))
        elif self.cache.is_waiting(pod.uid):
            self._back_off(pod.uid, why_not)

    def _back_off(self, uid: str, why: str) -> None:
        failures = self._backoffs.get(uid, (0, 0))[0] + 1
        seconds = _AFTER_FAILED_BIND.after(failures)
        self._backoffs[uid] = failures, time.monotonic() + seconds
        self._refuse(uid, Reason.BINDING, why)
        self._room_appeared = True
        self._news.set()

        def try_again() -> None:
            if uid in self._backoffs:
                self._backoffs[uid] = failures, 0
            self._changed[uid] = None
            self._news.set()

        asyncio.get_running_loop().call_later(seconds, try_again)
