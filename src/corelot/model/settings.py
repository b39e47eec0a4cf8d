"""How an auction is to be held."""

from enum import StrEnum

from msgspec import Struct


class StrategyName(StrEnum):
    """How the auction chooses among the nodes that fit."""

    SPREAD = "spread"
    PACK = "pack"


class AuctionConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The `auction` section."""

    strategy: StrategyName = StrategyName.SPREAD
    starting_weight: float = 0.25
    first_fit_weight: float = 0.0
    max_starting: int = 0
    """The most instances that may be starting at once, on all nodes; 0 or less is no limit."""
    tsc_hz: int | None = None
    """The rate of every new VM that wants one and names none."""
    starting_elsewhere: int = 0
    """How many are starting on nodes that take no part."""
