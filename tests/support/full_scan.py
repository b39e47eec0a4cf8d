"""`spread` as plainly as it can be written: for each instance, ask and score every node.

It shares only the order and a node's own admission with the real one, which has to agree with it.
"""

from collections import Counter

from corelot.auction.node_filters import mismatch
from corelot.auction.node_fit import fit
from corelot.auction.order import ordered_groups_of
from corelot.model.refusal import Refusal

UNLIMITED = 1 << 70


def full_scan(items, node_infos, rules):
    """Return the node and allocation of each placed instance, and why the others were refused."""
    node_states = {node_info.name: node_info.node_state for node_info in node_infos}
    counts = Counter()
    for node_info in node_infos:
        counts["starting", node_info.name], counts["tasks", node_info.name] = (
            node_info.starting,
            node_info.tasks,
        )
        for name, count in node_info.instances.items():
            counts["on", name, node_info.name] += count
            counts["in", name, node_info.attributes.zone] += count
    placed, refused = {}, {}
    for group in ordered_groups_of(items):
        before, won = (node_states.copy(), counts.copy()) if len(group) > 1 else None, {}
        starting = sum(node_info.starting for node_info in node_infos) + len(placed) + len(group)
        for item in group if not 0 < rules.max_starting < starting else ():
            bids, reasons = _bids(item.workload, node_infos, node_states, counts, rules)
            if not bids:
                refused[item.name] = reasons
                break
            bids = [((zone, _spanned(got)), score, node, got) for zone, score, node, got in bids]
            fewest, lowest = min(bid[:2] for bid in bids)
            *_, winner, allocation = next(
                b for b in bids if b[0] == fewest and b[1] <= lowest + 1e-10
            )
            won[item.name] = winner.name, allocation
            node_states[winner.name] = node_states[winner.name].with_allocation(
                item.name, allocation
            )
            counts["starting", winner.name] += 1
            if item.workload.type == "task":
                counts["tasks", winner.name] += 1
            else:
                counts["on", item.workload.name, winner.name] += 1
                counts["in", item.workload.name, winner.attributes.zone] += 1
        if len(won) == len(group):
            placed |= won
        elif before:
            node_states, counts = before
    return placed, refused


def _spanned(allocation):
    return 1 if allocation.request.explicit else max(len(allocation.numa_nodes), 1)


def _bids(workload, node_infos, node_states, counts, rules):
    bids, reasons, ranks = [], Counter(), Counter()
    for node_info in node_infos:
        name, zone, node_state = (
            node_info.name,
            node_info.attributes.zone,
            node_states[node_info.name],
        )
        rank, ranks[zone] = ranks[zone], ranks[zone] + 1
        answer = mismatch(name, node_info.attributes, workload.constraints) or fit(
            node_state, workload.request
        )
        if isinstance(answer, Refusal):
            reasons[answer.reason] += 1
            continue
        score = (
            _used(node_state, workload.request) / 3
            + counts["starting", name] * rules.starting_weight
        )
        if workload.type == "task":
            bids.append((0, score + 1000 * counts["tasks", name], node_info, answer))
        else:
            score += 1000 * counts["on", workload.name, name] + rank * rules.first_fit_weight
            bids.append((counts["in", workload.name, zone], score, node_info, answer))
    return bids, reasons


def _used(node_state, request):
    allocatable, node_config = node_state.allocatable, node_state.allocatable.node_config
    if request.qos == "reclaimed":
        cpu = len(node_state.reclaimable) * 1000
        free_cpu = cpu - node_state.reclaimed - request.millicores
    else:
        cpu = len(allocatable.eligible) * 1000 - node_config.reserved_millicores
        asked = 0 if request.qos == "system" and allocatable.reserved else request.millicores
        free_cpu = len(node_state.unallocated) * 1000 - node_state.demand.millicores - asked
    pairs = (
        (free_cpu, cpu),
        (
            node_state.amounts["memory"] - request.memory,
            allocatable.amounts["memory"] + allocatable.reserved_memory,
        ),
        (node_state.amounts["disk"] - request.disk, allocatable.amounts["disk"]),
        (node_state.amounts["slots"] - 1, allocatable.amounts["slots"]),
    )
    return sum(1 - free / total for free, total in pairs if 0 < total < UNLIMITED)
