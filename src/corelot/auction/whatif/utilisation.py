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
    """The use of one node's CPU and memory."""

    cpu: Use
    memory: Use


def usage(states: Sequence[NodeState]) -> list[NodeUse]:
    """Stranded is what a node in use would have left, once filled with average instances.

    That is CPU whose memory or slots are gone, or memory whose CPU is.
    """
    bare = [(_cpu(each), _memory(each)) for each in states]
    instances = sum(len(each.allocations) for each in states)
    sums = [sum(uses[kind].used for uses in bare) for kind in (0, 1)]
    found = []
    for state, uses in zip(states, bare, strict=True):
        free = [None if use.total is None else max(use.total - use.used, 0) for use in uses]
        fits = (f * instances / s for f, s in zip(free, sums, strict=True) if f is not None and s)
        more = min([state.amounts[SLOTS], *fits])
        part = more / instances if more >= 1 and instances else 0
        stranded = [
            max(round(left - part * requested), 0)
            if left and requested and state.allocations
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


def _cpu(state: NodeState) -> Use:
    total = totals(state.allocatable)[0] + len(state.held_isolated) * MILLI
    return Use(total - state.free_millicores, total, 0)


def _memory(state: NodeState) -> Use:
    total = state.allocatable.amounts[MEMORY]
    if total < UNLIMITED // 2:
        return Use(total - state.amounts[MEMORY], total, 0)
    return Use(sum(each.request.memory for each in state.allocations.values()), None, 0)
