"""One auction: a batch of instances, many nodes, one answer."""

from collections.abc import Callable, Iterable, Sequence

from corelot.auction.order import Lots, lots
from corelot.auction.strategy import OneNode, neighbourhood_for, sell
from corelot.auction.types import Bidder, Item, Result
from corelot.model.refusal import Reason, Refusal
from corelot.model.settings import Rules, Strategy

Auctioneer = Callable[[Lots, Sequence[Bidder], Rules], Result]


def hold_auction(items: Iterable[Item], bidders: Sequence[Bidder], rules: Rules) -> Result:
    return strategy_for(len(bidders), rules)(lots(items), bidders, rules)


def strategy_for(nodes: int, rules: Rules) -> Auctioneer:
    """NumPy is loaded here, and only for several nodes, so one machine's agent stays small.

    With one node there is no machine to save or to choose, so the strategies do the same.
    """
    if nodes <= 1:
        return _one_node if nodes else _no_nodes
    if rules.strategy is Strategy.PACK:
        from corelot.auction.pack.strategy import pack

        return pack
    from corelot.auction.spread.strategy import spread

    return spread


def _one_node(ordered: Lots, bidders: Sequence[Bidder], rules: Rules) -> Result:
    return sell(ordered, OneNode(bidders[0]), bidders, rules, neighbourhood_for(ordered, bidders))


def _no_nodes(ordered: Lots, bidders: Sequence[Bidder], rules: Rules) -> Result:
    refusal = Refusal(Reason.NO_NODES, lambda: "there is no node to place it on")
    return Result({}, {item.name: refusal for lot in ordered for item in lot}, {})
