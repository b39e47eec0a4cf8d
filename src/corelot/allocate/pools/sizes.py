"""How many CPUs the shared pools get, and on which NUMA nodes: from advice, else from requests."""

from collections import defaultdict
from dataclasses import dataclass

from corelot.allocate.node_state import Demand, Ledger
from corelot.allocate.pools.advice import FALLBACK, Advice
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.quantity import MILLI
from corelot.model.workload import RECLAIM, SHARE


@dataclass(eq=False)
class Plot:
    """All the blocks that the same shared pools own under one NUMA key."""

    pools: tuple[str, ...]
    node: int | None
    size: int = 0
    lent: int = 0
    """How many of its CPUs the advice gives to `reclaim` too."""
    advised: bool = False
    load: float = MILLI
    """The millicores that its pool requests for each of its CPUs."""
    cpus: CpuSet = EMPTY

    @property
    def missing(self) -> int:
        return self.size - len(self.cpus)


def plots_of(ledger: Ledger, advice: Advice) -> list[Plot]:
    """Their order depends on their owners alone."""
    overall, bound = _requests(ledger, advice)
    plots = _advised(ledger, advice)
    if advice.partial:  # A pool of such advice ends with its last member.
        plots = [plot for plot in plots if any(pool in overall for pool in plot.pools)]
    for pool, demand in overall.items():
        own = [plot for plot in plots if pool in plot.pools]
        anywhere = next((p for p in own if p.node is None and p.pools == (pool,)), None)
        # Bound members need CPUs on their nodes, whether the advisor knows of them or not.
        unserved = sorted(bound[pool].keys() - {plot.node for plot in own})
        added = [Plot((pool,), node, bound[pool][node].floor) for node in unserved]
        on_nodes = sum(plot.size for plot in added)
        if anywhere:
            anywhere.size = max(anywhere.size - on_nodes, 0)
        elif not own:
            added.append(Plot((pool,), None, max(demand.floor - on_nodes, 0)))
        load = demand.millicores / sum(plot.size for plot in (*own, *added))
        for plot in (*own, *added):
            plot.load = load
        plots += added
    return sorted(plots, key=_order)


def _order(plot: Plot) -> tuple[int, bool, tuple[str, ...], bool, int | None]:
    # `share` comes last because it is the one that can take whatever is left.
    return -len(plot.pools), plot.pools == (SHARE,), plot.pools, plot.node is None, plot.node


def _requests(
    ledger: Ledger, advice: Advice
) -> tuple[dict[str, Demand], defaultdict[str, dict[int, Demand]]]:
    overall: defaultdict[str, Demand] = defaultdict(Demand)
    bound: defaultdict[str, dict[int, Demand]] = defaultdict(dict)
    for name, grant in ledger.grants.items():
        pool = advice.members.get(name, grant.request.pool)
        if ledger.shares(grant.request) and pool != FALLBACK:
            overall[pool] = overall[pool].plus(grant.request.millicores)
            for node, millicores in grant.millicores.items():
                if node in ledger.cells:
                    bound[pool][node] = bound[pool].get(node, Demand()).plus(millicores)
        elif grant.request.emulator:
            overall[SHARE] = overall[SHARE].plus(0)
    return overall, bound


def _advised(ledger: Ledger, advice: Advice) -> list[Plot]:
    plots: dict[tuple[tuple[str, ...], int | None], Plot] = {}
    for block in advice.blocks:
        pools = tuple(sorted(set(block.pools) - {RECLAIM}))
        if pools and (block.node is None or block.node in ledger.cells):
            plot = plots.setdefault((pools, block.node), Plot(pools, block.node, advised=True))
            plot.size += block.size
            plot.lent += block.size * (RECLAIM in block.pools)
    return list(plots.values())
