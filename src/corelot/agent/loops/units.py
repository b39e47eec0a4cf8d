"""Keep an instance in step with the systemd unit that it stands for."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress

from corelot.agent.controller import Controller
from corelot.agent.state import transitions
from corelot.agent.state.instance import Exit, Instance, Phase
from corelot.host.enforcer import NOBODY, UnitManager
from corelot.model.errors import CorelotError, explain
from corelot.model.workload import Workload

log = logging.getLogger(__name__)

_LOOK_SECONDS, _LONGEST_RETRY = 1.0, 60.0
_RECONCILE_SECONDS = 0.5


def check_units(
    units: UnitManager | None,
    instances: Mapping[str, Instance],
    workloads: Iterable[Workload],
    root: str | None,
) -> None:
    """Refuse workloads whose units cannot be confined. One that is known has been checked."""
    known = {each.workload.name: each.wanted.launch.unit for each in instances.values()}
    after = known | {each.name: each.launch.unit * bool(each.indices) for each in workloads}
    named = {name: unit for name, unit in after.items() if unit}
    if units and (new := [name for name, unit in named.items() if known.get(name) != unit]):
        units.check(named, new, root)


async def follow_unit(controller: Controller, units: UnitManager, name: str) -> None:
    """Return when the instance has let go of its unit."""
    subject = f"the unit of {name}"
    while instance := _of_a_unit(controller, name):
        problem = None
        try:
            (_let_go if instance.ending else _keep_up)(controller, units, instance)
        except (OSError, CorelotError) as error:
            problem = explain(error)
        controller.note(subject, problem)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS):
                await controller.until(
                    lambda _: not problem and _is_due(_of_a_unit(controller, name))  # noqa: B023
                )
    controller.note(subject, None)


async def reconcile_units(controller: Controller, units: UnitManager) -> None:
    """Do for all units what no change of state asks for."""
    async with asyncio.TaskGroup() as loops:
        loops.create_task(_reconcile(controller, units))
        loops.create_task(_retry_restoring(controller, units))


async def _reconcile(controller: Controller, units: UnitManager) -> None:
    try:
        while True:
            problems = units.reconcile()
            controller.note("units that run", "; ".join(problems) or None)
            if problems or controller.state.units:
                await asyncio.sleep(_RECONCILE_SECONDS)
            else:
                await controller.next_change()
    finally:
        units.stop_reconciling()


async def _retry_restoring(controller: Controller, units: UnitManager) -> None:
    """Keep trying for units that were let go while systemd did not answer."""
    pause = _LOOK_SECONDS
    while True:
        warnings = units.restore_all_but(controller.state.units)
        controller.note("units", "; ".join(warnings) or None)
        await (asyncio.sleep(pause) if warnings else controller.next_change())
        pause = min(pause * 2, _LONGEST_RETRY) if warnings else _LOOK_SECONDS


def _of_a_unit(controller: Controller, name: str) -> Instance | None:
    instance = (
        controller.state.instances[name]
        if name in controller.state.node_state.allocations
        else None
    )
    return instance if instance and instance.unit else None


def _is_due(instance: Instance | None) -> bool:
    return instance is None or bool(instance.ending) or instance.process is None


def _keep_up(controller: Controller, units: UnitManager, instance: Instance) -> None:
    name = instance.name
    process = units.follow(name, instance.unit)
    if process == instance.process and instance.phase is not Phase.STARTING:
        return
    if instance.process is None:  # It counts as placed only once it is confined.
        controller.commit(controller.state.with_instance(instance.started(process)))
        controller.converge([name])
    if process == NOBODY:
        instance = instance.resting(_why_it_rests(instance.unit, units.parts(name)))
    else:
        ramping = controller.state.ramps_up(instance.workload)
        instance = instance.started(process, ramping=ramping).running()
    log.info("%s: %s", name, instance.message or f"{instance.unit} runs")
    controller.commit(controller.state.with_instance(instance))


def _let_go(controller: Controller, units: UnitManager, instance: Instance) -> None:
    try:
        units.release(instance.name)
    except (OSError, CorelotError) as error:  # It stays stored, and becomes a leftover.
        log.warning("%s: cannot restore %s: %s", instance.name, instance.unit, explain(error))
    controller.commit(transitions.ended(controller.state, instance.name, Exit(None, ran=False)))


def _why_it_rests(unit: str, parts: list[str]) -> str:
    hint = f"; if it only stands for {', '.join(parts[:3])}, name that instead" * bool(parts)
    return f"{unit} has no processes; its place is kept{hint}"
