"""The keys of a workload that say where on a machine it runs, and where its memory lies."""

import re
from collections.abc import Mapping
from typing import Any

from corelot.formats.config.schema_fragments import takes
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Reader, Value
from corelot.model.cpuset import CpuSet
from corelot.model.devices import pci_address
from corelot.model.errors import InputError
from corelot.model.quantity import MILLI, format_millicores
from corelot.model.refusal import counted
from corelot.model.workload import MemoryPolicy, NumaPolicy, Qos, Selection, Site

_DEVICE_NAME = re.compile(r"[^\s:/]{1,127}")


@takes(fields.cpu_list)
def _some_ids(value: Value) -> CpuSet:
    if not (ids := fields.cpu_list(value)):
        raise InputError("the list is empty; write one like 0-3,8, or remove the key")
    return ids


@takes(fields.word)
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


SITE_KEYS: dict[str, Reader[Any]] = {
    "cpus": _some_ids,
    "numa_nodes": _some_ids,
    "near": _device,
    "isolated": fields.boolean,
    "memory_policy": fields.choice(MemoryPolicy),
}


def with_site(found: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add `site`, and the class, size and binding that these keys imply."""
    if found.keys().isdisjoint(SITE_KEYS):
        return found
    site = Site(**{key: found[key] for key in Site.__struct_fields__ if key in found})
    implied: dict[str, Any] = {} if site == Site() else {"site": site}
    if site.cpus:
        implied |= {"qos": Qos.DEDICATED, "cpu": len(site.cpus) * MILLI}
    # `near` is not among them: it binds only on a machine that knows the device's node.
    binds = site.numa_nodes or found.get("memory_policy") not in (None, MemoryPolicy.INTERLEAVE)
    if binds:
        implied["numa"] = NumaPolicy.BIND
    merged = {**implied, **found}
    _check_binding(merged)
    _check_cpus(site, merged)
    return merged


def _check_binding(found: Mapping[str, Any]) -> None:
    if "near" in found and "numa_nodes" in found:
        raise FieldError("numa_nodes names the nodes already; keep one of the two", "near")
    for key in ("numa_nodes", "near", "memory_policy"):
        if key not in found or found[key] is MemoryPolicy.INTERLEAVE:
            continue
        if found.get("qos") is Qos.SYSTEM:
            raise FieldError("system work runs wherever the reserved CPUs are; remove this", key)
        if found.get("numa") is NumaPolicy.ANY:
            raise FieldError("work with `numa: any` is bound to no node; remove one of them", key)


def _check_cpus(site: Site, found: Mapping[str, Any]) -> None:
    for key in ("cpus", "isolated"):
        if found.get(key) and found.get("qos") is not Qos.DEDICATED:
            raise FieldError("this needs exclusive CPUs; set qos to dedicated", key)
        if found.get(key) and found.get("numa") is NumaPolicy.EXCLUSIVE:
            raise FieldError("`numa: exclusive` takes the CPUs of whole nodes; use bind", key)
    if site.isolated and found.get("lend"):
        raise FieldError("isolated CPUs join no pool, so they cannot be lent; remove this", "lend")
    if site.cpus and found["cpu"] != len(site.cpus) * MILLI:
        named, asked = counted(len(site.cpus), "CPU"), format_millicores(found["cpu"])
        raise FieldError(f"this names {named}, and cpu is {asked}; leave cpu out", "cpus")
    if site.cpus and found.get("selection", Selection.PACKED) is not Selection.PACKED:
        raise FieldError("cpus leaves nothing to select; remove one of them", "selection")
