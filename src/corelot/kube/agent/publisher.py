"""Write the node's objects in the API server, each only when it differs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import msgspec

from corelot.agent.controller import BaseController
from corelot.auction.node_fit import headroom
from corelot.formats.kubernetes.index import Kind, path_of
from corelot.formats.kubernetes.power_node import power_node
from corelot.formats.kubernetes.scheduler_contract import (
    ENFORCING,
    HEARTBEAT_SECONDS,
    OBSERVING,
    STOPPED,
)
from corelot.kube.agent import node_objects
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.node_controller import NodeController, power_path
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.agent.runtime import RuntimeConnection
from corelot.kube.client.api import CONFLICT, MERGE, NOT_FOUND, Api, ApiError, Object, decode, now
from corelot.kube.client.informer import until_defined
from corelot.kube.manifests.parts import MANAGED
from corelot.model.backoff import Backoff
from corelot.model.errors import CorelotError
from corelot.model.quantity import MILLI
from corelot.model.tsc import Tsc

_WRITTEN = {"name", "namespace", "resourceVersion", "labels", "annotations", "ownerReferences"}
_BETWEEN_ROUNDS_SECONDS, _RETRY_SECONDS, _CHECK_SECONDS = 0.5, 5.0, 60.0
_WHILE_ABSENT = Backoff(0.5, 300.0)

_Step = Callable[[Object], Awaitable[None]]


class _NoCrdError(CorelotError):
    def __init__(self, message: str, collection: str) -> None:
        super().__init__(message)
        self.collection = collection


class OwnObject:
    """An object that is named after the node. One that another program made is left alone."""

    def __init__(self, api: Api, collection: str, node: str, missing: str) -> None:
        self._api, self._collection, self._missing = api, collection, missing
        self._path = f"{collection}/{node}"
        self._last: tuple[Object | None, float] | None = None

    async def keep(self, wanted: Object | None, node: Object) -> None:
        """Look again now and then, since someone may have deleted it."""
        began = time.monotonic()
        if self._last and self._last[0] == wanted and began - self._last[1] < _CHECK_SECONDS:
            return
        self._last = None
        await (self._put(wanted, node) if wanted else self.remove())
        self._last = wanted, began

    async def remove(self) -> None:
        if (found := await self._api.find(self._path)) and _is_ours(found):
            await self._api.call("DELETE", self._path)

    async def _put(self, wanted: Object, node: Object) -> None:
        found, uid = await self._api.find(self._path), node["metadata"]["uid"]
        if found and not _is_ours(found):
            raise CorelotError(f"another program writes {self._path}; stop that, and delete it")
        metadata = (found or wanted)["metadata"]
        owner = {"apiVersion": "v1", "kind": "Node", "name": metadata["name"], "uid": uid}
        labels = {**metadata.get("labels", {}), **MANAGED}
        body = {**wanted, "metadata": {**metadata, "labels": labels, "ownerReferences": [owner]}}
        if found and decode(msgspec.json.encode(body)) == found:
            return
        body["metadata"] = {
            key: body["metadata"][key] for key in _WRITTEN & body["metadata"].keys()
        }
        try:
            await self._api.call(
                *(("PUT", self._path) if found else ("POST", self._collection)), body
            )
        except ApiError as error:
            if error.status == NOT_FOUND:
                raise _NoCrdError(self._missing, self._collection) from None
            raise


def _is_ours(found: Object) -> bool:
    return all(
        found["metadata"].get("labels", {}).get(key) == mark for key, mark in MANAGED.items()
    )


def own_objects(api: Api, node: str) -> tuple[OwnObject, OwnObject]:
    """Return the NodeResourceTopology and the PowerNode."""
    no_topology = "its CRD is not installed, so no scheduler knows that pods can be pinned here"
    return (
        OwnObject(api, path_of(Kind.TOPOLOGY), node, no_topology),
        OwnObject(api, power_path(Kind.POWER_NODE), node, "its CRD is not installed"),
    )


async def patch_node(api: Api, options: NodeAgentOptions, patch: Object) -> None:
    if patch:
        await api.call("PATCH", f"{options.node_path}/status", patch, kind=MERGE)


class Publisher:
    """Keeps the NodeResourceTopology, the PowerNode and the Node's status up to date."""

    def __init__(
        self,
        api: Api,
        controller: BaseController,
        enforcer: PodEnforcer,
        node_controller: NodeController,
        runtime: RuntimeConnection,
        options: NodeAgentOptions,
    ) -> None:
        self._api, self._controller, self._enforcer = api, controller, enforcer
        self._node_controller, self._runtime, self._options = node_controller, runtime, options
        self._topology, self._power_node = own_objects(api, options.node)
        self._headroom, self._heartbeat, self._last_beat = 0, "", float("-inf")
        self._allocations: object = None
        controller.listeners.append(lambda *_: node_controller.changed.set())

    async def run(self, tsc: Tsc | None) -> None:
        await self._runtime.tried.wait()
        steps: dict[str, _Step] = {"the NodeResourceTopology": self._write_topology}
        if not self._enforcer.observing:
            steps["the PowerNode"] = self._write_power_node
            steps["the Node's power resources and TSC"] = partial(self._write_node, tsc)
        due = {what: asyncio.Event() for what in steps}
        async with asyncio.TaskGroup() as group:
            for what, step in steps.items():
                group.create_task(self._keep_writing(what, step, due[what]))
            while True:
                self._node_controller.changed.clear()
                for event in due.values():
                    event.set()
                await asyncio.sleep(_BETWEEN_ROUNDS_SECONDS)
                await self._node_controller.changed.wait()

    async def say_stopped(self) -> None:
        """Spare the schedulers the wait for a heartbeat that will not come."""
        if self._heartbeat and (node := self._node_controller.node):
            with suppress(CorelotError):
                await self._write_topology(node, STOPPED)

    async def _keep_writing(self, what: str, step: _Step, due: asyncio.Event) -> None:
        warnings, while_absent = self._enforcer.warning_by_subject, _WHILE_ABSENT.delays()
        while await due.wait():
            due.clear()
            try:
                if node := self._node_controller.node:
                    await step(node)
                    warnings.set(what, None)
            except CorelotError as error:
                if isinstance(error, ApiError) and error.status == CONFLICT:
                    continue  # The next round has the newer version.
                warnings.set(what, f"cannot publish {what}: {error}")
                if isinstance(error, _NoCrdError):
                    await until_defined(self._api, error.collection)
                    await asyncio.sleep(next(while_absent))
                else:
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _write_topology(self, node: Object, mode: str = "") -> None:
        state, began = self._controller.state, time.monotonic()
        spare = headroom(state.node_state)
        # Headroom moves with every sample, and a large cluster has many agents.
        urgent = state.allocations is not self._allocations or spare <= self._headroom - MILLI
        if urgent or began - self._last_beat >= HEARTBEAT_SECONDS:
            self._headroom, self._heartbeat, self._last_beat = spare, now(), began
            self._allocations = state.allocations
        is_enforcing = self._runtime.can_pin and not self._enforcer.observing
        mode = mode or (ENFORCING if is_enforcing else OBSERVING)
        wanted = node_objects.topology_object(
            state, mode, self._headroom, self._heartbeat, self._options.namespace_selector
        )
        await self._topology.keep(wanted, node)

    async def _write_power_node(self, node: Object) -> None:
        state = self._controller.state
        if self._node_controller.resources is not None:
            in_use = self._node_controller.has_power_objects
            wanted = power_node(state.node, state.node_state, state.power) if in_use else None
            await self._power_node.keep(wanted, node)

    async def _write_node(self, tsc: Tsc | None, node: Object) -> None:
        patch = node_objects.node_patch(node, self._node_controller.resources, tsc)
        await patch_node(self._api, self._options, patch)
