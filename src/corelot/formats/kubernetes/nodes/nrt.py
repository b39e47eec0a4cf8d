"""NodeResourceTopology: what each NUMA node of a machine has, and what is in use there."""

import re
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypedDict

from msgspec import Struct

from corelot.formats.kubernetes.fields import memoize, required
from corelot.formats.kubernetes.resource_list import CPU, amount_reader, is_memory, resource_name
from corelot.formats.kubernetes.scheduler_contract import (
    AGENT,
    CORES,
    ENFORCING,
    HEADROOM,
    HEARTBEAT,
    NAMESPACE_SELECTOR,
    RESERVED,
    THREADS_PER_CORE,
)
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value, optional
from corelot.formats.text.limits import MAX_NUMA_NODES
from corelot.model.cpuset import EMPTY, MAX_ID, CpuSet
from corelot.model.quantity import whole_cpus
from corelot.model.selectors import Labels

_NUMBERED = re.compile(r".*?([0-9]{1,3})")
_STRICT_POLICIES = ("single-numa-node", "restricted", "SingleNUMANode", "Restricted")


class NrtZone(Struct, frozen=True):
    """One NUMA node, without what changes from minute to minute."""

    id: int
    cpus: int
    allocatable: tuple[tuple[str, int], ...]
    distances: tuple[tuple[int, int], ...] = ()
    threads: int = 1
    """In each core. Only our own agent tells this and the following."""
    cores: tuple[CpuSet, ...] = ()
    reserved: CpuSet = EMPTY


class NrtZones(NamedTuple):
    """What one NodeResourceTopology says."""

    zones: tuple[NrtZone, ...]
    """Ordered by id."""
    in_use: dict[int, dict[str, int]]
    strict: bool
    """The kubelet refuses a Guaranteed pod that it cannot align."""
    agent: bool = False
    """Our agent has published it, and enforces."""
    headroom: int | None = None
    heartbeat: str = ""
    namespace_selector: Labels = MappingProxyType({})
    """The namespaces whose pods the agent manages."""
    devices: tuple[tuple[int, str, int], ...] = ()
    """The zone, name and available count of each other resource."""


class _Resource(NamedTuple):
    name: str
    capacity: int
    allocatable: int
    available: int


class _Listed(NamedTuple):
    name: str
    resources: dict[str, _Resource]
    costs: dict[str, int]
    cores: tuple[CpuSet, ...]
    reserved: CpuSet


class _ZoneFields(TypedDict, total=False):
    name: Any
    type: Any
    resources: Any
    costs: Any
    attributes: Any


def read_zones(value: Value) -> NrtZones:
    read_list = fields.list_of(_read_zone)
    listed = [each for each in required(value, "zones", read_list, "[...]") if each]
    if len(listed) > MAX_NUMA_NODES:
        raise FieldError(f"a machine has at most {MAX_NUMA_NODES:,} NUMA nodes", "zones")
    ids = _number([each.name for each in listed])
    attributes = dict(optional(value, "attributes", fields.list_of(_read_attribute), ()))
    threads = max(_number_in(attributes, THREADS_PER_CORE) or 1, 1)
    zones, in_use, devices = [], {}, list[tuple[int, str, int]]()
    for name, stated, costs, cores, reserved in sorted(listed, key=lambda each: ids[each.name]):
        resources = {kind: r for kind, r in stated.items() if kind == CPU or is_memory(kind)}
        others = (each for each in stated.values() if "/" in each.name and each.allocatable)
        devices += [(ids[name], each.name, each.available) for each in others]
        cpus = whole_cpus(resources[CPU].capacity) if CPU in resources else 0
        allocatable = tuple(sorted((r.name, r.allocatable) for r in resources.values()))
        distances = tuple(sorted((ids[to], cost) for to, cost in costs.items() if to in ids))
        zones.append(NrtZone(ids[name], cpus, allocatable, distances, threads, cores, reserved))
        used = {each.name: each.allocatable - each.available for each in resources.values()}
        in_use[ids[name]] = {kind: amount for kind, amount in used.items() if amount > 0}
    if sum(zone.cpus for zone in zones) > MAX_ID + 1:
        raise FieldError(f"a machine has at most {MAX_ID + 1} CPUs; check the units", "zones")
    policies = optional(value, "topologyPolicies", fields.list_of(fields.text), ())
    policies += (attributes.get("topologyManagerPolicy", ""),)
    selector = attributes.get(NAMESPACE_SELECTOR, "").split(",")
    return NrtZones(
        tuple(zones),
        in_use,
        strict=any(policy.startswith(_STRICT_POLICIES) for policy in policies),
        agent=attributes.get(AGENT) == ENFORCING,
        headroom=_number_in(attributes, HEADROOM),
        heartbeat=attributes.get(HEARTBEAT, ""),
        namespace_selector=dict(pair.partition("=")[::2] for pair in selector if pair),
        devices=tuple(devices),
    )


def _number(names: list[str]) -> dict[str, int]:
    """Exporters call NUMA node 1 `node-1`. Zones with other names are counted off."""
    if len(set(names)) < len(names):
        raise FieldError("two zones have the same name; rename one", "zones")
    ids = [int(found[1]) for name in names if (found := _NUMBERED.fullmatch(name))]
    return dict(zip(names, ids if len(set(ids)) == len(names) else range(len(names)), strict=True))


@memoize(_ZoneFields)
def _read_zone(zone: Value) -> _Listed | None:
    if optional(zone, "type", fields.text, "Node") != "Node":
        return None
    resources = optional(zone, "resources", fields.list_of(_read_resource), ())
    attributes = dict(optional(zone, "attributes", fields.list_of(_read_attribute), ()))
    cores = attributes.get(CORES, "").split()
    return _Listed(
        required(zone, "name", fields.word, "node-0"),
        {each.name: each for each in resources if each},
        dict(optional(zone, "costs", fields.list_of(_read_cost), ())),
        tuple(fields.under("attributes", CpuSet.parse, each) for each in cores),
        fields.under("attributes", CpuSet.parse, attributes.get(RESERVED, "")),
    )


def _read_resource(value: Value) -> _Resource | None:
    name = required(value, "name", lambda each: resource_name(fields.text(each)), CPU)
    if name != CPU and not is_memory(name) and "/" not in name:
        return None
    read = amount_reader(name)
    capacity = optional(value, "capacity", read, None)
    if capacity is None:
        capacity = required(value, "allocatable", read, "16" if name == CPU else "64Gi")
    allocatable = optional(value, "allocatable", read, capacity)
    available = optional(value, "available", read, allocatable)
    return _Resource(name, max(capacity, allocatable), allocatable, available)


def _read_cost(value: Value) -> tuple[str, int]:
    name = required(value, "name", fields.text, "node-1")
    return name, required(value, "value", fields.count, "21")


def _read_attribute(value: Value) -> tuple[str, str]:
    return optional(value, "name", fields.text, ""), optional(value, "value", fields.text, "")


def _number_in(attributes: dict[str, str], name: str) -> int | None:
    if name not in attributes:
        return None
    return fields.under("attributes", partial(fields.under, name, fields.count), attributes[name])
