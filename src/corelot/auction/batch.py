"""One auction: a batch of instances, many nodes, one answer."""

from collections.abc import Callable, Iterable, Sequence

from corelot.auction.order import Groups, ordered_groups_of
from corelot.auction.strategy import OneNode, place_all, pod_filter_for
from corelot.auction.types import AuctionResult, NodeInfo, PendingInstance
from corelot.model.refusal import Reason, Refusal
from corelot.model.settings import AuctionConfig, StrategyName

AuctionFunction = Callable[[Groups, Sequence[NodeInfo], AuctionConfig], AuctionResult]


def hold_auction(
    items: Iterable[PendingInstance], node_infos: Sequence[NodeInfo], config: AuctionConfig
) -> AuctionResult:
    return strategy_for(len(node_infos), config)(ordered_groups_of(items), node_infos, config)


def strategy_for(nodes: int, config: AuctionConfig) -> AuctionFunction:
    """NumPy is loaded here, and only for several nodes, so one machine's agent stays small.

    With one node there is no machine to save or to choose, so the strategies do the same.
    """
    if nodes <= 1:
        return _one_node if nodes else _no_nodes
    if config.strategy is StrategyName.PACK:
        from corelot.auction.pack.strategy import pack

        return pack
    from corelot.auction.spread.strategy import spread

    return spread


def _one_node(
    ordered: Groups, node_infos: Sequence[NodeInfo], config: AuctionConfig
) -> AuctionResult:
    return place_all(
        ordered, OneNode(node_infos[0]), node_infos, config, pod_filter_for(ordered, node_infos)
    )


def _no_nodes(
    ordered: Groups, node_infos: Sequence[NodeInfo], config: AuctionConfig
) -> AuctionResult:
    refusal = Refusal(Reason.NO_NODES, lambda: "there is no node to place it on")
    return AuctionResult({}, {item.name: refusal for group in ordered for item in group}, {})
