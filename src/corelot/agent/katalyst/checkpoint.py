"""The agent's state as a plugin reports it. Each instance is a pod with one container."""

from msgspec.structs import replace

from corelot.agent.katalyst import constants as words
from corelot.agent.katalyst.messages import (
    NO_OWNER,
    POOL_ENTRY,
    AdviceRequest,
    AllocationEntries,
    AllocationInfo,
    Checkpoint,
    ContainerAllocation,
    ContainerAllocations,
    ContainerMetadata,
    ContainerType,
)
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Phase
from corelot.allocate.allocatable import Allocatable
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.quantity import whole_cpus
from corelot.model.workload import RECLAIM, SHARE, NumaPolicy, Qos

CONTAINER, _NAMESPACE = "main", "corelot"
_NO_NODE = 2**64 - 1  # For CPUs that the kernel lists under none: -1, as an unsigned key.


def containers(state: State) -> dict[str, ContainerMetadata]:
    return {name: _metadata(state, name) for name in state.allocations}


def advice_request(state: State) -> AdviceRequest:
    known = containers(state)
    entries: dict[str, ContainerAllocations] = {}
    for (key, part), allocation in _allocations(state, unlisted={Qos.SHARED}).items():
        metadata = ContainerMetadata(pod_uid=key) if part == POOL_ENTRY else known[key]
        group = entries.setdefault(key, ContainerAllocations())
        group.entries[part] = ContainerAllocation(metadata, allocation)
    return AdviceRequest(entries)


def checkpoint(state: State) -> Checkpoint:
    entries: dict[str, AllocationEntries] = {}
    for (key, part), each in _allocations(state, unlisted={Qos.SHARED, Qos.RECLAIMED}).items():
        entries.setdefault(key, AllocationEntries()).entries[part] = each
    return Checkpoint(entries)


def _metadata(state: State, name: str) -> ContainerMetadata:
    instance, allocation = state.instances[name], state.allocations[name]
    request = allocation.request
    # Until it runs, its process may not be in the cgroup by which an advisor is to measure it.
    process = instance.process if instance.phase is Phase.RUNNING else None
    annotations = {
        words.QOS_LEVEL: words.QOS_LEVELS[request.qos],
        # Katalyst has no dedicated pod that is not bound, and would advise no CPUs for one.
        words.NUMA_BINDING: words.TRUE
        * (request.qos is Qos.DEDICATED or len(allocation.numa_nodes) == 1),
        words.NUMA_EXCLUSIVE: words.TRUE * (request.numa is NumaPolicy.EXCLUSIVE),
        words.NUMA_HINT: str(allocation.numa_nodes),
        words.CPUSET_POOL: request.pool * (request.pool != SHARE),
        words.LEND: words.TRUE * request.lend,
        words.PID: str(process.pid) if process else "",
    }
    return ContainerMetadata(
        pod_uid=name,
        pod_namespace=_NAMESPACE,
        pod_name=name,
        container_name=CONTAINER,
        container_type=ContainerType.MAIN,
        annotations={key: value for key, value in annotations.items() if value},
        qos_level=words.QOS_LEVELS[request.qos],
        request_cpus=whole_cpus(request.millicores),
        request_millicores=request.millicores,
        use_millicores=True,
    )


def _allocations(state: State, *, unlisted: set[Qos]) -> dict[tuple[str, str], AllocationInfo]:
    """The CPUs of the classes in `unlisted` are left out: they are those of their pools."""
    allocatable, pools, found = state.allocatable, dict(state.pools), {}
    for name, allocation in state.allocations.items():
        if (placed := state.placement(name)) is None:
            continue
        owner = words.owner_name(placed.pool, words.bound_node(allocation))
        ramping = state.instances[name].ramping
        if owner != placed.pool:
            on_node = allocatable.cpus_on(allocation.numa_nodes)
            pools[owner] = state.pools[placed.pool] & on_node
            pools[placed.pool] -= on_node
        elif ramping:
            owner = NO_OWNER
        # With all its CPUs offline, dedicated work runs on others', which are not its to list.
        own = allocation.cpus if allocation.request.qos is Qos.DEDICATED else placed.cpus
        cpus = EMPTY if allocation.request.qos in unlisted else own
        found[name, CONTAINER] = replace(_allocation(allocatable, owner, cpus), ramp_up=ramping)
    needed = {RECLAIM, *(each.owner for each in found.values())}
    for pool, cpus in pools.items():
        if cpus or pool in needed:
            found[pool, POOL_ENTRY] = _allocation(allocatable, pool, cpus)
    return found


def _allocation(allocatable: Allocatable, owner: str, cpus: CpuSet) -> AllocationInfo:
    on_nodes = {node: cpus & cell.numa_node.cpus for node, cell in allocatable.numa.items()}
    on_nodes[_NO_NODE] = cpus - CpuSet.union(on_nodes.values())
    lists = {node: str(each) for node, each in on_nodes.items() if each}
    return AllocationInfo(owner=owner, assignments=lists, original_assignments=lists)
