"""Once a second: sample, size the pools, protect the services. Outside advice comes in here too."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from corelot.advise.usage import Sample
from corelot.agent.controller import BaseController
from corelot.agent.loops.advice_history import AdviceHistory
from corelot.agent.loops.sampler import Sampler
from corelot.agent.state import reclaim
from corelot.agent.state.advice_step import AdviceStep
from corelot.agent.state.agent_state import State
from corelot.agent.store.database import StoreError
from corelot.allocate.pools.advice import Advice
from corelot.host.enforcer import Meter, ProcessId
from corelot.host.platform import platform
from corelot.model.errors import InputError, explain
from corelot.model.workload import Qos

SAMPLE_SECONDS, STALE_SECONDS = 1.0, 30.0


class AdviceLoop:
    """Feeds samples to the advisor and the eviction manager, and commits what they decide."""

    def __init__(self, controller: BaseController, *, from_outside: bool = False) -> None:
        self._controller, self._from_outside = controller, from_outside
        self._sampler, self._advice_step = Sampler(), AdviceStep()
        self._meters: dict[tuple[str, ProcessId | None], Meter] = {}
        self._vcpu_meters: dict[tuple[int, ...], Meter] = {}
        self._heard = time.monotonic()
        self.history = AdviceHistory(from_outside=from_outside)
        controller.listeners.append(self.history.follow)

    def check_settings(self, state: State) -> None:
        if self._from_outside and not state.allocatable.reserved:
            raise InputError(
                "--advisor needs a reserved CPU, because Katalyst's advisor waits for that pool; "
                "set `reserved_cpus` under `agent` in a file"
            )

    def offer(self, advice: Advice) -> None:
        """Apply all of an outside advisor's advice, or raise and change nothing."""
        before = self._controller.state
        if (after := reclaim.advised(before, advice)) is not before:
            self._controller.commit(after)
        self.history.took_outside_advice(before, after)
        self._heard = time.monotonic()
        self._controller.problems.set("outside advice", None)

    async def run(self) -> None:
        with suppress(OSError):  # Meters need a first reading to count from.
            self._sample()
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            problem = None
            try:
                self._step(self._sample())
                problem = self._advice_step.refusal
            except OSError as error:
                problem = explain(error)
            except StoreError:
                pass  # The controller reports it, and the next sample brings newer advice.
            self._controller.problems.set("the built-in advisor", problem)

    def _sample(self) -> Sample:
        state, enforcer = self._controller.state, self._controller.enforcer
        before, self._meters = self._meters, {}
        for name in state.allocations:
            key = name, (instance := state.instances[name]).process
            if instance.has_processes and (meter := before.get(key) or enforcer.meter(name)):
                self._meters[key] = meter
        meters = {name: meter for (name, _), meter in self._meters.items()}
        has_batch = any(i.workload.request.qos is Qos.RECLAIMED for i in state.instances.values())
        return self._sampler.sample(
            meters,
            state.node_state,
            enforcer.free_memory_and_total(),
            self._of_vcpus(meters),
            has_batch=has_batch,
        )

    def _of_vcpus(self, names: Iterable[str]) -> dict[str, Meter]:
        instances, before = self._controller.state.instances, self._vcpu_meters
        threads = {name: sum(instances[name].vcpus, ()) for name in names if instances[name].vcpus}
        self._vcpu_meters = {
            t: before.get(t) or platform.threads_meter(t) for t in threads.values()
        }
        return {name: self._vcpu_meters[each] for name, each in threads.items()}

    def _step(self, sample: Sample) -> None:
        before, built_in = self._controller.state, self._is_built_in_advice_due(sample.time)
        after, recommendation = self._advice_step.step(before, sample, advise=built_in)
        if after is not before:
            self._controller.commit(after)
        self.history.took_sample(before, after, sample, recommendation if built_in else None)
        self._controller.publish_sample(sample)

    def _is_built_in_advice_due(self, now: float) -> bool:
        if not self._from_outside:
            return True
        if stale := now - self._heard > STALE_SECONDS:
            problem = f"none was applied for {STALE_SECONDS:g} s; the built-in advisor stands in"
            self._controller.problems.set("outside advice", problem)
        return stale
