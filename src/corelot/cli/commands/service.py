"""`corelot service install` and `uninstall`. Neither disturbs a workload."""

import os
from contextlib import closing
from pathlib import Path

from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.agent.offline_status import left_behind
from corelot.cli.commands.apply import ensure_agent, preview
from corelot.cli.load_files import read_to_run
from corelot.cli.output import OK, File, JsonFlag, complain, print_json
from corelot.formats.config.inputs import Inputs
from corelot.host.environment import for_corelot
from corelot.host.platform import platform
from corelot.model.errors import CorelotError, InputError
from corelot.model.node_constraints import OperatingSystem
from corelot.model.refusal import some_of

_DISTURBING = "restart", "stop", "evict"


def install(*files: File, json: JsonFlag = False) -> int:
    """Start the agent as a systemd service, now and at each boot.

    It takes over from an agent that is running. The service reads the files where they are, and
    `systemctl reload corelot` applies them with --prune. Without any, it takes
    /etc/corelot/corelot.yaml if that exists. Run this again when the files name another unit.

    For example:

      sudo corelot service install /etc/corelot/corelot.yaml
    """
    _check_system()
    from corelot.host.linux.systemd import service

    service.check_machine()
    if "-" in files:
        raise InputError("the service reads its files at each boot; name a file, not -")
    files = files or (str(service.DEFAULT_FILE),) * service.DEFAULT_FILE.exists()
    inputs, paths = read_to_run(files), [Path(file).resolve() for file in files]
    for path in paths:
        for file in (path, *path.rglob("*")):
            service.check_private(file)
    client = Client(Home.from_environment())
    units = _check_files(client, inputs)
    env = {name: value for name, value in for_corelot(os.environ).items() if name != "HOME"}
    waiting = service.startable_later(units)
    before, texts = service.installed(), service.unit_texts(paths, client.home.path, env, waiting)
    main = _own_agent(client, service.main_pid(), "uninstall that first")
    was_enabled = service.systemctl("is-enabled", service.AGENT, check=False).strip() == "enabled"
    try:
        service.set_unit_files(texts)
        if not main:
            _end_agent(client)
        service.systemctl("restart", service.AGENT)
        service.systemctl("enable", service.AGENT)
    except (OSError, CorelotError) as error:
        if not was_enabled:
            service.systemctl("disable", service.AGENT, check=False)
        service.systemctl("stop", service.AGENT, check=False)
        service.systemctl("reset-failed", service.AGENT, check=False)
        service.set_unit_files(before)
        service.systemctl("start", service.AGENT) if main else ensure_agent(client)
        raise CorelotError(f"{error} The service is as it was before") from None
    if early := sorted(set(units) - set(waiting)):
        complain(f"at boot, {some_of(early)} may start before the agent, which then confines it")
    pid = client.status()["agent"]["pid"]
    if json:
        print_json({"units": list(texts), "files": list(map(str, paths)), "pid": pid})
    else:
        print(f"{service.AGENT} is enabled, and its agent is process {pid}")
    return OK


def uninstall(*, json: JsonFlag = False) -> int:
    """Remove the systemd service. Workloads run on, under an agent in the background.

    To leave nothing behind, run `corelot down` as well, before or after.

    For example:

      sudo corelot service uninstall
    """
    _check_system()
    from corelot.host.linux.systemd import service

    service.check_machine()
    client, pid = Client(Home.from_environment()), None
    main = _own_agent(client, service.main_pid(), "set CORELOT_HOME to that")
    if removed := list(service.installed()):
        service.systemctl("disable", "--now", service.AGENT)
        service.systemctl("reset-failed", service.AGENT, check=False)
        service.set_unit_files({})
    if left_behind(client.home) is None:  # Otherwise it would stop the workloads.
        service.systemctl("stop", service.WORKLOADS, check=False)
    elif main and ensure_agent(client):
        pid = client.status()["agent"]["pid"]
    if json:
        print_json({"units": removed, "pid": pid})
    else:
        successor = f"; the workloads run on under agent {pid}" if pid else ""
        print(f"{service.AGENT} is removed{successor}" if removed else "no service is installed")
    return OK


def _own_agent(client: Client, main: int, remedy: str) -> int:
    """Return the service's main process, if that is this home's agent or there is none."""
    holder = client.home.read_pid_file()
    if main and not (holder and holder.process.pid == main):
        raise CorelotError(f"the service runs the agent of another home; {remedy}")
    return main


def _check_system() -> None:
    if platform.KIND is not OperatingSystem.LINUX:
        raise InputError("only Linux has systemd; run `corelot agent` from a scheduled task")


def _check_files(client: Client, inputs: Inputs) -> list[str]:
    """Return the units that the service will confine."""
    for workload, origin in inputs.workloads:
        if workload.launch.pid:
            cause = "after a reboot this number would be another process's; name its unit"
            raise origin.below("pid").error(cause)
    after = preview(client, inputs)
    if found := [
        f"{e['action']} {e['instance']}" for e in after["actions"] if e["action"] in _DISTURBING
    ]:
        raise CorelotError(f"the files would {some_of(found)}; run `corelot apply` with them first")
    named = {workload.name for workload, _ in inputs.workloads}
    known = {name.rpartition(".")[0] for name in (*after["placed"], *after["unplaced"])}
    if inputs.lists_workloads and (others := sorted(known - named)):
        complain(f"the files do not name {some_of(others)}, so a reload will remove that")
    return [e["unit"] for e in after["placed"].values() if "unit" in e and "adopted" not in e]


def _end_agent(client: Client) -> None:
    if client.is_running():
        agent = platform.identify(client.status()["agent"]["pid"])
        with closing(platform.watch(agent)) as handle:
            handle.ask_to_stop("TERM", [agent.pid])
        client.wait_for_end(agent)
