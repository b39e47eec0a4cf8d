"""Cut sizes down to the CPUs that there are."""

import math
from collections.abc import Mapping

from corelot.advise.pool_load import Part
from corelot.advise.pool_sizing import Load
from corelot.allocate.node_state import Ledger
from corelot.allocate.pools.advice import ISOLATION


def ration(
    ledger: Ledger, wanted: Mapping[Part, int], loads: Mapping[Part, Load]
) -> dict[Part, int]:
    """Give each part what it wants of its request, and the rest in proportion to requests.

    Isolation pools are served last. Parts that cannot be kept apart are left out: those of a NUMA
    node that is too crowded, or all of them if the machine is.
    """
    left: dict[int | None, int] = {
        node: len(ledger.open & ledger.capacity.cpus_of(node)) for node in ledger.cells
    }
    left[None] = len(ledger.open)
    due = {part: max(math.ceil(load.requested - 1e-6), 1) for part, load in loads.items()}
    sizes = dict.fromkeys(wanted, 0)

    def give(part: Part, count: int) -> None:
        sizes[part] += count
        for key in {part.node, None}:
            left[key] -= count

    def room(part: Part) -> int:
        return min(wanted[part] - sizes[part], left[part.node], left[None])

    for part in wanted:
        give(part, min(wanted[part], due[part]))
    for node in [node for node in ledger.cells if left[node] < 0]:
        left[None] -= left[node]  # They overlap, and take no more than the node has.
        sizes = {part: size for part, size in sizes.items() if part.node != node}
    if left[None] < 0:
        return {}
    while hungry := [part for part in sizes if room(part)]:
        part = min(hungry, key=lambda p: (p.pool.startswith(ISOLATION), sizes[p] / due[p], p.pool))
        give(part, room(part) if len(hungry) == 1 else 1)
    return sizes
