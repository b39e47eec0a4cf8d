"""Where one instance runs, given its grant and the pools."""

from msgspec import Struct

from corelot.allocate.explicit_placement import doubt_about
from corelot.allocate.fence.cpuset_plan import host_cpus
from corelot.allocate.hotplug import is_short
from corelot.allocate.node_state import Grant, Ledger
from corelot.allocate.pools.advice import FALLBACK, ISOLATION
from corelot.allocate.pools.layout import Pools, shared_pools
from corelot.model.cpuset import EMPTY, CpuSet, NodeSet
from corelot.model.workload import DEDICATED, RECLAIM, RESERVE, SHARE, MemoryPolicy, Qos


class Placement(Struct, frozen=True, omit_defaults=True):
    cpus: CpuSet
    """Empty when no CPU is left for it. It must then be paused."""
    nodes: NodeSet
    """The NUMA nodes whose memory it may use; for work that spills unasked, those chosen for it."""
    pool: str
    degraded: bool
    """CPUs went offline, and it has less than it was promised."""
    policy: MemoryPolicy | None = None
    """None leaves the kernel's own: memory from the node that a thread runs on."""
    preferred: NodeSet = EMPTY
    """For work that names that policy, the nodes that it takes memory from first."""
    warning: str = ""

    @property
    def policy_nodes(self) -> NodeSet:
        return self.preferred or self.nodes


def place(
    ledger: Ledger, pools: Pools, grant: Grant, *, moved_to: str = "", ramping: bool = False
) -> Placement:
    """`moved_to` is the pool that advice has put a shared instance in, instead of its own."""
    capacity, request = ledger.capacity, grant.request
    nodes = (grant.nodes & capacity.memory_nodes) or capacity.memory_nodes
    if request.qos is Qos.DEDICATED:
        pool, cpus, home = DEDICATED, grant.cpus, grant.cpus
    else:
        own = (moved_to or request.pool) if ledger.shares(request) else RESERVE
        pool = RECLAIM if request.qos is Qos.RECLAIMED else own
        home = _every_shared_pool(ledger, pools) if pool == FALLBACK else pools[pool]
        if ramping and not pool.startswith(ISOLATION):
            home = _ramp_up_cpus(ledger, pools, grant) or home
        cpus = home & capacity.cpus_on(grant.nodes) if grant.nodes else home
    degraded = is_short(grant)
    if not cpus and pool != RECLAIM:
        # A service runs wherever it can, but never on the exclusive CPUs of another.
        cpus, degraded = home or ledger.open or capacity.reserved, True
    preferred = EMPTY
    if request.memory_policy is MemoryPolicy.PREFERRED:
        nodes, preferred = capacity.memory_nodes, nodes
    near = request.site and request.site.near
    warning = doubt_about(capacity, near, grant.nodes) if near else ""
    return Placement(cpus, nodes, pool, degraded, policy_of(grant), preferred, warning)


def policy_of(grant: Grant) -> MemoryPolicy | None:
    if grant.request.memory_policy or not grant.nodes.mask:
        return grant.request.memory_policy
    return MemoryPolicy.PREFERRED if grant.spills else MemoryPolicy.BIND


def emulator_cpus(ledger: Ledger, pools: Pools, grant: Grant) -> CpuSet:
    """Return where a VM's threads run that are no vCPUs. Only hotplug can leave `share` empty."""
    return pools[SHARE] or ledger.open or ledger.capacity.reserved or grant.cpus


def _every_shared_pool(ledger: Ledger, pools: Pools) -> CpuSet:
    return CpuSet.union(shared_pools(pools).values()) or ledger.open


def _ramp_up_cpus(ledger: Ledger, pools: Pools, grant: Grant) -> CpuSet:
    """New work of unknown appetite goes everywhere but where others have nowhere else to go."""
    cpus = ledger.open - CpuSet.union(c for name, c in pools.items() if name.startswith(ISOLATION))
    if grant.nodes:
        return cpus & ledger.capacity.cpus_on(grant.nodes)
    taken = NodeSet.of(node for node, room in ledger.cells.items() if room.demand.members)
    return cpus - ledger.capacity.cpus_on(taken)


def place_all(ledger: Ledger, pools: Pools) -> dict[str, Placement]:
    placed, by_pool = {}, {}
    for name, grant in ledger.grants.items():
        # All unbound members of a pool run in the same place.
        request = grant.request
        apart = grant.millicores or grant.nodes.mask or request.site or request.memory_policy
        key = name if apart else (request.qos, request.pool)
        if key not in by_pool:
            by_pool[key] = place(ledger, pools, grant)
        placed[name] = by_pool[key]
    return placed


def housekeeping_cpus(ledger: Ledger, pools: Pools) -> CpuSet:
    """Return where the agent itself runs. It needs some CPU even when all are dedicated."""
    capacity = ledger.capacity
    unpooled = ledger.open - CpuSet.union(shared_pools(pools).values())  # It delays no service.
    return (
        capacity.reserved
        or unpooled
        or ledger.open
        or host_cpus(ledger, capacity.eligible, capacity.eligible)
        or capacity.topology.cpus
    )
