"""Hold auctions, round after round, against nodes that may be slow, dead or mistaken."""

import asyncio
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from corelot.allocate.node_state import Allocation
from corelot.auction.batch import hold_auction
from corelot.auction.order import rank
from corelot.auction.types import PendingInstance
from corelot.kube.scheduler.node_poller import (
    Cluster,
    Commit,
    NodePoller,
    Timeouts,
    retry_forever,
    warn_of,
)
from corelot.model.errors import CorelotError
from corelot.model.refusal import Refusal
from corelot.model.settings import AuctionConfig
from corelot.model.workload import WorkloadType

log = logging.getLogger(__name__)


class QueueFullError(CorelotError):
    """The queue takes no more work for now."""


@dataclass(frozen=True)
class RoundResult:
    """What a round placed or refused."""

    trace: str
    placed: Mapping[str, str] = field(default_factory=dict)
    """The node of each instance."""
    refused: Mapping[str, Refusal] = field(default_factory=dict)
    """These stay queued, and are tried again when room appears."""


@dataclass
class QueueMetrics:
    """Counters since the queue was made."""

    rounds: int = 0
    fetch_seconds: float = 0.0
    """Of the last round, like `auction_seconds`."""
    auction_seconds: float = 0.0
    placed: Counter[WorkloadType] = field(default_factory=Counter)
    failed: Counter[WorkloadType] = field(default_factory=Counter)


class SchedulingQueue:
    """Gathers waiting instances into rounds, and commits each result to its node."""

    def __init__(
        self,
        cluster: Cluster,
        report: Callable[[RoundResult], None],
        *,
        config: AuctionConfig = AuctionConfig(),  # noqa: B008 - immutable
        timeouts: Timeouts = Timeouts(),  # noqa: B008
        most_queued: int = 100_000,
        most_in_round: int | None = None,
    ) -> None:
        """A round holds the event loop. With `most_in_round`, the lower priorities wait a turn."""
        self._cluster, self._report = cluster, report
        self._timeouts, self._most_queued = timeouts, most_queued
        self._most_in_round = most_in_round
        self.config, self.metrics = config, QueueMetrics()
        self._wake = asyncio.Event()
        self.poller = NodePoller(cluster, timeouts, self._wake.set)
        self._batch: dict[str, PendingInstance] = {}
        self._trace: str | None = None
        # Refused work, with the nodes that it has not been offered to because they were away.
        self._parked: dict[str, tuple[PendingInstance, frozenset[str]]] = {}
        self._room_appeared = False
        # Work on its way to a node, as it is to be auctioned again; None if it was withdrawn.
        self._committing: dict[str, PendingInstance | None] = {}
        self._penalties: dict[str, Iterator[float]] = {}

    @property
    def queued(self) -> int:
        return len(self._batch) + len(self._parked) + len(self._committing)

    def submit(self, items: Collection[PendingInstance], trace: str | None = None) -> None:
        """Queue all of the items for the next round, or none. This never waits."""
        queues = self._batch, self._parked, self._committing
        new = {item.name for item in items if not any(item.name in queue for queue in queues)}
        if self.queued + len(new) > self._most_queued:
            raise QueueFullError(f"the queue holds {self.queued} of {self._most_queued} instances")
        for item in items:
            if item.name in self._committing:
                self._committing[item.name] = self._committing[item.name] or item
            else:
                self._parked.pop(item.name, None)
                self._batch.setdefault(item.name, item)
        self._trace = self._trace or trace
        self._wake.set()

    def withdraw(self, names: Iterable[str]) -> None:
        for name in names:
            self._batch.pop(name, None)
            self._parked.pop(name, None)
            if name in self._committing:
                self._committing[name] = None

    def room_appeared(self) -> None:
        """Try waiting work again. A node that joins is a reason to, as well."""
        self._room_appeared = True
        self.poller.outdate()
        self._wake.set()

    async def run(self) -> None:
        try:
            while True:
                while not self._round_is_due():
                    await self._wake.wait()
                    self._wake.clear()
                await self._round()
        finally:
            self.poller.close()

    def _round_is_due(self) -> bool:
        if self._batch or (self._room_appeared and self._parked):
            return True
        back = self.poller.returned
        return any(not missed.isdisjoint(back) for _, missed in self._parked.values())

    async def _round(self) -> None:
        everything, self._room_appeared = self._room_appeared, False
        began = time.perf_counter()
        snapshots = await self.poller.gather()
        absent = snapshots.unseen
        fetched = time.perf_counter()
        # Only now, so that what arrived during the fetch joins this round.
        items, missed = self._drain(absent, everything=everything)
        trace, self._trace = self._trace or secrets.token_hex(8), None
        if not items:
            return
        config = replace(self.config, starting_elsewhere=snapshots.starting_elsewhere)
        result = hold_auction(items.values(), snapshots.node_infos, config)
        self.metrics.rounds += 1
        self.metrics.fetch_seconds = fetched - began
        self.metrics.auction_seconds = time.perf_counter() - fetched
        log.debug(
            "round %s: %d won, %d refused", trace, len(result.assignments), len(result.refusals)
        )
        for name in result.refusals:
            self._parked[name] = items[name], missed.get(name, absent)
            self.metrics.failed[items[name].workload.type] += 1
        won: defaultdict[str, list[tuple[PendingInstance, Allocation]]] = defaultdict(list)
        for name, assignment in result.assignments.items():
            won[assignment.node].append((items[name], assignment.allocation))
            self._committing[name] = items[name]
        for node, work in won.items():
            commit = Commit(secrets.token_hex(8), trace, node, work)
            self.poller.exclude_during(node, self._deliver(commit), len(work))
        if result.refusals:
            self._report(RoundResult(trace, refused=result.refusals))
        await self.poller.wait_for_commits(won)
        if self._most_in_round and len(items) >= self._most_in_round:
            await asyncio.sleep(self._timeouts.retry.first)

    def _drain(
        self, absent: frozenset[str], *, everything: bool
    ) -> tuple[dict[str, PendingInstance], dict[str, frozenset[str]]]:
        """Take the work for this round, and say which nodes each will still have missed."""
        items, still_missed = {}, {}
        for name, (item, missed) in list(self._parked.items()):
            if everything or not missed <= absent:
                del self._parked[name]
                items[name] = item
                # A gang may need several nodes in the same round.
                if not everything and not item.workload.gang:
                    still_missed[name] = missed & absent
        fresh, self._batch = self._batch, {}
        items |= fresh
        if self._most_in_round and len(items) > self._most_in_round:
            # New work first, or what fits nowhere could fill every round.
            ranked = sorted(items.items(), key=lambda e: (e[0] not in fresh, *rank(e[1].workload)))
            items = dict(ranked[: self._most_in_round])
            gangs = {item.workload.name for item in items.values() if item.workload.gang}
            for name, item in ranked[self._most_in_round :]:
                goes_now = item.workload.gang and item.workload.name in gangs
                (items if goes_now else self._batch)[name] = item
        return items, still_missed

    async def _deliver(self, commit: Commit) -> None:
        started = await self._outcome(commit)
        self._conclude(commit, started)
        if len(started) == len(commit.work):
            self._penalties.pop(commit.node, None)
        elif commit.node in self._penalties:
            # It keeps refusing what its state admits, and would win the same work again.
            await asyncio.sleep(next(self._penalties[commit.node]))
        else:
            self._penalties[commit.node] = self._timeouts.retry.delays()

    async def _outcome(self, commit: Commit) -> set[str]:
        names = {item.name for item, _ in commit.work}
        failed = warn_of(f"commit {commit.id} to {commit.node}")
        try:
            async with asyncio.timeout(self._timeouts.deadline):
                return names.difference(await self._cluster.commit(commit))
        except Exception as error:  # noqa: BLE001 - whatever a node does, the queue goes on.
            failed(error)
        # It may have started any of them. Only the node can tell, however long that takes.
        confirmed = await retry_forever(
            lambda: self._cluster.confirm(commit), self._timeouts, failed
        )
        return names.intersection(confirmed)

    def _conclude(self, commit: Commit, started: set[str]) -> None:
        for item, _ in commit.work:
            again = self._committing.pop(item.name)
            if item.name in started:
                self.metrics.placed[item.workload.type] += 1
            elif again:
                self._batch[item.name] = again
                self._trace = self._trace or commit.trace
                self._wake.set()
        if started:
            self._report(
                RoundResult(commit.trace, placed=dict.fromkeys(sorted(started), commit.node))
            )
