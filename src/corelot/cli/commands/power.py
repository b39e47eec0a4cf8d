"""`corelot power`."""

import sys
from collections.abc import Sequence

from corelot.agent.client import Client, Json, NoAgentError
from corelot.agent.features.power import power_document
from corelot.agent.home import Home
from corelot.agent.offline_status import stored_state
from corelot.auction.whatif.plan import make_plan
from corelot.cli.commands.apply import ensure_agent
from corelot.cli.commands.plan import read_plan
from corelot.cli.output import FAILED, OK, File, JsonFlag, Repeated, complain, print_json
from corelot.cli.views import terminal
from corelot.cli.views.power import power_view
from corelot.formats.report.power_document import node_document
from corelot.model.errors import InputError


def power(
    *files: File, objects: bool = False, remove: Repeated = None, json: JsonFlag = False
) -> int:
    """Show each pool's power profile, with the settings that are wanted and those in effect.

    Given files, it shows what they would want of their nodes, as `corelot plan` does.

    For example:

      corelot power
      corelot power nodes.yaml power.yaml --objects
      corelot power --remove PowerWorkload/shared-node1-workload

    Parameters
    ----------
    objects
        Print PowerNode objects, as Intel's Kubernetes Power Manager wrote them.
    remove
        KIND/NAME of a profile or power object for the agent to forget. Repeatable.
    """
    if files and remove:
        raise InputError(
            "--remove changes this machine, and files only plan; give one or the other"
        )
    document = _planned(files) if files else _current(remove or [])
    if objects:
        _print_objects(document, json)
    elif json:
        print_json(document)
    else:
        terminal.show(power_view(document))
    return FAILED if document.get("unplaced") else OK


def _planned(files: Sequence[str]) -> Json:
    plan = make_plan(read_plan(files))
    unplaced = {name: refusal.message for name, refusal in plan.result.refusals.items()}
    nodes = {
        n.node_info.name: node_document(n.node_info.name, n.node_state, n.pools, n.period)
        for n in plan.nodes
    }
    return {"nodes": nodes, "unplaced": unplaced}


def _current(remove: list[str]) -> Json:
    client = Client(Home.from_environment())
    if remove:
        if not ensure_agent(client):
            raise InputError(f"nothing is called {remove[0][:60]!r}; no agent is running")
        return client.request("POST", "/v1/power/remove", {"names": remove})
    try:
        return client.request("GET", "/v1/power")
    except NoAgentError:
        complain("no agent is running, so nothing keeps these settings")
        return power_document(stored_state(client.home))


def _print_objects(document: Json, json: bool) -> None:
    for name, node in document["nodes"].items():
        for warning in node["warnings"]:
            complain(f"{name}: {warning}")
    for name, message in document.get("unplaced", {}).items():
        complain(f"no place for {name}: {message}")
    items = [node["power_node"] for node in document["nodes"].values()]
    if json:
        print_json({"apiVersion": "v1", "kind": "List", "items": items})
        return
    import yaml

    yaml.safe_dump_all(items, sys.stdout, sort_keys=False, width=1000)
