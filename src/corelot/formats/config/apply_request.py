"""What an agent is asked to run: the part of our files that `apply` sends it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from corelot.formats.config.power import check_requested, read_profile
from corelot.formats.config.settings import (
    ATTRIBUTE_KEYS,
    LENDING_KEYS,
    NODE_CONFIG_KEYS,
    check_node_config,
    read_auction_config,
    read_settings,
)
from corelot.formats.config.workloads import read_counted
from corelot.formats.text import fields, limits
from corelot.formats.text.fields import FieldError, Reader, Value
from corelot.model.node import AgentSettings
from corelot.model.power import PowerObject, PowerObjects
from corelot.model.topology import Topology
from corelot.model.workload import Workload

S = TypeVar("S", bound=Struct)


@dataclass(frozen=True)
class ApplyRequest:
    """The workloads and the sections of one request."""

    workloads: Sequence[Workload]
    sections: dict[str, Any]
    written: Mapping[str, Collection[str]] | None = None
    """The keys that `agent` and `auction` name. None if each section stands for all its keys."""
    prune: bool = False
    """Remove the workloads, profiles and objects that it does not name."""
    dry_run: bool = False

    def settings(self, current: AgentSettings, topology: Topology | None = None) -> AgentSettings:
        """What is left out stays as it is. A key with no value returns to its default."""
        settings: AgentSettings = self.sections.get("agent", current)
        config = self.sections.get("auction", current.auction)
        if self.written is not None:
            settings = _merged_settings(current, settings, set(self.written.get("agent", ())))
            config = _merged(current.auction, config, self.written.get("auction", ()))
        if topology and "agent" in self.sections:
            fields.under(
                "agent",
                lambda node_config: check_node_config(node_config, topology),
                settings.node_config,
            )
        # Profiles and objects add up, as workloads do.
        added = (*self.sections.get("power_profiles", ()), *self.sections.get("power_objects", ()))
        objects = PowerObjects.of([*(() if self.prune else current.power_objects), *added])
        for position, workload in enumerate(self.workloads):
            if name := workload.request.power:
                try:
                    check_requested(name, objects.all_profiles())
                except FieldError as error:
                    raise FieldError(error.cause, "workloads", position, "power") from None
        return replace(
            settings,
            cgroup_root=settings.cgroup_root or current.cgroup_root,
            auction=config,
            power_objects=objects,
        )


def read_apply_request(value: Value, *, whole: bool = False) -> ApplyRequest:
    """With `whole`, the keys that a section leaves out return to their defaults."""
    keys: dict[str, Reader[Any]] = {
        "workloads": fields.list_of(partial(_runnable, limits.agent_instances())),
        "agent": read_settings,
        "auction": read_auction_config,
        "power_profiles": fields.list_of(read_profile),
        "power_objects": fields.list_of(_power_object),
        "prune": fields.boolean,
        "dry_run": fields.boolean,
    }
    sections = fields.fields(value, keys)
    workloads = sections.pop("workloads", ())
    prune, dry_run = sections.pop("prune", False), sections.pop("dry_run", False)
    seen: dict[str, set[int]] = {}
    for position, workload in enumerate(workloads):
        if not seen.setdefault(workload.name, set()).isdisjoint(workload.indices):
            raise FieldError("is given twice; rename one", "workloads", position, "name")
        seen[workload.name].update(workload.indices)
    given = fields.mapping(value)
    written = {key: fields.mapping(given[key]) for key in sections.keys() & {"agent", "auction"}}
    return ApplyRequest(workloads, sections, None if whole or prune else written, prune, dry_run)


def check_runnable(workload: Workload) -> None:
    if not workload.launch.command and not workload.launch.is_external:
        raise FieldError("'command' is missing; add a line like `command: [program, argument]`")


def _merged_settings(current: AgentSettings, new: AgentSettings, keys: set[str]) -> AgentSettings:
    if "labels" in keys and new.attributes.tsc:  # KubeVirt's labels state one.
        keys = keys | {"tsc"}
    return replace(
        _merged(current, new, keys & set(AgentSettings.__struct_fields__)),
        node_config=_merged(current.node_config, new.node_config, keys & NODE_CONFIG_KEYS.keys()),
        attributes=_merged(current.attributes, new.attributes, keys & ATTRIBUTE_KEYS.keys()),
        lending=_merged(current.lending, new.lending, keys & LENDING_KEYS.keys()),
    )


def _merged(current: S, new: S, keys: Collection[str]) -> S:
    return replace(current, **{key: getattr(new, key) for key in keys})


def _power_object(value: Value) -> PowerObject:
    from corelot.formats.kubernetes.power_specs import read_power_object  # Few agents need it.

    return read_power_object(value)


def _runnable(instances: limits.LimitCounter, value: Value) -> Workload:
    workload = read_counted(instances, None, value)
    check_runnable(workload)
    return workload
