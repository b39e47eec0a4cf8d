"""`corelot run`. The agent places this very process, which then becomes the command.

So the terminal, the signals and the exit status are the command's own, and nothing forwards them.
"""

import os
import sys
from typing import Annotated, Any

from cyclopts import Parameter
from msgspec.structs import replace

from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.cli.output import Repeated, complain, print_json
from corelot.formats.config.workloads import read_workload
from corelot.formats.text.fields import FieldError, under
from corelot.host.cli_platform import cli_platform
from corelot.model.errors import InputError
from corelot.model.workload import Workload

Text = str | None

_NOT_FOUND = 127
_FLAGS = {"limits": "limit", "rlimits": "rlimit", "resources": "resource"}


def run(
    *command: Annotated[str, Parameter(name="COMMAND")],
    name: Text = None,
    qos: Text = None,
    cpu: Text = None,
    memory: Text = None,
    numa: Text = None,
    near: Text = None,
    numa_nodes: Text = None,
    cpus: Text = None,
    isolated: bool = False,
    memory_policy: Text = None,
    pool: Text = None,
    lend: bool = False,
    whole_cores: bool = False,
    selection: Text = None,
    power: Text = None,
    hugepages: Repeated = None,
    disk: Text = None,
    resource: Repeated = None,
    toleration: Repeated = None,
    limit: Repeated = None,
    env: Repeated = None,
    cwd: Text = None,
    user: Text = None,
    rlimit: Repeated = None,
    stop_signal: Text = None,
    stop_timeout: Text = None,
    timeout: Text = None,
    wait: bool = False,
    json: bool = False,
) -> int:
    """Run one command on the right CPUs, like taskset.

    The exit status is the command's: 126 or 127 if it cannot be run, 125 if corelot refuses.

    For example:

      corelot run --qos dedicated --cpu 4 --numa bind -- ./server --port 8080
      corelot run --qos dedicated --cpu 2 --isolated --near eth0 -- ./forwarder
      corelot run --qos reclaimed --limit memory=2Gi -- make -j8
      corelot run --wait --timeout 2h --qos reclaimed --cpu 4 -- ./nightly-report
      corelot run --qos dedicated --cpu 2 -- echo '$(CORELOT_CPUS)'

    Parameters
    ----------
    command
        The program and its arguments, after --.
    name
        Its name in status and stop; run-PID by default.
    qos
        dedicated, shared (the default), reclaimed or system.
    cpu
        CPUs requested, such as 2 or 500m.
    memory
        Memory requested, such as 8Gi.
    numa
        any (the default), bind or exclusive.
    near
        A network card, GPU or drive, by name or PCI address, on whose NUMA node to run.
    numa_nodes
        The very NUMA nodes to run on, such as 1 or 0-1.
    cpus
        The very CPUs to have to itself, such as 4-7.
    isolated
        Take its dedicated CPUs from those that the kernel isolates.
    memory_policy
        bind, preferred or interleave. Bound work has bind with --memory, and else preferred.
    pool
        A named shared pool.
    lend
        Let reclaimed work use the idle time of its dedicated CPUs.
    whole_cores
        Round its dedicated CPUs up to cores.
    selection
        packed (the default), distributed, cache or spread.
    power
        A power profile for its dedicated CPUs: a built-in one, or one that was applied.
    hugepages
        PAGE=SIZE requested, such as 2Mi=4Gi. Repeatable.
    disk
        Disk requested, such as 100Gi.
    resource
        NAME=COUNT of a counted resource, such as gpu=1. Repeatable.
    toleration
        A taint of this machine to put up with. Repeatable.
    limit
        A hard cap: cpu=2 or memory=8Gi. Repeatable.
    env
        NAME=VALUE to add to its environment. Repeatable.
    cwd
        The folder to run in.
    user
        The user to run as.
    rlimit
        NAME=LIMIT or NAME=SOFT:HARD, such as nofile=65536. Repeatable.
    stop_signal
        What `corelot stop` sends first; TERM by default.
    stop_timeout
        How long `corelot stop` then waits; 10s by default.
    timeout
        How long it may run before it is stopped, such as 30m.
    wait
        Queue until there is room, in place of failing at once.
    json
        Print its placement as one line of JSON before the command starts.
    """
    if not command:
        raise InputError("name a command after --, as in: corelot run --cpu 1 -- sleep 5")
    request = {
        "name": f"run-{os.getpid()}" if name is None else name,
        "type": "task",
        "qos": qos,
        "cpu": cpu,
        "memory": memory,
        "numa": numa,
        "near": near,
        "numa_nodes": numa_nodes,
        "cpus": cpus,
        "isolated": isolated or None,
        "memory_policy": memory_policy,
        "pool": pool,
        "lend": lend,
        "whole_cores": whole_cores,
        "selection": selection,
        "power": power,
        "hugepages": _mapping("hugepages", hugepages),
        "disk": disk,
        "resources": _mapping("resource", resource),
        "tolerations": toleration,
        "limits": _mapping("limit", limit),
        "stop_signal": stop_signal,
        "stop_timeout": stop_timeout,
        "timeout": timeout,
    }
    # The agent has no use for these, so they never reach it or its state.
    private = {"env": _mapping("env", env), "cwd": cwd, "user": user}
    workload = _read({**request, **private, "rlimits": _mapping("rlimit", rlimit)})
    workload = replace(workload, launch=replace(workload.launch, command=command))
    if cli_platform.is_missing(workload):  # Or a typo could evict reclaimed work.
        complain(f"cannot run {command[0]!r}: there is no such program")
        return _NOT_FOUND
    client = Client(Home.from_environment())
    client.start_agent()
    placed = client.request(
        "POST", "/v1/run" + "?wait=true" * wait, request, doing="waiting for room"
    )
    for warning in placed.pop("warnings"):
        complain(warning)
    if json:
        print_json(placed)
    sys.stdout.flush()
    status, problem = cli_platform.exec_command(workload, placed)
    if problem:
        complain(problem)
    return status


def _read(entry: dict[str, Any]) -> Workload:
    try:
        workload = read_workload(entry)
        cli_platform.check_workload(workload)
        if workload.launch.user:
            under("user", cli_platform.check_user, workload.launch.user)
    except FieldError as error:
        key, *below = map(str, error.path)
        flag = " ".join([f"--{_FLAGS.get(key, key).replace('_', '-')}", *below])
        raise InputError(f"{flag}: {error.cause}") from None
    return workload


def _mapping(flag: str, pairs: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, equals, value in (pair.partition("=") for pair in pairs or ()):
        if not equals or key in found:
            raise InputError(f"--{flag} {key}: write NAME=VALUE, and each name once")
        found[key] = value
    return found
