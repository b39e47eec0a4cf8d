"""The `agent` and `auction` sections, and the keys that an agent has in common with a node."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from corelot.formats.config import schema_fragments
from corelot.formats.config.power import read_bindings
from corelot.formats.config.schema_fragments import with_schema
from corelot.formats.config.vm_keys import read_rate, read_tsc
from corelot.formats.config.workloads import read_hugepages, read_labels, read_resources
from corelot.formats.kubernetes.tsc_labels import tsc_in
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Reader, Value
from corelot.model.errors import InputError
from corelot.model.node import AgentSettings, LendingConfig, NodeAttributes, NodeConfig
from corelot.model.node_constraints import Taint
from corelot.model.quantity import format_bytes
from corelot.model.settings import AuctionConfig, StrategyName
from corelot.model.topology import Topology

_HEAVIEST_WEIGHT = 1e6
_LOOPBACK = "127.0.0.1"
_SWITCHES = ("isolate_host", "observe", "ignore_neighbours")


def read_settings(value: Value) -> AgentSettings:
    found = fields.fields(value, AGENT_KEYS)
    return AgentSettings(
        node_config=build_node_config(found),
        attributes=build_attributes(found),
        lending=LendingConfig(**{key: found[key] for key in LENDING_KEYS if key in found}),
        cgroup_root=found.get("cgroup_root"),
        metrics=found.get("metrics"),
        **{key: found[key] for key in _SWITCHES if key in found},
    )


def read_auction_config(value: Value) -> AuctionConfig:
    return AuctionConfig(**fields.fields(value, RULE_KEYS))


def build_node_config(found: Mapping[str, Any]) -> NodeConfig:
    return NodeConfig(**{key: found[key] for key in NODE_CONFIG_KEYS if key in found})


def build_attributes(found: Mapping[str, Any]) -> NodeAttributes:
    stated = {**found, "tsc": found.get("tsc") or tsc_in(found.get("labels", {}))}
    return NodeAttributes(
        **{key: stated[key] for key in NodeAttributes.__struct_fields__ if key in stated}
    )


def check_node_config(node_config: NodeConfig, topology: Topology) -> None:
    """Refuse reservations of what the machine does not have."""
    present = topology.cpus | topology.offline
    if node_config.reserved_cpus and (absent := node_config.reserved_cpus - present):
        raise FieldError(f"the machine has no CPU {absent}; choose from {present}", "reserved_cpus")
    memory = topology.total_memory if node_config.memory is None else node_config.memory
    if memory is not None and node_config.reserved_memory > memory:
        cause = f"the machine has only {format_bytes(memory)}; reserve less"
        raise FieldError(cause, "reserved_memory")


@with_schema(fields.word)
def _taint(value: Value) -> Taint:
    return Taint(fields.word(value))


@with_schema(
    {**schema_fragments.amount(schema_fragments.EXPONENT, "0.25"), "maximum": _HEAVIEST_WEIGHT}
)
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


NODE_CONFIG_KEYS: dict[str, Reader[Any]] = {
    "reserved_cpus": fields.cpu_list,
    "reserved_memory": fields.size,
    "memory": fields.size,
    "hugepages": read_hugepages,
    "disk": fields.size,
    "slots": fields.count,
    "resources": read_resources,
    "power": read_bindings,
}
TRAIT_KEYS: dict[str, Reader[Any]] = {
    "zone": fields.word,
    "labels": read_labels,
    "taints": fields.list_of(_taint),
    "tsc": read_tsc,
}
LENDING_KEYS: dict[str, Reader[Any]] = {
    "ramp_up": fields.seconds,
    "overlap": fields.boolean,
    "evict_after": fields.seconds,
}
AGENT_KEYS: dict[str, Reader[Any]] = {
    **NODE_CONFIG_KEYS,
    **TRAIT_KEYS,
    **LENDING_KEYS,
    "cgroup_root": _cgroup_root,
    "metrics": read_address,
    **dict.fromkeys(_SWITCHES, fields.boolean),
}
RULE_KEYS: dict[str, Reader[Any]] = {
    "strategy": fields.choice(StrategyName),
    "starting_weight": _weight,
    "first_fit_weight": _weight,
    "max_starting": fields.integer,
    "tsc_hz": read_rate,
}
