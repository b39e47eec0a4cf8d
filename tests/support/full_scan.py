"""`spread` as plainly as it can be written: for each instance, ask and score every node.

It shares only the order and a node's own admission with the real one, which has to agree with it.
"""

from collections import Counter

from corelot.auction.filters import fit, mismatch
from corelot.auction.order import lots
from corelot.model.refusal import Refusal

UNLIMITED = 1 << 70


def full_scan(items, bidders, rules):
    """Return the node and grant of each placed instance, and for each other why nodes refused."""
    ledgers = {bidder.name: bidder.ledger for bidder in bidders}
    counts = Counter()
    for bidder in bidders:
        counts["starting", bidder.name], counts["tasks", bidder.name] = (
            bidder.starting,
            bidder.tasks,
        )
        for name, count in bidder.instances.items():
            counts["on", name, bidder.name] += count
            counts["in", name, bidder.traits.zone] += count
    placed, refused = {}, {}
    for lot in lots(items):
        before, won = (ledgers.copy(), counts.copy()) if len(lot) > 1 else None, {}
        starting = sum(bidder.starting for bidder in bidders) + len(placed) + len(lot)
        for item in lot if not 0 < rules.max_starting < starting else ():
            bids, reasons = _bids(item.workload, bidders, ledgers, counts, rules)
            if not bids:
                refused[item.name] = reasons
                break
            fewest, lowest = min(bid[:2] for bid in bids)
            *_, winner, grant = next(b for b in bids if b[0] == fewest and b[1] <= lowest + 1e-10)
            won[item.name] = winner.name, grant
            ledgers[winner.name] = ledgers[winner.name].with_grant(item.name, grant)
            counts["starting", winner.name] += 1
            if item.workload.type == "task":
                counts["tasks", winner.name] += 1
            else:
                counts["on", item.workload.name, winner.name] += 1
                counts["in", item.workload.name, winner.traits.zone] += 1
        if len(won) == len(lot):
            placed |= won
        elif before:
            ledgers, counts = before
    return placed, refused


def _bids(workload, bidders, ledgers, counts, rules):
    bids, reasons, ranks = [], Counter(), Counter()
    for bidder in bidders:
        name, zone, ledger = bidder.name, bidder.traits.zone, ledgers[bidder.name]
        rank, ranks[zone] = ranks[zone], ranks[zone] + 1
        answer = mismatch(name, bidder.traits, workload.needs) or fit(ledger, workload.request)
        if isinstance(answer, Refusal):
            reasons[answer.reason] += 1
            continue
        score = (
            _used(ledger, workload.request) / 3 + counts["starting", name] * rules.starting_weight
        )
        if workload.type == "task":
            bids.append((0, score + 1000 * counts["tasks", name], bidder, answer))
        else:
            score += 1000 * counts["on", workload.name, name] + rank * rules.first_fit_weight
            bids.append((counts["in", workload.name, zone], score, bidder, answer))
    return bids, reasons


def _used(ledger, request):
    capacity, offer = ledger.capacity, ledger.capacity.offer
    if request.qos == "reclaimed":
        cpu = len(ledger.reclaimable) * 1000
        free_cpu = cpu - ledger.reclaimed - request.millicores
    else:
        cpu = len(capacity.eligible) * 1000 - offer.reserved_millicores
        asked = 0 if request.qos == "system" and capacity.reserved else request.millicores
        free_cpu = len(ledger.open) * 1000 - ledger.demand.millicores - asked
    pairs = (
        (free_cpu, cpu),
        (
            ledger.amounts["memory"] - request.memory,
            capacity.amounts["memory"] + offer.reserved_memory,
        ),
        (ledger.amounts["disk"] - request.disk, capacity.amounts["disk"]),
        (ledger.amounts["slots"] - 1, capacity.amounts["slots"]),
    )
    return sum(1 - free / total for free, total in pairs if 0 < total < UNLIMITED)
