"""Outside advice as our own value. This checks the protocol's rules, and not the machine's."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from corelot.agent.katalyst.checkpoint import Identities, unreported_cpus
from corelot.agent.katalyst.constants import INTERRUPT, bound_node, shown, split_pool
from corelot.agent.katalyst.messages import (
    ANY_NODE,
    NO_OWNER,
    POOL_ENTRY,
    AdviceResponse,
    CalculationInfo,
    WireBlock,
)
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import Advice, BadAdviceError, Block, StaleAdviceError
from corelot.model.refusal import counted
from corelot.model.workload import DEDICATED, RECLAIM, RESERVE, Qos

_LARGEST_SIZE = 2**63 - 1
_LONGEST_NAME = 400  # An isolation pool's holds the name of a pod, and a UUID.
_ONLY_OWNER = {Qos.RECLAIMED: RECLAIM, Qos.SYSTEM: RESERVE}


def decode_advice(
    response: AdviceResponse,
    node_state: NodeState,
    pods: Identities,
    asked: NodeState | None = None,
) -> Advice:
    """Raise `BadAdviceError` if it breaks a rule. `asked` is what a GetAdvice call described."""
    for name, gate in response.supported_gates.items():
        if gate.mandatory:
            raise BadAdviceError(f"it needs the feature gate {shown(name)}, which corelot lacks")
    if asked and _bound_members(asked) != _bound_members(node_state):
        raise StaleAdviceError("NUMA-bound shared work has come or gone since it was asked for")
    reading = _Decoder(node_state, pods)
    for key, group in response.entries.items():
        for part, info in group.entries.items():
            reading.add_blocks(info)
            if part == POOL_ENTRY:
                reading.add_pool(key, info)
            else:
                reading.add_container(key, part, info)
    return reading.advice()


def _bound_members(node_state: NodeState) -> dict[str, int]:
    nodes = {name: bound_node(each) for name, each in node_state.allocations.items()}
    return {name: node for name, node in nodes.items() if node is not None}


def _blocks(info: CalculationInfo) -> Iterator[tuple[int, WireBlock]]:
    return ((node, block) for node, each in info.by_node.items() for block in each.blocks)


def _check_name(kind: str, name: str) -> None:
    """Names end up in the state, the log and the terminal."""
    if not name or not name.isprintable() or len(name) > _LONGEST_NAME:
        raise BadAdviceError(f"{shown(name)} cannot be {kind}: it is empty, too long or not text")


@dataclass
class _Shared:
    """What the entries that name one block id say of it."""

    node: int
    size: int
    pools: set[str] = field(default_factory=set)
    holders: set[str] = field(default_factory=set)


class _Decoder:
    def __init__(self, node_state: NodeState, pods: Identities) -> None:
        self._node_state, self._pods = node_state, pods
        self._names = {pod.uid: name for name, pod in pods.items()}
        self._unreported = unreported_cpus(node_state, pods)
        self._requested = {each.request.pool for each in node_state.allocations.values()}
        self._by_id: dict[str, _Shared] = {}
        self._blockless: list[Block] = []
        self._members: dict[str, str] = {}
        self._has_reserve = False

    def add_blocks(self, info: CalculationInfo) -> None:
        for node, block in _blocks(info):
            _check_name("the id of a block", block.id)
            if block.size > _LARGEST_SIZE:
                raise BadAdviceError(f"block {block.id} has the size {block.size}, beyond an int64")
            first = self._by_id.setdefault(block.id, _Shared(node, block.size))
            if first.node != node:
                raise BadAdviceError(f"block {block.id} is under NUMA keys {first.node} and {node}")
            if first.size != block.size:
                raise BadAdviceError(f"block {block.id} has sizes {first.size} and {block.size}")

    def add_pool(self, name: str, info: CalculationInfo) -> None:
        _check_name("the name of a pool", name)
        if info.owner != name:
            raise BadAdviceError(f"the entry of the pool {name} has the owner {shown(info.owner)}")
        if name == INTERRUPT and name not in self._requested:
            raise BadAdviceError(f"it has the pool {INTERRUPT}, and this machine has none")
        if name == RESERVE:
            self._check_reserve(info)
        pool, home = split_pool(name, self._requested)
        if home is not None and pool in (RESERVE, RECLAIM):
            raise BadAdviceError(f"there can be no pool {name}: only shared pools are NUMA-bound")
        blocks = list(_blocks(info))
        for node, block in blocks:
            if home not in (None, node):
                raise BadAdviceError(f"the pool {name} has block {block.id} under NUMA key {node}")
            self._by_id[block.id].pools.add(pool)
        if not blocks:
            self._blockless.append(Block(size=0, pools=(pool,)))

    def add_container(self, uid: str, container: str, info: CalculationInfo) -> None:
        name = self._names.get(uid)
        if name is None or container not in self._pods[name].containers:
            if info.owner == DEDICATED:
                unknown = shown(f"{uid}/{container}")
                raise StaleAdviceError(f"it has dedicated CPUs for {unknown}, which is not here")
        elif container == self._pods[name].main:
            self._add_instance(name, info)

    def _add_instance(self, name: str, info: CalculationInfo) -> None:
        allocation = self._node_state.allocations[name]
        qos, node = allocation.request.qos, bound_node(allocation)
        if (info.owner == DEDICATED) != (qos is Qos.DEDICATED):
            raise StaleAdviceError(f"{name} is {qos} work, and has the owner {shown(info.owner)}")
        if qos is Qos.DEDICATED:
            for _, block in _blocks(info):
                self._by_id[block.id].holders.add(name)
        elif info.owner == NO_OWNER:
            if node is not None:
                raise BadAdviceError(f"{name} is bound to NUMA node {node}, and has no owner pool")
        elif self._node_state.shares(allocation.request):
            self._add_member(name, info.owner, node)
        elif info.owner != _ONLY_OWNER[qos]:
            raise BadAdviceError(f"{name} is {qos} work, and cannot be in {shown(info.owner)}")

    def advice(self) -> Advice:
        if self._node_state.allocatable.reserved and not self._has_reserve:
            raise BadAdviceError(f"it lacks the pool {RESERVE}")
        bound = _bound_members(self._node_state).keys() & self._pods.keys()
        if unknown := sorted(bound - self._members.keys()):
            raise StaleAdviceError(f"it does not know the NUMA-bound instance {unknown[0]}")
        blocks = [
            Block(
                size=each.size,
                numa_node=None if each.node == ANY_NODE else each.node,
                pools=tuple(sorted(each.pools)),
                holders=tuple(sorted(each.holders)),
                id=name,
            )
            for name, each in self._by_id.items()
            # One that `reserve` shares with another owner stays, for validation to refuse by name.
            if each.holders or each.pools != {RESERVE}
        ]
        # Validation drops the lending of those without `lend`.
        blocks += [
            Block(size=len(cpus), pools=(RECLAIM,), holders=(name,))
            for name, cpus in self._unreported.items()
        ]
        # Ids are new in each round, and must not decide who gets which CPU.
        blocks.sort(
            key=lambda b: (
                b.holders,
                b.pools,
                ANY_NODE if b.numa_node is None else b.numa_node,
                b.size,
            )
        )
        return Advice(blocks=(*blocks, *self._blockless), members=self._members)

    def _add_member(self, name: str, owner: str, node: int | None) -> None:
        _check_name("the name of a pool", owner)
        self._members[name], home = split_pool(owner, self._requested)
        if home not in (None, node):
            raise BadAdviceError(f"{name} is in {owner}, and is not bound to that node")

    def _check_reserve(self, info: CalculationInfo) -> None:
        self._has_reserve = True
        size = sum(map(len, (self._node_state.allocatable.reserved, *self._unreported.values())))
        if not size:
            raise BadAdviceError(f"it has the pool {RESERVE}, and no CPU is reserved")
        if list(info.by_node) != [ANY_NODE] or len(blocks := info.by_node[ANY_NODE].blocks) != 1:
            raise BadAdviceError(f"the pool {RESERVE} must be one block, under NUMA key {ANY_NODE}")
        if blocks[0].size != size:
            given = counted(blocks[0].size, "CPU")
            raise StaleAdviceError(f"it gives the pool {RESERVE} {given}, and that has {size}")
