"""Find out whether each restarted service works, and stop the tasks that take too long."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from corelot.agent.controller import Controller
from corelot.agent.latency.probe import probe_once
from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Phase
from corelot.agent.store.database import StoreError
from corelot.host.enforcer import ProcessId
from corelot.model.workload import Readiness

_PROBE_SECONDS, _RETRY_SECONDS = 0.2, 1.0

_Watch = tuple[str, ProcessId, Readiness | float]
"""An instance, its process, and either what makes that ready or its timeout."""


async def watch_deadlines(controller: Controller) -> None:
    """Keep one coroutine for each process that has a deadline."""
    running: dict[_Watch, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            wanted = set(_watches(controller.state))
            for watch in running.keys() - wanted:
                running.pop(watch).cancel()
            for watch in wanted - running.keys():
                running[watch] = tasks.create_task(_watch(controller, watch))
            await controller.next_change()


def _watches(state: State) -> Iterator[_Watch]:
    for name, instance in state.instances.items():
        if instance.process and not instance.ending and instance.phase is Phase.RUNNING:
            if instance.unready:
                yield name, instance.process, instance.workload.ready or Readiness()
            elif instance.workload.timeout:
                yield name, instance.process, instance.workload.timeout


async def _watch(controller: Controller, watch: _Watch) -> None:
    async def commit(change: Callable[[State], State]) -> None:
        while watch in _watches(controller.state):
            with suppress(StoreError):
                controller.commit(change(controller.state))
                return
            await asyncio.sleep(_RETRY_SECONDS)

    name, _, deadline = watch
    if isinstance(deadline, Readiness):
        if why := await _why_not_ready(deadline):
            await commit(lambda state: transitions.not_ready(state, name, why))
        else:
            await commit(lambda state: transitions.ready(state, name))
        return
    instance = controller.state.instances.get(name)
    began = instance.deadline_from if instance else None
    if began is None:  # It is stored for the next agent.
        began = time.monotonic()
        await commit(lambda s: s.with_instance(replace(s.instances[name], deadline_from=began)))
    await asyncio.sleep(began + deadline - time.monotonic())
    await commit(lambda state: transitions.timed_out(state, name))


async def _why_not_ready(readiness: Readiness) -> str:
    deadline = time.monotonic() + readiness.timeout
    await asyncio.sleep(readiness.after)
    while readiness.probe and (cause := await probe_once(readiness.probe)):
        if time.monotonic() >= deadline:
            return f"did not answer {readiness.probe} within {readiness.timeout:g} s: {cause}"
        await asyncio.sleep(_PROBE_SECONDS)
    return ""
