"""Node objects."""

from corelot.formats.config.workloads import read_labels
from corelot.formats.kubernetes.fields import Notes, memoize, required
from corelot.formats.kubernetes.index import is_stored
from corelot.formats.kubernetes.nodes.nrt import NrtZone
from corelot.formats.kubernetes.nodes.synthetic_topology import (
    MAX_MILLICORES,
    plain_machine,
    zoned_machine,
)
from corelot.formats.kubernetes.pods.node_constraints import read_effect
from corelot.formats.kubernetes.resource_list import CPU, read_amounts
from corelot.formats.kubernetes.tsc_labels import RATE, tsc_in
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value, optional
from corelot.model.node import Node, NodeAttributes
from corelot.model.node_constraints import (
    CORDON,
    NO_SCHEDULE,
    PREFER_NO_SCHEDULE,
    OperatingSystem,
    Taint,
)
from corelot.model.quantity import MILLI
from corelot.model.selectors import Labels

_ZONE_LABELS = ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone")
_OS_LABELS = ("kubernetes.io/os", "beta.kubernetes.io/os")


def read_node(name: str, zones: tuple[NrtZone, ...], notes: Notes, value: Value) -> Node:
    """`zones` are those of its NodeResourceTopology, if it has one."""
    capacity = optional(value, "status.capacity", _read_amounts, ())
    allocatable = optional(value, "status.allocatable", _read_amounts, ()) or capacity
    millicores = dict(allocatable).get(CPU)
    if zones:
        topology, config = zoned_machine(zones, allocatable)
    else:
        topology, config = plain_machine(capacity, allocatable)
        if millicores is None and not optional(value, "metadata", is_stored, False):
            raise FieldError(
                "say what it has, as in `allocatable: {cpu: 8, memory: 32Gi}`", "status"
            )
        if millicores is None:
            notes.add("nodes that report no CPUs yet", name)
        elif millicores > MAX_MILLICORES:
            notes.add(f"only {MAX_MILLICORES // MILLI} CPUs of each are planned with", name)
    attributes = _read_attributes(value)
    if RATE in attributes.labels and not attributes.tsc:
        notes.add(f"{RATE} is no rate in Hz, so their TSC is not known", name)
    return Node(name, topology, config, attributes)


@memoize()
def _read_amounts(value: Value) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(read_amounts(value).items()))


def _read_attributes(value: Value) -> NodeAttributes:
    labels: dict[str, str] = optional(value, "metadata.labels", read_labels, {})
    taints = optional(value, "spec.taints", fields.list_of(_read_taint), ())
    if optional(value, "spec.unschedulable", fields.boolean, False) and CORDON not in taints:
        taints += (CORDON,)
    reported = optional(value, "status.nodeInfo.operatingSystem", fields.text, "")
    windows = (_first(labels, _OS_LABELS) or reported) == OperatingSystem.WINDOWS
    return NodeAttributes(
        zone=_first(labels, _ZONE_LABELS),
        os=OperatingSystem.WINDOWS if windows else OperatingSystem.LINUX,
        labels=labels,
        tsc=tsc_in(labels),
        taints=tuple(taint for taint in taints if taint.effect != PREFER_NO_SCHEDULE),
        soft_taints=tuple(taint for taint in taints if taint.effect == PREFER_NO_SCHEDULE),
    )


def _read_taint(value: Value) -> Taint:
    return Taint(
        required(value, "key", fields.word, "dedicated"),
        optional(value, "value", fields.text, ""),
        required(value, "effect", read_effect, NO_SCHEDULE),
    )


def _first(labels: Labels, keys: tuple[str, ...]) -> str:
    return next((labels[key] for key in keys if labels.get(key)), "")
