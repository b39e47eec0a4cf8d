"""The keys of a workload that say where it runs, where its memory lies, or its unit."""

import re
from collections.abc import Mapping
from typing import Any

from corelot.formats.text import fields
from corelot.formats.text.fields import ConfigKey, FieldError, Value
from corelot.formats.text.json_schema import with_schema
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError
from corelot.model.quantity import MILLI, format_millicores
from corelot.model.refusal import counted
from corelot.model.topology import pci_address
from corelot.model.workload import (
    ExplicitPlacement,
    MemoryPolicy,
    NumaPolicy,
    Qos,
    Selection,
)

_DEVICE_NAME = re.compile(r"[^\s:/]{1,127}")


@with_schema(fields.cpu_list)
def _some_ids(value: Value) -> CpuSet:
    if not (ids := fields.cpu_list(value)):
        raise InputError("the list is empty; write one like 0-3,8, or remove the key")
    return ids


@with_schema(fields.word)
def _device(value: Value) -> str:
    written = fields.word(value).strip()
    name = written.removeprefix("/dev/dri/").removeprefix("/dev/")
    if address := pci_address(name):
        return address
    if not _DEVICE_NAME.fullmatch(name):
        raise InputError(
            f"{written[:40]!r} is no device; write a name like eth0, "
            "or a PCI address like 0000:3b:00.0"
        )
    return name


PLACEMENT_KEYS = {
    "cpus": ConfigKey(_some_ids, "The very CPUs to have. It implies qos: dedicated."),
    "numa_nodes": ConfigKey(_some_ids, "The very NUMA nodes to run on."),
    "near": ConfigKey(_device, "A device on whose NUMA node to run, such as eth0 or 0000:3b:00.0."),
    "isolated": ConfigKey(fields.boolean, "Take CPUs that the kernel isolates."),
    "memory_policy": ConfigKey(
        fields.choice(MemoryPolicy),
        "Where its memory comes from. If bound: bind with `memory`, else preferred.",
    ),
}


def with_explicit_placement(found: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add `explicit`, and the class, size and binding that these keys imply."""
    if found.keys().isdisjoint(PLACEMENT_KEYS):
        return found
    explicit = ExplicitPlacement(
        **{key: found[key] for key in ExplicitPlacement.__struct_fields__ if key in found}
    )
    implied: dict[str, Any] = {} if explicit == ExplicitPlacement() else {"explicit": explicit}
    if explicit.cpus:
        implied |= {"qos": Qos.DEDICATED, "cpu": len(explicit.cpus) * MILLI}
    # `near` is not among them: it binds only on a machine that knows the device's node.
    binds = explicit.numa_nodes or found.get("memory_policy") not in (None, MemoryPolicy.INTERLEAVE)
    if binds:
        implied["numa"] = NumaPolicy.BIND
    merged = {**implied, **found}
    _check_binding(merged)
    _check_cpus(explicit, merged)
    return merged


def _check_binding(found: Mapping[str, Any]) -> None:
    if "near" in found and "numa_nodes" in found:
        raise FieldError("numa_nodes names the nodes already; keep one of the two", "near")
    if found.get("numa") is NumaPolicy.SINGLE and len(found.get("numa_nodes", ())) > 1:
        raise FieldError("work with `numa: single` has one node; name only one", "numa_nodes")
    for key in ("numa_nodes", "near", "memory_policy"):
        if key not in found or found[key] is MemoryPolicy.INTERLEAVE:
            continue
        if found.get("qos") is Qos.SYSTEM:
            raise FieldError("system work runs wherever the reserved CPUs are; remove this", key)
        if found.get("numa") is NumaPolicy.ANY:
            raise FieldError("work with `numa: any` is bound to no node; remove one of them", key)


def _check_cpus(explicit: ExplicitPlacement, found: Mapping[str, Any]) -> None:
    for key in ("cpus", "isolated"):
        if found.get(key) and found.get("qos") is not Qos.DEDICATED:
            raise FieldError("this needs exclusive CPUs; set qos to dedicated", key)
        if found.get(key) and found.get("numa") is NumaPolicy.EXCLUSIVE:
            raise FieldError("`numa: exclusive` takes the CPUs of whole nodes; use bind", key)
    if explicit.isolated and found.get("lend"):
        raise FieldError("isolated CPUs join no pool, so they cannot be lent; remove this", "lend")
    if explicit.cpus and found["cpu"] != len(explicit.cpus) * MILLI:
        named, asked = counted(len(explicit.cpus), "CPU"), format_millicores(found["cpu"])
        raise FieldError(f"this names {named}, and cpu is {asked}; leave cpu out", "cpus")
    if explicit.cpus and found.get("selection", Selection.PACKED) is not Selection.PACKED:
        raise FieldError("cpus leaves nothing to select; remove one of them", "selection")


_NAME = re.compile(r"[A-Za-z0-9:_.\\-]+(@[A-Za-z0-9:_.\\@-]+)?")
_LONGEST_NAME = 255
_WITH_PROCESSES = ("service", "slice", "scope")
_WITHOUT = ("socket", "timer", "target", "mount", "automount", "swap", "path", "device")


@with_schema(fields.word)
def read_unit(value: Value) -> str:
    """As for systemctl, a name without a suffix is a service."""
    name = fields.word(value).strip()
    stem, _, kind = name.rpartition(".")
    if stem and kind in _WITHOUT:
        raise InputError(f"a {kind} runs no workload; name its service, such as {stem}.service")
    if not stem or kind not in _WITH_PROCESSES:
        stem, kind = name, "service"
    if stem.endswith("@"):
        raise InputError(f"that is a template; name an instance, such as {stem}main.service")
    if not _NAME.fullmatch(stem) or len(f"{stem}.{kind}") > _LONGEST_NAME:
        raise InputError(f"{name[:40]!r} is not a unit's name; write one like postgresql.service")
    return f"{stem}.{kind}"
