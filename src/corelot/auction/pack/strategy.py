"""Make several attempts at a batch, each through real admission, and keep the best."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby

from msgspec.structs import replace

from corelot.auction.order import Lots
from corelot.auction.pack.best_fit import BestFit
from corelot.auction.pack.dealing import deal
from corelot.auction.pack.item_classes import divide
from corelot.auction.pack.local_search import trade
from corelot.auction.pack.planner import Planner
from corelot.auction.pack.vectors import Scale
from corelot.auction.spread.strategy import spread
from corelot.auction.strategy import already_starting, neighbourhood_for, sell
from corelot.auction.types import Bidder, Item, Result
from corelot.model.pod_constraints import Persona
from corelot.model.settings import Rules
from corelot.model.workload import Qos

_SMALLEST_STAGE = 1 / 16  # Of the batch. Planning a stage costs a pass over all nodes.
# A plan for so many instances takes seconds, which the last half percent is not worth.
_HUGE, _HUGE_TOLERANCE = 20_000, 0.005


def pack(ordered: Lots, bidders: Sequence[Bidder], rules: Rules) -> Result:
    """Place the fixtures, then pack the rest as if a node with nothing else were empty."""
    fixtures = [lot for lot in ordered if lot[0].fixture]
    if not fixtures and not any(bidder.fixtures for bidder in bidders):
        return _pack(ordered, bidders, rules)
    first = spread(fixtures, bidders, rules)
    pods = {item.name: item.pod for item in chain(*fixtures) if item.pod}
    bare = [_without_fixtures(bidder, first, pods) for bidder in bidders]
    rest = _pack([lot for lot in ordered if not lot[0].fixture], bare, rules)
    ledgers = {
        node: replace(ledger, grants={**first.ledgers[node].grants, **ledger.grants})
        for node, ledger in rest.ledgers.items()
    }
    return Result(first.awards | rest.awards, first.refusals | rest.refusals, ledgers)


def _without_fixtures(bidder: Bidder, placed: Result, pods: Mapping[str, Persona]) -> Bidder:
    """Hide them from the list of grants. What they take stays counted."""
    ledger, before = placed.ledgers[bidder.name], bidder.ledger.grants
    others = {name: grant for name, grant in before.items() if name not in bidder.fixtures}
    starting = bidder.starting + len(ledger.grants) - len(before)
    return replace(
        bidder,
        ledger=replace(ledger, grants=others),
        starting=starting,
        pods=[*bidder.pods, *(pods[name] for name in ledger.grants if name in pods)],
    )


def _pack(ordered: Lots, bidders: Sequence[Bidder], rules: Rules) -> Result:
    if not ordered:
        return Result({}, {}, {bidder.name: bidder.ledger for bidder in bidders})
    items = {item.name: item for item in chain(*ordered)}
    requests = (item.workload.request for item in items.values())
    scale = Scale(requests, [bidder.ledger for bidder in bidders])
    batch = _Batch(ordered, bidders, rules, scale)
    if around := neighbourhood_for(ordered, bidders):  # Plans and trades know nothing of that.
        return sell(batch.largest_first, BestFit(bidders, scale), bidders, rules, around)
    packed = batch.best_attempt()
    return trade(deal(packed, items, bidders), items, bidders, scale)


class _Batch:
    def __init__(
        self, ordered: Lots, bidders: Sequence[Bidder], rules: Rules, scale: Scale
    ) -> None:
        self._ordered, self._bidders, self._rules, self._scale = ordered, bidders, rules, scale
        self._tiers = [list(tier) for _, tier in groupby(ordered, key=_tier)]

    def best_attempt(self) -> Result:
        # Any attempt shows who fits nowhere, so begin with the one that is likely to be needed.
        hopeless = self._hopeless(self._decreasing if self._fewest_nodes(set()) else self._fair)
        attempts: list[Result] = []
        if fewest := self._fewest_nodes(hopeless):
            attempts = [first := self._decreasing]
            if hopeless.issuperset(first.refusals) and _is_close_enough(first, fewest):
                return first
            attempts += self._planned(hopeless, hopeless)
        if not any(hopeless.issuperset(attempt.refusals) for attempt in attempts):
            # Someone must go without, and the order of service says who.
            attempts += [self._fair, *self._planned(set(self._fair.refusals), hopeless)]
        return min(attempts, key=self._cost)

    @property
    def largest_first(self) -> Lots:
        return [lot for tier in self._tiers for lot in self._largest_first(tier)]

    @cached_property
    def _decreasing(self) -> Result:
        return self._best_fit(self.largest_first)

    @cached_property
    def _fair(self) -> Result:
        return self._best_fit(self._ordered)

    def _best_fit(self, ordered: Lots) -> Result:
        return sell(ordered, BestFit(self._bidders, self._scale), self._bidders, self._rules)

    def _planned(self, left_out: set[str], hopeless: set[str]) -> list[Result]:
        """Plan all but those left out, who get what remains. Return nothing if the plan fails."""
        market = BestFit(self._bidders, self._scale)

        def lots() -> Iterator[list[Item]]:
            for stage in _stages(self._tiers, left_out - hopeless):
                wanted = self._largest_first([lot for lot in stage if lot[0].name not in left_out])
                if len(wanted) >= _SMALLEST_STAGE * len(self._ordered):
                    yield from ([item] for item in _as_planned(list(chain(*wanted)), market))
                else:
                    yield from wanted
                yield from (lot for lot in stage if lot[0].name in left_out)

        result = sell(lots(), market, self._bidders, self._rules)
        # The plan disregards gangs and priorities, which is sound only if none of it is refused.
        return [result] if left_out.issuperset(result.refusals) else []

    def _largest_first(self, lots: Lots) -> Lots:
        if not lots:
            return []
        bulks = self._scale.bulk([self._scale.size(lot[0].workload.request) for lot in lots])
        by_bulk = [lots[position] for position in (-bulks).argsort(kind="stable")]
        return sorted(by_bulk, key=_freedom)

    def _hopeless(self, result: Result) -> set[str]:
        """Return those of the refused that no node would take even if they came first."""
        if not result.refusals:
            return set()
        untouched = BestFit(self._bidders, self._scale)
        return {
            item.name
            for lot in self._ordered
            if lot[0].name in result.refusals
            and not untouched.search(lot[0].workload.needs, lot[0].workload.request)
            for item in lot
        }

    def _fewest_nodes(self, left_out: set[str]) -> int | None:
        """Return a lower bound for placing all the others, or None if they plainly cannot be."""
        wanted = [item for item in chain(*self._ordered) if item.name not in left_out]
        starting = already_starting(self._bidders, self._rules) + len(wanted)
        if not wanted or 0 < self._rules.max_starting < starting:
            return None
        fewest = self._scale.fewest_nodes(item.workload.request for item in wanted)
        return fewest if fewest <= len(self._bidders) else None

    def _cost(self, result: Result) -> tuple[list[bool], int, int]:
        """Who is refused counts first, in the order of service; then machines; then NUMA nodes."""
        in_use = [ledger for ledger in result.ledgers.values() if ledger.grants]
        broken = sum(
            bool(ledger.cells[node].tenants) or not cell.cpus <= ledger.open
            for ledger in in_use
            for node, cell in ledger.capacity.cells.items()
        )
        return [lot[0].name in result.refusals for lot in self._ordered], len(in_use), broken


def _is_close_enough(result: Result, fewest: int) -> bool:
    tolerance = _HUGE_TOLERANCE if len(result.awards) > _HUGE else 0
    in_use = sum(bool(ledger.grants) for ledger in result.ledgers.values())
    return in_use <= fewest * (1 + tolerance)


def _as_planned(items: Sequence[Item], market: BestFit) -> Iterator[Item]:
    """Yield the items for sale. Each is sold before the next is asked for."""
    irregular, regular = divide(items, market)
    yield from irregular
    if not regular:
        return
    planner, misfits = Planner(regular, market), []
    for item, node in planner.placements():
        if market.earmark(item, node):
            yield item
        else:
            misfits.append(item)  # It waits, lest it take the place planned for another.
    yield from misfits + planner.left_over


def _stages(tiers: Sequence[Lots], contending: set[str]) -> Iterator[Lots]:
    """Join tiers to be planned together, but never past one in which someone may go without."""
    stage: Lots = []
    for tier in tiers:
        if stage and _is_reclaimed(tier[0]) != _is_reclaimed(stage[0]):
            yield stage
            stage = []
        stage += tier
        if any(lot[0].name in contending for lot in tier):
            yield stage
            stage = []
    yield stage


def _freedom(lot: list[Item]) -> int:
    """Work with a site goes before whatever might take that, and named CPUs before all."""
    site = lot[0].workload.request.site
    return 2 if site is None else 0 if site.cpus else 1


def _tier(lot: list[Item]) -> tuple[int, bool]:
    return lot[0].workload.priority, _is_reclaimed(lot)


def _is_reclaimed(lot: list[Item]) -> bool:
    return lot[0].workload.request.qos is Qos.RECLAIMED
