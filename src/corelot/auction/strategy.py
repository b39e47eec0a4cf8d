"""The part of an auction that is the same for every strategy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Protocol

from corelot.allocate.node_state import Grant, Ledger
from corelot.auction.filters import fit, mismatch
from corelot.auction.types import Award, Bidder, Item, Result, Verdict
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.settings import Rules

if TYPE_CHECKING:  # It loads NumPy.
    from corelot.auction.pod_filters import Ban, Neighbourhood


class Market(Protocol):
    """The nodes during one auction. They are known by their position among the bidders."""

    @property
    def ledgers(self) -> list[Ledger]: ...

    def find(self, item: Item, bans: Sequence[Ban] = ()) -> tuple[int, Grant] | Refusal:
        """Return the best node for an item and what it would grant, and change nothing."""

    def give(self, item: Item, node: int, grant: Grant) -> None: ...

    def take_back(self, item: Item, node: int) -> None: ...


class OneNode:
    """With nothing to choose between, there is no score, and no need to load NumPy."""

    def __init__(self, bidder: Bidder) -> None:
        self._bidder = bidder
        self.ledgers = [bidder.ledger]

    def find(self, item: Item, bans: Sequence[Ban] = ()) -> tuple[int, Grant] | Refusal:
        bidder, workload = self._bidder, item.workload
        answer = (
            mismatch(bidder.name, bidder.traits, workload.needs)
            or banned(bans, 0)
            or fit(self.ledgers[0], workload.request)
        )
        return answer if isinstance(answer, Refusal) else (0, answer)

    def give(self, item: Item, node: int, grant: Grant) -> None:
        self.ledgers[node] = self.ledgers[node].with_grant(item.name, grant)

    def take_back(self, item: Item, node: int) -> None:
        self.ledgers[node] = self.ledgers[node].without(item.name)


def sell(
    ordered: Iterable[list[Item]],
    market: Market,
    bidders: Sequence[Bidder],
    rules: Rules,
    around: Neighbourhood | None = None,
) -> Result:
    """Place the lots one at a time, each seeing those before it, and each whole or not at all."""
    names = [bidder.name for bidder in bidders]
    starting = already_starting(bidders, rules)
    awards: dict[str, Award] = {}
    refusals: dict[str, Refusal] = {}
    if around:
        market, ordered = _Neighbourly(market, around), _with_second_tries(ordered, refusals)
    for lot in ordered:
        if 0 < rules.max_starting < starting + len(awards) + len(lot):
            refusal = _too_many_starting(starting + len(awards), len(lot), rules.max_starting)
            refusals.update((item.name, refusal) for item in lot)
            continue
        given: list[int] = []
        for item in lot:
            found = market.find(item)
            if isinstance(found, Refusal):
                for member, node in zip(lot, given, strict=False):
                    market.take_back(member, node)
                    del awards[member.name]
                refusal = _gang_fails(len(given), len(lot), found) if given else found
                refusals.update((member.name, refusal) for member in lot)
                break
            node, grant = found
            market.give(item, node, grant)
            given.append(node)
            awards[item.name] = Award(names[node], grant)
    return Result(awards, refusals, dict(zip(names, market.ledgers, strict=True)))


def neighbourhood_for(
    ordered: Iterable[list[Item]], bidders: Sequence[Bidder]
) -> Neighbourhood | None:
    """Return None if no pod's place depends on another's, as in most batches."""
    pods = {item.pod for item in chain.from_iterable(ordered) if item.pod}
    if not pods:
        return None
    aversions = {term.kin for b in bidders for pod in b.pods for term in pod.ties.aversions}
    if not any(pod.ties or any(kin.includes(pod) for kin in aversions) for pod in pods):
        return None
    from corelot.auction.pod_filters import Neighbourhood

    return Neighbourhood(bidders)


def banned(bans: Iterable[Ban], node: int) -> Refusal | None:
    for ban in bans:
        if not ban.allowed[node]:
            return Refusal(ban.reason, partial(ban.explain, node))
    return None


class _Neighbourly:
    """A market in which each pod sees the winners before it."""

    def __init__(self, market: Market, around: Neighbourhood) -> None:
        self._market, self._around = market, around

    @property
    def ledgers(self) -> list[Ledger]:
        return self._market.ledgers

    def find(self, item: Item, bans: Sequence[Ban] = ()) -> tuple[int, Grant] | Refusal:
        return self._market.find(item, [*bans, *self._around.bans(item)])

    def give(self, item: Item, node: int, grant: Grant) -> None:
        self._market.give(item, node, grant)
        self._around.count(item.pod, node, 1)

    def take_back(self, item: Item, node: int) -> None:
        self._market.take_back(item, node)
        self._around.count(item.pod, node, -1)


def _with_second_tries(
    ordered: Iterable[list[Item]], refusals: dict[str, Refusal]
) -> Iterator[list[Item]]:
    """A pod that wants company, or an even spread, may fit once later ones are placed."""
    waiting = list(ordered)
    while True:
        yield from waiting
        refused = [lot for lot in waiting if lot[0].name in refusals]
        if len(refused) == len(waiting):
            return
        waiting = [
            lot
            for lot in refused
            if (pod := lot[0].pod) and (pod.ties.attractions or pod.ties.spreads)
        ]
        for item in chain.from_iterable(waiting):
            del refusals[item.name]


def already_starting(bidders: Sequence[Bidder], rules: Rules) -> int:
    return rules.starting_elsewhere + sum(bidder.starting for bidder in bidders)


def _too_many_starting(starting: int, more: int, limit: int) -> Refusal:
    def explain() -> str:
        together = f", and its gang of {more} starts together" if more > 1 else ""
        return f"max_starting is {limit}, with {counted(starting, 'instance')} starting{together}"

    return Refusal(Reason.MAX_STARTING, explain)


def _gang_fails(fitted: int, size: int, cause: Refusal) -> Refusal:
    def explain() -> str:
        return f"only {fitted} of its gang of {size} fit; the next: {cause.message}"

    if isinstance(cause, Verdict):
        return Verdict(Reason.GANG, explain, cause.counts, cause.nearest)
    return Refusal(Reason.GANG, explain)
