"""Partial advice in full, for a plugin that fills nothing in."""

from msgspec.structs import replace

from corelot.advise.pool_load import SizingInput
from corelot.allocate.allocatable import NO_NODE
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import Advice, Block
from corelot.allocate.pools.sizes import slices_of
from corelot.model.cpuset import NumaSet
from corelot.model.quantity import MILLI
from corelot.model.workload import RECLAIM, Qos


def complete_advice(advice: Advice, sizing_input: SizingInput) -> Advice:
    """Add the blocks of dedicated work, of `reclaim`, and of pools that have too little room."""
    node_state, allocatable = sizing_input.node_state, sizing_input.node_state.allocatable
    lent = (RECLAIM,) if sizing_input.overlap else ()
    left, blocks = _room(node_state), list[Block]()
    for pool_slice in sorted(
        slices_of(node_state, advice), key=lambda pool_slice: pool_slice.numa_node is None
    ):
        missing = pool_slice.size
        for key in left if pool_slice.numa_node is None else (pool_slice.numa_node,):
            if size := min(missing, left.get(key, 0)):
                blocks.append(Block(size=size, numa_node=key, pools=pool_slice.pools + lent))
                left[key] -= size
                missing -= size
        if missing == pool_slice.size > 0 and (
            lenders := [b for b in blocks if pool_slice.numa_node in (None, b.numa_node)]
        ):
            host = max(lenders, key=lambda block: block.size)
            pools = tuple(dict.fromkeys(pool_slice.pools + host.pools))
            blocks[blocks.index(host)] = replace(host, pools=pools)
    blocks += [
        Block(size=size, numa_node=key, pools=(RECLAIM,)) for key, size in left.items() if size
    ]
    for name, allocation in node_state.allocations.items():
        if allocation.request.qos is Qos.DEDICATED:
            pools = (RECLAIM,) if allocation.request.lend else ()
            by_node = allocatable.seen_by(allocation.request).millicores_by_node(allocation.cpus)
            for node, millicores in by_node.items():
                key = None if node == NO_NODE else node
                blocks.append(
                    Block(size=millicores // MILLI, numa_node=key, pools=pools, holders=(name,))
                )
    return replace(advice, blocks=tuple(blocks), partial=False)


def _room(node_state: NodeState) -> dict[int | None, int]:
    """Katalyst's plugin lays no block for "any node" on a node that holds bound pods."""
    allocatable = node_state.allocatable
    held = NumaSet.union(
        g.numa_nodes | allocatable.topology.nodes_of(g.cpus)
        for g in node_state.allocations.values()
    )
    closed = {
        n: len(node_state.unallocated & allocatable.cpus_of(n))
        for n in node_state.numa_free
        if n in held
    }
    room: dict[int | None, int] = {None: len(node_state.unallocated) - sum(closed.values())}
    room.update(closed.items())
    return room
