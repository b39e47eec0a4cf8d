"""What corelot's scheduler and node agents tell each other through the API server."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from corelot.allocate.scheduler_assignment import NumaAssignment
from corelot.model.cpuset import EMPTY, MAX_ID, CpuSet
from corelot.model.errors import InputError

SCHEDULER_NAME = "corelot"

NUMA_ASSIGNMENT = "scheduler.corelot/promise"
"""The annotation that a bind adds to a pod, and that its agent brings up to date."""

PINNED = "agent.corelot/Pinned"
"""The type of a pod's condition."""

OPT_OUT = "agent.corelot/opt-out"
PRIVILEGED = "agent.corelot/privileged"
"""The label of a namespace whose pods may opt out, and may ask for `system`."""

PLUGIN_NAME, REQUIRED_PLUGINS = "corelot", "required-plugins.noderesource.dev"
"""With this annotation, NRI's validator creates no container while the plugin is away."""

# The attributes of a NodeResourceTopology that an agent has published, and those of its zones.
AGENT, ENFORCING, OBSERVING, STOPPED = "corelot/agent", "enforcing", "observing", "stopped"
THREADS_PER_CORE = "corelot/threads-per-core"
HEADROOM = "corelot/headroom-millicores"
HEARTBEAT = "corelot/heartbeat"
NAMESPACE_SELECTOR = "corelot/namespace-selector"
CORES, RESERVED = "corelot/cores", "corelot/reserved-cpus"

HEARTBEAT_SECONDS, SILENT_SECONDS = 10.0, 35.0


class _Written(Struct, omit_defaults=True):
    node: str
    numa: dict[Annotated[int, Meta(ge=0, le=MAX_ID)], dict[str, Annotated[int, Meta(ge=0)]]]
    cpus: str = ""


def write_assignment(node: str, assigned: NumaAssignment, cpus: CpuSet = EMPTY) -> str:
    """Only the agent knows the `cpus`."""
    numa = {number: dict(amounts) for number, amounts in assigned.items()}
    return msgspec.json.encode(_Written(node, numa, str(cpus))).decode()


def read_assignment(
    annotations: Mapping[str, object], node: str
) -> tuple[NumaAssignment | None, CpuSet]:
    """Whoever may edit a pod can write one. One that is broken or for another node is as none."""
    if (text := annotations.get(NUMA_ASSIGNMENT)) is not None:
        with suppress(msgspec.MsgspecError, RecursionError, InputError):
            if (written := msgspec.json.decode(str(text), type=_Written)).node == node:
                return written.numa, CpuSet.parse(written.cpus)
    return None, EMPTY


def seconds_since(timestamp: str, now: float) -> float:
    """One that cannot be read is as old as can be."""
    try:
        return max(now - datetime.fromisoformat(timestamp).timestamp(), 0)
    except ValueError:
        return float("inf")
