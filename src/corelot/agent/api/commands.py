"""What the agent does for its clients, apart from how they reach it."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from corelot.agent.api.dry_run import dry_run_document
from corelot.agent.api.run_admission import RunAdmission
from corelot.agent.api.status import StatusService
from corelot.agent.api.status_document import warnings_for
from corelot.agent.controller import Controller
from corelot.agent.features.base import HostFeature
from corelot.agent.loops.admission import AdmissionLoop
from corelot.agent.loops.advice import AdviceLoop
from corelot.agent.loops.reconcile import Reconciler
from corelot.agent.loops.units import check_units
from corelot.agent.process.environment import with_applier
from corelot.agent.process.preflight import check_commands, with_adoptees
from corelot.agent.process.supervisor import Supervisor
from corelot.agent.state import power as power_transitions, rollouts, transitions
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Change, Phase, StopReason
from corelot.daemon.metrics import Metric
from corelot.formats.report.entries import Json, refusal_entry
from corelot.formats.text.fields import FieldError, under
from corelot.host.cli_platform import cli_platform
from corelot.host.platform import platform, tsc_needed_by
from corelot.model.errors import CorelotError, InputError
from corelot.model.node import AgentSettings
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import Workload

FILES = "the agent's files"

_START_TIMEOUT_SECONDS = 60


class CommandService(StatusService):
    """The half of the API that changes the state."""

    controller: Controller

    def __init__(
        self,
        controller: Controller,
        reconciler: Reconciler,
        advice_loop: AdviceLoop,
        features: Sequence[HostFeature[Controller]],
        supervisor: Supervisor,
    ) -> None:
        super().__init__(controller, reconciler, advice_loop, features)
        self.admission, self._supervisor = AdmissionLoop(controller), supervisor
        self.warnings: list[str] = []
        self._going_down = False
        self._superseded: dict[object, set[str]] = {}
        """For each request that awaits its outcome, what later ones have changed."""
        self._runs = RunAdmission(controller, self._prepare_to_admit)

    def status(self) -> Json:
        document = super().status()
        document["agent"]["warnings"] += self.warnings
        document["unplaced"] |= {n: refusal_entry(why) for n, why in self._runs.waiting.items()}
        return document | {"stats": {"auction_seconds": self.admission.last_round_seconds}}

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield from self.admission.metrics()

    def problems(self) -> list[str]:
        unknown = (
            f"{name}: process {process.pid} runs, and the state does not know it; "
            "apply its file to adopt it, or stop it"
            for name, process in self.controller.enforcer.unknown().items()
        )
        return [*super().problems(), *unknown]

    def remove_power(self, names: Sequence[str]) -> None:
        self.apply((), power_transitions.without(self.controller.state, names))

    def apply(
        self,
        workloads: Sequence[Workload],
        settings: AgentSettings,
        env: Mapping[str, str] = {},
        *,
        prune: bool = False,
    ) -> dict[str, Change]:
        """Store the change, all of it or none, and say what it means for each instance.

        `env` has the PATH and the locale of the command that asks.
        """
        state, changes = self._applied(workloads, settings, env, prune=prune)
        self.controller.commit(state)
        self.controller.problems.set(FILES, None)
        self._supersede(name for name, each in changes.items() if each is not Change.UNCHANGED)
        return changes

    async def dry_run(
        self,
        workloads: Sequence[Workload],
        settings: AgentSettings,
        env: Mapping[str, str],
        *,
        prune: bool,
    ) -> Json:
        state, changes = self._applied(workloads, settings, env, prune=prune)
        before, agent = self.controller.state, self.status()["agent"]
        return await asyncio.to_thread(dry_run_document, before, state, changes, agent)

    def restart(self, names: Sequence[str]) -> dict[str, Change]:
        self._prepare_to_admit()
        state, changes = transitions.restart(self.controller.state, names)
        self._check_commands(state, changes)
        self.controller.commit(state)
        return changes

    async def until_applied(self, before: State, changes: Mapping[str, Change]) -> Json:
        """Return the status and what has come of the changes, once that is known."""
        superseded = self._superseded[key := object()] = set()
        try:
            await self.until_started(changes)
            while any(_is_rolling(self.controller.state, n) for n in changes.keys() - superseded):
                await self.controller.next_change()
            await self.until_started(changes)  # A rollback removes the replicas that were new.
        finally:
            del self._superseded[key]
        outcomes = rollouts.outcomes(before, self.controller.state, changes)
        lost = (name for name in superseded if changes.get(name) is Change.RESTARTED)
        return {**self.status(), "changes": outcomes | dict.fromkeys(lost, Change.SUPERSEDED)}

    def _supersede(self, names: Iterable[str]) -> None:
        changed = set(names)
        for superseded in self._superseded.values():
            superseded |= changed

    async def until_started(self, names: Iterable[str]) -> None:
        """Wait until each instance has started or has a reason not to."""
        names = list(names)  # Victims have their whole timeout, which may outlast ours.
        await self.controller.until(lambda state: state.awaiting.isdisjoint(names))
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                for name in names:
                    await self.controller.until(partial(_has_outcome, name=name))

    def _applied(
        self,
        workloads: Sequence[Workload],
        settings: AgentSettings,
        env: Mapping[str, str],
        *,
        prune: bool,
    ) -> tuple[State, dict[str, Change]]:
        self._prepare_to_admit()
        state, enforcer = self.controller.state, self.controller.enforcer
        if settings.cgroup_root != state.settings.cgroup_root:
            raise InputError("cgroup_root cannot change under an agent; run `corelot down` first")
        if settings.observe != state.settings.observe:
            raise InputError(
                f"agent.observe is {str(state.settings.observe).lower()}, and cannot change under "
                "an agent; run `corelot down` first, which stops no unit"
            )
        after, changes = applied(state, workloads, settings, enforcer.members, prune=prune)
        kept = {
            n: each for n, each in state.instances.items() if changes.get(n) is not Change.REMOVED
        }
        check_units(self.controller.units, kept, workloads, enforcer.root)
        if settings != state.settings:
            self.advice_loop.check_settings(after)
        after = with_applier(after, changes, env)
        self._check_commands(after, changes)
        return after, changes

    def _check_commands(self, after: State, changes: Mapping[str, Change]) -> None:
        launcher, environment = self._supervisor.launcher, self._supervisor.environment
        check_commands(self.controller.state, after, changes, launcher, environment)

    async def attach(self, workload: Workload, pid: int, *, wait: bool = False) -> Json:
        self._prepare_to_admit()
        cli_platform.check_workload(workload)
        transitions.check_case(self.controller.state, [workload.name])
        name, process = workload.instance_name(0), platform.identify(pid)
        if name in self.controller.enforcer.unknown():
            raise CorelotError(f"{workload.name} exists; use another --name, or stop that one")
        power_transitions.check_attached(self.controller.state, workload)
        await (self._runs.admit_in_turn if wait else self._runs.admit)(workload, process)
        state, wanted = self.controller.state, self.controller.wanted[name]
        policy, placed = state.memory_policy(name), state.placement(name)
        warnings = await self.controller.enforcer.enter(name, wanted)
        warnings += [placed.warning] if placed and placed.warning else []
        where = {"cpus": str(wanted.cpus), "numa": str(placed.numa_nodes if placed else "")}
        return {
            "instance": name,
            **where,
            **({"policy": policy} if policy else {}),
            "warnings": [*warnings, *warnings_for(self.controller.state, name)],
        }

    async def stop(self, names: Sequence[str]) -> list[str]:
        unknown = {
            instance: name
            for instance in self.controller.enforcer.unknown()
            for name in {instance, instance.rpartition(".")[0]}.intersection(names)
        }
        waiting = {
            n: name
            for n in self._runs.waiting
            for name in names
            if name in (n, n.removesuffix(".0"))
        }
        others = {*unknown.values(), *waiting.values()}
        known = [n for n in names if n not in others or self.controller.state.named(n)]
        state, stopped = transitions.stop(self.controller.state, known)
        self._runs.cancel(waiting)
        self.controller.commit(state)
        self._supersede(stopped)
        await self._stop_unknown(unknown)
        await self._removals_done(stopped)
        return list(dict.fromkeys([*stopped, *unknown, *waiting]))

    async def stop_all(self) -> list[str]:
        stopped, unknown = list(self.controller.state.instances), self.controller.enforcer.unknown()
        self.controller.commit(transitions.stop_all(self.controller.state))
        self._going_down = True
        self._supersede(stopped)
        await self._stop_unknown(unknown)
        await self._removals_done(stopped)
        return list(dict.fromkeys([*stopped, *unknown]))

    async def shut_down(self) -> list[str]:
        """Stop the processes, and keep their instances for the next agent to start.

        Adopted ones are let go, or they would end with corelot's cgroups.
        """
        state = self.controller.state
        running = {name: each for name, each in state.instances.items() if each.tracked_process}
        ending = {n: replace(e, ending=e.ending or StopReason.SHUTDOWN) for n, e in running.items()}
        self.controller.commit(replace(state, instances={**state.instances, **ending}))
        self._going_down, self.controller.may_start = True, False
        await self._stop_unknown(self.controller.enforcer.unknown())
        await self.controller.until(
            lambda now: not any(e.tracked_process for e in now.instances.values())
        )
        return [name for name, each in running.items() if each.own_process]

    def killed(self, names: Iterable[str]) -> dict[str, str]:
        """Say which of these, that were just stopped, did not stop in time."""
        killed = self._supervisor.killed
        return {name: killed.pop(name) for name in names if name in killed}

    async def _stop_unknown(self, names: Collection[str]) -> None:
        found = [each for each in self.controller.enforcer.unknown().items() if each[0] in names]
        if found:
            await asyncio.gather(*(self._supervisor.stop_unknown(*each) for each in found))

    async def _removals_done(self, names: Sequence[str]) -> None:
        def done(state: State) -> bool:
            return not any(
                name in state.instances and state.instances[name].ending is StopReason.REMOVE
                for name in names
            )

        await self.controller.until(done)

    def _prepare_to_admit(self) -> None:
        if self._going_down:
            raise CorelotError("the agent is going down; try again in a moment")
        self.controller.follow_machine()  # A CPU may have gone offline since the last tick.


def applied(
    before: State,
    workloads: Sequence[Workload],
    settings: AgentSettings,
    members: Callable[[str], Collection[int]],
    *,
    prune: bool,
) -> tuple[State, dict[str, Change]]:
    """Check and apply a change as far as that takes no running agent."""
    check_supported(workloads, settings)
    state = replace(before, host_tsc=before.host_tsc or tsc_needed_by(workloads))
    if settings != state.settings:
        state = transitions.with_topology(state, state.topology, settings)
    state, changes = transitions.apply(state, workloads, prune=prune)
    power_transitions.check_change(before, state)
    return with_adoptees(state, changes, members), changes


def check_supported(workloads: Iterable[Workload], settings: AgentSettings) -> None:
    """Refuse what this operating system has no means for."""
    under("agent", platform.check_settings, settings)
    for position, workload in enumerate(workloads):
        try:
            cli_platform.check_workload(workload)
        except FieldError as error:
            raise FieldError(error.cause, "workloads", position, *error.path) from None


def _has_outcome(state: State, name: str) -> bool:
    instance = state.instances.get(name)
    if instance is None or instance.phase is Phase.QUEUED:
        refusal = state.refusals.get(name)
        return (
            instance is None or instance.held or bool(refusal and not _is_transient(state, refusal))
        )
    return not instance.ending and not state.is_starting(name)


def _is_rolling(state: State, name: str) -> bool:
    """One that has no CPU to start on may wait for long, and must not hold up the reply."""
    if name not in state.instances or not rollouts.is_restarting(state, name):
        return False
    return bool(state.instances[name].process) or state.is_starting(name)


def _is_transient(state: State, refusal: Refusal) -> bool:
    """Tell whether a refusal only says that others are still starting."""
    return refusal.reason is Reason.MAX_STARTING and state.node_info().starting > 0
