"""Our advisor's verdict, as Katalyst's plugin expects it."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from corelot.advise.advisor import Verdict, spelt_out
from corelot.advise.pool_load import Situation
from corelot.agent.katalyst import constants as words
from corelot.agent.katalyst.advisor_state import Survey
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


def write_advice(survey: Survey, verdict: Verdict, new_id: Callable[[], str]) -> AdviceResponse:
    situation, ledger = survey.situation, survey.situation.ledger
    advice = spelt_out(verdict.advice, situation)
    wanted = {
        uid: words.owner_name(pool, words.bound_node(ledger.grants[uid]))
        for uid, pool in advice.members.items()
    }
    blocks, forms = list(advice.blocks), set(wanted.values())
    if reserved := situation.pools.get(RESERVE):
        blocks.append(Block(size=len(reserved), pools=(RESERVE,)))
    listed: defaultdict[Entry, dict[int, NumaBlocks]] = defaultdict(dict)
    for block in blocks:
        entries, name = list(_entries_of(block, survey, forms)), new_id()
        node = ANY_NODE if block.node is None else block.node
        for entry in entries:
            others = [_target(other) for other in entries if other != entry]
            on_node = listed[entry].setdefault(node, NumaBlocks())
            on_node.blocks.append(WireBlock(block.size, others, name))
    if words.INTERRUPT in situation.pools:  # The plugin sizes it, but wants it named.
        listed.setdefault((words.INTERRUPT, POOL_ENTRY), {})
    owners = {entry: entry[0] for entry in listed if entry[1] == POOL_ENTRY}
    for uid, pod in survey.pods.items():
        if uid in wanted:
            choices = wanted[uid], advice.members[uid]
            owner = next((pool for pool in choices if (pool, POOL_ENTRY) in listed), FALLBACK)
        else:
            owner = _OWNERS[ledger.grants[uid].request.qos]
        owners |= {(uid, container): owner for container in pod.containers}
    groups: dict[str, CalculationEntries] = {}
    for (key, part), owner in owners.items():
        info = CalculationInfo(owner, listed.get((key, part), {}))
        groups.setdefault(key, CalculationEntries()).entries[part] = info
    headroom = ExtraValues({words.HEADROOM: json.dumps(_headroom(situation, verdict.headroom))})
    return AdviceResponse(groups, situation.overlap, [ExtraEntry(result=headroom)])


def _entries_of(block: Block, survey: Survey, forms: set[str]) -> Iterator[Entry]:
    """`forms` are the owners that shared pods are to have."""
    for uid in block.holders:
        yield from ((uid, container) for container in survey.pods[uid].containers)
    for pool in block.pools:
        # Members that are not bound run on all of their pool, its blocks on nodes included.
        names = [n for n in dict.fromkeys((words.owner_name(pool, block.node), pool)) if n in forms]
        yield from ((name, POOL_ENTRY) for name in names or [pool])


def _target(entry: Entry) -> OverlapTarget:
    key, part = entry
    if part == POOL_ENTRY:
        return OverlapTarget(pool=key, type=OverlapType.WITH_POOL)
    return OverlapTarget(pod_uid=key, container_name=part, type=OverlapType.WITH_POD)


def _headroom(situation: Situation, millicores: int) -> Mapping[int, float]:
    """Divide it among the NUMA nodes as the plugin has divided the reclaim pool."""
    ledger = situation.ledger
    cpus = situation.pools.get(RECLAIM, EMPTY) & ledger.capacity.eligible or ledger.reclaimable
    per_cpu = millicores / MILLI / max(len(cpus), 1)
    on_nodes = {node: ledger.capacity.cpus_of(node) for node in ledger.cells}
    return {
        node: round(min(per_cpu * len(cpus & own), len(ledger.reclaimable & own)), 3)
        for node, own in on_nodes.items()
    }
