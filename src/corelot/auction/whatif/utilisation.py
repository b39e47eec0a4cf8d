"""How full a plan leaves each node, and how much of the rest is of no use."""

from collections.abc import Sequence
from typing import NamedTuple

from corelot.allocate.allocatable import UNLIMITED
from corelot.allocate.node_state import NodeState
from corelot.auction.spread.score import totals
from corelot.model.quantity import MILLI
from corelot.model.workload import MEMORY, SLOTS


class Use(NamedTuple):
    """In millicores or bytes."""

    used: int
    total: int | None
    """None when it is unlimited."""
    stranded: int


class NodeUse(NamedTuple):
    cpu: Use
    memory: Use


def usage(node_states: Sequence[NodeState]) -> list[NodeUse]:
    """Stranded is what a node in use would have left, once filled with average instances.

    That is CPU whose memory or slots are gone, or memory whose CPU is.
    """
    bare = [(_cpu(node_state), _memory(node_state)) for node_state in node_states]
    instances = sum(len(node_state.allocations) for node_state in node_states)
    sums = [sum(uses[kind].used for uses in bare) for kind in (0, 1)]
    found = []
    for node_state, uses in zip(node_states, bare, strict=True):
        free = [None if use.total is None else max(use.total - use.used, 0) for use in uses]
        fits = (f * instances / s for f, s in zip(free, sums, strict=True) if f is not None and s)
        more = min([node_state.amounts[SLOTS], *fits])
        part = more / instances if more >= 1 and instances else 0
        stranded = [
            max(round(left - part * requested), 0)
            if left and requested and node_state.allocations
            else 0
            for left, requested in zip(free, sums, strict=True)
        ]
        found.append(
            NodeUse(*(u._replace(stranded=s) for u, s in zip(uses, stranded, strict=True)))
        )
    return found


def summed(uses: Sequence[Use]) -> Use:
    sizes = [use.total for use in uses if use.total is not None]
    total = sum(sizes) if len(sizes) == len(uses) else None
    return Use(sum(use.used for use in uses), total, sum(use.stranded for use in uses))


def _cpu(node_state: NodeState) -> Use:
    total = totals(node_state.allocatable)[0] + len(node_state.held_isolated) * MILLI
    return Use(total - node_state.free_millicores, total, 0)


def _memory(node_state: NodeState) -> Use:
    total = node_state.allocatable.amounts[MEMORY]
    if total < UNLIMITED // 2:
        return Use(total - node_state.amounts[MEMORY], total, 0)
    return Use(
        sum(allocation.request.memory for allocation in node_state.allocations.values()), None, 0
    )
