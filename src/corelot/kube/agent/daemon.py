"""Put the agent of a Kubernetes node together, and run it."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from corelot.agent.api.monitoring import Monitoring
from corelot.agent.api.server import listen, reading_routes
from corelot.agent.api.status import Reporter
from corelot.agent.controller import BaseCore
from corelot.agent.home import Home
from corelot.agent.locks import occupy
from corelot.agent.loops.advice import Advising
from corelot.agent.loops.power import Powering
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
from corelot.kube.agent.kubelet import rival_policy
from corelot.kube.agent.node_controller import Surroundings
from corelot.kube.agent.nri.plugin import Plugin
from corelot.kube.agent.options import RELEASE, Options
from corelot.kube.agent.pod_controller import Tenants
from corelot.kube.agent.publisher import Publishing
from corelot.kube.agent.release import release
from corelot.kube.client.api import Api, connect
from corelot.model.errors import CorelotError
from corelot.model.node import AgentSettings
from corelot.model.version import __version__

log = logging.getLogger(__name__)

_ROUND_SECONDS, _LAST_UPDATE_SECONDS = 1.0, 5.0


def serve(home: Home, settings: AgentSettings, options: Options) -> None:
    """Run until a signal. Pins and power settings stay, for the next agent to carry on with."""

    async def run(store: Store) -> None:
        async with connect(options.kubeconfig) as api:
            await _Daemon(api, home, store, settings, options).run()

    with occupy(home) as store:
        asyncio.run(run(store))


def release_alone(home: Home, options: Options) -> Json:
    """Release a node on which no agent is running."""

    async def run(store: Store) -> Json:
        _load(home, store)
        async with connect(options.kubeconfig) as api:
            return await release(api, store, options)

    with occupy(home) as store:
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
        self, api: Api, home: Home, store: Store, settings: AgentSettings, options: Options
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
        self._enforcer, self._core = enforcer, BaseCore(state, store, enforcer, machine)
        (core := self._core).commit(state)
        self._tenants = Tenants(api, core, enforcer, options)
        self._surroundings = Surroundings(api, core, enforcer, settings)
        self._plugin = Plugin(core, enforcer, self._tenants, options)
        self._reconciler = Reconciler(core, home)
        powering = Powering(core, store, stored.power, options.power_files())
        self._reporter = Reporter(core, self._reconciler, Advising(core), powering)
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
            for shortcoming in self._enforcer.shortcomings:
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
        tenants, surroundings, reporter = self._tenants, self._surroundings, self._reporter
        async with asyncio.TaskGroup() as group:

            def start(*loops: Coroutine[None, None, None]) -> None:
                for loop in loops:
                    group.create_task(loop)

            watches = tenants.watch, surroundings.node_watch, *surroundings.power_watches
            start(*(each.run() for each in watches), self._keep_checking(), tenants.events.run())
            await tenants.watch.synced.wait()
            await surroundings.node_watch.synced.wait()
            surroundings.settle()
            tenants.start()
            start(surroundings.run(), surroundings.await_power(), tenants.run())
            start(self._plugin.run(), self._plugin.keep_updating(), tenants.keep_evicting())
            start(reporter.advising.run(), reporter.powering.meter())
            if not self._enforcer.observing:
                reporter.powering.start()
                start(reporter.powering.run())
            found = self._settings.traits.tsc or (await asyncio.to_thread(tsc.discover)).tsc
            parts = self._core, self._enforcer, surroundings, self._plugin
            await Publishing(self._api, *parts, self._options).run(found)

    async def _keep_checking(self) -> None:
        pods, node = self._tenants.watch, self._surroundings.node_watch
        while True:
            absent = node.synced.is_set() and self._surroundings.node is None
            problem = pods.problem or node.problem
            if absent:
                problem = f"it has no Node {self._options.node}; name this one with --node-name"
            elif not problem and not pods.synced.is_set():
                problem = "it has not listed the pods yet"
            self._core.note("the API server", problem or None)
            problem = next(filter(None, (w.problem for w in self._surroundings.power_watches)), "")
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
            return rival_policy(self._options.kubelet_dir)
        except CorelotError as error:
            return str(error)

    async def _end_pauses(self) -> None:
        """With no agent to end it, a short pause would last for ever."""
        if self._enforcer.observing or not self._core.state.curbs.pause:
            return
        with suppress(CorelotError, TimeoutError):
            self._core.commit(reclaim.uncurbed(self._core.state))
            async with asyncio.timeout(_LAST_UPDATE_SECONDS):
                await self._enforcer.applied()

    async def _release(self, _: web.Request) -> web.Response:
        """The agent stays, and does nothing more: a DaemonSet would only start another."""
        async with self._releasing:
            duties, self._duties = self._duties, []
            for task in duties:
                task.cancel()
            await asyncio.gather(*duties, return_exceptions=True)
            self._reporter.powering.stop()
            self._enforcer.observing = "the node has been released"
            self._enforcer.containers.clear()
            self._core.commit(transitions.housed(self._core.state, {}, {}))
            return web.json_response(await release(self._api, self._store, self._options))


class _PolicyChangedError(Exception):
    pass


async def _refuse(_: web.Request) -> web.Response:
    raise CorelotError(
        "this is `corelot kube agent`, which takes work and power settings from Kubernetes only"
    )
