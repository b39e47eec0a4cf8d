"""The agent as the runtime's plugin: it answers the events of containers, and sends updates."""

import asyncio
import logging
import time
from contextlib import closing

from corelot.daemon.problems import Problems
from corelot.formats.kubernetes.pods.pod import PodRef
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.nri import convert, messages as nri
from corelot.kube.agent.nri.connection import UpdateConnection, join
from corelot.kube.agent.nri.ttrpc import NriError
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.agent.pod_controller import PodController
from corelot.model.backoff import Backoff

log = logging.getLogger(__name__)

_SUBJECT = "the container runtime"
_RETRIES = Backoff(0.1, 1.0)
_BETWEEN_DELIVERIES_SECONDS = 0.1
_RESTART_SECONDS = 30.0


class NriPlugin:
    """Puts the runtime's events into the cache, and answers with the enforcer's updates."""

    def __init__(
        self,
        cache: NodeCache,
        pod_controller: PodController,
        enforcer: PodEnforcer,
        problems: Problems,
        options: NodeAgentOptions,
    ) -> None:
        self._cache, self._pod_controller = cache, pod_controller
        self._enforcer, self._problems = enforcer, problems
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
        retries = _RETRIES.delays()
        while True:
            try:
                await self._serve()
            except NriError as error:
                self._problems.set(_SUBJECT, str(error))
            if self._connected.is_set():
                self._connected.clear()
                self._lost, retries = time.monotonic(), _RETRIES.delays()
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
                    self._problems.set("updating containers", None)
                except NriError as error:
                    self._problems.set("updating containers", str(error))
                    self._enforcer.due.set()
                    await asyncio.sleep(_RETRIES.longest)
                await asyncio.sleep(_BETWEEN_DELIVERIES_SECONDS)

    async def _serve(self) -> None:
        handlers = {
            "CreateContainer": self._create,
            "UpdateContainer": self._update,
            "StopContainer": self._stop,
            "StateChange": self._change,
        }
        self._parts = []
        connection = await join(self._socket, "50", list(nri.Event), self._synchronize, handlers)
        log.info("the runtime has listed %d containers", len(self._cache.containers))
        self._problems.set(_SUBJECT, None)
        self._connected.set()
        self.tried.set()
        await connection

    def _synchronize(self, payload: bytes) -> nri.Updates:
        self._parts.append(part := nri.decode(nri.Listing, payload))
        if part.more:
            return nri.Updates(more=True)
        parts, self._parts = self._parts, []
        self._cache.replace_containers(convert.live_containers(parts))
        return self._synced_updates()

    def _hand_over(self, payload: bytes) -> nri.Updates:
        """This listing is not used: the events on the other connection may be newer."""
        if nri.decode(nri.ListingEnd, payload).more:
            return nri.Updates(more=True)
        return nri.Updates(convert.updates_of(self._enforcer.take_updates()))

    async def _create(self, payload: bytes) -> nri.Creation:
        request, enforcer = nri.decode(nri.ContainerRequest, payload), self._enforcer
        pod, known = request.pod, self._cache.pods.get(request.pod.uid)
        if convert.is_assigned(pod) and (not known or known.ours) and not enforcer.observing:
            await self._pod_controller.require_allocation(PodRef(pod.namespace, pod.name, pod.uid))
        container = convert.container_of(pod, request.container)
        self._cache.add_container(container)
        self._pod_controller.sync()
        updates = enforcer.take_updates()
        own = updates.pop(container.id, None)
        adjustment = nri.Adjustment(nri.LinuxAdjustment(convert.resources_of(own))) if own else None
        return nri.Creation(adjustment, convert.updates_of(updates))

    async def _update(self, payload: bytes) -> nri.Updates:
        """A resize brings back the quota and the weight, and the reply overrules them."""
        request = nri.decode(nri.ContainerRequest, payload)
        resources = convert.container_resources_of(request.wanted)
        self._cache.update_container(request.container.id, resources)
        return self._synced_updates()

    async def _stop(self, payload: bytes) -> nri.Updates:
        self._cache.remove_container(nri.decode(nri.ContainerRequest, payload).container.id)
        return self._synced_updates()

    async def _change(self, payload: bytes) -> nri.Empty:
        change = nri.decode(nri.StateChange, payload)
        if change.event == nri.Event.POST_START:
            # An update that came while it was being made has been lost without a word.
            if container := self._cache.containers.get(change.container.id):
                self._enforcer.check(container)
            return nri.Empty()
        if change.event == nri.Event.REMOVE:
            self._cache.remove_container(change.container.id)
        else:
            self._cache.remove_sandbox(change.pod.id)
        self._pod_controller.sync()
        return nri.Empty()

    def _synced_updates(self) -> nri.Updates:
        self._pod_controller.sync()
        return nri.Updates(convert.updates_of(self._enforcer.take_updates()))
