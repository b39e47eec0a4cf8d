"""How much input is taken. docs/files.md states these, and a test holds it to them."""

from corelot.model.errors import InputError
from corelot.model.quantity import MIB

MAX_FILE_BYTES = 512 * MIB
MAX_DEPTH = 64
MAX_VALUES = 20_000_000  # kubectl writes about 12 million into the largest file.
MAX_ALIASED_VALUES = 5_000_000
CHARACTERS_PER_VALUE = 16  # So that an alias of a long text counts for what it costs.

MAX_REPLICAS = 1_000_000
MAX_NODES = 100_000
MAX_PLAN_INSTANCES = 2_000_000
MAX_AGENT_INSTANCES = 10_000
MAX_NUMA_NODES = 1024  # As many as Linux can be built for.

TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep; flatten it"
TOO_MANY_VALUES = f"more than {MAX_VALUES:,} values; split the file"


class LimitCounter:
    """Counts what a few bytes can ask for, such as replicas, before it takes any memory."""

    def __init__(self, things: str, taker: str, most: int) -> None:
        self._things, self._taker, self._most = things, taker, most
        self._total = 0

    def add(self, count: int) -> None:
        self._total += count
        if self._total > self._most:
            raise InputError(
                f"that makes {self._total:,} {self._things}; {self._taker} takes {self._most:,}"
            )


def plan_instances() -> LimitCounter:
    return LimitCounter("instances", "a plan", MAX_PLAN_INSTANCES)


def plan_nodes() -> LimitCounter:
    return LimitCounter("nodes", "a plan", MAX_NODES)


def agent_instances() -> LimitCounter:
    return LimitCounter("instances", "one agent", MAX_AGENT_INSTANCES)
