"""What goes into an auction, and what comes out."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from corelot.allocate.node_state import Grant, Ledger
from corelot.allocate.numa_assignment import Promise
from corelot.model.cpuset import EMPTY, CpuSet, NodeSet
from corelot.model.node import Traits
from corelot.model.pod_constraints import Persona
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import Workload


class Item(Struct, frozen=True, eq=False, gc=False):
    """An instance that needs a place."""

    name: str
    workload: Workload
    index: int
    fixture: bool = False
    """It comes and goes with its node, as a DaemonSet's pod does, and is no reason to keep that."""
    pod: Persona | None = None


class Running(Struct, frozen=True, eq=False):
    """An instance that is on a node before the auction begins."""

    item: Item
    node: str
    cpus: CpuSet = EMPTY
    """The exclusive CPUs that it really has, if they are known."""
    nodes: NodeSet = EMPTY
    """Likewise the NUMA nodes that it is bound to."""
    starting: bool = False
    movable: bool = True
    """False for what ends with its node."""
    promise: Promise | None = None
    """What our scheduler fixed for it."""


class Bidder(Struct, frozen=True, eq=False):
    """A node as it is when the auction begins."""

    name: str
    traits: Traits
    ledger: Ledger
    instances: Mapping[str, int] = {}
    """How many it runs of each workload that is not a task."""
    tasks: int = 0
    starting: int = 0
    fixtures: frozenset[str] = frozenset()
    pods: Sequence[Persona] = ()


class Award(Struct, frozen=True, gc=False):
    node: str
    grant: Grant


class Verdict(Refusal, frozen=True, eq=False):
    """The refusal of many nodes. Its reason is that of the node that came nearest."""

    counts: Mapping[Reason, int]
    nearest: str


class Result(Struct, frozen=True, eq=False):
    awards: dict[str, Award]
    """By instance, in the order in which each node must admit them to choose the same CPUs."""
    refusals: dict[str, Refusal]
    ledgers: dict[str, Ledger]
    """By node, with the awards in them."""


def items_of(workloads: Iterable[Workload]) -> list[Item]:
    return [Item(w.instance_name(index), w, index) for w in workloads for index in w.indices]
