"""`corelot advisor`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from corelot.cli.output import OK, PATH_OR_DASH, JsonFlag, print_json
from corelot.formats.topology.load import read_machine
from corelot.host.platform import platform
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError, requires_extra
from corelot.model.node_constraints import OperatingSystem
from corelot.model.topology import Topology

_KATALYST_SOCKET = Path("/var/lib/katalyst/qrm_advisor/cpu_advisor.sock")


def advisor(
    socket: Path = _KATALYST_SOCKET,
    *,
    machine: Annotated[str | None, PATH_OR_DASH] = None,
    cpus: str | None = None,
    overlap: Annotated[bool, Parameter(negative="--no-overlap")] = False,
    stream_only: bool = False,
    json: JsonFlag = False,
) -> int:
    """Advise Katalyst's CPU plugin, or an agent with --advisor, on pool sizes.

    It runs in the foreground until TERM or Ctrl-C, and changes nothing itself.
    With --json it prints its socket and process id once it serves.

    For example:

      corelot advisor
      corelot advisor /run/advice/cpu_advisor.sock --overlap

    Parameters
    ----------
    socket
        Where to listen; the plugin's cpu_plugin.sock is beside it. Katalyst's path by default.
    machine
        Advise for this machine, as `corelot topology` takes it, instead of the one that we are on.
    cpus
        The CPUs that the plugin has, such as 0-31, if its cpuset is narrower than ours.
    overlap
        Let reclaimed work run on the CPUs of shared pools too.
    stream_only
        Serve only ListAndWatch, and not GetAdvice, like Katalyst's advisor of May 2024.
    """
    if platform.KIND is not OperatingSystem.LINUX:
        raise InputError("Katalyst's protocol needs Unix sockets; run the advisor on Linux")
    with requires_extra("grpc"):
        from corelot.agent.katalyst.advisor_service import AdvisorService, serve
        from corelot.agent.katalyst.advisor_session import AdvisorSession

    def ready() -> None:
        if json:
            print_json({"socket": str(socket.absolute()), "pid": os.getpid()})
            sys.stdout.flush()

    session = AdvisorSession(_machine(machine, cpus), overlap=overlap)
    serve(AdvisorService(socket.absolute(), session, get_advice=not stream_only), ready)
    return OK


def _machine(description: str | None, cpus: str | None) -> Callable[[CpuSet], Topology]:
    try:
        given = None if cpus is None else CpuSet.parse(cpus)
    except InputError as error:
        raise InputError(f"--cpus: {error}") from None
    if description is not None:
        whole = read_machine(description)
        nodes = CpuSet.of(node.id for node in whole.numa)
        return lambda named: whole.restricted_to((given or whole.cpus) | named, nodes)
    live, (ours, nodes) = platform.live_machine(), platform.permitted()
    # The advisor may itself be confined to one of the plugin's pools.
    return lambda named: live.topology((given or ours) | named, nodes)
