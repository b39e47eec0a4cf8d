"""Put an agent together, run it, and take it apart."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from corelot.agent import event_log
from corelot.agent.api.commands import FILES, CommandService, check_supported
from corelot.agent.api.server import ApiServer, listen
from corelot.agent.controller import Controller
from corelot.agent.features.base import restore_all
from corelot.agent.features.host import Host
from corelot.agent.home import Home, PidFile
from corelot.agent.home_repair import HomeRepair
from corelot.agent.locks import AlreadyRunningError, Locks
from corelot.agent.loops.advice import AdviceLoop
from corelot.agent.loops.deadlines import watch_deadlines
from corelot.agent.loops.reconcile import Reconciler
from corelot.agent.loops.units import check_units
from corelot.agent.process.environment import Environment, with_applier
from corelot.agent.process.preflight import check_commands, with_adoptees
from corelot.agent.process.supervisor import Supervisor
from corelot.agent.state import events, power as power_transitions, reclaim, rollouts, transitions
from corelot.agent.state.after_restart import recover
from corelot.agent.store.state_store import Store, Stored
from corelot.daemon.loops import Loop, Loops
from corelot.daemon.monitoring import Monitoring
from corelot.formats.config.apply_request import ApplyRequest, read_apply_request
from corelot.formats.report.entries import Json
from corelot.host.enforcer import Enforcer
from corelot.host.environment import path_and_locale
from corelot.host.platform import platform, tsc_needed_by
from corelot.model.errors import CorelotError, InputError, explain, requires_extra
from corelot.model.node import AgentSettings
from corelot.model.node_constraints import OperatingSystem
from corelot.model.version import __version__

log = logging.getLogger(__name__)

_METRICS = "metrics"


@dataclass(frozen=True)
class AgentOptions:
    """How an agent was started."""

    advisor: Path | None = None
    bad_files: str = ""
    """Why its files could not be applied."""
    starters: Collection[int] = ()
    """The corelot commands that started it in the background, and share its cgroup."""
    limitations: Sequence[str] = ()
    """What it has inherited from them, and may not get rid of."""


def serve(
    home: Home,
    apply_request: ApplyRequest,
    ready: Callable[[Json], None],
    options: AgentOptions = AgentOptions(),
) -> None:
    """Run until `down` or a signal."""
    with closing(Locks(home)) as locks:
        locks.wait_for()
        with locks.store() as store:
            asyncio.run(_Daemon(home, locks, store, options).run(apply_request, ready))


def resume(home: Home) -> bool:
    """Stand in for an agent until no work is paused, unless the home is taken. Start nothing."""
    with closing(Locks(home)) as locks:
        if not locks.take():
            return False
        home.write_pid_file(PidFile(platform.identify(os.getpid()), serves=False))
        with locks.store() as store:
            asyncio.run(_Daemon(home, locks, store, AgentOptions()).resume())
    return True


class _Daemon:
    def __init__(self, home: Home, locks: Locks, store: Store, options: AgentOptions) -> None:
        self._home, self._locks, self._store, self._options = home, locks, store, options
        self._advisor = options.advisor
        self._launcher = platform.launcher(home.folders)
        self._environment = Environment(home, in_background=bool(options.starters))
        self._loops = Loops()
        self._enforcer: Enforcer | None = None
        self._host: Host | None = None
        self._first_events: list[events.Event] = []

    async def run(self, apply_request: ApplyRequest, ready: Callable[[Json], None]) -> None:
        platform.on_ending_signal(self._loops.finish)
        async with AsyncExitStack() as stack:
            controller, host = self._assemble(apply_request, stack)
            reconciler = Reconciler(controller, self._home)
            advice_loop = AdviceLoop(controller, from_outside=self._advisor is not None)
            outside = await self._connect_advisor(controller, advice_loop, stack)
            supervisor = Supervisor(controller, self._home, self._launcher, self._environment)
            service = CommandService(controller, reconciler, advice_loop, host.features, supervisor)
            monitoring = Monitoring(service.problems, service.metrics, "agent.metrics")
            stack.push_async_callback(monitoring.listen, None)
            await self._serve_metrics(controller, monitoring, reconciler)
            await _take_over(controller, host)
            controller.record(self._first_events)
            controller.listeners.append(lambda _, __: self._inform_launcher(controller))
            self._inform_launcher(controller)
            api = ApiServer(service, monitoring, self._leave, self._shut_down)
            await self._listen(controller, api, reconciler, stack)
            self._announce(controller, service, ready)
            loops = (
                *(supervisor.run, service.admission.run, reconciler.run, advice_loop.run),
                partial(watch_deadlines, controller),
                partial(_notify_once_confined, service, host),
            )
            await self._loops.run(*loops, *(each.run for each in host.features), *outside)
            if self._enforcer:  # Advice ends with the agent, and so do its short pauses.
                controller.commit(reclaim.unsuppressed(controller.state))
                if not _has_paused(controller):
                    self._launcher.on_agent_exit(())

    async def resume(self) -> None:
        async def until_none_is_paused() -> None:
            await controller.until(lambda _: not _has_paused(controller))
            self._loops.finish()

        async with AsyncExitStack() as stack:
            # An agent that starts kills this process, and may then fail itself.
            self._launcher.on_agent_exit(self._command("resume"))
            stack.callback(self._launcher.on_agent_exit, ())
            controller, host = self._assemble(read_apply_request({}), stack)
            controller.state = replace(controller.state, unattended=True)
            supervisor = Supervisor(controller, self._home, self._launcher, self._environment)
            controller.may_start = False
            await _take_over(controller, host)
            # Nobody would end a slice's idle weight when other work starts in it.
            if controller.units:
                controller.units.restore_all_but(controller.state.units)
            log.info("no agent is running, so process %d ends pauses as CPUs get free", os.getpid())
            reconciler = Reconciler(controller, self._home)
            await self._loops.run(until_none_is_paused, supervisor.run, reconciler.run)

    async def _serve_metrics(
        self, controller: Controller, monitoring: Monitoring, reconciler: Reconciler
    ) -> None:
        """A stored port may be taken by now, and `down` must work all the same."""

        async def try_again() -> None:
            if _METRICS in controller.problems:
                with suppress(InputError):
                    await monitoring.listen(controller.state.settings.metrics)
                    controller.problems.set(_METRICS, None)

        try:
            await monitoring.listen(controller.state.settings.metrics)
        except InputError as error:
            if controller.state.settings.metrics != self._store.load().header.settings.metrics:
                raise
            controller.problems.set(_METRICS, str(error))
            reconciler.before_each.append(try_again)

    async def _listen(
        self, controller: Controller, api: ApiServer, reconciler: Reconciler, stack: AsyncExitStack
    ) -> None:
        listen_again = await listen(self._home, api.routes(), stack)
        limited = bool(self._options.starters) and platform.has_inherited_limits()
        pid_file = PidFile(platform.identify(os.getpid()), serves=True, limited=limited)
        repair = HomeRepair(controller, self._home, self._locks, pid_file, listen_again)
        # Before the socket goes, or commands would wait for it to come back.
        stack.callback(self._home.pid_file.unlink, missing_ok=True)

        async def keep_home() -> None:
            if not controller.has_work and not self._home.path.exists():
                self._loops.finish()  # Whoever deleted it is done with us.
                return
            try:
                await repair.check()
            except AlreadyRunningError:
                log.error("another agent has taken the home, so this one ends")
                os._exit(1)  # Whatever it tidied up would be the other's.

        reconciler.before_each.append(keep_home)

    def _announce(
        self, controller: Controller, service: CommandService, ready: Callable[[Json], None]
    ) -> None:
        log.info("corelot %s is up, enforcing by %s", __version__, controller.enforcer.method)
        if limitations := " and ".join(self._options.limitations):
            service.warnings.append(
                f"the command that started the agent passed on {limitations}, which it may not "
                "lift; an `apply` that is free of that replaces the agent"
            )
        for warning in (*controller.enforcer.warnings, *service.warnings):
            log.warning("%s", warning)
        if error := self._options.bad_files:
            controller.problems.set(
                FILES, f"{error}. It goes on with its stored state; mend and apply them"
            )
        ready(service.status())

    def _inform_launcher(self, controller: Controller) -> None:
        """Ahead of any pause, since the agent can be killed at any moment."""
        may_pause = any(
            each.idle or each.paused or each.demoted for each in controller.wanted.values()
        )
        is_needed = may_pause and not controller.state.settings.observe
        self._launcher.on_agent_exit(self._command("resume") if is_needed else ())
        self._launcher.follow_agent()

    def _command(self, module: str) -> list[str]:
        return [sys.executable, "-P", "-m", f"corelot.agent.{module}", str(self._home.path)]

    async def _connect_advisor(
        self, controller: Controller, advice_loop: AdviceLoop, stack: AsyncExitStack
    ) -> list[Loop]:
        if self._advisor is None:
            return []
        if platform.KIND is not OperatingSystem.LINUX:
            raise InputError("--advisor needs Unix sockets, which only Linux has; leave it out")
        advice_loop.check_settings(controller.state)
        with requires_extra("grpc"):
            from corelot.agent.katalyst.plugin import KatalystPlugin
        plugin = await stack.enter_async_context(
            KatalystPlugin(controller, advice_loop, self._advisor)
        )
        return [plugin.run]

    def _assemble(
        self, apply_request: ApplyRequest, stack: AsyncExitStack
    ) -> tuple[Controller, Host]:
        stored, boot = self._store.load(), platform.boot_id()
        if any(each.pod for each in stored.instances.values()):
            raise CorelotError(
                f"{self._home.path} belongs to `corelot kube agent`; "
                "run `corelot kube release` first, or set CORELOT_HOME"
            )
        settings, kept = apply_request.settings(stored.header.settings), stored.header.settings
        check_supported(apply_request.workloads, settings)
        if (
            settings.cgroup_root != kept.cgroup_root
            and stored.header.boot == boot
            and stored.allocations
        ):
            log.warning("the new cgroup_root takes effect after `corelot down`")
            settings = replace(settings, cgroup_root=kept.cgroup_root)
        self._host = host = _open_host(self._home, self._store, boot, observe=settings.observe)
        self._enforcer = host.extend(self._open_enforcer(stored, settings, boot))
        stack.callback(self._leave_if_unneeded)
        machine = platform.live_machine()
        topology = machine.topology(*self._enforcer.usable())
        workloads = [*apply_request.workloads, *(each.wanted for each in stored.instances.values())]
        recovered = partial(
            recover,
            stored,
            topology=topology,
            node=socket.gethostname(),
            boot=boot,
            host_tsc=tsc_needed_by(workloads),
            os=platform.KIND,
        )
        before = recovered(settings)
        state, changes = transitions.apply(
            before, rollouts.without_rejected(before, apply_request.workloads)
        )
        state = with_adoptees(state, changes, lambda _: ())
        state = with_applier(state, changes, path_and_locale(os.environ))
        check_commands(before, state, changes, self._launcher, self._environment)
        if settings != kept or apply_request.workloads:
            power_transitions.check_change(recovered(kept), state)
        check_units(host.units, stored.instances, apply_request.workloads, self._enforcer.root)
        controller = Controller(
            state, self._store, self._enforcer, machine, claims=host.claims, units=host.units
        )
        controller.record = partial(event_log.append, self._home)
        self._first_events = list(events.between(before, state))
        return controller, host

    def _open_enforcer(self, stored: Stored, settings: AgentSettings, boot: str) -> Enforcer:
        name = self._home.name
        this_boot = stored.header.boot == boot
        if settings.observe:
            if this_boot and stored.allocations and not stored.header.settings.observe:
                raise InputError("agent.observe: settings are in force; run `corelot down` first")
            from corelot.host.linux.observer import Observer

            return Observer(name, self._command("shutdown"))
        processes = filter(None, (each.tracked_process for each in stored.instances.values()))
        return platform.open_enforcer(
            name,
            # A copy from an earlier boot names those of the home that it was copied from.
            stored=root if (root := stored.cgroups) and (this_boot or root.name == name) else None,
            setting=settings.cgroup_root,
            ours={os.getpid(), *self._options.starters},
            adopting=this_boot and any(map(platform.is_alive, processes)),
            rebooted=stored.header.boot not in ("", boot),
            remember=self._store.save_cgroups,
            on_shutdown=self._command("shutdown"),
        )

    def _leave(self, *, keeping: AgentSettings | None = None) -> list[str]:
        """Restore the machine and forget everything. Return what could not be restored."""
        self._loops.cancel()
        left = restore_all(self._host.features if self._host else ())
        warnings = [f"{each}; run `corelot down` again later" for each in left]
        for warning in warnings:
            log.warning("%s", warning)
        if self._enforcer:
            self._close_enforcer()
            self._store.clear(keeping=keeping)
        return warnings

    def _shut_down(self) -> None:
        """Keep the state, but end the scopes now: later, nobody could preserve others' masks."""
        self._loops.cancel()
        self._close_enforcer()

    def _close_enforcer(self) -> None:
        """The shim goes first, since it lives in the agent's cgroup."""
        if self._enforcer:
            enforcer, self._enforcer = self._enforcer, None
            self._launcher.close()
            enforcer.close()

    def _leave_if_unneeded(self) -> None:
        """Workloads outlive an agent that is told to end. Without any, nothing need remain.

        Power settings are of use without workloads, so the next agent finds those.
        """
        if not self._enforcer or self._enforcer.unknown():
            return
        if not (stored := self._store.load()).instances:
            settings = stored.header.settings
            try:
                self._leave(keeping=settings if settings.sets_power else None)
            except (OSError, CorelotError) as error:
                log.warning("cannot remove its cgroups: %s", explain(error))


def _open_host(home: Home, store: Store, boot: str, *, observe: bool) -> Host:
    if platform.KIND is not OperatingSystem.LINUX:
        return Host(store, boot)
    from corelot.agent.features.linux import LinuxHost

    return LinuxHost(home, store, boot, observe=observe)


async def _take_over(controller: Controller, host: Host) -> None:
    await controller.take_over()
    for feature in host.features:
        feature.start(controller)


async def _notify_once_confined(service: CommandService, host: Host) -> None:
    """Units that are ordered after the agent then start on their own CPUs."""
    instances = service.controller.state.instances
    await service.until_started(name for name, each in instances.items() if each.unit)
    host.notify_ready()


def _has_paused(controller: Controller) -> bool:
    return not controller.state.settings.observe and any(
        each.paused for each in controller.wanted.values()
    )
