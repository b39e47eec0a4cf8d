"""What goes into an auction, and what comes out."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.scheduler_assignment import NumaAssignment
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.node import NodeAttributes
from corelot.model.pod_constraints import PodIdentity
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import Workload


class PendingInstance(Struct, frozen=True, eq=False, gc=False):
    """An instance that needs a place."""

    name: str
    workload: Workload
    index: int
    node_bound: bool = False
    """It comes and goes with its node, as a DaemonSet's pod does, and is no reason to keep that."""
    pod: PodIdentity | None = None


class RunningInstance(Struct, frozen=True, eq=False):
    """An instance that is on a node before the auction begins."""

    item: PendingInstance
    node: str
    cpus: CpuSet = EMPTY
    """The exclusive CPUs that it really has, if they are known."""
    numa_nodes: NumaSet = EMPTY
    """Likewise the NUMA nodes that it is bound to."""
    starting: bool = False
    movable: bool = True
    """False for what ends with its node."""
    numa_assignment: NumaAssignment | None = None
    """What our scheduler fixed for it."""
    size_known: bool = True
    """If not, it counts as taking all the CPU and memory that the others leave."""
    eviction_forbidden: str = ""
    """Why a disruption budget keeps it on its node."""


class NodeInfo(Struct, frozen=True, eq=False):
    """A node as it is when the auction begins."""

    name: str
    attributes: NodeAttributes
    node_state: NodeState
    instances: Mapping[str, int] = {}
    """How many it runs of each workload that is not a task."""
    tasks: int = 0
    starting: int = 0
    node_bound: frozenset[str] = frozenset()
    pods: Sequence[PodIdentity] = ()


class Assignment(Struct, frozen=True, gc=False):
    """The node that an instance won, and its resources there."""

    node: str
    allocation: Allocation


class Unschedulable(Refusal, frozen=True, eq=False):
    """The refusal of many nodes. Its reason is that of the node that came nearest."""

    counts: Mapping[Reason, int]
    nearest: str


class AuctionResult(Struct, frozen=True, eq=False):
    """Where each instance goes, or why it goes nowhere."""

    assignments: dict[str, Assignment]
    """By instance, in the order in which each node must admit them to choose the same CPUs."""
    refusals: dict[str, Refusal]
    node_states: dict[str, NodeState]
    """By node, with the assignments in them."""


def items_of(workloads: Iterable[Workload]) -> list[PendingInstance]:
    return [
        PendingInstance(w.instance_name(index), w, index) for w in workloads for index in w.indices
    ]
