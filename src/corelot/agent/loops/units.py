"""Keep an instance in step with the systemd unit that it stands for."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress

from corelot.agent.controller import Controller
from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Exit, Instance, Phase
from corelot.host.enforcer import NOBODY, UnitManager
from corelot.model.errors import CorelotError, explain
from corelot.model.workload import Workload

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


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

    def is_due(_: State) -> bool:
        instance = _of_a_unit(controller, name)
        has_work = instance is None or bool(instance.ending) or instance.process is None
        return has_work and subject not in controller.problems

    while instance := _of_a_unit(controller, name):
        with controller.problems.recording(subject):
            (_let_go if instance.ending else _keep_up)(controller, units, instance)
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await controller.until(is_due)
    controller.problems.set(subject, None)


def _of_a_unit(controller: Controller, name: str) -> Instance | None:
    is_placed = name in controller.state.allocations
    return (
        each
        if is_placed and (each := controller.state.instances[name]).workload.launch.unit
        else None
    )


def _keep_up(controller: Controller, units: UnitManager, instance: Instance) -> None:
    name = instance.name
    process = units.follow(name, instance.unit)
    if process == instance.process and instance.phase is not Phase.STARTING:
        return
    if instance.process is None:  # It counts as placed only once it is confined.
        controller.commit(controller.state.with_instance(instance.started(process)))
        controller.converge([name])
    if process == NOBODY:
        instance = instance.inactive(_why_inactive(instance.unit, units.parts(name)))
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


def _why_inactive(unit: str, parts: list[str]) -> str:
    hint = f"; if it only stands for {', '.join(parts[:3])}, name that instead" * bool(parts)
    return f"{unit} has no processes; its place is kept{hint}"
