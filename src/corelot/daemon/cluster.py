"""What the auction runner needs of the nodes: one machine, or a Kubernetes cluster."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from corelot.allocate.node_state import Allocation
from corelot.auction.types import NodeInfo, PendingInstance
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

    async def settle(self, commit: Commit) -> Iterable[str]:
        """Return what an unanswered commit started. From then on it must start nothing more.

        For a node that is gone for good, return nothing.
        """


@dataclass(frozen=True)
class Backoff:
    """In seconds."""

    grace: float = 0.25
    """How long a round waits for stragglers before it goes on without them."""
    deadline: float = 10.0
    first_retry: float = 0.1
    longest_retry: float = 30.0

    def retries(self) -> Iterator[float]:
        delay = self.first_retry
        while True:
            yield delay
            delay = min(delay * 2, self.longest_retry)
