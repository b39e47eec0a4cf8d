"""What corelot's scheduler and node agents tell each other through the API server."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from corelot.allocate.scheduler_assignment import NumaAssignment
from corelot.auction.types import RunningInstance
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.resource_list import CPU, STORAGE, extended_in, hugepages_in
from corelot.model.cpuset import MAX_ID
from corelot.model.errors import InputError
from corelot.model.quantity import format_millicores
from corelot.model.workload import MEMORY, Qos, Request, Workload

SCHEDULER_NAME = "corelot"

NUMA_ASSIGNMENT = "scheduler.corelot/promise"
"""The annotation that a bind adds to a pod, on a node whose agent is to manage it."""

OPT_OUT = "agent.corelot/opt-out"

# The attributes of a NodeResourceTopology that an agent has published.
AGENT, ENFORCING, OBSERVING = "corelot/agent", "enforcing", "observing"
THREADS_PER_CORE = "corelot/threads-per-core"
HEADROOM = "corelot/headroom-millicores"


class _Written(Struct):
    node: str
    numa: dict[Annotated[int, Meta(ge=0, le=MAX_ID)], dict[str, Annotated[int, Meta(ge=0)]]]


def write_assignment(node: str, assigned: NumaAssignment) -> str:
    return msgspec.json.encode({"node": node, "numa": assigned}).decode()


def read_assignment(annotations: Mapping[str, object], node: str) -> NumaAssignment | None:
    """Whoever may edit a pod can write one. One for another node came with a copied pod."""
    if (text := annotations.get(NUMA_ASSIGNMENT)) is None:
        return None
    try:
        written = msgspec.json.decode(str(text), type=_Written)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(
            f"the annotation {NUMA_ASSIGNMENT} is not the scheduler's: {error}"
        ) from None
    return written.numa if written.node == node else None


def unrequested_cpus_error(workload: Workload, requests: PodRequests) -> str:
    """Exclusive CPUs that Kubernetes does not count would escape quotas and other schedulers."""
    asked, counted = workload.request.millicores, dict(requests.amounts).get(CPU, 0)
    if workload.request.qos is not Qos.DEDICATED or asked <= counted:
        return ""
    return (
        f"its annotations ask for {format_millicores(asked)} dedicated CPUs, and its "
        f"containers request {format_millicores(counted)}; request them under `resources`"
    )


def as_seen_by_agent(running: RunningInstance, requests: PodRequests) -> RunningInstance:
    """Without a NUMA assignment, a pod runs in `share` whatever its class and annotations."""
    if running.numa_assignment is not None:
        return running
    return replace(
        running, item=replace(running.item, workload=unmanaged(running.item.workload, requests))
    )


def unmanaged(workload: Workload, requests: PodRequests) -> Workload:
    """Return a pod as the kubelet sees it: in `share`, with its own requests and no more."""
    amounts = dict(requests.amounts)
    request = Request(
        millicores=amounts.get(CPU, 0),
        memory=amounts.get(MEMORY, 0),
        hugepages=hugepages_in(amounts),
        disk=amounts.get(STORAGE, 0),
        resources=extended_in(amounts),
    )
    return workload if request == workload.request else replace(workload, request=request)
