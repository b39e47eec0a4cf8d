"""The agent's state as a plugin reports it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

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
from corelot.allocate.node_state import NodeState
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.quantity import whole_cpus
from corelot.model.workload import RECLAIM, RESERVE, SHARE, NumaPolicy, Qos

_NO_NODE = 2**64 - 1  # For CPUs that the kernel lists under none: -1, as an unsigned key.


class PodIdentity(NamedTuple):
    """What an advisor knows an instance as."""

    uid: str
    namespace: str
    name: str
    main: str
    sidecars: tuple[tuple[str, int], ...] = ()
    """The other containers that last, with the millicores that they request."""

    @property
    def containers(self) -> list[str]:
        return [self.main, *(name for name, _ in self.sidecars)]


Identities = Mapping[str, PodIdentity]
"""By instance. One that is left out is not reported, and its dedicated CPUs count as reserved."""

Containers = Mapping[str, Mapping[str, ContainerMetadata]]
"""By the UID of their pod, and their name."""


def made_up_identities(state: State) -> Identities:
    """For instances that are no pods."""
    return {name: PodIdentity(name, "corelot", name, "main") for name in state.allocations}


def unreported_cpus(node_state: NodeState, pods: Identities) -> dict[str, CpuSet]:
    held = node_state.allocations.items()
    return {name: each.cpus for name, each in held if each.cpus and name not in pods}


def containers(state: State, pods: Identities) -> Containers:
    return {
        pod.uid: {each.container_name: each for each in _metadata(state, name, pod)}
        for name, pod in pods.items()
    }


def advice_request(state: State, pods: Identities) -> AdviceRequest:
    known = containers(state, pods)
    left_out = {each.request.qos for name, each in state.allocations.items() if name not in pods}
    notes = {RECLAIM: {words.UNREPORTED: words.TRUE}} if Qos.RECLAIMED in left_out else {}
    entries: dict[str, ContainerAllocations] = {}
    for (key, part), allocation in _allocations(state, pods, unlisted={Qos.SHARED}).items():
        of_pool = ContainerMetadata(pod_uid=key, annotations=notes.get(key, {}))
        metadata = of_pool if part == POOL_ENTRY else known[key][part]
        group = entries.setdefault(key, ContainerAllocations())
        group.entries[part] = ContainerAllocation(metadata, allocation)
    return AdviceRequest(entries)


def checkpoint(state: State, pods: Identities) -> Checkpoint:
    entries: dict[str, AllocationEntries] = {}
    for (key, part), each in _allocations(
        state, pods, unlisted={Qos.SHARED, Qos.RECLAIMED}
    ).items():
        entries.setdefault(key, AllocationEntries()).entries[part] = each
    return Checkpoint(entries)


def _metadata(state: State, name: str, pod: PodIdentity) -> Iterator[ContainerMetadata]:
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
    own = max(request.millicores - sum(millicores for _, millicores in pod.sidecars), 0)
    for index, (container, millicores) in enumerate(((pod.main, own), *pod.sidecars)):
        yield ContainerMetadata(
            pod_uid=pod.uid,
            pod_namespace=pod.namespace,
            pod_name=pod.name,
            container_name=container,
            container_type=ContainerType.SIDECAR if index else ContainerType.MAIN,
            container_index=index,
            annotations={key: value for key, value in annotations.items() if value},
            qos_level=words.QOS_LEVELS[request.qos],
            request_cpus=whole_cpus(millicores),
            request_millicores=millicores,
            use_millicores=True,
        )


def _allocations(
    state: State, pods: Identities, *, unlisted: set[Qos]
) -> dict[tuple[str, str], AllocationInfo]:
    """The CPUs of the classes in `unlisted` are left out: they are those of their pools."""
    allocatable, pools = state.allocatable, dict(state.pools)
    found: dict[tuple[str, str], AllocationInfo] = {}
    pools[RESERVE] |= CpuSet.union(unreported_cpus(state.node_state, pods).values())
    for name, pod in pods.items():
        allocation = state.allocations[name]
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
        info = replace(_allocation(allocatable, owner, cpus), ramp_up=ramping)
        found |= {(pod.uid, container): info for container in pod.containers}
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
