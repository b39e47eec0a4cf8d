"""`corelot status` and `top`."""

import time
from contextlib import suppress

from rich.console import Group
from rich.live import Live
from rich.text import Text

from corelot.agent.client import Client, Json, NoAgentError
from corelot.agent.home import Home
from corelot.agent.offline_status import stored_status
from corelot.cli.output import OK, JsonFlag, Kubeconfig, complain, print_json
from corelot.cli.views import terminal
from corelot.cli.views.advice import advice_view
from corelot.cli.views.latency import latency_view
from corelot.cli.views.machine import machine_view
from corelot.cli.views.power import profiles_view, warnings_in
from corelot.host.platform import platform
from corelot.model.errors import InputError

_METHODS = {
    "cgroup1": "cgroup v1",
    "cgroup2": "cgroup v2",
    "jobs": "Job Objects",
    "affinity": "CPU affinity alone",
}
_ON_KUBERNETES = {"nri": "enforcing through NRI", "none": "changing nothing"}


def status(*, cluster: bool = False, kubeconfig: Kubeconfig = None, json: JsonFlag = False) -> int:
    """Show what runs where.

    For example:

      corelot status
      corelot status --json | jq '.placed["db.0"].cpus'
      corelot status --cluster

    Parameters
    ----------
    cluster
        Show a live Kubernetes cluster, in place of this machine.
    """
    if cluster:
        from corelot.cli.commands.cluster_status import cluster_status, cluster_status_view

        found = cluster_status(kubeconfig)
        print_json(found) if json else terminal.show(cluster_status_view(found))
        return OK
    if kubeconfig:
        raise InputError("--kubeconfig is for --cluster; add that")
    document = _current(Client(Home.from_environment()))
    if json:
        if document["agent"]["pid"] is None:
            complain(_headline(document).plain)
        print_json(document)
    else:
        terminal.show(status_view(document))
    return OK


def top(*, interval: float = 1.0, json: JsonFlag = False) -> int:
    """Show what runs where, live, until Ctrl-C. Outside a terminal it prints once.

    For example:

      corelot top --interval 5

    Parameters
    ----------
    interval
        Seconds between updates; 1 by default.
    """
    if not 0.1 <= interval <= 3600:
        raise InputError(f"--interval: {interval} is out of range; give 0.1 to 3600 seconds")
    console, client = terminal.console(), Client(Home.from_environment())
    if json or not console.is_terminal:
        return status(json=json)
    with (
        suppress(KeyboardInterrupt),
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(status_view(_current(client)), refresh=True)
            time.sleep(interval)
    return OK


def status_view(document: Json) -> Group:
    agent = document["agent"]
    problems = [terminal.plain(problem, "red") for problem in agent["problems"]]
    if agent.get("enforcement") in _ON_KUBERNETES:  # `doctor` does not know of these.
        problems += [terminal.plain(warning, "yellow") for warning in agent["warnings"]]
    idle = document["agent"]["pid"] is None and not document["placed"]
    machine = machine_view(document, platform.read_live(), with_map=not idle)
    power = *profiles_view(document), *(terminal.plain(w, "yellow") for w in warnings_in(document))
    return Group(
        _headline(document),
        *problems,
        machine,
        *latency_view(document),
        *advice_view(document),
        *power,
    )


def _current(client: Client) -> Json:
    try:
        return client.status(wait=False)
    except NoAgentError:
        return stored_status(client.home)


def _headline(document: Json) -> Text:
    agent = document["agent"]
    if doing := _ON_KUBERNETES.get(agent.get("enforcement")):
        return terminal.plain(f"Kubernetes agent {agent['pid']}, {doing}", "bold")
    if agent.get("enforcement") == "observe":
        return terminal.plain(f"agent {agent['pid']}, observing: it changes nothing", "bold")
    if agent["pid"] is not None:
        method = _METHODS.get(agent["enforcement"], agent["enforcement"])
        advice = "; see `corelot doctor`" if agent["warnings"] else ""
        return terminal.plain(f"agent {agent['pid']}, enforcing by {method}{advice}", "bold")
    if document["placed"] or document["unplaced"]:
        return Text("no agent is running; `corelot agent` or `apply` would adopt these", "red")
    return Text("no agent is running, and there are no workloads")
