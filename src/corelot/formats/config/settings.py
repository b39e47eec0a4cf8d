"""The `agent` and `auction` sections, and the keys that an agent has in common with a node."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from corelot.allocate.allocatable import memory_sizes
from corelot.formats.config.power import read_pool_profiles
from corelot.formats.config.vm_keys import read_rate, read_tsc
from corelot.formats.config.workloads import read_hugepages, read_labels, read_resources
from corelot.formats.kubernetes.tsc_labels import tsc_in
from corelot.formats.text import fields, json_schema
from corelot.formats.text.fields import ConfigKey, FieldError, Value
from corelot.formats.text.json_schema import with_schema
from corelot.model.cpuset import NumaSet
from corelot.model.errors import InputError
from corelot.model.node import AgentSettings, LendingConfig, NodeAttributes, NodeConfig
from corelot.model.node_constraints import Taint
from corelot.model.quantity import format_bytes
from corelot.model.settings import AuctionConfig, StrategyName
from corelot.model.topology import Topology

_HEAVIEST_WEIGHT = 1e6
_LOOPBACK = "127.0.0.1"


def read_settings(value: Value) -> AgentSettings:
    found = fields.fields(value, AGENT_KEYS)
    return AgentSettings(
        node_config=build_node_config(found),
        attributes=build_attributes(found),
        lending=LendingConfig(**{key: found[key] for key in LENDING_KEYS if key in found}),
        **{key: found[key] for key in AgentSettings.__struct_fields__ if key in found},
    )


def read_auction_config(value: Value) -> AuctionConfig:
    return AuctionConfig(**fields.fields(value, AUCTION_KEYS))


def build_node_config(found: Mapping[str, Any]) -> NodeConfig:
    return NodeConfig(**{key: found[key] for key in NODE_CONFIG_KEYS if key in found})


def build_attributes(found: Mapping[str, Any]) -> NodeAttributes:
    stated = {**found, "tsc": found.get("tsc") or tsc_in(found.get("labels", {}))}
    return NodeAttributes(
        **{key: stated[key] for key in NodeAttributes.__struct_fields__ if key in stated}
    )


def check_node_config(config: NodeConfig, topology: Topology) -> None:
    """Refuse reservations of what the machine does not have."""
    present = topology.cpus | topology.offline
    if config.reserved_cpus and (absent := config.reserved_cpus - present):
        raise FieldError(f"the machine has no CPU {absent}; choose from {present}", "reserved_cpus")
    if not config.reserved_memory:
        return
    sizes = memory_sizes(topology, config)
    if isinstance(config.reserved_memory, int):
        ram = sum(size for node, size in sizes.items() if node not in topology.gpu_nodes)
        if config.reserved_memory > ram:
            cause = f"the machine has only {format_bytes(ram)}; reserve less"
            raise FieldError(cause, "reserved_memory")
    elif absent_nodes := sorted(dict(config.reserved_memory).keys() - sizes.keys()):
        cause = f"the machine has no NUMA node {absent_nodes[0]}; choose from {NumaSet.of(sizes)}"
        raise FieldError(cause, "reserved_memory")
    else:
        for node, size in config.reserved_memory:
            if size > sizes[node]:
                cause = f"NUMA node {node} has only {format_bytes(sizes[node])}; reserve less"
                raise FieldError(cause, "reserved_memory")


@with_schema(json_schema.either(fields.size, json_schema.map_of(fields.size)))
def _reserved_memory(value: Value) -> int | tuple[tuple[int, int], ...]:
    if isinstance(value, dict):
        return tuple(sorted(fields.map_of(fields.count, fields.size)(value).items())) or 0
    return fields.size(value)


@with_schema(fields.word)
def _taint(value: Value) -> Taint:
    return Taint(fields.word(value))


@with_schema({**json_schema.amount(json_schema.EXPONENT, "0.25"), "maximum": _HEAVIEST_WEIGHT})
def _weight(value: Value) -> float:
    written = fields.text(value)
    with suppress(ValueError):
        if 0 <= (weight := float(written)) <= _HEAVIEST_WEIGHT:
            return weight
    raise InputError(f"{written[:40]!r} is not a weight; write a number from 0 up, such as 0.25")


@with_schema(fields.text)
def _cgroup_root(value: Value) -> str:
    path = fields.text(value)
    if not path or ".." in path.split("/") or not path.isprintable():
        raise InputError("write a cgroup such as /corelot, or none to use no cgroups")
    return path


@with_schema({"type": ["integer", "string"], "pattern": "(^|:)[0-9]{1,5}$"})
def read_address(value: Value) -> tuple[str, int]:
    host, _, port = fields.text(value).rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        raise InputError("write a port such as 9464, or an address such as 127.0.0.1:9464")
    return host.strip("[]") or _LOOPBACK, int(port)


NODE_CONFIG_KEYS = {
    "reserved_cpus": ConfigKey(
        fields.cpu_list,
        'CPUs for system work; "" for none. Default the first core, if over 4 CPUs.',
    ),
    "reserved_memory": ConfigKey(
        _reserved_memory, "Memory that no workload may request: in all, or by NUMA node."
    ),
    "memory": ConfigKey(fields.size, "The machine's RAM. Its NUMA nodes keep their proportions."),
    "hugepages": ConfigKey(read_hugepages, "Bytes by page size, as {2Mi: 4Gi}."),
    "disk": ConfigKey(fields.size, "The machine's disk. By default unlimited."),
    "slots": ConfigKey(fields.count, "The most instances. Default 250."),
    "resources": ConfigKey(read_resources, "Counts by name, as {gpu: 1}."),
    "power": ConfigKey(read_pool_profiles, "The power profiles of its pools, and uncore limits."),
}
ATTRIBUTE_KEYS = {
    "zone": ConfigKey(fields.word, "Replicas are spread over zones."),
    "labels": ConfigKey(read_labels, "What a workload's selector matches."),
    "taints": ConfigKey(
        fields.list_of(_taint), "Only workloads that tolerate all of them land here."
    ),
    "tsc": ConfigKey(read_tsc, "Its time-stamp counter."),
}
LENDING_KEYS = {
    "ramp_up": ConfigKey(fields.seconds, "How long new work counts with at least its request."),
    "overlap": ConfigKey(
        fields.boolean, "Whether reclaimed work may run on the shared pools. Default true."
    ),
    "evict_after": ConfigKey(
        fields.seconds, "How long reclaimed work may be starved before it is evicted."
    ),
}
AGENT_KEYS = {
    **NODE_CONFIG_KEYS,
    **ATTRIBUTE_KEYS,
    **LENDING_KEYS,
    "cgroup_root": ConfigKey(_cgroup_root, "The cgroup to work under, or none for no cgroups."),
    "metrics": ConfigKey(
        read_address, "Where to serve metrics and health: a port on loopback, or HOST:PORT."
    ),
    "isolate_host": ConfigKey(
        fields.boolean, "Keep the host off dedicated CPUs. Default true for root under systemd."
    ),
    "observe": ConfigKey(fields.boolean, "Decide and report, but change nothing."),
    "ignore_neighbours": ConfigKey(
        fields.boolean, "Take no account of other agents on this machine."
    ),
}
AUCTION_KEYS = {
    "strategy": ConfigKey(
        fields.choice(StrategyName), "spread (default) balances the nodes; pack uses the fewest."
    ),
    "starting_weight": ConfigKey(
        _weight, "What each starting instance adds to a node's score. Default 0.25."
    ),
    "first_fit_weight": ConfigKey(
        _weight, "What a node's position in the list adds to its score. Default 0."
    ),
    "max_starting": ConfigKey(
        fields.integer, "The most instances that may be starting at once; 0 for no limit."
    ),
    "tsc_hz": ConfigKey(read_rate, "The TSC rate of every new VM that wants one and names none."),
}
