"""The agent as the runtime's plugin: it answers the events of containers."""

import asyncio
import logging
from contextlib import suppress

from corelot.daemon.problems import Problems
from corelot.formats.kubernetes.pods.pod import PodRef
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.linux.enforcer import CgroupPodEnforcer
from corelot.kube.agent.linux.nri import convert, messages as nri
from corelot.kube.agent.linux.nri.connection import TOLERATED_WAIT_SECONDS, join, slow_to_stop
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.agent.pod_controller import PodController
from corelot.kube.agent.runtime import RETRIES, RuntimeConnection

log = logging.getLogger(__name__)

_TOLERANCE_PER_WAIT, _MOST_TOLERATED_SECONDS = 0.25, 30.0


class NriPlugin(RuntimeConnection):
    """Puts the runtime's events into the cache, and answers with the enforcer's updates."""

    def __init__(
        self,
        cache: NodeCache,
        pod_controller: PodController,
        enforcer: CgroupPodEnforcer,
        problems: Problems,
        options: NodeAgentOptions,
    ) -> None:
        super().__init__(problems)
        self._cache, self._pod_controller, self._enforcer = cache, pod_controller, enforcer
        self._socket = options.nri_socket
        self._parts: list[nri.Listing] = []

    async def _until_no_pod_stops_slowly(self) -> None:
        """A node on which another pod is always stopping must get its plugin too."""
        pods, tolerated = self._cache.pods, TOLERATED_WAIT_SECONDS
        first = {pod.uid for pod in slow_to_stop(pods.values(), tolerated)}
        while slow := slow_to_stop(pods.values(), tolerated):
            cause = "to connect now would hold up all other containers"
            self._has_failed(f"waiting until {slow[0].key.title} has stopped, since {cause}")
            await asyncio.sleep(RETRIES.longest)
            if first.isdisjoint(pod.uid for pod in slow):
                more = _TOLERANCE_PER_WAIT * RETRIES.longest
                tolerated = min(tolerated + more, _MOST_TOLERATED_SECONDS)

    async def _serve(self) -> None:
        handlers = {
            "CreateContainer": self._create,
            "UpdateContainer": self._update,
            "StopContainer": self._stop,
            "StateChange": self._change,
        }
        await self._until_no_pod_stops_slowly()
        self._parts = []
        connection = await join(self._socket, "50", list(nri.Event), self._synchronize, handlers)
        log.info("the runtime has listed %d containers", len(self._cache.containers))
        self._has_connected()
        await connection

    def _synchronize(self, payload: bytes) -> nri.Updates:
        self._parts.append(part := nri.decode(nri.Listing, payload))
        if part.more:
            return nri.Updates(more=True)
        parts, self._parts = self._parts, []
        self._cache.replace_containers(convert.live_containers(parts))
        unpinned = {
            uid
            for uid, own in self._cache.by_pod().items()
            if not all(e.resources.cpus for e in own)
        }
        updates = self._synced_updates()
        self._pod_controller.tell_pinned_late(unpinned)
        return updates

    async def _create(self, payload: bytes) -> nri.Creation:
        request, enforcer = nri.decode(nri.ContainerRequest, payload), self._enforcer
        pod, container = request.pod, convert.container_of(request.pod, request.container)
        is_known = pod.uid in self._cache.pods
        if not enforcer.observing and (
            is_known or (convert.may_be_pinned(pod, container) and not convert.is_static(pod))
        ):
            ref = PodRef(pod.namespace, pod.name, pod.uid)
            await self._pod_controller.prepare(ref, asks_for_pinning=convert.asks_for_pinning(pod))
        given = container.resources
        self._cache.add_container(container)
        self._pod_controller.sync()
        updates = enforcer.take_updates()
        # The runtime fails a container if two plugins set the same field.
        own = updates.pop(container.id).unlike(given) if container.id in updates else None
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
                with suppress(OSError):  # The next check reports it.
                    self._enforcer.repair(container)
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
