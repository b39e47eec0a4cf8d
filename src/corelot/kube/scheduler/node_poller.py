"""Which nodes take part in a round. Those that cannot are waited for in the background."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

from corelot.allocate.node_state import Allocation
from corelot.auction.types import NodeInfo, PendingInstance
from corelot.model.backoff import Backoff
from corelot.model.refusal import Refusal


@dataclass(frozen=True)
class Commit:
    """All that one node won in one round, in the order in which to admit it."""

    id: str
    trace: str
    node: str
    work: Sequence[tuple[PendingInstance, Allocation]]


class Cluster(Protocol):
    """Any call may raise, or never return."""

    async def nodes(self) -> Sequence[str]: ...

    async def state(self, node: str) -> NodeInfo: ...

    async def commit(self, commit: Commit) -> Mapping[str, Refusal]:
        """Start the work on its node, and return what the node refuses."""

    async def confirm(self, commit: Commit) -> Iterable[str]:
        """Return what an unanswered commit started. From then on it must start nothing more.

        For a node that is gone for good, return nothing.
        """


@dataclass(frozen=True)
class Timeouts:
    """How long the queue waits for nodes, in seconds."""

    grace: float = 0.25
    """How long a round waits for stragglers before it goes on without them."""
    deadline: float = 10.0
    retry: Backoff = Backoff(0.1, 30.0)  # noqa: RUF009 - immutable


log = logging.getLogger(__name__)

T = TypeVar("T")

_STRAGGLER = 3  # Times as long as the first answer took.


async def retry_forever(
    call: Callable[[], Awaitable[T]], timeouts: Timeouts, failed: Callable[[Exception], None]
) -> T:
    """Call until there is an answer, each time with a deadline and after a longer pause."""
    retries = timeouts.retry.delays()
    while True:
        try:
            async with asyncio.timeout(timeouts.deadline):
                return await call()
        except Exception as error:  # noqa: BLE001 - whatever a node does, the queue goes on.
            failed(error)
        await asyncio.sleep(next(retries))


@dataclass(frozen=True)
class _Answer:
    node_info: NodeInfo
    when: float
    epoch: int
    """How often room had appeared when it was asked for."""


@dataclass(frozen=True)
class NodeSnapshots:
    """The nodes of one round."""

    node_infos: list[NodeInfo]
    unseen: frozenset[str]
    """The nodes that are away, or whose state is from before room last appeared."""
    starting_elsewhere: int


class NodePoller:
    """Fetches the state of all nodes in parallel, and goes on without the slow ones."""

    def __init__(self, cluster: Cluster, timeouts: Timeouts, on_return: Callable[[], None]) -> None:
        self._cluster, self._timeouts, self._on_return = cluster, timeouts, on_return
        self._fetches: dict[str, asyncio.Task[None]] = {}
        self._pending_commits: dict[str, asyncio.Task[None]] = {}
        self._answers: dict[str, _Answer] = {}
        self._starting: dict[str, int] = {}
        self._slow: set[str] = set()
        self._awaited: set[str] = set()
        self._progress = asyncio.Event()
        self._epoch, self._grace = 0, timeouts.grace
        self.returned: set[str] = set()
        """The nodes that have something new to offer since the last round."""
        self.failed_requests = 0

    def outdate(self) -> None:
        """Room has appeared, which no state that was asked for until now shows."""
        self._epoch += 1

    async def gather(self) -> NodeSnapshots:
        names = await retry_forever(
            self._cluster.nodes, self._timeouts, warn_of("listing the nodes")
        )
        self._forget_all_but(set(names))
        asked = [name for name in names if self._needs_asking(name)]
        for name in asked:
            self.returned.discard(name)
            if name not in self._slow:  # A slow node takes part with its last answer meanwhile.
                self._answers.pop(name, None)
            self._fetches[name] = asyncio.create_task(self._fetch(name))
        await self._wait_for_answers(asked)
        present = {name: self._answers[name] for name in names if self._has_answer(name)}
        current = {name for name, answer in present.items() if answer.epoch == self._epoch}
        self.returned -= current
        return NodeSnapshots(
            [answer.node_info for answer in present.values()],
            frozenset(names) - current,
            sum(count for name, count in self._starting.items() if name not in present),
        )

    def exclude_during(
        self, node: str, pending_commit: Coroutine[None, None, None], starts: int
    ) -> None:
        """Leave a node out of all rounds until a commit that changes its state is done."""
        if fetch := self._fetches.pop(node, None):
            fetch.cancel()
        self._answers.pop(node, None)
        self._starting[node] = self._starting.get(node, 0) + starts
        task = self._pending_commits[node] = asyncio.create_task(pending_commit)
        task.add_done_callback(lambda _: self._come_back(node, self._pending_commits))

    async def wait_for_commits(self, nodes: Iterable[str]) -> None:
        self._awaited = {node for node in nodes if node in self._pending_commits} - self._slow
        await self._wait(self._grace, until=lambda: not self._awaited)
        self._slow |= self._awaited

    def close(self) -> None:
        for task in (*self._fetches.values(), *self._pending_commits.values()):
            task.cancel()

    def _has_answer(self, node: str) -> bool:
        answer = self._answers.get(node)
        return answer is not None and _now() - answer.when < self._timeouts.deadline

    def _needs_asking(self, node: str) -> bool:
        if node in self._fetches or node in self._pending_commits:
            return False
        late = node in self.returned and node in self._slow and self._has_answer(node)
        return not (late and self._answers[node].epoch == self._epoch)

    async def _wait_for_answers(self, asked: Iterable[str]) -> None:
        """A straggler is slow beside the others, so the grace follows the first answer."""
        self._awaited, began = set(asked) - self._slow, _now()
        await self._wait(
            self._timeouts.deadline, until=lambda: not self._awaited or bool(self._answers)
        )
        self._grace = max(self._timeouts.grace, _STRAGGLER * (_now() - began))
        await self._wait(began + self._grace - _now(), until=lambda: not self._awaited)
        self._slow |= self._awaited

    async def _wait(self, seconds: float, until: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not until():
                    self._progress.clear()
                    await self._progress.wait()

    async def _fetch(self, node: str) -> None:
        async def ask() -> _Answer:
            epoch = self._epoch
            return _Answer(await self._cluster.state(node), _now(), epoch)

        def failed(error: Exception) -> None:
            self.failed_requests += 1
            warn_of(f"fetching the state of {node}")(error)
            self._answers.pop(node, None)
            self._stop_waiting_for(node)

        began = _now()
        answer = self._answers[node] = await retry_forever(ask, self._timeouts, failed)
        self._starting[node] = answer.node_info.starting
        if _now() - began < self._grace:
            self._slow.discard(node)
        self._come_back(node, self._fetches)

    def _come_back(self, node: str, away: dict[str, asyncio.Task[None]]) -> None:
        del away[node]
        self.returned.add(node)
        self._stop_waiting_for(node)
        self._on_return()

    def _stop_waiting_for(self, node: str) -> None:
        self._awaited.discard(node)
        self._progress.set()

    def _forget_all_but(self, names: Set[str]) -> None:
        """Commits go on: a node that is missing from one listing may still have started work."""
        for node in self._fetches.keys() - names:
            self._fetches.pop(node).cancel()
        for node in self._starting.keys() - names - self._pending_commits.keys():
            del self._starting[node]
            self._answers.pop(node, None)
        self.returned &= names
        self._slow &= names


def _now() -> float:
    return asyncio.get_running_loop().time()


def warn_of(doing: str) -> Callable[[Exception], None]:
    return lambda error: log.warning("%s failed: %r", doing, error)
