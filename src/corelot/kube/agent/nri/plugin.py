"""The agent as the runtime's plugin: it answers the events of containers, and sends updates."""

import asyncio
import logging
import time
from contextlib import closing

from corelot.agent.controller import BaseController
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.nri import convert, messages as nri
from corelot.kube.agent.nri.connection import UpdateConnection, join
from corelot.kube.agent.nri.ttrpc import NriError
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.agent.pod_controller import PodController
from corelot.kube.client.events import PodRef
from corelot.kube.scheduler.node_poller import Backoff

log = logging.getLogger(__name__)

_SUBJECT = "the container runtime"
_RETRIES = Backoff(first_retry=0.1, longest_retry=1.0)
_BETWEEN_DELIVERIES_SECONDS = 0.1
_RESTART_SECONDS = 30.0


class NriPlugin:
    def __init__(
        self,
        controller: BaseController,
        enforcer: PodEnforcer,
        pod_controller: PodController,
        options: NodeAgentOptions,
    ) -> None:
        self._controller, self._enforcer, self._pod_controller = (
            controller,
            enforcer,
            pod_controller,
        )
        self._socket, self._updater = options.nri_socket, UpdateConnection(options.nri_socket)
        self._parts: list[nri.Listing] = []
        self._connected = asyncio.Event()
        self._lost = float("-inf")
        self.tried = asyncio.Event()
        """Set once the first attempt to connect has had an outcome."""

    @property
    def is_reachable(self) -> bool:
        """A runtime that merely restarts still counts."""
        return self._connected.is_set() or time.monotonic() - self._lost < _RESTART_SECONDS

    async def run(self) -> None:
        retries = _RETRIES.retries()
        while True:
            try:
                await self._serve()
            except NriError as error:
                self._controller.note(_SUBJECT, str(error))
            if self._connected.is_set():
                self._connected.clear()
                self._lost, retries = time.monotonic(), _RETRIES.retries()
            self.tried.set()
            await asyncio.sleep(next(retries))

    async def keep_updating(self) -> None:
        with closing(self._updater):
            while True:
                await self._enforcer.due.wait()
                await self._connected.wait()
                self._enforcer.due.clear()
                try:
                    if self._enforcer.pending():
                        await self._updater.deliver(self._hand_over)
                    self._controller.note("updating containers", None)
                except NriError as error:
                    self._controller.note("updating containers", str(error))
                    self._enforcer.due.set()
                    await asyncio.sleep(_RETRIES.longest_retry)
                await asyncio.sleep(_BETWEEN_DELIVERIES_SECONDS)

    async def _serve(self) -> None:
        handlers = {
            "CreateContainer": self._create,
            "UpdateContainer": self._update,
            "StopContainer": self._stop,
            "StateChange": self._change,
        }
        self._parts = []
        talk = await join(self._socket, "50", list(nri.Event), self._synchronize, handlers)
        log.info("the runtime has listed %d containers", len(self._enforcer.containers))
        self._controller.note(_SUBJECT, None)
        self._connected.set()
        self.tried.set()
        await talk

    def _synchronize(self, payload: bytes) -> nri.Updates:
        self._parts.append(part := nri.decode(nri.Listing, payload))
        if part.more:
            return nri.Updates(more=True)
        parts, self._parts = self._parts, []
        self._enforcer.containers = {each.id: each for each in convert.live_containers(parts)}
        self._pod_controller.heard_of_containers = True
        return self._settled()

    def _hand_over(self, payload: bytes) -> nri.Updates:
        """This listing is not used: the events on the other connection may be newer."""
        if nri.decode(nri.ListingEnd, payload).more:
            return nri.Updates(more=True)
        return nri.Updates(convert.updates_of(self._enforcer.take_updates()))

    async def _create(self, payload: bytes) -> nri.Creation:
        request, enforcer = nri.decode(nri.ContainerRequest, payload), self._enforcer
        pod, known = request.pod, enforcer.pods.get(request.pod.uid)
        if convert.is_assigned(pod) and (not known or known.ours) and not enforcer.observing:
            await self._pod_controller.require_allocation(PodRef(pod.namespace, pod.name, pod.uid))
        container = convert.container_of(pod, request.container)
        enforcer.containers[container.id] = container
        self._pod_controller.settle()
        updates = enforcer.take_updates()
        own = updates.pop(container.id, None)
        adjustment = nri.Adjustment(nri.LinuxAdjustment(convert.resources_of(own))) if own else None
        return nri.Creation(adjustment, convert.updates_of(updates))

    async def _update(self, payload: bytes) -> nri.Updates:
        """A resize brings back the quota and the weight, and the reply overrules them."""
        request = nri.decode(nri.ContainerRequest, payload)
        if container := self._enforcer.containers.get(request.container.id):
            container.resources = convert.container_resources_of(request.wanted).over(
                container.resources
            )
        return self._settled()

    async def _stop(self, payload: bytes) -> nri.Updates:
        self._enforcer.containers.pop(nri.decode(nri.ContainerRequest, payload).container.id, None)
        return self._settled()

    async def _change(self, payload: bytes) -> nri.Empty:
        change, containers = nri.decode(nri.StateChange, payload), self._enforcer.containers
        if change.event == nri.Event.POST_START:
            # An update that came while it was being made has been lost without a word.
            if container := containers.get(change.container.id):
                self._enforcer.check(container)
            return nri.Empty()
        if change.event == nri.Event.REMOVE:
            containers.pop(change.container.id, None)
        else:
            for key in [key for key, each in containers.items() if each.sandbox == change.pod.id]:
                del containers[key]
        self._pod_controller.settle()
        return nri.Empty()

    def _settled(self) -> nri.Updates:
        self._pod_controller.settle()
        return nri.Updates(convert.updates_of(self._enforcer.take_updates()))
