"""A plan as one web page that needs nothing else."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from string import Template

from corelot.auction.whatif.plan import Plan
from corelot.formats.report.entries import Json
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError
from corelot.model.topology import Topology


def write_page(path: Path, plan: Plan, document: Json) -> None:
    try:
        path.write_text(render_page(plan, document), encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"--html {path}: {error.strerror}; name a file that can be written"
        ) from None


def render_page(plan: Plan, document: Json) -> str:
    """The data goes in as JSON and the script makes text nodes of it, so no name becomes markup."""
    topologies = {id(t := node.node_state.topology): t for node in plan.nodes}
    numbers = {key: number for number, key in enumerate(topologies)}
    data = {
        "plan": document,
        "machines": [_layout(topology) for topology in topologies.values()],
        "machineOf": [[n.node_info.name, numbers[id(n.node_state.topology)]] for n in plan.nodes],
    }
    assets = files("corelot.formats.report") / "page"
    style, script = ((assets / name).read_text("utf-8") for name in ("plan.css", "plan.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template((assets / "plan.html").read_text("utf-8")).substitute(
        style=style,
        script=script,
        script_digest=digest,
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _layout(topology: Topology) -> list[Json]:
    """Return each NUMA node's cores, as lists of CPUs."""
    in_no_node = topology.cpus - CpuSet.union(node.cpus for node in topology.numa)
    groups = [*((f"node {node.id}", node.cpus) for node in topology.numa), ("no node", in_no_node)]
    return [
        {"name": name, "cores": [list(core) for core in topology.cores if core & cpus]}
        for name, cpus in groups
        if cpus
    ]
