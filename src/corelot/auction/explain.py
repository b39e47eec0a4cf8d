"""Why an instance went where it did: its turn is played again, node by node."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from corelot.auction.filters import fit, mismatch
from corelot.auction.spread.score import DIVISOR, RIVAL_WEIGHT, Shares, ranks, shares_with
from corelot.auction.strategy import banned, neighbourhood_for
from corelot.auction.types import Bidder, Item, Result
from corelot.model.refusal import Reason, Refusal
from corelot.model.settings import Rules
from corelot.model.workload import WorkloadType


@dataclass(frozen=True)
class Candidate:
    node: str
    zone: str
    in_zone: int
    """Replicas that were in its zone. Fewer beats any score."""
    rivals: int
    starting: int
    shares: Shares
    score: float


@dataclass(frozen=True)
class Turn:
    candidates: list[Candidate]
    """The nodes that would have taken it: the winner, then the others as `spread` ranks them."""
    refused: Counter[Reason]


def replay_turn(
    name: str, items: Mapping[str, Item], bidders: Sequence[Bidder], rules: Rules, result: Result
) -> Turn:
    workload = items[name].workload
    is_task = workload.type is WorkloadType.TASK
    ledgers = {bidder.name: bidder.ledger for bidder in bidders}
    starting = Counter({bidder.name: bidder.starting for bidder in bidders})
    rivals = Counter(
        {b.name: b.tasks if is_task else b.instances.get(workload.name, 0) for b in bidders}
    )
    around = neighbourhood_for([list(items.values())], bidders)
    positions = {bidder.name: position for position, bidder in enumerate(bidders)}
    for earlier, award in result.awards.items():
        if earlier == name:
            break
        other = items[earlier].workload
        ledgers[award.node] = ledgers[award.node].with_grant(earlier, award.grant)
        starting[award.node] += 1
        if around:
            around.count(items[earlier].pod, positions[award.node], 1)
        if (other.type is WorkloadType.TASK) == is_task and (
            is_task or other.name == workload.name
        ):
            rivals[award.node] += 1
    in_zone: Counter[str] = Counter()
    for bidder in bidders if not is_task else ():
        in_zone[bidder.traits.zone] += rivals[bidder.name]
    turn, bans = Turn([], Counter()), around.bans(items[name]) if around else ()
    for bidder, rank in zip(bidders, ranks(bidders), strict=True):
        node, zone, ledger = bidder.name, bidder.traits.zone, ledgers[bidder.name]
        answer = (
            mismatch(node, bidder.traits, workload.needs)
            or banned(bans, positions[node])
            or fit(ledger, workload.request)
        )
        if isinstance(answer, Refusal):
            turn.refused[answer.reason] += 1
            continue
        shares = shares_with(ledger, workload.request)
        score = sum(shares) / DIVISOR + starting[node] * rules.starting_weight
        score += rivals[node] * RIVAL_WEIGHT + (0 if is_task else rank * rules.first_fit_weight)
        candidate = Candidate(
            node, zone, in_zone[zone], rivals[node], starting[node], shares, score
        )
        turn.candidates.append(candidate)
    winner = result.awards[name].node
    turn.candidates.sort(key=lambda each: (each.node != winner, each.in_zone, each.score))
    return turn
