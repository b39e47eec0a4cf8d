"""The TSC rate of each new VM. It is chosen once, before the auction, and kept for life."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

from msgspec.structs import replace

from corelot.allocate.node_state import Ledger
from corelot.auction.types import Bidder, Item
from corelot.model.node_constraints import Needs
from corelot.model.settings import Rules
from corelot.model.tsc import best_rate
from corelot.model.workload import Request, Workload

_Chooser = Callable[[Needs, Request], int | None]


def with_rates(items: Iterable[Item], bidders: Sequence[Bidder], rules: Rules) -> list[Item]:
    """Give a rate to each item that wants one and has none, if any node tells its own."""
    chooser = cache(lambda: _chooser(bidders))  # Most batches have no VM.
    rated: dict[int, Workload] = {}

    def with_rate(item: Item) -> Item:
        workload = item.workload
        if id(workload) not in rated:
            rate = rules.tsc_hz or chooser()(workload.needs, workload.request)
            rated[id(workload)] = at_rate(workload, rate)
        return replace(item, workload=rated[id(workload)])

    return [with_rate(item) if item.workload.lacks_rate else item for item in items]


def at_rate(workload: Workload, rate: int | None) -> Workload:
    return replace(workload, needs=replace(workload.needs, tsc_hz=rate))


def _chooser(bidders: Sequence[Bidder]) -> _Chooser:
    known = [bidder for bidder in bidders if bidder.traits.tsc]
    counters = [bidder.traits.tsc for bidder in known if bidder.traits.tsc]
    if len(bidders) <= 1 or not known:
        return lambda *_: best_rate(counters)
    from corelot.auction.snapshot import Fleet  # It loads NumPy.

    # A node that is full today is still one to move to tomorrow; one that is too small is not.
    fleet = Fleet([replace(each, ledger=Ledger.empty(each.ledger.capacity)) for each in known])

    @cache
    def best_among(usable: bytes) -> int | None:
        return best_rate(tsc for tsc, use in zip(counters, usable, strict=True) if use)

    def choose(needs: Needs, request: Request) -> int | None:
        return best_among((fleet.matcher.allowed(needs) & fleet.room.may_fit(request)).tobytes())

    return choose
