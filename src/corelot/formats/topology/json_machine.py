"""Machines in JSON: lscpu's two forms, and the document of `corelot topology --json`."""

from collections.abc import Iterator
from functools import partial

from corelot.formats.config.workloads import read_hugepages
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value, optional
from corelot.formats.text.limits import MAX_NUMA_NODES
from corelot.formats.topology import normalise
from corelot.formats.topology.lscpu import read_records
from corelot.formats.topology.normalise import errors_at, parse_id
from corelot.formats.topology.summaries import read_lscpu_summary
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.topology import Device, DeviceKind, NumaNode, Topology
from corelot.model.tsc import Tsc


def read_json_machine(value: Value, name: str) -> Topology | None:
    """Return None if it is none of these."""
    match value:
        case {"lscpu": list(entries)}:
            return read_lscpu_summary(list(_facts(entries)), name)
        case {"cpus": list()}:
            with errors_at(name):
                cells = fields.map_of(fields.text, fields.text_or_empty)
                records = optional(value, "cpus", fields.list_of(cells), ())
            return read_records(records, name)
        case {"cpus": _, "cores": _}:
            with errors_at(name):
                return read_topology_document(value)
    return None


def read_topology_document(value: Value) -> Topology:
    """It leaves out what the document says under `power`."""
    if not (cpus := optional(value, "cpus", fields.cpu_list, EMPTY)):
        raise FieldError("it lists no CPU; use the output of `corelot topology --json`", "cpus")

    def groups(key: str) -> list[CpuSet]:
        return [each & cpus for each in optional(value, key, fields.list_of(fields.cpu_list), ())]

    by_node = optional(value, "numa", fields.map_of(_id, fields.cpu_list), dict[int, CpuSet]())
    nodes = (
        optional(value, f"numa_details.{n}", partial(_node, n, own & cpus), NumaNode(n, own & cpus))
        for n, own in by_node.items()
    )
    if len(by_node) > MAX_NUMA_NODES:
        raise FieldError(f"a machine has at most {MAX_NUMA_NODES:,} NUMA nodes", "numa")
    speeds = optional(value, "mhz", fields.list_of(fields.count), ())
    rate = optional(value, "tsc.hz", fields.count, 0)
    return Topology(
        cpus,
        normalise.covering_cores(groups("cores"), cpus),
        normalise.covering_sockets(groups("sockets"), cpus),
        llcs=normalise.merged(groups("llcs")),
        numa=normalise.disjoint_nodes(nodes),
        core_types=tuple(filter(None, groups("core_types"))),
        offline=optional(value, "offline", fields.cpu_list, EMPTY) - cpus,
        isolated=optional(value, "isolated", fields.cpu_list, EMPTY),
        memory=optional(value, "memory", fields.count, None),
        mhz=(min(speeds), max(speeds)) if speeds else None,
        tsc=Tsc(rate, optional(value, "tsc.scalable", fields.boolean, False)) if rate else None,
        devices=optional(value, "devices", fields.list_of(_device), ()) or None,
    )


def _facts(entries: list[Value]) -> Iterator[tuple[str, str]]:
    for entry in entries:
        match entry:
            case {"field": str(label), **rest}:
                yield label.removesuffix(":"), str(rest.get("data") or "")
                if isinstance(children := rest.get("children"), list):
                    yield from _facts(children)


def _node(node: int, cpus: CpuSet, details: Value) -> NumaNode:
    return NumaNode(
        node,
        cpus,
        optional(details, "memory", fields.count, None),
        dict(optional(details, "hugepages", read_hugepages, ())),
        optional(details, "distances", fields.map_of(_id, fields.count), {}),
        on_gpu=optional(details, "gpu", fields.boolean, None),
    )


def _device(value: Value) -> Device:
    return Device(
        optional(value, "kind", fields.choice(DeviceKind), DeviceKind.OTHER),
        optional(value, "address", fields.text, ""),
        optional(value, "names", fields.list_of(fields.text), ()),
        optional(value, "numa", _id, None),
    )


def _id(value: Value) -> int:
    return parse_id(fields.text(value))
