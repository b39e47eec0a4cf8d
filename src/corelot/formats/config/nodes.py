"""The machines that a plan describes, and what is `running` on them."""

from collections.abc import Callable, Mapping
from typing import Any

from corelot.auction.types import PendingInstance, RunningInstance
from corelot.formats.config.settings import (
    ATTRIBUTE_KEYS,
    NODE_CONFIG_KEYS,
    build_attributes,
    build_node_config,
    check_node_config,
)
from corelot.formats.config.vm_keys import VM_KEYS
from corelot.formats.config.workloads import KEYS, build_workload
from corelot.formats.text import fields, json_schema
from corelot.formats.text.fields import ConfigKey, FieldError, Value
from corelot.formats.text.json_schema import with_schema
from corelot.formats.text.limits import NodeCounter
from corelot.formats.topology.json_machine import read_topology_document
from corelot.model.cpuset import EMPTY
from corelot.model.node import Node
from corelot.model.node_constraints import OperatingSystem
from corelot.model.quantity import MILLI
from corelot.model.topology import Topology
from corelot.model.workload import NumaPolicy, Qos, WorkloadType

RUNNING_KEYS = {
    **{key: read for key, read in KEYS.items() if key not in ("name", "replicas")},
    "instance": ConfigKey(fields.name, "Such as web.0, which belongs to the workload web."),
    "starting": ConfigKey(fields.boolean, "It is not ready yet."),
    "cpus": ConfigKey(fields.cpu_list, "The dedicated CPUs that it has now."),
    "numa_nodes": ConfigKey(fields.cpu_list, "The NUMA nodes that it is bound to now."),
}


@with_schema(json_schema.table("Running instance", RUNNING_KEYS, "instance"))
def _running(value: Value) -> Value:
    return fields.mapping(value)  # It is read later, when all workloads are known.


@with_schema(json_schema.either(fields.text, {"type": ["object"]}))
def _machine(value: Value) -> str | Topology:
    return read_topology_document(value) if isinstance(value, dict) else fields.text(value)


NODE_KEYS = {
    "name": ConfigKey(fields.name, "With count, the nodes are NAME-0, NAME-1 and so on."),
    "count": ConfigKey(fields.count, "How many such nodes there are."),
    "machine": ConfigKey(
        _machine,
        "A shape such as `sockets=2 cores=16 threads=2`, the path of a description, or the "
        "document of `corelot topology --json`.",
    ),
    "os": ConfigKey(fields.choice(OperatingSystem), "Default linux."),
    "running": ConfigKey(fields.list_of(_running), "What is there already."),
    **NODE_CONFIG_KEYS,
    **ATTRIBUTE_KEYS,
}


def read_nodes(machine: Callable[[str], Topology], nodes: NodeCounter, value: Value) -> list[Node]:
    """Read one entry, which stands for several nodes if it has a `count`."""
    found = fields.fields(value, NODE_KEYS)
    name = fields.required(found, "name", "a")
    topology = fields.required(found, "machine", "sockets=2 cores=16 threads=2")
    if isinstance(topology, str):
        topology = fields.under("machine", machine, topology)
    config = build_node_config(found)
    attributes = build_attributes({"tsc": topology.tsc, **found})
    check_node_config(config, topology)
    nodes.add(Node(name, topology, config, attributes), found.get("count", 1))
    if found.get("running") and found.get("count", 1) != 1:
        raise FieldError(
            "an instance runs on one node; give that node an entry of its own", "running"
        )
    names = [f"{name}-{number}" for number in range(found["count"])] if "count" in found else [name]
    return [Node(each, topology, config, attributes) for each in names]


def read_running(
    value: Value, node: str, keys_of: Callable[[str, int], Mapping[str, Any]]
) -> RunningInstance:
    """What the entry leaves out comes from `keys_of` its workload, if the files define that."""
    own = fields.fields(value, RUNNING_KEYS)
    name = fields.required(own, "instance", "web.0")
    owner, _, suffix = name.rpartition(".")
    numbered = owner and suffix.isascii() and suffix.isdigit()
    owner, index = (owner, int(suffix)) if numbered else (name, 0)
    # These say where it is now. Only its workload's keys say where it must be after a move.
    cpus, nodes = own.pop("cpus", EMPTY), own.pop("numa_nodes", EMPTY)
    found = {**keys_of(owner, index), **own, "replicas": (index,)}
    if any(own.get(key) for key in VM_KEYS) or "migratable" in own:
        found.setdefault("type", WorkloadType.VM)
    if cpus:
        if found.setdefault("qos", Qos.DEDICATED) is not Qos.DEDICATED:
            raise FieldError("only dedicated work has CPUs of its own; remove this", "cpus")
        if own.get("cpu", 0) > len(cpus) * MILLI:
            raise FieldError(f"these are {len(cpus)}, fewer than cpu; mend one of them", "cpus")
        found["cpu"] = found.get("cpu") or len(found.get("cpus", cpus)) * MILLI
    if nodes and found.setdefault("numa", NumaPolicy.BIND) is NumaPolicy.ANY:
        raise FieldError("work with `numa: any` is bound to no node; remove this", "numa_nodes")
    # Whatever the files would give a new one, this has its rate for life.
    workload = build_workload(owner, {**found, "tsc_hz": None} if "tsc_hz" in own else found, None)
    if "tsc_hz" in own:
        if workload.type is not WorkloadType.VM:
            raise FieldError("only a VM has this; set type to vm", "tsc_hz")
        workload = workload.constrained(tsc_hz=own["tsc_hz"])
    item = PendingInstance(name, workload, index)
    return RunningInstance(item, node, cpus, nodes, starting=own.get("starting", False))
