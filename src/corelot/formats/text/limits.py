"""How much input is taken. docs/files.md states these, and a test holds it to them."""

from corelot.model.errors import InputError
from corelot.model.node import Node
from corelot.model.quantity import MIB
from corelot.model.topology import Topology

MAX_FILE_BYTES = 512 * MIB
MAX_DEPTH = 64
MAX_VALUES = 20_000_000  # kubectl writes about 12 million into the largest file.
MAX_ALIASED_VALUES = 5_000_000
CHARACTERS_PER_VALUE = 16  # So that an alias of a long text counts for what it costs.

MAX_REPLICAS = 1_000_000
MAX_NODES = 100_000
MAX_PLAN_INSTANCES = 2_000_000
MAX_AGENT_INSTANCES = 10_000
MAX_NODE_ATTRIBUTES = 5_000_000
MAX_MACHINE_CPUS = MAX_PLAN_NUMA_NODES = 1_000_000
LARGE_MACHINE, LARGE_MACHINE_WEIGHT = 1024, 8  # A set of CPUs costs as much as its highest id.
MAX_NUMA_NODES = 1024  # As many as Linux can be built for.

TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep; flatten it"
TOO_MANY_VALUES = f"more than {MAX_VALUES:,} values; split the file"


class LimitCounter:
    """Counts what a few bytes can ask for, such as replicas, before it takes any memory."""

    def __init__(self, things: str, taker: str, most: int) -> None:
        self._things, self._taker, self._most = things, taker, most
        self.total = 0

    def add(self, count: int) -> None:
        self.total += count
        if self.total > self._most:
            raise InputError(
                f"that makes {self.total:,} {self._things}; {self._taker} takes {self._most:,}"
            )


def plan_instances() -> LimitCounter:
    return LimitCounter("instances", "a plan", MAX_PLAN_INSTANCES)


class NodeCounter:
    """Counts the nodes of a plan, and what makes a node dear."""

    def __init__(self) -> None:
        self._nodes = LimitCounter("nodes", "a plan", MAX_NODES)
        self._attributes = LimitCounter(
            "labels, taints and resources on all nodes", "a plan", MAX_NODE_ATTRIBUTES
        )
        self._numa_nodes = LimitCounter(
            "NUMA nodes, if each node had as many as the largest",
            "a plan",
            MAX_PLAN_NUMA_NODES,
        )
        self._most_numa_nodes = 0
        self._cpus = LimitCounter(
            f"CPUs in different machines, where one with ids from {LARGE_MACHINE:,} up counts "
            f"{LARGE_MACHINE_WEIGHT} times",
            "a plan",
            MAX_MACHINE_CPUS,
        )
        self._machines: dict[int, Topology] = {}

    def add(self, node: Node, count: int = 1) -> None:
        topology, attributes = node.topology, node.attributes
        self._nodes.add(count)
        parts = attributes.labels, attributes.taints, node.node_config.resources
        self._attributes.add(count * sum(map(len, parts)))
        self._most_numa_nodes = max(self._most_numa_nodes, len(topology.numa))
        self._numa_nodes.add(self._nodes.total * self._most_numa_nodes - self._numa_nodes.total)
        # Machines that are described alike share their cores.
        if id(topology.cores) not in self._machines:
            self._machines[id(topology.cores)] = topology
            is_large = topology.cpus.mask.bit_length() > LARGE_MACHINE
            self._cpus.add(len(topology.cpus) * (LARGE_MACHINE_WEIGHT if is_large else 1))


def agent_instances() -> LimitCounter:
    return LimitCounter("instances", "one agent", MAX_AGENT_INSTANCES)
