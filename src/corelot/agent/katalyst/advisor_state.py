"""What a plugin reports, as the built-in advisor needs it. A pod counts as one instance.

Sidecars run where their main container does, and the kernel accounts for a pod as a whole.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from corelot.advise.pool_load import SizingInput
from corelot.agent.katalyst import constants as words
from corelot.agent.katalyst.messages import (
    POOL_ENTRY,
    AdviceRequest,
    AllocationInfo,
    ContainerAllocation,
    ContainerMetadata,
    ContainerType,
)
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.pools.advice import FALLBACK, ISOLATION
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.errors import InputError
from corelot.model.node import NodeConfig
from corelot.model.quantity import MILLI
from corelot.model.topology import Topology
from corelot.model.workload import DEDICATED, RECLAIM, RESERVE, SHARE, NumaPolicy, Qos, Request

_BY_LEVEL = {level: qos for qos, level in words.QOS_LEVELS.items()}
_BY_OWNER = {DEDICATED: Qos.DEDICATED, RECLAIM: Qos.RECLAIMED, RESERVE: Qos.SYSTEM}
_PASSING = (ContainerType.INIT, ContainerType.EPHEMERAL)

Containers = Mapping[str, ContainerAllocation]


class ReportedPod(Struct, frozen=True):
    """A pod that the plugin has told of."""

    containers: tuple[str, ...]
    pid: int | None
    """Its first process, if corelot's plugin has said."""


class PluginReport(Struct, frozen=True):
    """A plugin's state, in the advisor's terms."""

    sizing_input: SizingInput
    pods: Mapping[str, ReportedPod]
    has_reclaimed: bool


def cpus_named(request: AdviceRequest) -> CpuSet:
    groups = request.entries.items()
    return CpuSet.union(_cpus(k, each.allocation) for k, g in groups for each in g.entries.values())


def read_report(request: AdviceRequest, topology: Topology, *, overlap: bool) -> PluginReport:
    if unknown := cpus_named(request) - topology.cpus:
        raise InputError(f"the plugin has the CPUs {unknown}, and the advisor's machine has not")
    pools: dict[str, CpuSet] = {}
    pods: dict[str, Containers] = {}
    has_reclaimed = False
    for key, group in request.entries.items():
        if entry := group.entries.get(POOL_ENTRY):
            has_reclaimed |= key == RECLAIM and words.UNREPORTED in entry.metadata.annotations
            pool, _ = words.split_pool(key)
            pools[pool] = pools.get(pool, EMPTY) | _cpus(key, entry.allocation)
        if containers := {n: each for n, each in group.entries.items() if n != POOL_ENTRY}:
            pods[key] = containers
    fixed = pools.get(RESERVE, EMPTY)
    if not any(_own_pool(_main(each)) == words.INTERRUPT for each in pods.values()):
        fixed |= pools.get(words.INTERRUPT, EMPTY)
    allocatable = Allocatable.of(topology, NodeConfig(reserved_cpus=fixed))
    allocations = {
        uid: _allocation(allocatable, uid, containers) for uid, containers in pods.items()
    }
    given = SizingInput(
        node_state=NodeState.empty(allocatable).with_allocations(allocations),
        pools=pools,
        ramping=frozenset(uid for uid, each in pods.items() if _main(each).allocation.ramp_up),
        overlap=overlap,
    )
    has_reclaimed |= any(each.request.qos is Qos.RECLAIMED for each in allocations.values())
    reported = {uid: ReportedPod(tuple(each), _pid(each)) for uid, each in pods.items()}
    return PluginReport(given, reported, has_reclaimed)


def _main(containers: Containers) -> ContainerAllocation:
    def rank(name: str) -> tuple[bool, bool, str]:
        kind = containers[name].metadata.container_type
        return kind != ContainerType.MAIN, kind != ContainerType.SIDECAR, name

    return containers[min(containers, key=rank)]


def _allocation(allocatable: Allocatable, uid: str, containers: Containers) -> Allocation:
    main = _main(containers)
    level, notes = main.metadata.qos_level, main.metadata.annotations
    if level and level not in _BY_LEVEL:
        raise InputError(f"pod {words.shown(uid)} has the unknown QoS level {words.shown(level)}")
    qos = _BY_LEVEL.get(level) or _BY_OWNER.get(main.allocation.owner, Qos.SHARED)
    if qos is Qos.DEDICATED:
        cpus = CpuSet.union(_cpus(uid, each.allocation) for each in containers.values())
        lend = notes.get(words.LEND) == words.TRUE
        request = Request(qos=qos, millicores=len(cpus) * MILLI, lend=lend)
        return Allocation(
            request=request, cpus=cpus, millicores=allocatable.millicores_by_node(cpus)
        )
    millicores = _requested(each.metadata for each in containers.values())
    if qos is not Qos.SHARED:
        return Allocation(request=Request(qos=qos, millicores=millicores))
    nodes = _nodes(uid, main)
    if unknown := [node for node in nodes if node not in allocatable.numa]:
        raise InputError(f"pod {words.shown(uid)} is bound to the unknown NUMA node {unknown[0]}")
    numa = NumaPolicy.BIND if nodes else NumaPolicy.ANY
    request = Request(millicores=millicores, pool=_own_pool(main), numa=numa)
    due = {node: millicores // len(nodes) for node in nodes}
    return Allocation(request=request, numa_nodes=nodes, millicores=due)


def _requested(containers: Iterable[ContainerMetadata]) -> int:
    """Init containers have ended when the others run. One that was never described counts 1 CPU."""
    lasting, passing = 0, 0
    for each in containers:
        millicores = each.request_millicores if each.use_millicores else each.request_cpus * MILLI
        if not each.qos_level:
            lasting += MILLI
        elif each.container_type in _PASSING:
            passing = max(passing, millicores)
        else:
            lasting += millicores
    return lasting or passing


def _own_pool(main: ContainerAllocation) -> str:
    """Return the pool that it asked for. Its owner of the moment may be the advisor's doing."""
    if main.metadata.qos_level:
        pool = main.metadata.annotations.get(words.CPUSET_POOL, "")
    else:
        pool, _ = words.split_pool(main.allocation.owner)
    return SHARE if pool in ("", FALLBACK, *_BY_OWNER) or pool.startswith(ISOLATION) else pool


def _nodes(uid: str, main: ContainerAllocation) -> NumaSet:
    if hint := main.metadata.annotations.get(words.NUMA_HINT):
        return _parse(uid, hint)
    _, node = words.split_pool(main.allocation.owner, literal=[_own_pool(main)])
    return EMPTY if node is None else NumaSet.of([node])


def _pid(containers: Containers) -> int | None:
    text = _main(containers).metadata.annotations.get(words.PID, "")
    return int(text) if text.isdecimal() and len(text) <= 7 else None  # Linux stops at 2**22.


def _cpus(key: str, allocation: AllocationInfo) -> CpuSet:
    return CpuSet.union(_parse(key, text) for text in allocation.assignments.values())


def _parse(key: str, text: str) -> CpuSet:
    try:
        return CpuSet.parse(text)
    except InputError as error:
        raise InputError(f"the entry {words.shown(key)}: {error}") from None
