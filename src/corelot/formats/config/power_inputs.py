"""The profiles and power objects of a command's files, checked against nodes and workloads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from corelot.allocate.allocatable import Allocatable
from corelot.allocate.power.admission import impossibility
from corelot.allocate.power.node_config import OWN_KEY, PowerError, power_config_of
from corelot.allocate.power.object_index import PowerObjectIndex
from corelot.allocate.power.resolve_profile import resolve
from corelot.auction.types import NodeInfo
from corelot.formats.config.inputs import Inputs, SourceLocation
from corelot.formats.config.power import check_requested
from corelot.formats.text.fields import Value
from corelot.model.errors import InputError
from corelot.model.node import HOSTNAME_LABEL, Node
from corelot.model.power import RESOURCE_PREFIX, PowerObject, PowerObjects, PowerProfile, title
from corelot.model.refusal import some_of
from corelot.model.workload import Workload

if TYPE_CHECKING:  # Reading Kubernetes objects takes many imports, and most files have none.
    from corelot.formats.kubernetes.power_objects import PowerObjectSource


class PowerInputs:
    """Gives each node its power objects, and locates what is wrong with them."""

    def __init__(self, inputs: Inputs, theirs: Sequence[PowerObjectSource] = ()) -> None:
        self._inputs = inputs
        self._origins = {
            title(p): inputs.origins["power_profiles", p.name] for p in inputs.profiles
        }
        for each in theirs:
            origin = SourceLocation(each.source.document, each.source.path)
            if (first := self._origins.setdefault(title(each.value), origin)) is not origin:
                raise origin.twice(each.value.name, first)
        self._stored = {title(each.value) for each in theirs if each.stored}
        self.objects = PowerObjects.of([*inputs.profiles, *(each.value for each in theirs)])
        self.written: list[Value] = [each.written for each in theirs]
        self.notes: list[str] = []

    def add_earlier(self, earlier: PowerObjects) -> None:
        """Count in what an agent has been given before."""
        self.objects = PowerObjects.of([*earlier, *self.objects])

    def check_names(self) -> None:
        """Refuse a workload that names no profile."""
        profiles = self.objects.all_profiles()
        for workload, origin in self._inputs.workloads:
            if name := workload.request.power:
                origin.check(partial(check_requested, name, profiles))

    def with_objects(self, nodes: Sequence[Node], workloads: Iterable[Workload]) -> Sequence[Node]:
        """Give each node its objects, and the `power.intel.com` resources that are asked for."""
        asked = {
            name
            for workload in workloads
            for name, _ in workload.request.resources
            if name.startswith(RESOURCE_PREFIX)
        }
        if not self.objects and not asked:
            return nodes
        index = PowerObjectIndex(self.objects)
        configured = [_with_objects(node, index, asked) for node in nodes]
        written = [each for each in self.objects if title(each) in self._origins]
        self.notes += [
            *_beyond_configs(configured, index),
            *_selecting_nothing(written, configured),
            *_unusable_profiles(self._unnamed_profiles(written), configured),
        ]
        return configured

    def check_node_infos(self, node_infos: Iterable[NodeInfo]) -> None:
        for info in node_infos:
            self.check_node(info.name, info.node_state.allocatable)

    def check_node(self, name: str, allocatable: Allocatable) -> None:
        """Refuse impossible settings. Those that come from a cluster are only left out."""
        sets_power = allocatable.node_config.sets_power
        for fault in power_config_of(allocatable).faults if sets_power else ():
            if fault.subject not in self._stored and (error := self._located(name, fault)):
                raise error

    def check_stored(
        self, name: str, allocatable: Allocatable, profiles: Mapping[str, str]
    ) -> None:
        """Refuse an edit that makes the profile of an agent's instance impossible."""
        for instance, profile in profiles.items():
            cause = impossibility(allocatable, profile)
            if cause and (error := self._located(name, PowerError(instance, cause, profile))):
                raise error

    def _unnamed_profiles(self, written: Iterable[PowerObject]) -> list[PowerProfile]:
        """Of a profile that is named, whatever names it says what is wrong."""
        named = {workload.request.power for workload, _ in self._inputs.workloads}
        for each in self.objects.workloads:
            named.update([each.profile, *(profile for _, profile in each.reserved)])
        for time_of_day in self.objects.times_of_day:
            named.update(name for each in time_of_day.schedule.periods for name in each.profiles)
        return [p for p in written if isinstance(p, PowerProfile) and p.name not in named]

    def _located(self, node: str, fault: PowerError) -> InputError | None:
        """Return None if neither it nor its profile is in these files."""
        origins, (key, _, pool) = self._inputs.origins, fault.subject.partition(".")
        entry = origins.get(("nodes", node))
        own = entry.below(OWN_KEY) if entry else origins.get(("agent", OWN_KEY))
        if key == OWN_KEY and own:
            return own.error(f"on {node}, {fault.cause}", pool)
        profile = title(PowerProfile(name=fault.profile))
        origin = self._origins.get(fault.subject) or self._origins.get(profile)
        return origin.error(f"on {node}, {fault}") if origin else None


def _with_objects(node: Node, index: PowerObjectIndex, asked: set[str]) -> Node:
    config = index.config_of(node)
    # A node that advertises profiles has an agent that knows better.
    if asked and not any(name.startswith(RESOURCE_PREFIX) for name, _ in config.resources):
        added = [pair for pair in index.resources_of(node).items() if pair[0] in asked]
        config = replace(config, resources=tuple(sorted([*config.resources, *added])))
    return replace(node, node_config=config)


def _beyond_configs(nodes: Iterable[Node], index: PowerObjectIndex) -> Iterator[str]:
    """Intel's Power Manager would have had no agent on these nodes."""
    for node in nodes:
        if not index.manages(node) and any(_selecting(node.node_config.power_objects)):
            yield f"no PowerConfig selects {node.name}, yet objects that select it count there"
            return


def _selecting_nothing(objects: Iterable[PowerObject], nodes: Sequence[Node]) -> Iterator[str]:
    used = {name for node in nodes for name in _selecting(node.node_config.power_objects)}
    if not (unused := [name for name in _selecting(objects) if name not in used]):
        return
    which = "none of the nodes"
    if len(nodes) == 1:
        which = f"other nodes than {nodes[0].attributes.labels.get(HOSTNAME_LABEL, nodes[0].name)}"
    yield f"power objects that select {which}: {some_of(unused)}"


def _unusable_profiles(profiles: Iterable[PowerProfile], nodes: Sequence[Node]) -> Iterator[str]:
    """A profile alone changes no CPU, so this is no error until something names it."""
    bound = {name for node in nodes for name in node.node_config.power.by_pool.values()}
    for profile in (each for each in profiles if each.name not in bound):
        obstacle = ""
        for node in nodes:
            if (found := resolve(profile, node.topology)).able:
                break
            obstacle = found.obstacle if found.impossible else obstacle
        else:
            if obstacle:
                yield f"the profile {profile.name} cannot be had on any node: {obstacle}"


def _selecting(objects: Iterable[PowerObject]) -> Iterator[str]:
    return (title(each) for each in objects if not isinstance(each, PowerProfile))
