"""The machines that a plan describes."""

from collections.abc import Callable
from typing import Any

from corelot.formats.config import schema_fragments
from corelot.formats.config.schema_fragments import with_schema
from corelot.formats.config.settings import (
    NODE_CONFIG_KEYS,
    TRAIT_KEYS,
    build_attributes,
    build_node_config,
    check_node_config,
)
from corelot.formats.config.workloads import KEYS
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Reader, Value
from corelot.formats.text.limits import LimitCounter
from corelot.model.node import Node
from corelot.model.node_constraints import OperatingSystem
from corelot.model.topology import Topology

RUNNING_KEYS: dict[str, Reader[Any]] = {
    **{key: read for key, read in KEYS.items() if key not in ("name", "replicas")},
    "instance": fields.name,
    "starting": fields.boolean,
    "cpus": fields.cpu_list,
    "numa_nodes": fields.cpu_list,
}


@with_schema(schema_fragments.table("Running instance", RUNNING_KEYS, "instance"))
def _running(value: Value) -> Value:
    return fields.mapping(value)  # It is read later, when all workloads are known.


NODE_KEYS: dict[str, Reader[Any]] = {
    "name": fields.name,
    "count": fields.count,
    "machine": fields.text,
    "os": fields.choice(OperatingSystem),
    "running": fields.list_of(_running),
    **NODE_CONFIG_KEYS,
    **TRAIT_KEYS,
}


def read_nodes(machine: Callable[[str], Topology], nodes: LimitCounter, value: Value) -> list[Node]:
    """Read one entry, which stands for several nodes if it has a `count`."""
    found = fields.fields(value, NODE_KEYS)
    name = fields.required(found, "name", "a")
    description = fields.required(found, "machine", "sockets=2 cores=16 threads=2")
    topology = fields.under("machine", machine, description)
    node_config, attributes = (
        build_node_config(found),
        build_attributes({"tsc": topology.tsc, **found}),
    )
    check_node_config(node_config, topology)
    nodes.add(found.get("count", 1))
    if found.get("running") and found.get("count", 1) != 1:
        raise FieldError(
            "an instance runs on one node; give that node an entry of its own", "running"
        )
    names = [f"{name}-{number}" for number in range(found["count"])] if "count" in found else [name]
    return [
        Node(name=each, topology=topology, node_config=node_config, attributes=attributes)
        for each in names
    ]
