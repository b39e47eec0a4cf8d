"""A machine and its work in the keys of our files, so that `plan` can read a `status`."""

from corelot.allocate.allocatable import Allocatable
from corelot.allocate.node_state import Allocation
from corelot.formats.report.entries import Json, tsc_entry
from corelot.formats.report.topology import topology_document
from corelot.model.node import NodeAttributes
from corelot.model.node_constraints import OperatingSystem
from corelot.model.quantity import format_bytes
from corelot.model.workload import SHARE, NumaPolicy, Workload, WorkloadType


def node_keys(allocatable: Allocatable, attributes: NodeAttributes, os: OperatingSystem) -> Json:
    config, topology = allocatable.node_config, allocatable.topology
    by_node = not isinstance(kept := config.reserved_memory, int) and {str(n): b for n, b in kept}
    optional = {
        "reserved_memory": by_node or kept,
        "memory": config.memory,
        "hugepages": _by_page_size(config.hugepages),
        "disk": config.disk,
        "resources": dict(config.resources),
        "zone": attributes.zone,
        "labels": attributes.labels,
        "taints": [taint.key for taint in attributes.taints],
        "tsc": attributes.tsc and tsc_entry(attributes.tsc),
    }
    return {
        "machine": topology_document(topology),
        "os": os.value,
        "reserved_cpus": str(topology.cpus - allocatable.eligible - allocatable.isolated),
        "slots": config.slots,
        **{key: value for key, value in optional.items() if value},
    }


def running_keys(workload: Workload, allocation: Allocation, tsc_hz: int | None) -> Json:
    request, constraints = allocation.request, workload.constraints
    optional = {
        "hugepages": _by_page_size(request.hugepages),
        "disk": request.disk,
        "resources": dict(request.resources),
        "numa": request.numa is not NumaPolicy.ANY and request.numa.value,
        "numa_nodes": str(allocation.numa_nodes),
        "pool": request.pool != SHARE and request.pool,
        "lend": request.lend,
        "whole_cores": request.whole_cores,
        "isolated": request.isolated,
        "priority": workload.priority,
        "selector": dict(constraints.selector),
        "tolerations": [each.key for each in constraints.tolerations],
        "tsc_hz": tsc_hz,
    }
    is_fixed = workload.type is WorkloadType.VM and not workload.guest.migratable
    return {
        "type": workload.type.value,
        "qos": request.qos.value,
        "cpu": f"{request.millicores}m",
        "memory": request.memory,
        **{key: value for key, value in optional.items() if value},
        **({"migratable": False} if is_fixed else {}),
    }


def _by_page_size(hugepages: tuple[tuple[int, int], ...]) -> Json:
    return {format_bytes(page): size for page, size in hugepages}
