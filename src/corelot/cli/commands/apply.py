"""`corelot apply`, `stop` and `down`."""

from contextlib import closing
from typing import Annotated

from cyclopts import Parameter

from corelot.agent.client import Client, Json
from corelot.agent.home import Home
from corelot.agent.offline_status import left_behind
from corelot.cli.load_files import read_to_run
from corelot.cli.output import FAILED, OK, File, JsonFlag, complain, print_json
from corelot.cli.views import terminal
from corelot.cli.views.machine import note_on
from corelot.cli.views.power import profiles_view, warnings_in
from corelot.formats.config.inputs import Inputs
from corelot.host.platform import platform
from corelot.model.errors import InputError

_FIXED_AT_START = "observe", "cgroup_root"

Name = Annotated[str, Parameter(name="NAME", help="A workload, or one instance such as web.1.")]


def apply(file: File, /, *more: File, json: JsonFlag = False) -> int:
    """Run workloads in the background, changing only what differs.

    What does not fit is queued, and starts when there is room. A new size is applied in place;
    a new command restarts the instance. Workloads that the files do not name are left alone.

    For example:

      corelot apply workloads.yaml
      corelot apply agent.yaml services.yaml batch.yaml --json
    """
    reply, _ = submit(Client(Home.from_environment()), read_to_run([file, *more]))
    if json:
        print_json(reply)
    else:
        rows = (_row(name, change, reply) for name, change in reply["changes"].items())
        headings = "INSTANCE", "CHANGE", "STATE", "CPUS", "NOTE"
        terminal.show(terminal.table(headings, rows), *profiles_view(reply))
    return OK if all(went_well(reply, name) for name in reply["changes"]) else FAILED


def stop(name: Name, /, *more: Name, json: JsonFlag = False) -> int:
    """Stop workloads and forget them. Their logs stay.

    Every process gets the stop_signal. Whatever still runs after stop_timeout is killed.

    For example:

      corelot stop web
      corelot stop web.1 batch
    """
    client = Client(Home.from_environment())
    if not ensure_agent(client):
        raise InputError(f"nothing is called {name[:60]!r}; no agent is running")
    _print_stopped(client.request("POST", "/v1/stop", {"names": [name, *more]}), json)
    return OK


def down(*, json: JsonFlag = False) -> int:
    """Stop everything, the agent too, and restore the machine.

    The exit status is 0 only if nothing is left.

    For example:

      corelot down
    """
    client = Client(Home.from_environment())
    reply = take_down(client) if ensure_agent(client) else {"stopped": [], "down": True}
    _print_stopped(reply, json)
    return FAILED if reply.get("warnings") else OK


def submit(client: Client, inputs: Inputs) -> tuple[Json, bool]:
    """Apply the files. Also tell whether that took starting an agent."""
    apply_request = inputs.apply_request()
    replaces = _end_limited_agent(client)
    started = not client.is_running() and client.start_agent(_to_start_with(client, apply_request))
    started = started and not replaces
    try:
        reply = client.request("POST", "/v1/apply", apply_request)
    except InputError:
        if started:
            take_down(client, only_if_empty=True)
        raise
    for warning in warnings_in(reply):
        complain(warning)
    return reply, started


def ensure_agent(client: Client) -> bool:
    """Tell whether there is an agent, after starting one if the last left work behind."""
    if not client.is_running():
        if not left_behind(client.home):
            return False
        client.start_agent()
    return True


def take_down(client: Client, *, only_if_empty: bool = False) -> Json:
    """Return only when the agent has ended, so that the next command finds a clean home."""
    agent = platform.identify(client.status()["agent"]["pid"])
    reply = client.request("POST", "/v1/down", {"only_if_empty": only_if_empty})
    if reply["down"]:
        client.wait_for_end(agent)
    for warning in reply.get("warnings", ()):
        complain(warning)
    return reply


def went_well(status: Json, name: str) -> bool:
    entry = status["placed"].get(name, {})
    return name not in status["unplaced"] and entry.keys().isdisjoint({"problem", "pending"})


def _to_start_with(client: Client, apply_request: Json) -> Json:
    """Work that runs must not feel settings that may yet be refused with the rest."""
    if (stored := left_behind(client.home)) is None or not stored.instances:
        return {**apply_request, "workloads": []}
    settings = apply_request.get("agent", {})
    return {"agent": {key: settings[key] for key in _FIXED_AT_START if key in settings}}


def _end_limited_agent(client: Client) -> bool:
    """Its workloads would inherit limits that it may not lift, and that this command is free of."""
    holder = client.home.read_pid_file()
    if not (holder and holder.limited and platform.has_stricter_limits(holder.process.pid)):
        return False
    with closing(platform.watch(holder.process)) as watch:
        watch.kill()  # On TERM it would forget its settings, if it has no workloads.
    client.wait_for_end(holder.process)
    return True


def _row(name: str, change: str, status: Json) -> list[str]:
    if refusal := status["unplaced"].get(name):
        return [name, change, "queued", "", refusal["message"]]
    if entry := status["placed"].get(name):
        return [name, change, entry["state"], entry["cpus"], note_on(entry)]
    return [name, change, "", "", ""]


def _print_stopped(reply: Json, json: bool) -> None:
    if json:
        print_json(reply)
        return
    for name in reply["stopped"]:
        print(": ".join(filter(None, (f"stopped {name}", reply.get("killed", {}).get(name)))))
    if not reply["stopped"]:
        complain("nothing was running")
