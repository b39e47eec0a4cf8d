"""`corelot why`."""

from collections.abc import Iterator
from urllib.parse import quote

from rich.console import RenderableType
from rich.text import Text

from corelot.agent.client import Client, Json
from corelot.agent.home import Home
from corelot.cli.output import OK, JsonFlag, print_json
from corelot.cli.views import terminal
from corelot.cli.views.latency import latency_line
from corelot.model.errors import CorelotError, InputError

_TIMES = {
    "running": "running",
    "cpu_stall": "waiting for a CPU",
    "disk_stall": "for the disk",
    "memory_stall": "for memory",
    "throttled": "behind its own CPU limit",
}


def why(name: str, /, *, json: JsonFlag = False) -> int:
    """Explain what slows a service, and what corelot has done about it.

    For example:

      corelot why db
      corelot why db.0 --json | jq '.causes[0].culprit'

    Parameters
    ----------
    name
        A workload, or one instance such as db.0.
    """
    client = Client(Home.from_environment())
    if not name.strip("."):
        raise InputError("name a service, as in `corelot why db`")
    if client.status(wait=False)["agent"]["enforcement"] == "jobs":
        raise CorelotError("only the agent of a Linux machine can explain this; see `corelot top`")
    document = client.request("GET", f"/v1/why/{quote(name[:250], safe='', errors='replace')}")
    print_json(document) if json else terminal.show(*_view(document))
    return OK


def _view(document: Json) -> Iterator[RenderableType]:
    name, causes = document["instance"], document["causes"]
    latency = document["latency"] or {}
    if not document["suffers"] and latency.get("problem"):
        yield terminal.plain(f"{name} is not stalled, but its latency is unknown", "bold yellow")
    elif not document["suffers"] and latency.get("met") is False:
        yield terminal.plain(f"{name} has missed its target, but not for long", "bold yellow")
    elif not document["suffers"]:
        yield terminal.plain(f"{name} is doing well" + " now" * bool(causes), "bold green")
    else:
        what = "misses its latency target" if document["signal"] == "latency" else "is stalled"
        yield terminal.plain(f"{name} {what}", "bold red")
    if document["latency"]:
        yield Text.assemble("Latency: ", latency_line(document["latency"]))
    times = ", ".join(f"{document['time'][key]:.2f} {words}" for key, words in _TIMES.items())
    yield Text(f"Each second: {times}.")
    for position, cause in enumerate(causes, 1):
        certainty = "proven by a trial" if cause["proven"] else "likely"
        yield Text()
        yield terminal.plain(
            f"{position}. {cause['culprit']}: {cause['resource']}, {certainty}", "bold"
        )
        yield terminal.plain(f"   Evidence: {cause['evidence']}.")
        yield terminal.plain(f"   Action: {cause['action']}.")
    if document["cleared"] and (document["suffers"] or causes):
        yield terminal.plain(
            f"\nHolding back {', '.join(document['cleared'])} did not help.".strip()
        )
    if document["on_trial"]:
        yield Text("A trial of the batch work is under way; ask again in a few seconds.")
    elif document["suffers"] and not causes:
        yield Text("Nothing else on this machine explains it, so nothing is throttled.")
