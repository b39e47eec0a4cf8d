"""The TSC rate of each new VM. It is chosen once, before the auction, and kept for life."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

from msgspec.structs import replace

from corelot.allocate.node_state import NodeState
from corelot.auction.types import NodeInfo, PendingInstance
from corelot.model.node_constraints import NodeConstraints
from corelot.model.settings import AuctionConfig
from corelot.model.tsc import best_rate
from corelot.model.workload import Request, Workload

_Chooser = Callable[[NodeConstraints, Request], int | None]


def with_rates(
    items: Iterable[PendingInstance], node_infos: Sequence[NodeInfo], config: AuctionConfig
) -> list[PendingInstance]:
    """Give a rate to each item that wants one and has none, if any node tells its own."""
    chooser = cache(lambda: _chooser(node_infos))  # Most batches have no VM.
    rated: dict[int, Workload] = {}

    def with_rate(item: PendingInstance) -> PendingInstance:
        workload = item.workload
        if id(workload) not in rated:
            rate = config.tsc_hz or chooser()(workload.constraints, workload.request)
            rated[id(workload)] = workload.constrained(tsc_hz=rate)
        return replace(item, workload=rated[id(workload)])

    return [with_rate(item) if item.workload.lacks_rate else item for item in items]


def _chooser(node_infos: Sequence[NodeInfo]) -> _Chooser:
    known = [each for each in node_infos if each.attributes.tsc]
    counters = [each.attributes.tsc for each in known if each.attributes.tsc]
    if len(node_infos) <= 1 or not known:
        return lambda *_: best_rate(counters)
    from corelot.auction.snapshot import ClusterSnapshot  # It loads NumPy.

    # A node that is full today is still one to move to tomorrow; one that is too small is not.
    snapshot = ClusterSnapshot(
        [replace(each, node_state=NodeState.empty(each.node_state.allocatable)) for each in known]
    )

    @cache
    def best_among(usable: bytes) -> int | None:
        return best_rate(tsc for tsc, use in zip(counters, usable, strict=True) if use)

    def choose(constraints: NodeConstraints, request: Request) -> int | None:
        return best_among(
            (snapshot.masks.allowed(constraints) & snapshot.room.may_fit(request)).tobytes()
        )

    return choose
