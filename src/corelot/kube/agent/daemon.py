"""Put the agent of a Kubernetes node together, and run it."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

from aiohttp import web

from corelot.agent.api.server import listen, reading_routes
from corelot.agent.api.status import StatusService
from corelot.agent.controller import BaseController
from corelot.agent.home import Home
from corelot.agent.locks import lock_home
from corelot.agent.loops.advice import AdviceLoop
from corelot.agent.loops.reconcile import Reconciler
from corelot.agent.state.after_restart import recover
from corelot.agent.store.state_store import Store, Stored
from corelot.daemon.loops import Loop, Loops
from corelot.daemon.monitoring import Monitoring
from corelot.formats.report.entries import Json
from corelot.host.platform import platform
from corelot.kube.agent import transitions
from corelot.kube.agent.host import NodeHost
from corelot.kube.agent.kubelet import conflicting_policy
from corelot.kube.agent.node_controller import NodeController
from corelot.kube.agent.options import RELEASE, NodeAgentOptions
from corelot.kube.agent.pod_controller import PodController
from corelot.kube.agent.publisher import Publisher
from corelot.kube.agent.release import release
from corelot.kube.client.api import Api, connect
from corelot.model.errors import CorelotError
from corelot.model.node import AgentSettings
from corelot.model.version import __version__

_open_host: Callable[[NodeAgentOptions], NodeHost]
if os.name == "nt":
    from corelot.kube.agent.windows.host import WindowsNode

    _open_host = WindowsNode
else:
    from corelot.kube.agent.linux.host import LinuxNode

    _open_host = LinuxNode

log = logging.getLogger(__name__)

_ROUND_SECONDS, _LAST_UPDATE_SECONDS = 1.0, 3.0


def serve(home: Home, settings: AgentSettings, options: NodeAgentOptions) -> None:
    """Run until a signal. Pins and power settings stay, for the next agent to carry on with."""

    async def run(store: Store) -> None:
        async with connect(options.kubeconfig) as api:
            await _Daemon(api, home, store, settings, options).run()

    with lock_home(home) as store:
        asyncio.run(run(store))


def release_alone(home: Home, options: NodeAgentOptions) -> Json:
    """Release a node on which no agent is running."""

    async def run(store: Store) -> Json:
        _load(home, store)
        host = _open_host(options)
        features = host.features(home, store, observe=False)
        async with connect(options.kubeconfig) as api:
            return await release(api, store, host, features, options)

    with lock_home(home) as store:
        return asyncio.run(run(store))


def _load(home: Home, store: Store) -> Stored:
    stored = store.load()
    if stored.cgroups or not all(each.pod for each in stored.instances.values()):
        raise CorelotError(
            f"{home.path} belongs to `corelot agent`; run `corelot down` first, or set CORELOT_HOME"
        )
    return stored


class _Daemon:
    """Events flow one way: into the cache, then to the state, the enforcer and the runtime."""

    def __init__(
        self, api: Api, home: Home, store: Store, settings: AgentSettings, options: NodeAgentOptions
    ) -> None:
        self._api, self._home, self._store = api, home, store
        self._settings, self._options = settings, options
        stored, boot = _load(home, store), platform.boot_id()
        if stored.header.boot != boot:  # No container is left, and each pod has its assignment.
            stored = Stored()
        self._host = host = _open_host(options)
        self._cache, machine = host.cache, host.machine
        self._enforcer = enforcer = host.enforcer
        enforcer.observing = self._why_observing()
        self._features = host.features(home, store, observe=bool(enforcer.observing))
        topology = machine.topology(*enforcer.usable())
        # The stored settings hold until the API server has been heard.
        first = stored.header.settings if stored.header.boot else settings
        state = recover(stored, first, topology, node=options.node, boot=boot, os=platform.KIND)
        self._controller = controller = BaseController(state, store, enforcer, machine)
        controller.commit(state)
        self._pods = PodController(api, self._cache, controller, enforcer, options)
        self._node = NodeController(api, controller, enforcer.warning_by_subject, settings, options)
        self._runtime = host.runtime(self._pods, controller.problems)
        self._publisher = Publisher(api, controller, enforcer, self._node, self._runtime, options)
        self._reconciler, self._advice_loop = (
            Reconciler(controller, home),
            AdviceLoop(controller, from_outside=bool(options.advisor)),
        )
        self._advice_loop.check_settings(state)
        self._loops, self._until_release = Loops(), Loops()
        self._releasing = asyncio.Lock()

    async def run(self) -> None:
        service = StatusService(
            self._controller, self._reconciler, self._advice_loop, self._features
        )
        monitoring = Monitoring(service.problems, service.metrics, "agent.metrics")
        signalled = asyncio.Event()
        platform.on_ending_signal(signalled.set)

        async def end_at_signal() -> None:
            await signalled.wait()
            await self._say_stopped()
            self._loops.finish()

        async with monitoring.serving(self._settings.metrics), AsyncExitStack() as stack:
            own = [web.post(RELEASE, self._release), web.post("/v1/{rest:.*}", _refuse)]
            await listen(self._home, [*reading_routes(service), *monitoring.routes, *own], stack)
            advisor = await self._connect_advisor(stack)
            log.info("corelot %s is up on %s", __version__, self._options.node)
            for warning in self._enforcer.warnings:
                log.warning("%s", warning)
            work = partial(self._until_release.run, partial(self._work, advisor))
            try:
                await self._loops.run(work, self._reconciler.run, end_at_signal)
            except* _PolicyChangedError:
                raise CorelotError(
                    "the kubelet's policy has changed; start the agent again"
                ) from None

    async def _work(self, advisor: list[Loop]) -> None:
        pods, node = self._pods, self._node
        async with asyncio.TaskGroup() as group:

            def start(*loops: Loop) -> None:
                for loop in loops:
                    group.create_task(loop())

            needed = pods.informer, pods.namespace_informer, node.node_informer
            start(*(each.run for each in (*needed, *node.power_informers)))
            start(self._keep_checking, pods.events.run)
            for informer in needed:
                await informer.synced.wait()
            node.sync()
            pods.start()
            start(node.run, node.await_power, pods.run, pods.keep_evicting)
            start(self._runtime.run, pods.status_writer.run, self._advice_loop.run, *advisor)
            for feature in self._features:
                feature.start(self._controller)
                start(feature.run)
            found = (
                self._settings.attributes.tsc
                or (await asyncio.to_thread(platform.discover_tsc)).tsc
            )
            await self._publisher.run(found)

    async def _connect_advisor(self, stack: AsyncExitStack) -> list[Loop]:
        if not (socket := self._options.advisor):
            return []
        from corelot.agent.katalyst.plugin import KatalystPlugin
        from corelot.kube.agent.advisor_pods import pod_identities

        identify = partial(pod_identities, pods=self._cache.pods)
        plugin = KatalystPlugin(self._controller, self._advice_loop, socket, identify=identify)
        return [(await stack.enter_async_context(plugin)).run]

    async def _keep_checking(self) -> None:
        pods, node = self._pods.informer, self._node.node_informer
        while True:
            absent = node.synced.is_set() and self._node.node is None
            problem = pods.problem or node.problem or self._pods.namespace_informer.problem
            if absent:
                problem = f"it has no Node {self._options.node}; name this one with --node-name"
            elif not problem and not pods.synced.is_set():
                problem = "it has not listed the pods yet"
            self._controller.problems.set("the API server", problem)
            problem = next(filter(None, (each.problem for each in self._node.power_informers)), "")
            warning = problem and f"cannot follow power objects: {problem}"
            self._enforcer.warning_by_subject.set("power", warning)
            await asyncio.sleep(_ROUND_SECONDS)
            if self._why_observing() != self._enforcer.observing:
                raise _PolicyChangedError

    def _why_observing(self) -> str:
        if self._options.observe:
            return "it was started with --observe"
        try:
            return conflicting_policy(self._options.kubelet_dir)
        except CorelotError as error:
            return str(error)

    async def _say_stopped(self) -> None:
        if self._until_release.finished.is_set():
            return
        await self._until_release.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_UPDATE_SECONDS):
                await self._publisher.say_stopped()

    async def _release(self, _: web.Request) -> web.Response:
        """The agent stays, and does nothing more: a DaemonSet would only start another."""
        async with self._releasing:
            await self._until_release.stop()
            self._enforcer.observing = "the node has been released"
            self._controller.commit(
                transitions.sync_pods(self._controller.state, {}, {}, self._cache.namespaces)
            )
            report = await release(
                self._api, self._store, self._host, self._features, self._options
            )
            self._cache.replace_containers(())
            return web.json_response(report)


class _PolicyChangedError(Exception):
    pass


async def _refuse(_: web.Request) -> web.Response:
    raise CorelotError(
        "this is `corelot kube agent`, which takes work and power settings from Kubernetes only"
    )
