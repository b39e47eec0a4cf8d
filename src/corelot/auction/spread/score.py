"""The score of `spread`: Diego's, with CPU as a fourth term. The lowest wins.

(cpu + memory + disk + slots) / 3        the shares in use, once the instance is there
+ starting * starting_weight
+ 1000 * rivals                          this workload's instances there; for a task, all tasks
+ rank * first_fit_weight                not for tasks
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from corelot.allocate.allocatable import UNLIMITED, Allocatable
from corelot.allocate.node_state import Allocation, NodeState
from corelot.auction.node_fit import headroom
from corelot.auction.types import NodeInfo
from corelot.model.quantity import MILLI
from corelot.model.workload import DISK, MEMORY, SLOTS, Qos, Request

RIVAL_WEIGHT = 1000
DIVISOR = 3  # Diego's three terms. With no CPU requested, the scores are then exactly its own.
# Scores this close are equal, and the earlier node wins. Rounding must not decide a tie.
TIE = 1e-10


class Shares(NamedTuple):
    """The part of each resource that is in use."""

    cpu: float
    memory: float
    disk: float
    slots: float


def totals(allocatable: Allocatable) -> tuple[int, int, int, int]:
    """Return what each share is a share of. Reserved memory counts; reserved CPUs do not."""
    amounts, config = allocatable.amounts, allocatable.node_config
    millicores = len(allocatable.eligible) * MILLI - config.reserved_millicores
    return millicores, amounts[MEMORY] + allocatable.reserved_memory, amounts[DISK], amounts[SLOTS]


def per_unit(total: int) -> float:
    """Return the share that one unit is. An unlimited resource adds nothing."""
    return 1 / total if 0 < total < UNLIMITED // 2 else 0.0


def shares_with(state: NodeState, request: Request) -> Shares:
    """Return how much of a node would be in use with this request on it."""
    cpu, memory, disk, slots = totals(state.allocatable)
    if request.qos is Qos.RECLAIMED:
        cpu, used = headroom(state), state.reclaimed + request.millicores
    else:
        counts = request.qos is Qos.DEDICATED or state.shares(request)
        used = cpu - state.free_millicores + request.millicores * counts
    return Shares(
        used * per_unit(cpu),
        (memory - state.amounts[MEMORY] + request.memory) * per_unit(memory),
        (disk - state.amounts[DISK] + request.disk) * per_unit(disk),
        (slots - state.amounts[SLOTS] + 1) * per_unit(slots),
    )


def numa_nodes_chosen(allocation: Allocation) -> int:
    """Fewer beats any score. Work that is unbound, or names its place, counts as having one."""
    return 1 if allocation.request.explicit else len(allocation.numa_nodes) or 1


def ranks(node_infos: Sequence[NodeInfo]) -> list[int]:
    """Return each node's position among those of its zone."""
    seen: Counter[str] = Counter()
    found = []
    for info in node_infos:
        found.append(seen[info.attributes.zone])
        seen[info.attributes.zone] += 1
    return found
