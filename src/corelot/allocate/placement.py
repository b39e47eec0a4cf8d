"""Where one instance runs, given its allocation and the pools, and where each of its vCPUs does."""

from collections.abc import Sequence

from msgspec import Struct

from corelot.allocate.allocatable import Allocatable
from corelot.allocate.explicit_placement import device_warning
from corelot.allocate.fence.cpuset_plan import host_cpus
from corelot.allocate.hotplug import is_short
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.pools.advice import FALLBACK, ISOLATION
from corelot.allocate.pools.layout import Pools, shared_pools
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.topology import Topology
from corelot.model.workload import (
    DEDICATED,
    QOS_DEDICATED,
    QOS_RECLAIMED,
    RECLAIM,
    RESERVE,
    SHARE,
    MemoryPolicy,
)


class Placement(Struct, frozen=True, omit_defaults=True, rename={"numa_nodes": "nodes"}):
    """The CPUs and memory that one instance may use now."""

    cpus: CpuSet
    """Empty when no CPU is left for it. It must then be paused."""
    numa_nodes: NumaSet
    """The NUMA nodes whose memory it may use; for work that spills unasked, those chosen for it."""
    pool: str
    degraded: bool
    """CPUs went offline, and it has less than it was allocated."""
    policy: MemoryPolicy | None = None
    """None leaves the kernel's own: memory from the node that a thread runs on."""
    preferred: NumaSet = EMPTY
    """For work that names that policy, the nodes that it takes memory from first."""
    warning: str = ""

    @property
    def policy_nodes(self) -> NumaSet:
        return self.preferred or self.numa_nodes


def place(
    state: NodeState,
    pools: Pools,
    allocation: Allocation,
    *,
    moved_to: str = "",
    ramping: bool = False,
) -> Placement:
    """`moved_to` is the pool that advice has put a shared instance in, instead of its own."""
    allocatable, request = state.allocatable, allocation.request
    nodes, preferred = allocatable.memory_nodes, EMPTY
    if allocation.numa_nodes.mask:
        own = allocation.memory_nodes
        nodes = own if own <= nodes else (own & allocatable.any_memory) or nodes
    if request.qos is QOS_DEDICATED:
        pool, cpus, home = DEDICATED, allocation.cpus, allocation.cpus
    else:
        named = (moved_to or request.pool) if state.shares(request) else RESERVE
        pool = RECLAIM if request.qos is QOS_RECLAIMED else named
        home = _every_shared_pool(state, pools) if pool == FALLBACK else pools[pool]
        if ramping and not pool.startswith(ISOLATION):
            home = _ramp_up_cpus(state, pools, allocation) or home
        cpus = home & allocatable.cpus_on(allocation.numa_nodes) if allocation.numa_nodes else home
    degraded = is_short(allocation)
    if not cpus.mask and pool != RECLAIM:
        # A service runs wherever it can, but never on the exclusive CPUs of another.
        cpus, degraded = home or state.unallocated or allocatable.reserved, True
    if request.memory_policy and request.memory_policy is MemoryPolicy.PREFERRED:
        nodes, preferred = allocatable.memory_nodes, nodes
    warning = _warning(allocatable, allocation)
    return Placement(cpus, nodes, pool, degraded, policy_of(allocation), preferred, warning)


def _warning(allocatable: Allocatable, allocation: Allocation) -> str:
    if explicit := allocation.request.explicit:
        near = explicit.near
        return device_warning(allocatable, near, allocation.numa_nodes) if near else ""
    if allocation.numa_nodes.mask & allocatable.cpuless_nodes.mask:
        cpuless = allocation.numa_nodes & allocatable.cpuless_nodes
        return (
            f"NUMA node {cpuless} has no CPUs, so its memory may be slow, or a GPU's; "
            "to keep work off it, reserve all of it under `reserved_memory`"
        )
    return ""


def policy_of(allocation: Allocation) -> MemoryPolicy | None:
    if allocation.request.memory_policy or not allocation.numa_nodes.mask:
        return allocation.request.memory_policy
    return MemoryPolicy.PREFERRED if allocation.spills else MemoryPolicy.BIND


def emulator_cpus(state: NodeState, pools: Pools, allocation: Allocation) -> CpuSet:
    """Return where a VM's threads run that are no vCPUs. Only hotplug can leave `share` empty."""
    return pools[SHARE] or state.unallocated or state.allocatable.reserved or allocation.cpus


def _every_shared_pool(state: NodeState, pools: Pools) -> CpuSet:
    return CpuSet.union(shared_pools(pools).values()) or state.unallocated


def _ramp_up_cpus(state: NodeState, pools: Pools, allocation: Allocation) -> CpuSet:
    """New work of unknown appetite goes everywhere but where others have nowhere else to go."""
    cpus = state.unallocated - CpuSet.union(
        c for name, c in pools.items() if name.startswith(ISOLATION)
    )
    if allocation.numa_nodes:
        return cpus & state.allocatable.cpus_on(allocation.numa_nodes)
    taken = NumaSet.of(node for node, room in state.numa_free.items() if room.demand.members)
    return cpus - state.allocatable.cpus_on(taken)


def place_all(state: NodeState, pools: Pools) -> dict[str, Placement]:
    placed, by_pool = {}, {}
    for name, allocation in state.allocations.items():
        # All unbound members of a pool run in the same place.
        request = allocation.request
        apart = allocation.millicores or allocation.numa_nodes.mask or request.explicit
        key = name if apart or request.memory_policy else (request.qos, request.pool)
        if key not in by_pool:
            by_pool[key] = place(state, pools, allocation)
        placed[name] = by_pool[key]
    return placed


def housekeeping_cpus(state: NodeState, pools: Pools) -> CpuSet:
    """Return where the agent itself runs. It needs some CPU even when all are dedicated."""
    allocatable = state.allocatable
    # There it delays no service.
    unpooled = state.unallocated - CpuSet.union(shared_pools(pools).values())
    return (
        allocatable.reserved
        or unpooled
        or state.unallocated
        or host_cpus(state, allocatable.eligible, allocatable.eligible)
        or allocatable.topology.cpus
    )


def pin_vcpus(
    guest_cores: Sequence[Sequence[int]], cpus: CpuSet, topology: Topology
) -> dict[int, CpuSet]:
    """Give each vCPU one CPU, with the threads of a guest core on those of a host core.

    Guest cores follow the host's, NUMA node by NUMA node. If CPUs have gone offline, the vCPUs
    that are left over share all of the VM's.
    """
    free = sorted(
        (core & cpus for core in topology.cores if not core.isdisjoint(cpus)),
        key=lambda core: (topology.nodes_of(core).mask, core.first),
    )
    pins: dict[int, CpuSet] = {}
    split: list[int] = []
    for vcpus in guest_cores:
        roomy = [position for position, core in enumerate(free) if len(core) >= len(vcpus)]
        if not roomy:
            split += vcpus
            continue
        # With CPUs to spare, the guest's cores need not share one of the host's.
        spare = sum(map(len, free)) - (sum(map(len, guest_cores)) - len(pins))
        core = free[roomy[0]]
        pins |= {vcpu: CpuSet.of([cpu]) for vcpu, cpu in zip(vcpus, core, strict=False)}
        rest = core - CpuSet.union(pins[vcpu] for vcpu in vcpus)
        free[roomy[0]] = EMPTY if len(rest) <= spare else rest
    left = (CpuSet.of([cpu]) for core in free for cpu in core)
    return pins | {vcpu: next(left, cpus) for vcpu in split}


def split_cores(
    guest_cores: Sequence[Sequence[int]], pins: dict[int, CpuSet], host: Topology
) -> int:
    """Return how many guest cores have their threads on different cores of the host."""
    spans = (CpuSet.union(pins[vcpu] for vcpu in vcpus) for vcpus in guest_cores)
    return sum(not any(span <= core for core in host.cores) for span in spans)
