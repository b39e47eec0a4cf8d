"""`corelot status`."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from corelot.agent.client import Client, Json, NoAgentError
from corelot.agent.home import Home
from corelot.agent.offline_status import stored_status
from corelot.cli.commands.events import History, is_about, line_of
from corelot.cli.output import OK, JsonFlag, Kubeconfig, complain, print_json
from corelot.cli.views import terminal
from corelot.cli.views.advice import advice_view
from corelot.cli.views.latency import latency_view
from corelot.cli.views.machine import machine_view
from corelot.cli.views.power import profiles_view, warnings_in
from corelot.host.platform import platform
from corelot.model.errors import InputError, suggest

_METHODS = {
    "cgroup1": "cgroup v1",
    "cgroup2": "cgroup v2",
    "jobs": "Job Objects",
    "affinity": "CPU affinity alone",
}
_ON_KUBERNETES = {
    "nri": "enforcing through NRI",
    "cri": "enforcing through CRI",
    "none": "changing nothing",
}
_LAST_EVENTS = 10


def status(
    name: str | None = None,
    /,
    *,
    cluster: bool = False,
    kubeconfig: Kubeconfig = None,
    json: JsonFlag = False,
) -> int:
    """Show what runs where.

    For example:

      corelot status
      corelot status web
      corelot status --json | jq '.placed["db.0"].cpus'
      corelot status --cluster

    Parameters
    ----------
    name
        Show only this workload or instance, with its last events.
    cluster
        Show a live Kubernetes cluster, in place of this machine.
    """
    if cluster and name is not None:
        raise InputError("--cluster shows the whole cluster; leave the name out")
    if cluster:
        from corelot.cli.commands.cluster_status import cluster_status, cluster_status_view

        found = cluster_status(kubeconfig)
        print_json(found) if json else terminal.show(cluster_status_view(found))
        return OK
    if kubeconfig:
        raise InputError("--kubeconfig is for --cluster; add that")
    home = Home.from_environment()
    document = current(Client(home))
    if name is not None:
        document = _only(document, name)
    if json:
        if document["agent"]["pid"] is None:
            complain(_headline(document).plain)
        print_json(document)
    elif name is None:
        terminal.show(status_view(document))
    else:
        terminal.show(*_workload_view(document, name, home))
    return OK


def status_view(document: Json, *, trouble_first: bool = False) -> Group:
    agent = document["agent"]
    problems = [terminal.plain(problem, "red") for problem in agent["problems"]]
    if agent.get("enforcement") in _ON_KUBERNETES:  # `doctor` does not know of these.
        problems += [terminal.plain(warning, "yellow") for warning in agent["warnings"]]
    idle = document["agent"]["pid"] is None and not document["placed"]
    machine = machine_view(
        document, platform.read_live(), with_map=not idle, trouble_first=trouble_first
    )
    power = *profiles_view(document), *(terminal.plain(w, "yellow") for w in warnings_in(document))
    return Group(
        _headline(document),
        *problems,
        machine,
        *latency_view(document),
        *advice_view(document),
        *power,
    )


def _only(document: Json, name: str) -> Json:
    known = [*document["placed"], *document["unplaced"]]
    workloads = {each: each.rpartition(".")[0] for each in known}
    if not (chosen := {n for n in known if workloads[n] == name} or {name}.intersection(known)):
        advice = (
            suggest(name, sorted(set(workloads.values()))) if known else "there are no workloads"
        )
        raise InputError(f"nothing is called {name[:60]!r}; {advice}")
    parts = {
        key: {n: e for n, e in document[key].items() if n in chosen}
        for key in ("placed", "unplaced")
    }
    return document | parts


def _workload_view(document: Json, name: str, home: Home) -> Iterator[RenderableType]:
    yield _headline(document)
    yield machine_view(document, platform.read_live(), with_map=False)
    yield from latency_view(document)
    if recent := [each for each in History(home).read() if is_about(each, name)][-_LAST_EVENTS:]:
        yield Text()
        yield from (Text(line_of(each)) for each in recent)


def current(client: Client) -> Json:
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
