"""The score of `spread`: Diego's, with CPU as a fourth term. The lowest wins.

(cpu + memory + disk + slots) / 3        the shares in use, once the instance is there
+ starting * starting_weight
+ 1000 * rivals                          this workload's instances there; for a task, all tasks
+ rank * first_fit_weight                not for tasks
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from corelot.allocate.allocatable import UNLIMITED, Capacity
from corelot.allocate.node_state import Ledger
from corelot.auction.filters import headroom
from corelot.auction.types import Bidder
from corelot.model.quantity import MILLI
from corelot.model.workload import DISK, MEMORY, SLOTS, Qos, Request

RIVAL_WEIGHT = 1000
DIVISOR = 3  # Diego's three terms. With no CPU requested, the scores are then exactly its own.
# Scores this close are equal, and the earlier node wins. Rounding must not decide a tie.
TIE = 1e-10


class Shares(NamedTuple):
    cpu: float
    memory: float
    disk: float
    slots: float


def totals(capacity: Capacity) -> tuple[int, int, int, int]:
    """Return what each share is a share of. Reserved memory counts; reserved CPUs do not."""
    amounts, offer = capacity.amounts, capacity.offer
    millicores = len(capacity.eligible) * MILLI - offer.reserved_millicores
    return millicores, amounts[MEMORY] + offer.reserved_memory, amounts[DISK], amounts[SLOTS]


def per_unit(total: int) -> float:
    """Return the share that one unit is. An unlimited resource adds nothing."""
    return 1 / total if 0 < total < UNLIMITED // 2 else 0.0


def shares_with(ledger: Ledger, request: Request) -> Shares:
    """Return how much of a node would be in use with this request on it."""
    cpu, memory, disk, slots = totals(ledger.capacity)
    if request.qos is Qos.RECLAIMED:
        cpu, used = headroom(ledger), ledger.reclaimed + request.millicores
    else:
        counts = request.qos is Qos.DEDICATED or ledger.shares(request)
        used = cpu - ledger.free_millicores + request.millicores * counts
    return Shares(
        used * per_unit(cpu),
        (memory - ledger.amounts[MEMORY] + request.memory) * per_unit(memory),
        (disk - ledger.amounts[DISK] + request.disk) * per_unit(disk),
        (slots - ledger.amounts[SLOTS] + 1) * per_unit(slots),
    )


def ranks(bidders: Sequence[Bidder]) -> list[int]:
    """Return each node's position among those of its zone."""
    seen: Counter[str] = Counter()
    found = []
    for bidder in bidders:
        found.append(seen[bidder.traits.zone])
        seen[bidder.traits.zone] += 1
    return found
