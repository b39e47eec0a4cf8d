"""Keep the agent's state in step with the node's pods, and tell the pods what concerns them."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

from corelot.agent.controller import BaseController
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import EVICTIONS, Instance, Phase
from corelot.agent.store.database import StoreError
from corelot.formats.kubernetes.pods.pod import PodRef, read_served_pod
from corelot.kube.agent import transitions
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import Held, held_by
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.client.api import CONFLICT, NOT_FOUND, Api, ApiError, Object
from corelot.kube.client.events import Event, Events
from corelot.kube.client.informer import Informer
from corelot.model.errors import CorelotError

log = logging.getLogger(__name__)

_POD_TIMEOUT_SECONDS = 1.0  # The runtime gives a plugin two.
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

    def sync(self) -> None:
        if not self._started:
            return
        state = self._controller.state
        with suppress(StoreError):  # The controller reports it.
            new = transitions.sync_pods(state, self._cache.pods, self._running())
            if new is not state:
                self._controller.commit(new)
                return
        self._enforcer.follow(state)

    async def require_allocation(self, pod: PodRef) -> None:
        """Raise if a container of a pod with a NUMA assignment must not start yet."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_POD_TIMEOUT_SECONDS), self._news:
                await self._news.wait_for(lambda: pod.uid in self._cache.pods)
        self.sync()
        state = self._controller.state
        name = next((n for n, each in state.instances.items() if each.pod == pod.uid), "")
        if name in state.allocations:
            return
        if name:
            cause = state.instances[name].message
        elif pod.uid in self._cache.pods:
            cause = "the agent cannot record the pod"
        else:
            cause = "the agent has not heard of the pod from the API server"
        self._emit_warning(pod, "FailedPinning", "Pin", cause)
        raise CorelotError(cause)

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
        options = {"preconditions": {"uid": instance.pod}}
        metadata = {"name": pod.ref.name, "namespace": pod.ref.namespace}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}
        try:
            if self._enforcer.observing:
                raise ApiError("the agent only observes")
            await self._api.call(
                "POST", f"{pod.ref.path}/eviction", {**eviction, "deleteOptions": options}
            )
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

    def _running(self) -> Mapping[str, Held]:
        if self._cache.has_listed_containers:
            return {uid: held_by(each) for uid, each in self._cache.by_pod().items()}
        instances = self._controller.state.instances.values()
        return {each.pod: {} for each in instances if each.phase is Phase.RUNNING}

    def _take(self, uid: str, value: Object | None) -> None:
        self._cache.set_pod(uid, read_served_pod(value) if value else None)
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
