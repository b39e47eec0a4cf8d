"""`corelot status --cluster`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from corelot.auction.whatif.plan import make_plan
from corelot.cli.output import complain
from corelot.cli.views import terminal
from corelot.cli.views.machine import refusal_lines
from corelot.formats.config.inputs import Inputs
from corelot.formats.config.plan_input import read_plan_input
from corelot.formats.kubernetes.index import Kind
from corelot.formats.report.entries import Json
from corelot.formats.report.plan import plan_document
from corelot.model.refusal import Reason, counted
from corelot.model.workload import SHARE

_MOST_ROWS = 40


def cluster_status(kubeconfig: Path | None) -> Json:
    """Return the plan of what runs, with nothing auctioned, and our scheduler's waiting pods."""
    from corelot.formats.kubernetes.pods.pod import read_served_pod
    from corelot.kube.client.dump import FOR_STATUS, read_cluster

    documents, notes = read_cluster(kubeconfig, FOR_STATUS)
    given, more = read_plan_input(Inputs(objects=documents), None, ())
    for note in (*notes, *more):
        complain(note)
    document = plan_document(make_plan(replace(given, items={})), 0.0)
    for info in given.node_infos:
        document["nodes"][info.name] |= {"agent": info.attributes.agent, "pools": {}}
    values: list[Any] = [each.value for each in documents]
    pods = {
        pod.key.title: pod
        for pod in (read_served_pod(each) for each in values if each["kind"] == Kind.POD)
    }
    for name, entry in document["placed"].items():  # Only what an agent has reported is known.
        entry["cpus"] = str(pods[name].assigned_cpus) if name in pods and pods[name].pinned else ""
        if not document["nodes"][entry["node"]]["agent"]:
            entry |= {"pool": SHARE, "qos": "shared", "numa": ""}
    for pod in pods.values():
        if pod.schedulable and not pod.finished:
            document["unplaced"][pod.key.title] = _why_waiting(pod.unschedulable)
    return document


def cluster_status_view(document: Json) -> Group:
    return Group(*_parts(document))


def _why_waiting(condition: str) -> Json:
    reason, _, message = condition.partition(": ")
    if reason in set(Reason):
        return {"reason": reason, "message": message}
    return {"reason": "queued", "message": condition or "no scheduler has tried it yet"}


def _parts(document: Json) -> Iterator[RenderableType]:
    nodes, placed = document["nodes"], document["placed"]
    agents = sum(each["agent"] for each in nodes.values())
    yield Text(
        f"{counted(len(nodes), 'node')}, {agents:,} with an enforcing agent; "
        f"{counted(len(placed), 'pod')} bound, {len(document['unplaced']):,} waiting for corelot",
        "bold",
    )
    rows = [
        [
            name,
            "yes" * each["agent"],
            each["instances"],
            f"{each['cpu']['used']:g} of {each['cpu']['total']:g}",
        ]
        for name, each in sorted(nodes.items(), key=lambda node: not node[1]["agent"])
    ]
    pinned = [
        [name, e["node"], e["pool"], e["numa"]] for name, e in placed.items() if e["pool"] != SHARE
    ]
    for headings, listed in (
        (["NODE", "AGENT", "PODS", "CPU"], rows),
        (["POD", "NODE", "POOL", "NUMA"], pinned),
    ):
        if listed:
            yield from (Text(), terminal.table(headings, listed[:_MOST_ROWS]))
        if len(listed) > _MOST_ROWS:
            yield Text(f"and {len(listed) - _MOST_ROWS:,} more; see --json", "dim")
    if document["unplaced"]:
        yield from (Text(), *refusal_lines(document["unplaced"]))
