"""Our advisor's verdict, as Katalyst's plugin expects it."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from corelot.advise.advisor import Recommendation
from corelot.advise.complete_advice import complete_advice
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
from corelot.allocate.pools.advice import FALLBACK, Block
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import MILLI
from corelot.model.workload import DEDICATED, RECLAIM, RESERVE, Qos

Entry = tuple[str, str]
_OWNERS = {Qos.DEDICATED: DEDICATED, Qos.RECLAIMED: RECLAIM, Qos.SYSTEM: RESERVE}


def encode_advice(
    survey: PluginReport, verdict: Recommendation, new_id: Callable[[], str]
) -> AdviceResponse:
    sizing_input, node_state = survey.sizing_input, survey.sizing_input.node_state
    advice = complete_advice(verdict.advice, sizing_input)
    wanted = {
        uid: words.owner_name(pool, words.bound_node(node_state.allocations[uid]))
        for uid, pool in advice.members.items()
    }
    blocks, forms = list(advice.blocks), set(wanted.values())
    if reserved := sizing_input.pools.get(RESERVE):
        blocks.append(Block(size=len(reserved), pools=(RESERVE,)))
    listed: defaultdict[Entry, dict[int, NumaBlocks]] = defaultdict(dict)
    for block in blocks:
        entries, name = list(_entries_of(block, survey, forms)), new_id()
        node = ANY_NODE if block.numa_node is None else block.numa_node
        for entry in entries:
            others = [_target(other) for other in entries if other != entry]
            on_node = listed[entry].setdefault(node, NumaBlocks())
            on_node.blocks.append(WireBlock(block.size, others, name))
    if words.INTERRUPT in sizing_input.pools:  # The plugin sizes it, but wants it named.
        listed.setdefault((words.INTERRUPT, POOL_ENTRY), {})
    owners = {entry: entry[0] for entry in listed if entry[1] == POOL_ENTRY}
    for uid, pod in survey.pods.items():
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
    headroom = ExtraValues({words.HEADROOM: json.dumps(_headroom(sizing_input, verdict.headroom))})
    return AdviceResponse(groups, sizing_input.overlap, [ExtraEntry(result=headroom)])


def _entries_of(block: Block, survey: PluginReport, forms: set[str]) -> Iterator[Entry]:
    """`forms` are the owners that shared pods are to have."""
    for uid in block.holders:
        yield from ((uid, container) for container in survey.pods[uid].containers)
    for pool in block.pools:
        # Members that are not bound run on all of their pool, its blocks on nodes included.
        names = [
            n for n in dict.fromkeys((words.owner_name(pool, block.numa_node), pool)) if n in forms
        ]
        yield from ((name, POOL_ENTRY) for name in names or [pool])


def _target(entry: Entry) -> OverlapTarget:
    key, part = entry
    if part == POOL_ENTRY:
        return OverlapTarget(pool=key, type=OverlapType.WITH_POOL)
    return OverlapTarget(pod_uid=key, container_name=part, type=OverlapType.WITH_POD)


def _headroom(sizing_input: SizingInput, millicores: int) -> Mapping[int, float]:
    """Divide it among the NUMA nodes as the plugin has divided the reclaim pool."""
    node_state = sizing_input.node_state
    cpus = (
        sizing_input.pools.get(RECLAIM, EMPTY) & node_state.allocatable.eligible
        or node_state.reclaimable
    )
    per_cpu = millicores / MILLI / max(len(cpus), 1)
    on_nodes = {node: node_state.allocatable.cpus_of(node) for node in node_state.numa_free}
    return {
        node: round(min(per_cpu * len(cpus & own), len(node_state.reclaimable & own)), 3)
        for node, own in on_nodes.items()
    }
