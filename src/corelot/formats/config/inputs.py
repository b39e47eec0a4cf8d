"""The files of a command, merged."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from corelot.formats.config.nodes import read_nodes
from corelot.formats.config.power import read_profile
from corelot.formats.config.settings import check_node_config, read_auction_config, read_settings
from corelot.formats.config.status_input import as_node, is_status
from corelot.formats.config.workloads import read_counted
from corelot.formats.text import fields, limits, sources
from corelot.formats.text.documents import Document, files_in, read_documents
from corelot.formats.text.fields import FieldError, Reader, Step, Value
from corelot.formats.topology.load import read_machine
from corelot.model.errors import InputError
from corelot.model.node import AgentSettings, Node
from corelot.model.power import PowerProfile
from corelot.model.quantity import MIB
from corelot.model.settings import AuctionConfig
from corelot.model.topology import Topology
from corelot.model.workload import Workload

T = TypeVar("T")

OTHERS_KEYS = r"^(x-|\$schema$)"  # A place for anchors, as in Compose files, and for editors.
_OF_OTHER_TOOLS = {
    f"{stem}.{ending}"
    for stem in ("kustomization", "chart", "values", "skaffold", "compose", "docker-compose")
    for ending in ("yaml", "yml")
}
_OFFERED_SIZES = ("memory", "reserved_memory", "disk")


@dataclass(frozen=True, eq=False)
class SourceLocation:
    """Where something was written."""

    document: Document
    path: tuple[Step, ...]

    def error(self, cause: str, *below: Step) -> InputError:
        return self.document.error(cause, *self.path, *below)

    def twice(self, name: str, first: "SourceLocation") -> InputError:
        other = first.document.place(*first.path)
        return self.error(f"{name!r} is also given at {other}; rename or remove one")

    def below(self, *steps: Step) -> "SourceLocation":
        return SourceLocation(self.document, (*self.path, *steps))

    def check(self, step: Callable[[], T]) -> T:
        """Run a step that needs more than this value, and give its complaint this place."""
        return self.document.check(step, *self.path)

    @property
    def value(self) -> Any:
        found: Any = self.document.value
        for step in self.path:
            found = found[step]
        return found


@dataclass
class Inputs:
    """All that the files say, with where each part was written."""

    workloads: list[tuple[Workload, SourceLocation]] = field(default_factory=list)
    entries: dict[str, dict[int, SourceLocation]] = field(default_factory=dict)
    """By workload and index, since a workload may have several entries."""
    nodes: dict[str, Node] = field(default_factory=dict)
    profiles: list[PowerProfile] = field(default_factory=list)
    objects: list[Document] = field(default_factory=list)
    """The Kubernetes objects, unread."""
    power_objects: list[Value] = field(default_factory=list)
    """Those of them that an agent is sent, once they have been checked."""
    describes_nodes: bool = False
    """Whether there is an entry under `nodes`, if only with `count: 0`."""
    lists_workloads: bool = False
    """Whether there is a list of workloads, if only an empty one."""
    sections: set[str] = field(default_factory=set)
    """Which of `agent` and `auction` were given, if only as `{}`."""
    notes: list[str] = field(default_factory=list)
    running_in_statuses: set[str] = field(default_factory=set)
    origins: dict[tuple[str, str], SourceLocation] = field(default_factory=dict)
    """By section, and then by name or key."""
    instance_counter: limits.LimitCounter = field(default_factory=limits.plan_instances)
    node_counter: limits.NodeCounter = field(default_factory=limits.NodeCounter)

    @property
    def warnings(self) -> list[str]:
        """What is valid, and yet unlikely to be meant."""
        guesses = {
            guess: name for name, n in reversed(self.nodes.items()) for guess in n.topology.guesses
        }
        found = self.notes + [f"{name}: {guess}" for guess, name in guesses.items()]
        if small := next(self._sizes_in_bytes(), None):
            written = small.value
            cause = f"a size with no unit is in bytes; write {written}Mi or {written}Gi if so meant"
            found.append(str(small.error(cause)))
        return found

    def _sizes_in_bytes(self) -> Iterator[SourceLocation]:
        for workload, origin in self.workloads:
            request = workload.request
            yield from _unitless(origin, memory=request.memory, disk=request.disk)
        node_configs = [
            (node.node_config, self.origins["nodes", name]) for name, node in self.nodes.items()
        ]
        for config, origin in node_configs:
            yield from _unitless(origin, **{key: getattr(config, key) for key in _OFFERED_SIZES})
        for key in _OFFERED_SIZES:
            if stated := self.origins.get(("agent", key)):
                section = SourceLocation(stated.document, ("agent",))
                yield from _unitless(section, **{key: getattr(self.settings.node_config, key)})

    @property
    def settings(self) -> AgentSettings:
        return read_settings(self._section("agent"))

    @property
    def auction(self) -> AuctionConfig:
        return read_auction_config(self._section("auction"))

    def check_machine(self, topology: Topology) -> None:
        """Refuse an `agent` section that reserves what this machine does not have."""
        try:
            check_node_config(self.settings.node_config, topology)
        except FieldError as error:
            raise self.origins["agent", str(error.path[0])].error(error.cause) from None

    def apply_request(self) -> dict[str, Any]:
        """Return what was written, as the one document that the agent takes."""
        workloads = [{**origin.value, "cwd": each.launch.cwd} for each, origin in self.workloads]
        power = {
            "power_profiles": list(self._section("power_profiles").values()),
            "power_objects": self.power_objects,
        }
        return {
            "workloads": workloads,
            **{name: self._section(name) for name in self.sections},
            **{key: listed for key, listed in power.items() if listed},
        }

    def _section(self, name: str) -> dict[str, Value]:
        return {key: each.value for (section, key), each in self.origins.items() if section == name}

    def add_workload(self, workload: Workload, origin: SourceLocation) -> None:
        earlier = self.entries.setdefault(workload.name, {})
        for index in earlier.keys() & workload.indices if earlier else ():
            raise origin.twice(workload.name, earlier[index])
        earlier.update(dict.fromkeys(workload.indices, origin))
        self.origins.setdefault(("workloads", workload.name), origin)
        self.workloads.append((workload, origin))

    def claim(self, section: str, key: str, origin: SourceLocation) -> None:
        if (first := self.origins.setdefault((section, key), origin)) is not origin:
            raise origin.twice(key, first)


def read_inputs(files: Iterable[str | Document]) -> Inputs:
    inputs, machines = Inputs(), cache(_read_machine)
    for source, is_named in chain.from_iterable(map(_expanded, files)):
        if isinstance(source, Document):
            documents = [source]
        elif not is_named and os.path.basename(source).lower() in _OF_OTHER_TOOLS:
            inputs.notes.append(f"{source} is for another tool, and is skipped")
            continue
        elif not (documents := read_documents(source)):
            # A failed export or pipe leaves a file empty.
            inputs.notes.append(f"{sources.name_of(source)} is empty")
        for document in documents:
            _merge(inputs, document, partial(machines, document.folder))
    return inputs


def _expanded(source: str | Document) -> list[tuple[str | Document, bool]]:
    """Also tell of each whether it was named itself."""
    if isinstance(source, str) and source != sources.STANDARD_INPUT and os.path.isdir(source):
        return [(each, False) for each in files_in(source)]
    return [(source, True)]


def _merge(inputs: Inputs, document: Document, machine: Callable[[str], Topology]) -> None:
    if isinstance(document.value, dict) and "apiVersion" in document.value:
        inputs.objects.append(document)
        return
    if is_status(document.value):
        document, notes = as_node(document, inputs.running_in_statuses)
        inputs.notes += notes
    folder = str(document.folder)
    keys: dict[str, Reader[Any]] = {
        "workloads": fields.list_of(partial(read_counted, inputs.instance_counter, folder)),
        "nodes": fields.list_of(partial(read_nodes, machine, inputs.node_counter)),
        "power_profiles": fields.list_of(read_profile),
        "agent": _checked_by(read_settings),
        "auction": _checked_by(read_auction_config),
    }
    found = document.read(lambda value: fields.fields(_ours(value), keys))
    inputs.lists_workloads |= "workloads" in found
    for position, workload in enumerate(found.get("workloads", ())):
        inputs.add_workload(workload, SourceLocation(document, ("workloads", position)))
    for position, nodes in enumerate(found.get("nodes", ())):
        inputs.describes_nodes = True
        for node in nodes:
            inputs.claim("nodes", node.name, SourceLocation(document, ("nodes", position)))
            inputs.nodes[node.name] = node
    for position, profile in enumerate(found.get("power_profiles", ())):
        inputs.claim(
            "power_profiles", profile.name, SourceLocation(document, ("power_profiles", position))
        )
        inputs.profiles.append(profile)
    for section in sorted(found.keys() & {"agent", "auction"}):
        inputs.sections.add(section)
        for key in found[section]:
            inputs.claim(section, key, SourceLocation(document, (section, key)))


def _ours(value: Value) -> Value:
    table = fields.mapping(value)
    if "kind" in table:
        raise InputError("'apiVersion' is missing; a Kubernetes object has that beside `kind`")
    return {key: each for key, each in table.items() if not re.match(OTHERS_KEYS, key)}


def _unitless(origin: SourceLocation, **sizes: object) -> Iterator[SourceLocation]:
    """Other schedulers count memory in MiB, and nothing runs in less than one."""
    for key, size in sizes.items():
        if isinstance(size, int) and 0 < size < MIB and origin.value[key].strip()[-1].isdigit():
            yield origin.below(key)
        elif isinstance(size, tuple):  # By NUMA node.
            by_node = {name: dict(size)[fields.count(name)] for name in origin.value[key]}
            yield from _unitless(origin.below(key), **by_node)


def _checked_by(read: Reader[object]) -> Reader[dict[str, Value]]:
    def check(value: Value) -> dict[str, Value]:
        read(value)
        return fields.mapping(value)

    return check


def _read_machine(folder: Path, description: str) -> Topology:
    if description == sources.STANDARD_INPUT:
        raise InputError("a file cannot read its machine from standard input; name a file")
    return read_machine(description, relative_to=folder)
