"""Our advisor's recommendation, as Katalyst's plugin expects it."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec.structs import replace

from corelot.advise.advisor import Recommendation
from corelot.advise.pool_load import SizingInput
from corelot.agent.katalyst import constants as words
from corelot.agent.katalyst.advisor_state import PluginReport
from corelot.agent.katalyst.messages import (
    ANY_NODE,
    POOL_ENTRY,
    AdviceResponse,
    CalculationEntries,
    CalculationInfo,
    ExtraEntry,
    ExtraValues,
    NumaBlocks,
    OverlapTarget,
    OverlapType,
    WireBlock,
)
from corelot.allocate.allocatable import NO_NODE
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import FALLBACK, Advice, Block
from corelot.allocate.pools.sizes import slices_of
from corelot.model.cpuset import EMPTY, NumaSet
from corelot.model.quantity import MILLI
from corelot.model.workload import DEDICATED, RECLAIM, RESERVE, SHARE, Qos


def all_blocks(
    advice: Advice, given: SizingInput, owners: Collection[str], *, has_reclaimed: bool
) -> list[Block]:
    """Return all but that of `reserve`, with the pools named as the `owners` of shared pods are."""
    node_state = given.node_state
    left, blocks = _room(node_state), list[Block]()
    for part in sorted(slices_of(node_state, advice), key=lambda part: part.numa_node is None):
        forms = {pool: words.owner_name(pool, part.numa_node) for pool in part.pools}
        pools = tuple(form if form in owners else pool for pool, form in forms.items())
        missing = part.size
        for key in left if part.numa_node is None else (part.numa_node,):
            if size := min(missing, left.get(key, 0)):
                blocks.append(Block(size=size, numa_node=key, pools=pools))
                left[key] -= size
                missing -= size
        if missing == part.size > 0 and (
            lenders := [each for each in blocks if part.numa_node in (None, each.numa_node)]
        ):
            host = max(lenders, key=lambda block: block.size)
            blocks[blocks.index(host)] = replace(
                host, pools=tuple(dict.fromkeys(pools + host.pools))
            )
    if not has_reclaimed:
        _give_spare_to_share(blocks, left)
    if given.overlap:
        blocks = [replace(each, pools=(*each.pools, RECLAIM)) for each in blocks]
    spare = (
        Block(size=size, numa_node=key, pools=(RECLAIM,)) for key, size in left.items() if size
    )
    return [*blocks, *spare, *_dedicated_blocks(node_state)]


def _give_spare_to_share(blocks: list[Block], left: dict[int | None, int]) -> None:
    """One CPU stays over, since Katalyst's plugin fills an empty `reclaim` from anyone's CPUs."""
    # By choice it is on a node of bound pods, where the others would rather not run.
    keeper = [key for key, spare in left.items() if spare][-1:]
    for key, spare in left.items():
        forms = {SHARE, words.owner_name(SHARE, key)}
        own = [each for each in blocks if each.numa_node == key and forms.intersection(each.pools)]
        left[key] = int(key in keeper)
        if own:
            blocks[blocks.index(own[0])] = replace(own[0], size=own[0].size + spare - left[key])
        elif spare > left[key]:
            blocks.append(Block(size=spare - left[key], numa_node=key, pools=(SHARE,)))


def _dedicated_blocks(node_state: NodeState) -> Iterator[Block]:
    for name, allocation in node_state.allocations.items():
        if allocation.request.qos is Qos.DEDICATED:
            pools = (RECLAIM,) if allocation.request.lend else ()
            seen = node_state.allocatable.seen_by(allocation.request)
            for node, millicores in seen.millicores_by_node(allocation.cpus).items():
                key = None if node == NO_NODE else node
                yield Block(size=millicores // MILLI, numa_node=key, pools=pools, holders=(name,))


def _room(node_state: NodeState) -> dict[int | None, int]:
    """Katalyst's plugin lays no block for "any node" on a node that holds bound pods."""
    allocatable = node_state.allocatable
    held = NumaSet.union(
        each.numa_nodes | allocatable.topology.nodes_of(each.cpus)
        for each in node_state.allocations.values()
    )
    closed = {
        n: len(node_state.unallocated & allocatable.cpus_of(n))
        for n in node_state.numa_free
        if n in held
    }
    room: dict[int | None, int] = {None: len(node_state.unallocated) - sum(closed.values())}
    room.update(closed.items())
    return room


Entry = tuple[str, str]
_OWNERS = {Qos.DEDICATED: DEDICATED, Qos.RECLAIMED: RECLAIM, Qos.SYSTEM: RESERVE}


def encode_advice(
    report: PluginReport, recommendation: Recommendation, new_id: Callable[[], str]
) -> AdviceResponse:
    given, node_state = report.sizing_input, report.sizing_input.node_state
    advice = recommendation.advice
    wanted = {
        uid: words.owner_name(pool, words.bound_node(node_state.allocations[uid]))
        for uid, pool in advice.members.items()
    }
    blocks = all_blocks(advice, given, set(wanted.values()), has_reclaimed=report.has_reclaimed)
    if reserved := given.pools.get(RESERVE):
        blocks.append(Block(size=len(reserved), pools=(RESERVE,)))
    listed: defaultdict[Entry, dict[int, NumaBlocks]] = defaultdict(dict)
    for block in blocks:
        entries, name = list(_entries_of(block, report)), new_id()
        node = ANY_NODE if block.numa_node is None else block.numa_node
        for entry in entries:
            others = [_target(other) for other in entries if other != entry]
            on_node = listed[entry].setdefault(node, NumaBlocks())
            on_node.blocks.append(WireBlock(block.size, others, name))
    if words.INTERRUPT in given.pools:  # The plugin sizes it, but wants it named.
        listed.setdefault((words.INTERRUPT, POOL_ENTRY), {})
    owners = {entry: entry[0] for entry in listed if entry[1] == POOL_ENTRY}
    for uid, pod in report.pods.items():
        if uid in wanted:
            choices = wanted[uid], advice.members[uid]
            owner = next((pool for pool in choices if (pool, POOL_ENTRY) in listed), FALLBACK)
        else:
            owner = _OWNERS[node_state.allocations[uid].request.qos]
        owners |= {(uid, container): owner for container in pod.containers}
    groups: dict[str, CalculationEntries] = {}
    for (key, part), owner in owners.items():
        info = CalculationInfo(owner, listed.get((key, part), {}))
        groups.setdefault(key, CalculationEntries()).entries[part] = info
    headroom = ExtraValues({words.HEADROOM: json.dumps(_headroom(given, recommendation.headroom))})
    return AdviceResponse(groups, given.overlap, [ExtraEntry(result=headroom)])


def _entries_of(block: Block, report: PluginReport) -> Iterator[Entry]:
    for uid in block.holders:
        yield from ((uid, container) for container in report.pods[uid].containers)
    yield from ((pool, POOL_ENTRY) for pool in block.pools)


def _target(entry: Entry) -> OverlapTarget:
    key, part = entry
    if part == POOL_ENTRY:
        return OverlapTarget(pool=key, type=OverlapType.WITH_POOL)
    return OverlapTarget(pod_uid=key, container_name=part, type=OverlapType.WITH_POD)


def _headroom(given: SizingInput, millicores: int) -> Mapping[int, float]:
    """Divide it among the NUMA nodes as the plugin has divided the reclaim pool."""
    node_state = given.node_state
    cpus = (
        given.pools.get(RECLAIM, EMPTY) & node_state.allocatable.eligible or node_state.reclaimable
    )
    per_cpu = millicores / MILLI / max(len(cpus), 1)
    on_nodes = {node: node_state.allocatable.cpus_of(node) for node in node_state.numa_free}
    return {
        node: round(min(per_cpu * len(cpus & own), len(node_state.reclaimable & own)), 3)
        for node, own in on_nodes.items()
    }
