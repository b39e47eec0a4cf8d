"""A plan as the document that `plan --json` prints. The other views are drawn from it."""

from functools import cache

from corelot.auction.explain import Candidate, replay_turn
from corelot.auction.types import Verdict
from corelot.auction.whatif.plan import Outcome, Plan, Question
from corelot.auction.whatif.utilisation import NodeUse, summed, usage
from corelot.formats.report.entries import Json, node_entry, placed_entry, refusal_entry
from corelot.formats.report.vms import add_vms
from corelot.model.errors import InputError, suggest
from corelot.model.quantity import MILLI
from corelot.model.workload import RECLAIM

_MOST_CANDIDATES = 5


def plan_document(plan: Plan, seconds: float) -> Json:
    question = plan.question
    uses = usage([node.ledger for node in plan.nodes])
    document = {
        "placed": {
            name: entry for node in plan.nodes for name, entry in _placed(plan, node).items()
        },
        "unplaced": _unplaced(plan),
        "nodes": {
            n.bidder.name: _node(plan, n, use) for n, use in zip(plan.nodes, uses, strict=True)
        },
        "stats": {
            "auction_seconds": seconds,
            "strategy": question.rules.strategy.value,
            "nodes_used": sum(_is_used(plan, node) for node in plan.nodes),
            **_use(
                NodeUse(summed([use.cpu for use in uses]), summed([use.memory for use in uses]))
            ),
        },
    }
    add_vms(document, plan)
    if question.drained:
        document["drain"] = {"nodes": [n.name for n in question.drained], "ended": question.ended}
    return document


def instance_called(name: str, question: Question, flag: str) -> str:
    """Return the instance that a name means. A workload's name means its first."""
    known = {**{n: each.item for n, each in question.running.items()}, **question.items}
    if name in known:
        return name
    if first := next((n for n, item in known.items() if item.workload.name == name), None):
        return first
    raise InputError(f"{flag} {name}: there is no such instance; {suggest(name, known)}")


def explanation(name: str, plan: Plan) -> Json:
    question, result = plan.question, plan.result
    if name in result.awards:
        turn = replay_turn(name, question.items, question.bidders, question.rules, result)
        return {
            "instance": name,
            "outcome": "placed",
            "node": result.awards[name].node,
            "fitting_nodes": len(turn.candidates),
            "refusing_nodes": dict(turn.refused.most_common()),
            "candidates": [_candidate(each) for each in turn.candidates[:_MOST_CANDIDATES]],
        }
    if (refusal := result.refusals.get(name)) is None:
        outcome = "ended" if name in question.ended else "running"
        return {"instance": name, "outcome": outcome, "node": question.running[name].node}
    found = {"instance": name, "outcome": "unplaced", **refusal_entry(refusal)}
    if isinstance(refusal, Verdict):
        found |= {"refusing_nodes": dict(refusal.counts), "nearest_miss": refusal.nearest}
    return found


def _placed(plan: Plan, node: Outcome) -> dict[str, Json]:
    question, entries = plan.question, {}
    bidder, os = node.bidder, node.bidder.traits.os
    for name, placement in node.placements.items():
        item = question.item(name)
        entry = entries[name] = placed_entry(bidder.name, placement, item.workload.request, os)
        entry["workload"] = item.workload.name
        if name not in question.items:
            entry["running"] = True
        elif origin := question.moved_from(name):
            entry["moved_from"] = origin
        if name in question.misfits:
            entry["message"] = f"runs here, but {question.misfits[name]}"
        elif placement.pool == RECLAIM and not placement.cpus:
            entry["state"] = "paused"
    return entries


def _unplaced(plan: Plan) -> dict[str, Json]:
    texts = cache(refusal_entry)  # Thousands of replicas can share one refusal.
    entries = {}
    for name, refusal in plan.result.refusals.items():
        entries[name] = {**texts(refusal), "workload": plan.question.items[name].workload.name}
        if origin := plan.question.moved_from(name):
            entries[name]["moved_from"] = origin
    return entries


def _is_used(plan: Plan, node: Outcome) -> bool:
    return any(not plan.question.item(name).fixture for name in node.placements)


def _node(plan: Plan, node: Outcome, use: NodeUse) -> Json:
    return {
        **node_entry(node.pools, node.power),
        "zone": node.bidder.traits.zone,
        "instances": len(node.placements),
        "used": _is_used(plan, node),
        **_use(use),
    }


def _use(use: NodeUse) -> Json:
    cpu = {
        key: value if value is None else value / MILLI for key, value in use.cpu._asdict().items()
    }
    return {"cpu": cpu, "memory": use.memory._asdict()}


def _candidate(candidate: Candidate) -> Json:
    return {
        "node": candidate.node,
        "zone": candidate.zone,
        "replicas_in_zone": candidate.in_zone,
        "rivals": candidate.rivals,
        "starting": candidate.starting,
        "used": candidate.shares._asdict(),
        "score": candidate.score,
    }
