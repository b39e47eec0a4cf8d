"""This machine, as a plan or an agent sees it."""

import socket
from contextlib import suppress

from msgspec.structs import replace

from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.formats.config.inputs import Inputs
from corelot.host.checks import TscDiscovery
from corelot.host.platform import platform, tsc_needed_by
from corelot.model.errors import CorelotError
from corelot.model.node import Node
from corelot.model.topology import Topology
from corelot.model.tsc import Tsc


def usable_topology(inputs: Inputs) -> Topology:
    """Return the part of this machine that our cpuset allows."""
    whole = platform.read_live()
    inputs.check_machine(whole)
    return whole.restricted_to(*platform.permitted())


def host_tsc(configured: Tsc | None = None) -> TscDiscovery:
    """Settings come first: those given, then those of an agent that is running."""
    with suppress(CorelotError, OSError):
        if not configured:
            [node] = Client(Home.from_environment()).status(wait=False)["nodes"].values()
            configured = Tsc(**node["tsc"]) if node.get("tsc_configured") else None
    if configured:
        return TscDiscovery(configured, "the agent's settings")
    return platform.discover_tsc()


def this_node(inputs: Inputs) -> Node:
    settings, topology = inputs.settings, usable_topology(inputs)
    tsc = settings.attributes.tsc or tsc_needed_by(workload for workload, _ in inputs.workloads)
    if inputs.objects:  # Any of them may be a VM.
        tsc = tsc or platform.discover_tsc().tsc
    attributes = replace(settings.attributes, tsc=tsc, os=platform.KIND)
    return replace(settings, attributes=attributes).as_node(socket.gethostname(), topology)
