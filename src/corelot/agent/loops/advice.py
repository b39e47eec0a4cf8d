"""Once a second: sample, size the pools, protect the services. Outside advice comes in here too."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from corelot.advise.bursts import NarrowPart, narrow_parts
from corelot.advise.pool_load import PoolPart
from corelot.advise.usage import Sample
from corelot.agent.controller import BaseController
from corelot.agent.loops.advice_history import AdviceHistory
from corelot.agent.loops.burst_watch import full_parts
from corelot.agent.loops.sampler import Sampler
from corelot.agent.state import reclaim
from corelot.agent.state.advice_step import AdviceStep
from corelot.agent.state.agent_state import State
from corelot.agent.store.database import StoreError
from corelot.allocate.pools.advice import Advice, BadAdviceError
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
        self.history = AdviceHistory(controller.record, from_outside=from_outside)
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
            await self._watch_for_bursts(time.monotonic() + SAMPLE_SECONDS)
            problem = None
            try:
                self._step(self._sample())
                problem = self._advice_step.refusal
            except OSError as error:
                problem = explain(error)
            except StoreError:
                pass  # The controller reports it, and the next sample brings newer advice.
            self._controller.problems.set("the built-in advisor", problem)

    async def _watch_for_bursts(self, until: float) -> None:
        """Until the next sample, give more CPUs to each pool that fills up."""
        sampled = self._controller.state
        meters = {name: meter for (name, _), meter in self._meters.items()}
        parts = self._narrow_parts(sampled)
        while parts and (full := await full_parts(parts, meters, until)):
            if self._controller.state.allocations is not sampled.allocations:
                break  # The advisor knows other work than there is.
            self._grow(time.monotonic(), full)
            # What could not grow now cannot before the next sample either.
            narrow = self._narrow_parts(self._controller.state).items()
            parts = {p: e for p, e in narrow if p in parts and (p not in full or e != parts[p])}
        await asyncio.sleep(max(until - time.monotonic(), 0))

    def _narrow_parts(self, state: State) -> dict[PoolPart, NarrowPart]:
        if self._from_outside or state.settings.observe or not self.history.sample.time:
            return {}
        return narrow_parts(reclaim.sizing_input_of(state), state.advice)

    def _grow(self, now: float, full: list[PoolPart]) -> None:
        before = self._controller.state
        with suppress(BadAdviceError, StoreError):  # The next sample reports either.
            after, recommendation = self._advice_step.grow(before, now, full)
            if after is not before:
                self._controller.commit(after)
                self.history.record_sizes(recommendation, now)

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
