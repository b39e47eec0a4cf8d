"""How many CPUs each pool should have. An advisor says that; the layout decides which.

The agent stores the advice in force, so these fields keep their names.
"""

from msgspec import Struct

from corelot.model.errors import CorelotError

FALLBACK = "fallback"  # No pool: a member with this owner runs on all the shared pools.
ISOLATION = "isolation"  # The names of the pools that an advisor makes for noisy work begin so.


class Block(Struct, frozen=True, kw_only=True, omit_defaults=True, rename={"numa_node": "node"}):
    """Some CPUs. All who own a block get the same ones, and nothing else makes them overlap."""

    size: int
    numa_node: int | None = None
    """None stands for any NUMA node."""
    pools: tuple[str, ...] = ()
    holders: tuple[str, ...] = ()
    """The dedicated instances whose CPUs these are."""
    id: str = ""
    """What its advisor calls it, for messages."""


class Advice(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sizes of the pools, and who is in which."""

    blocks: tuple[Block, ...] = ()
    """Of every pool but `reserve`, and of every dedicated instance, unless it is `partial`."""
    members: dict[str, str] = {}
    """The pool of each shared instance. One that is left out stays where it is."""
    partial: bool = False
    """Pools that it leaves out are sized from requests, and `reclaim` gets all that it may use."""


NO_ADVICE = Advice(partial=True)


class BadAdviceError(CorelotError):
    """The advice breaks a rule. None of it may be applied."""


class StaleAdviceError(BadAdviceError):
    """The advice is for other workloads than there are now. Newer advice may be sound."""
