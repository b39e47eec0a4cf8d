"""The rules that all advice must keep, the built-in advisor's too."""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import FALLBACK, Advice, BadAdviceError, Block, StaleAdviceError
from corelot.model.cpuset import CpuSet
from corelot.model.refusal import counted
from corelot.model.workload import DEDICATED, RECLAIM, RESERVE, Qos


def validate_advice(
    state: NodeState, advice: Advice, current: Mapping[str, str], ramping: Collection[str] = ()
) -> Advice:
    """Return the advice as it is to be laid out, or raise `BadAdviceError`.

    Lending that was not allowed is gone from it, and its `members` are only those outside their
    own pool. `current` are those of the advice in force.
    """
    for block in advice.blocks:
        _check_block(state, block)
    if not advice.partial:
        _check_dedicated(state, advice)
    _check_room(state, advice)
    blocks = tuple(filter(None, (_as_allowed(state, block) for block in advice.blocks)))
    pools = {pool for block in blocks for pool in block.pools}
    emptied = {p for block in advice.blocks for p in block.pools} - pools - {RECLAIM}
    if empty := sorted(emptied - {p for each in advice.blocks if each.size for p in each.pools}):
        raise BadAdviceError(f"the pool {empty[0]} has no CPUs")
    members = _members(state, advice, pools | emptied | {FALLBACK}, current, ramping)
    return replace(advice, blocks=blocks, members=members)


def _title(block: Block) -> str:
    owners = " and ".join((*block.holders, *block.pools)) or "nobody"
    return f"block {block.id} of {owners}" if block.id else f"the block of {owners}"


def _check_block(state: NodeState, block: Block) -> None:
    if block.size < 0:
        raise BadAdviceError(f"{_title(block)} has a negative size")
    if block.numa_node is not None and block.numa_node not in state.numa_free:
        nodes = ", ".join(map(str, state.numa_free))
        raise BadAdviceError(
            f"{_title(block)} is on NUMA node {block.numa_node}; there are {nodes}"
        )
    if barred := sorted({RESERVE, DEDICATED, FALLBACK, ""}.intersection(block.pools)):
        raise BadAdviceError(f"{_title(block)}: {barred[0]!r} is no pool that advice can size")
    if len(block.holders) > 1:
        raise BadAdviceError(f"{_title(block)}: dedicated instances cannot share CPUs")


def _check_dedicated(state: NodeState, advice: Advice) -> None:
    allocations = {
        name: each for name, each in state.allocations.items() if each.request.qos is Qos.DEDICATED
    }
    advised: dict[str, Counter[int | None]] = {}
    for block in advice.blocks:
        for name in block.holders:
            advised.setdefault(name, Counter())[block.numa_node] += block.size
    if unknown := sorted(advised.keys() - allocations.keys()):
        raise StaleAdviceError(f"it has CPUs for {unknown[0]}, which is no dedicated instance here")
    for name, allocation in allocations.items():
        if name not in advised and allocation.cpus:
            raise StaleAdviceError(f"it does not know the dedicated instance {name}")
        sizes = advised.get(name, Counter())
        if sizes.total() != len(allocation.cpus):
            given = counted(sizes.total(), "CPU")
            raise StaleAdviceError(
                f"it gives {name} {given}, and that holds {len(allocation.cpus)}"
            )
        allocatable = state.allocatable.seen_by(allocation.request)
        for node, size in () if allocation.numa_nodes else sizes.items():
            held = size if node is None else len(allocation.cpus & allocatable.cpus_of(node))
            if size > held:
                raise StaleAdviceError(
                    f"it gives {name} {counted(size, 'CPU')} on NUMA node {node}, "
                    f"and that holds {held} there"
                )


def _check_room(state: NodeState, advice: Advice) -> None:
    """Dedicated work keeps the CPUs that it has, so its blocks take none of the open ones.

    An advisor cannot know of CPUs that are kept empty beside dedicated ones, so they count as room.
    """
    room = state.allocatable.eligible - CpuSet.union(
        each.cpus for each in state.allocations.values()
    )
    left: dict[int | None, int] = {
        n: len(room & state.allocatable.cpus_of(n)) for n in state.numa_free
    }
    left[None] = len(room)
    for block in sorted(advice.blocks, key=lambda block: block.numa_node is None):
        for key in dict.fromkeys((block.numa_node, None)) if not block.holders else ():
            if block.size > left[key]:
                where = "the machine" if key is None else f"NUMA node {key}"
                needed = counted(block.size, "CPU")
                raise BadAdviceError(
                    f"{_title(block)} needs {needed}; {where} has {left[key]} left"
                )
            left[key] -= block.size


def _as_allowed(state: NodeState, block: Block) -> Block | None:
    """Dedicated CPUs are lent to reclaimed work alone, and only with `lend`."""
    if block.holders:
        allocation = state.allocations.get(block.holders[0])
        lent = allocation and allocation.request.lend and RECLAIM in block.pools
        block = replace(block, pools=(RECLAIM,) if lent else ())
    # Ids are new in each round, and advice that says the same again is not to be stored again.
    return replace(block, id="") if block.size and block.pools else None


def _members(
    state: NodeState,
    advice: Advice,
    pools: Collection[str],
    current: Mapping[str, str],
    ramping: Collection[str],
) -> dict[str, str]:
    moved = {}
    for name, allocation in state.allocations.items():
        if not state.shares(allocation.request):
            continue
        own = allocation.request.pool
        pool = advice.members.get(name, current.get(name, own))
        if pool in (RECLAIM, RESERVE, DEDICATED):
            raise BadAdviceError(f"{name} is shared work, and cannot be in the pool {pool}")
        if pool not in pools and not (pool == own and (advice.partial or name in ramping)):
            error = BadAdviceError if name in advice.members else StaleAdviceError
            raise error(f"{name} is in the pool {pool}, which the advice does not have")
        if pool != own:
            moved[name] = pool
    return moved
