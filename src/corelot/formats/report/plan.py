"""A plan as the document that `plan --json` prints. The other views are drawn from it."""

from functools import cache

from corelot.auction.explain import Candidate, explain_placement
from corelot.auction.types import Unschedulable
from corelot.auction.whatif.plan import NodeResult, Plan, PlanInput
from corelot.auction.whatif.utilisation import NodeUse, summed, usage
from corelot.formats.report.entries import Json, node_entry, placed_entry, refusal_entry
from corelot.formats.report.vms import add_vms
from corelot.model.errors import InputError, suggest
from corelot.model.quantity import MILLI
from corelot.model.workload import RECLAIM

_MOST_CANDIDATES = 5


def plan_document(plan: Plan, seconds: float) -> Json:
    given = plan.plan_input
    uses = usage([node.node_state for node in plan.nodes])
    document = {
        "placed": {
            name: entry for node in plan.nodes for name, entry in _placed(plan, node).items()
        },
        "unplaced": _unplaced(plan),
        "nodes": {
            n.node_info.name: _node(plan, n, use) for n, use in zip(plan.nodes, uses, strict=True)
        },
        "stats": {
            "auction_seconds": seconds,
            "strategy": given.auction.strategy.value,
            "nodes_used": sum(_is_used(plan, node) for node in plan.nodes),
            **_use(
                NodeUse(summed([use.cpu for use in uses]), summed([use.memory for use in uses]))
            ),
        },
    }
    add_vms(document, plan)
    if given.drained:
        document["drain"] = {"nodes": [n.name for n in given.drained], "ended": given.ended}
    return document


def instance_called(name: str, given: PlanInput, flag: str) -> str:
    """Return the instance that a name means. A workload's name means its first."""
    known = {**{n: each.item for n, each in given.running.items()}, **given.items}
    if name in known:
        return name
    if first := next((n for n, item in known.items() if item.workload.name == name), None):
        return first
    raise InputError(f"{flag} {name}: there is no such instance; {suggest(name, known)}")


def explanation(name: str, plan: Plan) -> Json:
    given, result = plan.plan_input, plan.result
    if name in result.assignments:
        turn = explain_placement(name, given.items, given.node_infos, given.auction, result)
        return {
            "instance": name,
            "outcome": "placed",
            "node": result.assignments[name].node,
            "fitting_nodes": len(turn.candidates),
            "refusing_nodes": dict(turn.refused.most_common()),
            "candidates": [_candidate(each) for each in turn.candidates[:_MOST_CANDIDATES]],
        }
    if (refusal := result.refusals.get(name)) is None:
        outcome = "ended" if name in given.ended else "running"
        return {"instance": name, "outcome": outcome, "node": given.running[name].node}
    found = {"instance": name, "outcome": "unplaced", **refusal_entry(refusal)}
    if isinstance(refusal, Unschedulable):
        found |= {"refusing_nodes": dict(refusal.counts), "nearest_miss": refusal.nearest}
    return found


def _placed(plan: Plan, node: NodeResult) -> dict[str, Json]:
    given, entries = plan.plan_input, {}
    info, os = node.node_info, node.node_info.attributes.os
    for name, placement in node.placements.items():
        item = given.item(name)
        entry = entries[name] = placed_entry(info.name, placement, item.workload.request, os)
        entry["workload"] = item.workload.name
        if name not in given.items:
            entry["running"] = True
        elif origin := given.moved_from(name):
            entry["moved_from"] = origin
        if name in given.misfits:
            entry["message"] = f"runs here, but {given.misfits[name]}"
        elif placement.pool == RECLAIM and not placement.cpus:
            entry["state"] = "paused"
    return entries


def _unplaced(plan: Plan) -> dict[str, Json]:
    texts = cache(refusal_entry)  # Thousands of replicas can share one refusal.
    entries = {}
    for name, refusal in plan.result.refusals.items():
        entries[name] = {**texts(refusal), "workload": plan.plan_input.items[name].workload.name}
        if origin := plan.plan_input.moved_from(name):
            entries[name]["moved_from"] = origin
    return entries


def _is_used(plan: Plan, node: NodeResult) -> bool:
    return any(not plan.plan_input.item(name).node_bound for name in node.placements)


def _node(plan: Plan, node: NodeResult, use: NodeUse) -> Json:
    return {
        **node_entry(node.pools, node.power),
        "zone": node.node_info.attributes.zone,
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
        "numa_nodes": candidate.numa_nodes,
        "rivals": candidate.rivals,
        "starting": candidate.starting,
        "used": candidate.shares._asdict(),
        "score": candidate.score,
    }
