"""The machines that a plan describes."""

from collections.abc import Callable
from typing import Any

from corelot.formats.config import schema_fragments
from corelot.formats.config.schema_fragments import takes
from corelot.formats.config.settings import (
    OFFER_KEYS,
    TRAIT_KEYS,
    build_offer,
    build_traits,
    check_offer,
)
from corelot.formats.config.workloads import KEYS
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Reader, Value
from corelot.formats.text.limits import Tally
from corelot.model.node import Node
from corelot.model.node_constraints import System
from corelot.model.topology import Topology

RUNNING_KEYS: dict[str, Reader[Any]] = {
    **{key: read for key, read in KEYS.items() if key not in ("name", "replicas")},
    "instance": fields.name,
    "starting": fields.boolean,
    "cpus": fields.cpu_list,
    "numa_nodes": fields.cpu_list,
}


@takes(schema_fragments.table("Running instance", RUNNING_KEYS, "instance"))
def _running(value: Value) -> Value:
    return fields.mapping(value)  # It is read later, when all workloads are known.


NODE_KEYS: dict[str, Reader[Any]] = {
    "name": fields.name,
    "count": fields.count,
    "machine": fields.text,
    "os": fields.choice(System),
    "running": fields.list_of(_running),
    **OFFER_KEYS,
    **TRAIT_KEYS,
}


def read_nodes(machine: Callable[[str], Topology], nodes: Tally, value: Value) -> list[Node]:
    """Read one entry, which stands for several nodes if it has a `count`."""
    found = fields.fields(value, NODE_KEYS)
    name = fields.required(found, "name", "a")
    description = fields.required(found, "machine", "sockets=2 cores=16 threads=2")
    topology = fields.under("machine", machine, description)
    offer, traits = build_offer(found), build_traits({"tsc": topology.tsc, **found})
    check_offer(offer, topology)
    nodes.add(found.get("count", 1))
    if found.get("running") and found.get("count", 1) != 1:
        raise FieldError(
            "an instance runs on one node; give that node an entry of its own", "running"
        )
    names = [f"{name}-{number}" for number in range(found["count"])] if "count" in found else [name]
    return [Node(name=each, topology=topology, offer=offer, traits=traits) for each in names]
