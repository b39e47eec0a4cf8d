"""Keep the agent's state in step with the node's pods, and tell the pods what concerns them."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NoReturn

from corelot.agent.controller import BaseController
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import EVICTIONS, Instance, Phase
from corelot.agent.store.database import StoreError
from corelot.formats.kubernetes.index import Kind, path_of
from corelot.formats.kubernetes.pods.pinning import needs_pinning, wants_pinning
from corelot.formats.kubernetes.pods.pod import Pod, PodRef, read_served_pod
from corelot.kube.agent import transitions
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import Held, held_by
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.agent.pod_status import PodStatusWriter
from corelot.kube.client.api import CONFLICT, NOT_FOUND, Api, ApiError, Object
from corelot.kube.client.events import Event, Events
from corelot.kube.client.informer import LONG_WATCH, Informer
from corelot.kube.client.pods import evict
from corelot.kube.manifests.parts import MANAGED
from corelot.model.cpuset import EMPTY, NumaSet
from corelot.model.errors import CorelotError
from corelot.model.power import RESOURCE_PREFIX

log = logging.getLogger(__name__)

_WATCH_SECONDS, _FETCH_SECONDS = 0.2, 0.8  # The runtime gives a plugin two in all.
_RETRY_SECONDS = 5.0


class PodController:
    """From the cache to the state, and from there to the enforcer, evictions and Events."""

    def __init__(
        self,
        api: Api,
        cache: NodeCache,
        controller: BaseController,
        enforcer: PodEnforcer,
        options: NodeAgentOptions,
    ) -> None:
        self._api, self._cache = api, cache
        self._controller, self._enforcer = controller, enforcer
        self.informer = Informer(api, "/api/v1/pods", self._take, fieldSelector=options.own_pods)
        self.namespace_informer = Informer(
            api, path_of(Kind.NAMESPACE), self._take_namespace, watch_seconds=LONG_WATCH
        )
        self._options, self._namespace_names = options, dict[str, str]()
        self.status_writer = PodStatusWriter(api, cache, controller, enforcer)
        self.events = Events(api, "corelot/agent", options.node)
        self._started = False
        self._news = asyncio.Condition()
        self._stale, self._evict = asyncio.Event(), asyncio.Event()
        controller.listeners.append(self._on_commit)

    def start(self) -> None:
        """Call this once the pods and the node's settings are known."""
        self._started = True
        self.sync()

    async def run(self) -> None:
        """Also try again now and then, since a setting or hotplug can make room."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS):
                    await self._stale.wait()
            self._stale.clear()
            self.sync()
            async with self._news:
                self._news.notify_all()

    def sync(self, devices: Mapping[str, NumaSet] = {}) -> None:
        if not self._started:
            return
        state = self._controller.state
        self.status_writer.due.set()
        with suppress(StoreError):  # The controller reports it.
            new = transitions.sync_pods(
                state, self._cache.pods, self._running(), self._cache.namespaces, devices
            )
            if new is not state:
                self._controller.commit(new)
                return
        self._enforcer.follow(state)

    async def prepare(self, ref: PodRef, *, asks_for_pinning: bool) -> None:
        """Place a pod of which a container is being created. Raise if that must not start yet."""
        if not (pod := await self._find(ref)):
            if asks_for_pinning:
                self._refuse(ref, "the agent cannot get the pod from the API server")
            return
        devices = await self._device_nodes(pod)
        self.sync({ref.uid: devices})
        state = self._controller.state
        instance = next((each for each in state.instances.values() if each.pod == ref.uid), None)
        if instance is None:
            if needs_pinning(pod.template):
                self._refuse(ref, "the agent cannot record the pod")
        elif transitions.is_held_back(instance, pod):
            self._refuse(ref, instance.message)
        elif devices and instance.name in state.allocations:
            nodes = transitions.numa_nodes_of(state.allocations[instance.name])
            if not nodes <= devices:
                note = (
                    f"its devices are on NUMA node {devices}, which has no room; it runs on {nodes}"
                )
                self._emit_warning(ref, "FailedAlignment", "Pin", note)

    def tell_pinned_late(self, uids: Collection[str]) -> None:
        """These pods have containers that started while the agent was away."""
        for each in self._controller.state.instances.values():
            pod = self._cache.pods.get(each.pod)
            if (
                pod
                and each.pod in uids
                and wants_pinning(each.workload.request)
                and not each.message
            ):
                note = "a container started on all CPUs while the agent was away, and is pinned now"
                self._emit_warning(pod.ref, "PinnedLate", "Pin", note)

    def tell_outcome(self) -> None:
        """The enforcer has learnt which pins took."""
        controller, before = self._controller, dict(self._controller.problems)
        controller.converge(controller.wanted)
        self.status_writer.due.set()
        for name, cause in controller.problems.items() - before.items():
            instance = controller.state.instances.get(name)
            if instance and (pod := self._cache.pods.get(instance.pod)):
                self._emit_warning(pod.ref, "FailedPinning", "Pin", cause)

    async def keep_evicting(self) -> None:
        asked: set[str] = set()
        while True:
            instances = self._controller.state.instances.values()
            due = {each.pod: each for each in instances if each.ending in EVICTIONS}
            asked &= due.keys()
            for uid in due.keys() - asked:
                if await self._request_eviction(due[uid]):
                    asked.add(uid)
            await self._evict.wait()
            self._evict.clear()

    async def _request_eviction(self, instance: Instance) -> bool:
        pod = self._cache.pods.get(instance.pod)
        if pod is None or pod.terminating:
            return True
        try:
            if self._enforcer.observing:
                raise ApiError("the agent only observes")
            await evict(self._api, pod.ref, MANAGED)
        except ApiError as error:
            if error.status not in (NOT_FOUND, CONFLICT):
                self._emit_warning(pod.ref, "FailedEviction", "Evict", str(error))
            with suppress(StoreError):
                self._controller.commit(
                    transitions.cancel_eviction(self._controller.state, instance.pod)
                )
            return False
        self._emit_warning(pod.ref, "Evicted", "Evict", instance.evicted_for)
        return True

    async def _find(self, ref: PodRef) -> Pod | None:
        """The kubelet may have heard of a pod first, or our watch may be broken."""
        pods = self._cache.pods
        with suppress(TimeoutError):
            async with asyncio.timeout(_WATCH_SECONDS), self._news:
                await self._news.wait_for(lambda: ref.uid in pods)
        if ref.uid not in pods:
            with suppress(TimeoutError, ApiError):
                async with asyncio.timeout(_FETCH_SECONDS):
                    found = await self._api.get(ref.path)
                if found["spec"].get("nodeName") == self._options.node:
                    self.informer.add(found)
        return pods.get(ref.uid)

    async def _device_nodes(self, pod: Pod) -> NumaSet:
        request, is_first = pod.template.workload.request, pod.uid not in self._cache.by_pod()
        has_devices = any(not name.startswith(RESOURCE_PREFIX) for name, _ in request.resources)
        if not (is_first and has_devices and wants_pinning(request)):
            return EMPTY
        from corelot.kube.agent.pod_resources import device_nodes  # Few nodes need gRPC.

        try:
            return await device_nodes(self._options.pod_resources_socket, pod.ref)
        except CorelotError as error:
            note = f"the NUMA nodes of its devices are not known: {error}"
            self._emit_warning(pod.ref, "FailedAlignment", "Pin", note)
            return EMPTY

    def _refuse(self, pod: PodRef, cause: str) -> NoReturn:
        self._emit_warning(pod, "FailedPinning", "Pin", cause)
        raise CorelotError(cause)

    def _running(self) -> Mapping[str, Held]:
        if self._cache.has_listed_containers:
            return {uid: held_by(each) for uid, each in self._cache.by_pod().items()}
        instances = self._controller.state.instances.values()
        return {each.pod: {} for each in instances if each.phase is Phase.RUNNING}

    def _take(self, uid: str, value: Object | None) -> None:
        self._cache.set_pod(uid, read_served_pod(value) if value else None)
        self._stale.set()

    def _take_namespace(self, uid: str, value: Object | None) -> None:
        labels = self._cache.namespaces.labels
        if value:
            name = self._namespace_names[uid] = value["metadata"]["name"]
            labels[name] = value["metadata"].get("labels", {})
        elif (name := self._namespace_names.pop(uid)) not in self._namespace_names.values():
            del labels[name]
        self._stale.set()

    def _on_commit(self, old: State, new: State) -> None:
        self._enforcer.follow(new)
        for name, each in new.instances.items() if new.instances is not old.instances else ():
            if each.ending in EVICTIONS:
                self._evict.set()
            before, pod = old.instances.get(name), self._cache.pods.get(each.pod)
            if pod and each.message and not (before and before.message):
                log.warning("%s: %s", name, each.message)
                self._emit_warning(pod.ref, "FailedPinning", "Pin", each.message)

    def _emit_warning(self, pod: PodRef, reason: str, action: str, note: str) -> None:
        if not self._enforcer.observing:
            self.events.emit(Event(pod, reason, action, note, warning=True))
