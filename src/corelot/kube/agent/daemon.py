"""Put the agent of a Kubernetes node together, and run it."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from corelot.agent.api.monitoring import Monitoring
from corelot.agent.api.server import listen, reading_routes
from corelot.agent.api.status import StatusService
from corelot.agent.controller import BaseController
from corelot.agent.home import Home
from corelot.agent.locks import lock_home
from corelot.agent.loops.advice import AdviceLoop
from corelot.agent.loops.power import PowerReconciler
from corelot.agent.loops.reconcile import Reconciler
from corelot.agent.state import reclaim
from corelot.agent.state.recovery import recover
from corelot.agent.store.state_store import Store, Stored
from corelot.formats.report.entries import Json
from corelot.host.linux import procfs, tsc
from corelot.host.linux.machine import LiveMachine
from corelot.kube.agent import transitions
from corelot.kube.agent.cgroups import PodCgroups
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.kubelet import conflicting_policy
from corelot.kube.agent.node_controller import NodeController
from corelot.kube.agent.nri.plugin import NriPlugin
from corelot.kube.agent.options import RELEASE, NodeAgentOptions
from corelot.kube.agent.pod_controller import PodController
from corelot.kube.agent.publisher import Publisher
from corelot.kube.agent.release import release
from corelot.kube.client.api import Api, connect
from corelot.model.errors import CorelotError
from corelot.model.node import AgentSettings
from corelot.model.version import __version__

log = logging.getLogger(__name__)

_ROUND_SECONDS, _LAST_UPDATE_SECONDS = 1.0, 5.0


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
        async with connect(options.kubeconfig) as api:
            return await release(api, store, options)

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
    def __init__(
        self, api: Api, home: Home, store: Store, settings: AgentSettings, options: NodeAgentOptions
    ) -> None:
        self._api, self._home, self._store = api, home, store
        self._settings, self._options = settings, options
        stored, boot = _load(home, store), procfs.boot_id()
        if stored.header.boot != boot:  # No container is left, and each pod still has its promise.
            stored = Stored(power=stored.power)
        enforcer, machine = PodEnforcer(PodCgroups(options.root)), LiveMachine(options.root)
        enforcer.observing = self._why_observing()
        topology = machine.topology(*enforcer.usable())
        # The stored settings hold until the API server has been heard.
        first = stored.header.settings if stored.header.boot else settings
        state = recover(stored, first, topology, node=options.node, boot=boot)
        self._enforcer, self._controller = enforcer, BaseController(state, store, enforcer, machine)
        (controller := self._controller).commit(state)
        self._pod_controller = PodController(api, controller, enforcer, options)
        self._node_controller = NodeController(api, controller, enforcer, settings)
        self._plugin = NriPlugin(controller, enforcer, self._pod_controller, options)
        self._reconciler = Reconciler(controller, home)
        power_reconciler = PowerReconciler(controller, store, stored.power, options.power_files())
        self._reporter = StatusService(
            controller, self._reconciler, AdviceLoop(controller), power_reconciler
        )
        self._duties: list[asyncio.Task[None]] = []
        self._releasing = asyncio.Lock()

    async def run(self) -> None:
        """A loop that fails ends the agent, rather than leave it half alive."""
        finished = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, finished.set)
        async with AsyncExitStack() as stack:
            monitoring = Monitoring(self._reporter)
            await monitoring.listen(self._settings.metrics)
            stack.push_async_callback(monitoring.listen, None)
            own = [web.post(RELEASE, self._release), web.post("/v1/{rest:.*}", _refuse)]
            routes = [*reading_routes(self._reporter), *monitoring.routes, *own]
            await listen(self._home, routes, stack)
            log.info("corelot %s is up on %s", __version__, self._options.node)
            for shortcoming in self._enforcer.warnings:
                log.warning("%s", shortcoming)
            try:
                async with asyncio.TaskGroup() as group:
                    self._duties = [group.create_task(self._work())]
                    rounds = group.create_task(self._reconciler.run())
                    await finished.wait()
                    await self._end_pauses()
                    for task in (*self._duties, rounds):
                        task.cancel()
            except* _PolicyChangedError:
                raise CorelotError(
                    "the kubelet's policy has changed; start the agent again"
                ) from None

    async def _work(self) -> None:
        pod_controller, node_controller, reporter = (
            self._pod_controller,
            self._node_controller,
            self._reporter,
        )
        async with asyncio.TaskGroup() as group:

            def start(*loops: Coroutine[None, None, None]) -> None:
                for loop in loops:
                    group.create_task(loop)

            watches = (
                pod_controller.watch,
                node_controller.node_watch,
                *node_controller.power_watches,
            )
            start(
                *(each.run() for each in watches),
                self._keep_checking(),
                pod_controller.events.run(),
            )
            await pod_controller.watch.synced.wait()
            await node_controller.node_watch.synced.wait()
            node_controller.settle()
            pod_controller.start()
            start(node_controller.run(), node_controller.await_power(), pod_controller.run())
            start(self._plugin.run(), self._plugin.keep_updating(), pod_controller.keep_evicting())
            start(reporter.advice_loop.run(), reporter.power_reconciler.meter())
            if not self._enforcer.observing:
                reporter.power_reconciler.start()
                start(reporter.power_reconciler.run())
            found = self._settings.attributes.tsc or (await asyncio.to_thread(tsc.discover)).tsc
            parts = self._controller, self._enforcer, node_controller, self._plugin
            await Publisher(self._api, *parts, self._options).run(found)

    async def _keep_checking(self) -> None:
        pods, node = self._pod_controller.watch, self._node_controller.node_watch
        while True:
            absent = node.synced.is_set() and self._node_controller.node is None
            problem = pods.problem or node.problem
            if absent:
                problem = f"it has no Node {self._options.node}; name this one with --node-name"
            elif not problem and not pods.synced.is_set():
                problem = "it has not listed the pods yet"
            self._controller.note("the API server", problem or None)
            problem = next(
                filter(None, (w.problem for w in self._node_controller.power_watches)), ""
            )
            self._enforcer.warn(
                "power", f"cannot follow power objects: {problem}" if problem else None
            )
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

    async def _end_pauses(self) -> None:
        """With no agent to end it, a short pause would last for ever."""
        if self._enforcer.observing or not self._controller.state.suppression.pause:
            return
        with suppress(CorelotError, TimeoutError):
            self._controller.commit(reclaim.unsuppressed(self._controller.state))
            async with asyncio.timeout(_LAST_UPDATE_SECONDS):
                await self._enforcer.applied()

    async def _release(self, _: web.Request) -> web.Response:
        """The agent stays, and does nothing more: a DaemonSet would only start another."""
        async with self._releasing:
            duties, self._duties = self._duties, []
            for task in duties:
                task.cancel()
            await asyncio.gather(*duties, return_exceptions=True)
            self._reporter.power_reconciler.stop()
            self._enforcer.observing = "the node has been released"
            self._enforcer.containers.clear()
            self._controller.commit(transitions.sync_pods(self._controller.state, {}, {}))
            return web.json_response(await release(self._api, self._store, self._options))


class _PolicyChangedError(Exception):
    pass


async def _refuse(_: web.Request) -> web.Response:
    raise CorelotError(
        "this is `corelot kube agent`, which takes work and power settings from Kubernetes only"
    )
