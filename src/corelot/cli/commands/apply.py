"""`corelot apply`, `restart`, `stop` and `down`."""

import sys
from contextlib import closing
from typing import Annotated

from cyclopts import Parameter

from corelot.agent.client import Client, Json
from corelot.agent.home import Home
from corelot.agent.offline_status import left_behind, stored_status
from corelot.cli.load_files import read_to_run
from corelot.cli.output import FAILED, OK, File, JsonFlag, complain, print_json
from corelot.cli.views import terminal
from corelot.cli.views.machine import note_on
from corelot.cli.views.power import profiles_view, warnings_in
from corelot.formats.config.inputs import Inputs
from corelot.host.platform import platform
from corelot.model.errors import InputError
from corelot.model.refusal import some_of

_FIXED_AT_START = "observe", "cgroup_root"
_ROLLING = "waiting for instances to stop, start or become ready"
_MOST_NAMED = 20

Name = Annotated[str, Parameter(name="NAME", help="A workload, or one instance such as web.1.")]


def apply(
    file: File, /, *more: File, dry_run: bool = False, prune: bool = False, json: JsonFlag = False
) -> int:
    """Run workloads in the background, changing only what differs.

    What does not fit is queued, and starts when there is room. A new size is applied in place.
    A new command restarts the replicas one at a time, and is rolled back if one of them fails.

    For example:

      corelot apply workloads.yaml
      corelot apply agent.yaml services.yaml batch.yaml --prune --dry-run

    Parameters
    ----------
    dry_run
        Show what would start, move, resize, restart or be evicted, and change nothing.
    prune
        Also remove the workloads and power profiles that the files do not name.
    """
    client, inputs = Client(Home.from_environment()), read_to_run([file, *more])
    if prune and not inputs.lists_workloads:
        raise InputError(
            "--prune would remove everything, since the files have no `workloads`; "
            "write `workloads: []` if you mean that"
        )
    if not dry_run:
        return _report(submit(client, inputs, prune=prune)[0], json)
    reply = preview(client, inputs, prune=prune)
    if json:
        print_json(reply)
    elif rows := [[each["instance"], each["action"], each["message"]] for each in reply["actions"]]:
        terminal.show(terminal.table(("INSTANCE", "WOULD", "NOTE"), rows))
    else:
        print("No instance would change.")
    return _status_of(reply)


def restart(name: Name, /, *more: Name, json: JsonFlag = False) -> int:
    """Restart workloads on the CPUs that they have, one replica at a time.

    If a replica fails, the others are left alone. A task that has ended runs again.

    For example:

      corelot restart web
      corelot restart web.1 nightly
    """
    client = _agent_for(name)
    request = {"names": [name, *more]}
    return _report(client.request("POST", "/v1/restart", request, doing=_ROLLING), json)


def stop(name: Name, /, *more: Name, json: JsonFlag = False) -> int:
    """Stop workloads and forget them. Their logs stay.

    Every process gets the stop_signal. Whatever still runs after stop_timeout is killed.
    A unit, container or process that corelot did not start runs on, with its own settings back.

    For example:

      corelot stop web
      corelot stop web.1 batch
    """
    _print_stopped(_agent_for(name).request("POST", "/v1/stop", {"names": [name, *more]}), json)
    return OK


def down(*, yes: Annotated[bool, Parameter(alias="-y")] = False, json: JsonFlag = False) -> int:
    """Stop everything, the agent too, and restore the machine.

    What corelot did not start runs on. At a terminal it asks before it stops a service or a VM.
    The exit status is 0 only if nothing is left.

    For example:

      corelot down

    Parameters
    ----------
    yes
        Do not ask.
    """
    client = Client(Home.from_environment())
    if (
        not (yes or json)
        and sys.stdin.isatty()
        and sys.stderr.isatty()
        and not _is_confirmed(client)
    ):
        complain("nothing was stopped")
        return FAILED
    reply = take_down(client) if ensure_agent(client) else {"stopped": [], "down": True}
    _print_stopped(reply, json)
    return FAILED if reply.get("warnings") else OK


def submit(client: Client, inputs: Inputs, *, prune: bool = False) -> tuple[Json, bool]:
    """Apply the files. Also tell whether that took starting an agent."""
    apply_request = inputs.apply_request()
    replaces = _end_limited_agent(client)
    started = not client.is_running() and client.start_agent(_to_start_with(client, apply_request))
    started = started and not replaces
    try:
        reply = client.request("POST", "/v1/apply", apply_request | _pruning(prune), doing=_ROLLING)
    except InputError:
        if started:
            take_down(client, only_if_empty=True)
        raise
    for warning in warnings_in(reply):
        complain(warning)
    return reply, started


def preview(client: Client, inputs: Inputs, *, prune: bool = False) -> Json:
    """Return the document of a dry run. Where no agent is running, none is started."""
    request = inputs.apply_request() | _pruning(prune)
    if client.is_running():
        return client.request("POST", "/v1/apply", {**request, "dry_run": True})
    from corelot.agent.api.offline_dry_run import offline_dry_run  # It takes most of an agent.

    return offline_dry_run(client.home, request)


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
    is_missing = entry.get("state") == "gone" and status["changes"][name] != "unchanged"
    has_trouble = entry.keys() & {"problem", "pending", "rollout_error"}
    is_unproven = "unready" in entry and entry["state"] == "backoff"
    is_superseded = status["changes"][name] == "superseded"
    return not (
        name in status["unplaced"] or is_missing or has_trouble or is_unproven or is_superseded
    )


def _status_of(reply: Json) -> int:
    return OK if all(went_well(reply, name) for name in reply["changes"]) else FAILED


def _report(reply: Json, json: bool) -> int:
    ours = (name for name, change in reply["changes"].items() if change != "superseded")
    entries = (reply["placed"].get(name, {}) for name in ours)
    errors = dict.fromkeys(entry.get("rollout_error") for entry in entries)
    if json:
        print_json(reply)
    else:
        rows = (_row(name, change, reply) for name, change in reply["changes"].items())
        headings = "INSTANCE", "CHANGE", "STATE", "CPUS", "NOTE"
        terminal.show(terminal.table(headings, rows), *profiles_view(reply))
    for error in filter(None, errors):
        complain(f"the rollout failed: {error}; see `corelot logs {error.split()[0]}`")
    return _status_of(reply)


def _agent_for(name: str) -> Client:
    client = Client(Home.from_environment())
    if not ensure_agent(client):
        raise InputError(f"nothing is called {name[:60]!r}; no agent is running")
    return client


def _pruning(prune: bool) -> Json:
    return {"prune": True} if prune else {}


def _is_confirmed(client: Client) -> bool:
    document = client.status() if client.is_running() else stored_status(client.home)
    services = [
        name
        for name, entry in document["placed"].items()
        if entry["pid"] and entry["type"] != "task" and entry.keys().isdisjoint({"unit", "adopted"})
    ]
    if not services:
        return True
    print(
        f"This stops {some_of(services, _MOST_NAMED)}. Go on? [y/N] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    return sys.stdin.readline().strip().lower() in ("y", "yes")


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
    change = change.replace("_", " ")
    if refusal := status["unplaced"].get(name):
        return [name, change, "queued", "", refusal["message"]]
    if entry := status["placed"].get(name):
        return [name, change, entry["state"], entry["cpus"], note_on(entry | {"rollout_error": ""})]
    return [name, change, "", "", ""]


def _print_stopped(reply: Json, json: bool) -> None:
    if json:
        print_json(reply)
        return
    for name in reply["stopped"]:
        done = "released" if name in reply.get("released", ()) else "stopped"
        print(": ".join(filter(None, (f"{done} {name}", reply.get("killed", {}).get(name)))))
    if not reply["stopped"]:
        complain("nothing was running")
