"""The Node object and the power objects, and the agent's settings that follow from them."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from corelot.agent.controller import BaseController
from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.agent.store.database import StoreError
from corelot.allocate.allocatable import Allocatable, in_proportion
from corelot.allocate.power.object_index import PowerObjectIndex
from corelot.daemon.problems import Problems
from corelot.formats.kubernetes.index import POWER_API, Kind, path_of
from corelot.formats.kubernetes.power_objects import NAMESPACE
from corelot.formats.kubernetes.power_specs import READERS, read_power_object
from corelot.formats.kubernetes.resource_list import CPU, amount_reader
from corelot.formats.text.fields import optional
from corelot.host.checks import NO_DEDICATED_VMS
from corelot.kube.agent import kubelet
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.client.api import Api, Object
from corelot.kube.client.informer import LONG_WATCH, Informer
from corelot.model.cpuset import EMPTY
from corelot.model.errors import InputError
from corelot.model.node import AgentSettings, Node, NodeConfig
from corelot.model.power import PowerObject, PowerObjects
from corelot.model.quantity import MILLI
from corelot.model.workload import MEMORY

_ANY_NUMBER_OF_PODS = 1 << 20  # The kubelet counts them.
_ROUND_SECONDS = 5.0


def power_path(kind: Kind) -> str:
    api, _, plural = path_of(kind).rpartition("/")
    return f"{api}/namespaces/{NAMESPACE}/{plural}"


class NodeController:
    """Watches the Node and the power objects, and commits the settings that they give."""

    def __init__(
        self,
        api: Api,
        controller: BaseController,
        warnings: Problems,
        configured: AgentSettings,
        options: NodeAgentOptions,
    ) -> None:
        self._controller, self._warnings, self._configured = controller, warnings, configured
        self._options, self._kubelet_reserved = options, EMPTY
        self.node: Object | None = None
        self.resources: dict[str, int] | None = None
        """The `power.intel.com/PROFILE` that pods can have here; None until that is known."""
        self.changed = asyncio.Event()
        """Set after each change, and every few seconds."""
        self._objects: dict[str, PowerObject] = {}
        self._index: PowerObjectIndex | None = None
        self._stale = asyncio.Event()
        own = f"metadata.name={controller.state.node}"
        self.node_informer = Informer(
            api, "/api/v1/nodes", self._take_node, watch_seconds=LONG_WATCH, fieldSelector=own
        )
        self.power_informers = [
            Informer(
                api,
                power_path(Kind(k)),
                partial(self._take_power, k),
                optional=True,
                watch_seconds=LONG_WATCH,
            )
            for k in READERS
        ]

    @property
    def has_power_objects(self) -> bool:
        return bool(self._objects)

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):  # What is kept back depends on the machine too.
                async with asyncio.timeout(_ROUND_SECONDS):
                    await self._stale.wait()
            self._stale.clear()
            self.sync()

    async def await_power(self) -> None:
        for informer in self.power_informers:
            await informer.synced.wait()
        self._stale.set()

    def sync(self) -> None:
        if self.node is None:
            return
        state = self._controller.state
        topology = state.topology
        labels = self.node["metadata"].get("labels", {})
        self._warnings.set("KubeVirt", NO_DEDICATED_VMS * (labels.get("cpumanager") == "false"))
        attributes = replace(
            self._configured.attributes, labels={**self._configured.attributes.labels, **labels}
        )
        config = self._configured.node_config
        if theirs := self._kubelet_reserved & topology.cpus:
            config = replace(config, reserved_cpus=theirs | (config.reserved_cpus or EMPTY))
        config = within_allocatable(state, config, _allocatable(self.node))
        # Until every kind has been listed, the stored objects hold, or clocks would flap.
        objects = state.settings.power_objects
        if all(informer.synced.is_set() for informer in self.power_informers):
            if self._index is None:
                everything = [*self._configured.power_objects, *self._objects.values()]
                self._index = PowerObjectIndex(PowerObjects.of(everything))
            here = Node(state.node, topology, config, attributes)
            objects = self._index.config_of(here).power_objects
            self.resources = self._index.resources_of(here)
        settings = replace(
            self._configured, node_config=config, attributes=attributes, power_objects=objects
        )
        if settings != state.settings:
            with suppress(StoreError):  # The controller reports it.
                self._controller.commit(transitions.with_topology(state, topology, settings))
        self.changed.set()

    def _take_node(self, uid: str, value: Object | None) -> None:
        if value and not (self.node and _allocatable(self.node) == _allocatable(value)):
            with self._warnings.recording(
                "the kubelet", "cannot read the kubelet's reserved CPUs: "
            ):
                self._kubelet_reserved = kubelet.reserved_cpus(self._options)
        if value or (self.node and self.node["metadata"]["uid"] == uid):
            self.node = value
            self._stale.set()

    def _take_power(self, kind: str, uid: str, value: Object | None) -> None:
        self._objects.pop(uid, None)
        warning = None
        if value:
            try:
                self._objects[uid] = read_power_object(
                    {**value, "apiVersion": POWER_API, "kind": kind}
                )
            except InputError as error:
                warning = f"{kind}/{value['metadata']['name']} is left out: {error}"
        self._warnings.set(uid, warning)
        self._index = None
        self._stale.set()


def within_allocatable(
    state: State, config: NodeConfig, allocatable: Mapping[str, int]
) -> NodeConfig:
    """Keep back what the kubelet keeps back, where that is more than our own reservation."""
    config = replace(config, slots=_ANY_NUMBER_OF_PODS)
    topology = state.topology
    reserved = state.default_reserved if config.reserved_cpus is None else config.reserved_cpus
    whole = Allocatable.of(topology, replace(config, reserved_cpus=reserved))
    has = {CPU: len(whole.eligible) * MILLI, MEMORY: whole.amounts[MEMORY]}
    excess = {name: max(amount - allocatable.get(name, amount), 0) for name, amount in has.items()}
    if isinstance(own := config.reserved_memory, int):
        return replace(
            config, reserved_millicores=excess[CPU], reserved_memory=own + excess[MEMORY]
        )
    sizes = {node: cell.amounts[MEMORY] for node, cell in whole.numa.items()}
    by_node = Counter(dict(own))
    by_node.update(in_proportion(excess[MEMORY], sizes))
    return replace(
        config, reserved_millicores=excess[CPU], reserved_memory=tuple(sorted(by_node.items()))
    )


def _allocatable(node: Object) -> dict[str, int]:
    found = {}
    for name in (CPU, MEMORY):
        with suppress(InputError):
            if amount := optional(node, f"status.allocatable.{name}", amount_reader(name), 0):
                found[name] = amount
    return found
