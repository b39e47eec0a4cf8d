"""Why an instance went where it did: its turn is played again, node by node."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from corelot.auction.node_fit import try_node
from corelot.auction.spread.score import (
    DIVISOR,
    RIVAL_WEIGHT,
    Shares,
    numa_nodes_chosen,
    ranks,
    shares_with,
)
from corelot.auction.strategy import pod_filter_for, pod_refusal
from corelot.auction.types import AuctionResult, NodeInfo, PendingInstance
from corelot.model.refusal import Reason, Refusal
from corelot.model.settings import AuctionConfig
from corelot.model.workload import WorkloadType


@dataclass(frozen=True)
class Candidate:
    """A node that would have taken the instance, with the terms of its score."""

    node: str
    zone: str
    in_zone: int
    """Replicas that were in its zone. Fewer beats any score."""
    numa_nodes: int
    """How many it would be bound to. Within those zones, fewer beats any score."""
    rivals: int
    starting: int
    shares: Shares
    score: float


@dataclass(frozen=True)
class Explanation:
    """What each node answered for one instance."""

    candidates: list[Candidate]
    """The nodes that would have taken it: the winner, then the others as `spread` ranks them."""
    refused: Counter[Reason]


def explain_placement(
    name: str,
    items: Mapping[str, PendingInstance],
    node_infos: Sequence[NodeInfo],
    config: AuctionConfig,
    result: AuctionResult,
) -> Explanation:
    workload = items[name].workload
    is_task = workload.type is WorkloadType.TASK
    states = {each.name: each.node_state for each in node_infos}
    starting = Counter({each.name: each.starting for each in node_infos})
    rivals = Counter(
        {
            each.name: each.tasks if is_task else each.instances.get(workload.name, 0)
            for each in node_infos
        }
    )
    pod_filter = pod_filter_for([list(items.values())], node_infos)
    positions = {each.name: position for position, each in enumerate(node_infos)}
    for earlier, assignment in result.assignments.items():
        if earlier == name:
            break
        other = items[earlier].workload
        states[assignment.node] = states[assignment.node].with_allocation(
            earlier, assignment.allocation
        )
        starting[assignment.node] += 1
        if pod_filter:
            pod_filter.count(items[earlier].pod, positions[assignment.node], 1)
        if (other.type is WorkloadType.TASK) == is_task and (
            is_task or other.name == workload.name
        ):
            rivals[assignment.node] += 1
    in_zone: Counter[str] = Counter()
    for info in node_infos if not is_task else ():
        in_zone[info.attributes.zone] += rivals[info.name]
    turn = Explanation([], Counter())
    pod_results = pod_filter.results(items[name]) if pod_filter else ()
    for info, rank in zip(node_infos, ranks(node_infos), strict=True):
        node, attributes = info.name, info.attributes
        zone, state = attributes.zone, states[node]
        wanted = workload.constraints, workload.request, pod_refusal(pod_results, positions[node])
        answer = try_node(node, attributes, state, *wanted)
        if isinstance(answer, Refusal):
            turn.refused[answer.reason] += 1
            continue
        shares = shares_with(state, workload.request)
        score = sum(shares) / DIVISOR + starting[node] * config.starting_weight
        score += rivals[node] * RIVAL_WEIGHT + (0 if is_task else rank * config.first_fit_weight)
        candidate = Candidate(
            node,
            zone,
            in_zone[zone],
            numa_nodes_chosen(answer),
            rivals[node],
            starting[node],
            shares,
            score,
        )
        turn.candidates.append(candidate)
    winner = result.assignments[name].node
    turn.candidates.sort(
        key=lambda each: (each.node != winner, each.in_zone, each.numa_nodes, each.score)
    )
    return turn
