"""Partial advice in full, for a plugin that fills nothing in."""

from msgspec.structs import replace

from corelot.advise.pool_load import Situation
from corelot.allocate.allocatable import NO_NODE
from corelot.allocate.node_state import Ledger
from corelot.allocate.pools.advice import Advice, Block
from corelot.allocate.pools.sizes import plots_of
from corelot.model.cpuset import NodeSet
from corelot.model.quantity import MILLI
from corelot.model.workload import RECLAIM, Qos


def spelt_out(advice: Advice, situation: Situation) -> Advice:
    """Add the blocks of dedicated work, of `reclaim`, and of pools that have too little room."""
    ledger, capacity = situation.ledger, situation.ledger.capacity
    lent = (RECLAIM,) if situation.overlap else ()
    left, blocks = _room(ledger), list[Block]()
    for plot in sorted(plots_of(ledger, advice), key=lambda plot: plot.node is None):
        missing = plot.size
        for key in left if plot.node is None else (plot.node,):
            if size := min(missing, left.get(key, 0)):
                blocks.append(Block(size=size, node=key, pools=plot.pools + lent))
                left[key] -= size
                missing -= size
        if missing == plot.size > 0 and (
            hosts := [b for b in blocks if plot.node in (None, b.node)]
        ):
            host = max(hosts, key=lambda block: block.size)
            pools = tuple(dict.fromkeys(plot.pools + host.pools))
            blocks[blocks.index(host)] = replace(host, pools=pools)
    blocks += [Block(size=size, node=key, pools=(RECLAIM,)) for key, size in left.items() if size]
    for name, grant in ledger.grants.items():
        if grant.request.qos is Qos.DEDICATED:
            pools = (RECLAIM,) if grant.request.lend else ()
            by_node = capacity.seen_by(grant.request).millicores_by_node(grant.cpus)
            for node, millicores in by_node.items():
                key = None if node == NO_NODE else node
                blocks.append(
                    Block(size=millicores // MILLI, node=key, pools=pools, holders=(name,))
                )
    return replace(advice, blocks=tuple(blocks), partial=False)


def _room(ledger: Ledger) -> dict[int | None, int]:
    """Katalyst's plugin lays no block for "any node" on a node that holds bound pods."""
    capacity = ledger.capacity
    held = NodeSet.union(
        g.nodes | capacity.topology.nodes_of(g.cpus) for g in ledger.grants.values()
    )
    closed = {n: len(ledger.open & capacity.cpus_of(n)) for n in ledger.cells if n in held}
    room: dict[int | None, int] = {None: len(ledger.open) - sum(closed.values())}
    room.update(closed.items())
    return room
