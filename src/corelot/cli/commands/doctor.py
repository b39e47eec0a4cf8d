"""`corelot doctor`."""

from collections.abc import Iterator
from dataclasses import asdict

from rich.text import Text

from corelot.agent.client import Client, NoAgentError
from corelot.agent.home import Home
from corelot.agent.offline_status import left_behind
from corelot.cli.output import OK, File, JsonFlag, print_json
from corelot.cli.views import terminal
from corelot.formats.config.inputs import read_inputs
from corelot.host.checks import CheckResult
from corelot.host.platform import platform
from corelot.library.local_machine import host_tsc
from corelot.model.errors import CorelotError
from corelot.model.node_constraints import OperatingSystem
from corelot.model.tsc import Tsc
from corelot.model.version import __version__


def doctor(*files: File, json: JsonFlag = False) -> int:
    """Say what an agent started here could enforce, and how to get the rest. Changes nothing.

    For example:

      corelot doctor
      sudo corelot doctor agent.yaml --json
    """
    topology = platform.read_live()
    settings = read_inputs(files).settings
    findings = platform.diagnose(topology, settings)
    if platform.KIND is OperatingSystem.LINUX:
        from corelot.host.linux.doctor import diagnose_fence

        findings += [diagnose_fence(settings), *_tsc(settings.attributes.tsc)]
    findings += _agent(Home.from_environment())
    if json:
        print_json({"checks": [asdict(finding) for finding in findings]})
        return OK
    rows = (
        (Text("ok", "green") if f.ok else Text("no", "yellow"), f.name, f.found, f.remedy)
        for f in findings
    )
    terminal.show(terminal.table(["", "CHECK", "FOUND", "TO MEND"], rows))
    return OK


def _tsc(configured: Tsc | None) -> Iterator[CheckResult]:
    host, measured = host_tsc(configured), platform.discover_tsc()
    if not host.tsc:
        remedy = "only VMs need it; run as a user who may open /dev/kvm, or set `tsc` under `agent`"
        yield CheckResult("TSC", False, f"unknown: {host.source}", remedy)
    elif measured.tsc and not (
        measured.tsc.fits(host.tsc.hz) and measured.tsc.scalable >= host.tsc.scalable
    ):
        found = f"{host.tsc}, by {host.source}, but {measured.source} says {measured.tsc}"
        yield CheckResult("TSC", False, found, "correct or remove `tsc` under `agent`")
    else:
        yield CheckResult("TSC", True, f"{host.tsc}, by {host.source}")


def _agent(home: Home) -> Iterator[CheckResult]:
    try:
        try:
            status = Client(home).status()
        except NoAgentError as error:
            abandoned = left_behind(home) is not None
            remedy = "it left work behind; run `corelot agent` or `corelot down`" * abandoned
            yield CheckResult("agent", not abandoned, str(error), remedy)
            return
    except CorelotError as error:
        yield CheckResult("agent", False, str(error))
        return
    agent, on_linux = status["agent"], platform.KIND is OperatingSystem.LINUX
    where = agent["cgroup_root"] or ("no cgroup" if on_linux else "a job for each instance")
    yield CheckResult("agent", True, f"process {agent['pid']}, in {home.path}, with {where}")
    if agent["version"] != __version__:
        kill = "kill" if on_linux else "taskkill /f /pid"
        remedy = f"end it with `{kill} {agent['pid']}` and start a new one; workloads run on"
        yield CheckResult(
            "agent", False, f"runs version {agent['version']}, not {__version__}", remedy
        )
    for message in (*agent["warnings"], *agent["problems"]):
        yield CheckResult("agent", False, message)
    for name, entry in status["placed"].items():
        if entry.get("fenced") is False:
            yield CheckResult("fence", False, f"{name} is not fenced: {entry['unfenced_reason']}")
