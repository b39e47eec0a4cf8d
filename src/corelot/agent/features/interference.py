"""Watch each service for harm, run trials on batch work, and throttle the jobs that cause it."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress

from aiohttp import web
from msgspec.structs import replace

from corelot.advise.interference.harm import Reading, Resource, Signal
from corelot.advise.interference.throttle import FLOOR, rate_at
from corelot.advise.interference.trial import Suspect, Verdict, run_trial
from corelot.advise.usage import Sample
from corelot.agent.client import Json
from corelot.agent.controller import Controller
from corelot.agent.features.base import HostFeature
from corelot.agent.latency.source import LatencySource
from corelot.agent.latency.watched_service import WatchedService, source_for
from corelot.agent.state import reclaim
from corelot.agent.state.agent_state import State
from corelot.agent.store.state_store import Store
from corelot.daemon.metrics import Metric
from corelot.host.enforcer import Meter
from corelot.host.linux.cgroup.disk_throttle import DiskThrottle, can_throttle
from corelot.host.linux.usage.consumers import disk_bytes
from corelot.model.errors import CorelotError, explain
from corelot.model.quantity import MIB, MILLI
from corelot.model.workload import LatencyTarget, Qos

log = logging.getLogger(__name__)

_SUBJECT = "throttles"
_LEAST_RATE = {Resource.CPU: 0.02, Resource.DISK: 1.0 * MIB}  # A job that uses less is no suspect.
_SETTLING_SECONDS = 0.05  # What was under way when a window began belongs to the last one.


class InterferenceFeature(HostFeature[Controller]):
    """CPU quotas go through the agent's state, and disk caps through this feature's journal."""

    _controller: Controller

    def __init__(self, store: Store, boot: str) -> None:
        self._disk_throttle = DiskThrottle(store.undo_journal("disk_caps", boot, int))
        self._services: dict[str, WatchedService] = {}
        self._sources: dict[LatencyTarget, tuple[LatencySource, asyncio.Task[None]]] = {}
        """Replicas share theirs. Each is a task, so a slow one holds up nothing else."""
        self._disk_bytes: dict[str, int] = {}
        self._on_trial = ""
        self._held: dict[Suspect, float] = {}
        """The rates of those that the trial holds back in this window."""
        self._trials: Counter[str] = Counter()

    def start(self, controller: Controller) -> None:
        self._controller = controller
        controller.state = replace(controller.state, runs_trials=bool(controller.enforcer.root))
        self._apply()  # The last agent may have died with caps in force.
        self._protect(limit_batch=False)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                last = await self._controller.next_sample()
                while True:
                    sample = await self._controller.next_sample()
                    with self._controller.problems.recording("watching services"):
                        self._observe(sample, sample.time - last.time, tasks)
                    self._protect(limit_batch=bool(self._controller.state.reclaimed))
                    last = sample
        finally:
            self._services = {}
            self._protect(limit_batch=False)
            self.restore()

    def restore(self) -> list[str]:
        try:
            self._disk_throttle.restore()
        except (OSError, CorelotError) as error:
            return [f"a disk cap cannot be lifted ({explain(error)})"]
        return []

    def add_to_status(self, document: Json, state: State) -> None:
        placed = document["placed"]
        for name in self._services.keys() & placed.keys():
            if entry := self._services[name].latency_entry():
                placed[name]["latency"] = entry
        for service, suspect, rate in self._throttled():
            if suspect.job in placed:
                entry = {
                    "service": service,
                    "resource": suspect.throttled_in,
                    "rate": round(rate, 3),
                }
                placed[suspect.job].setdefault("throttles", []).append(entry)

    def routes(self) -> list[web.RouteDef]:
        async def why(request: web.Request) -> web.Response:
            from corelot.agent.api.why import explain_workload  # Only `corelot why` needs it.

            name = request.match_info["name"]
            return web.json_response(
                await explain_workload(name, self._controller, self._services, self._on_trial)
            )

        return [web.get("/v1/why/{name}", why)]

    def metrics(self, state: State) -> Iterator[Metric]:
        entries = {name: e for name, each in self._services.items() if (e := each.latency_entry())}
        for key, name, text in (
            ("target", "latency_target_seconds", "The latency target of each service."),
            ("current", "latency_seconds", "Its latency at the target's quantile, over 10 s."),
        ):
            values = {n: each[key] for n, each in entries.items() if each[key] is not None}
            yield Metric(f"instance_{name}", text, values, ("name",))
        usable = {name: int(not each["problem"]) for name, each in entries.items()}
        yield Metric(
            "instance_latency_source_up", "1 if its source has figures.", usable, ("name",)
        )
        suffering = {name: int(each.monitor.suffers) for name, each in self._services.items()}
        yield Metric("instance_suffering", "1 while a service suffers.", suffering, ("name",))
        shares = {
            (name, each.cause.suspect.job, each.cause.resource.value): throttles.share_of(each)
            for name, service in self._services.items()
            for throttles in [service.monitor.throttles]
            for each in throttles
        }
        text = "The share of its own rate that a job keeps, for the sake of a service."
        yield Metric("throttle_ratio", text, shares, ("name", "culprit", "resource"))
        trials = {outcome: self._trials[outcome] for outcome in ("found", "cleared", "abandoned")}
        yield Metric("trials_total", "Trials of batch work.", trials, ("outcome",))

    def _protect(self, *, limit_batch: bool) -> None:
        controller = self._controller
        memory = sum(each.protected_memory for each in controller.wanted.values())
        with controller.problems.recording("memory protection"):
            controller.enforcer.protect(memory, limit_batch=limit_batch)

    def _observe(self, sample: Sample, seconds: float, tasks: asyncio.TaskGroup) -> None:
        state = self._controller.state
        self._follow_services(state, tasks)
        used = self._rates_of(jobs := _jobs(state), sample, seconds)
        for name in self._services.keys() & sample.instances.keys():
            service, usage = self._services[name], sample.instances[name]
            was_awake, service.is_awake = service.is_awake, bool(usage.cpu or usage.is_stalled)
            if was_awake or service.is_awake or service.source or service.monitor.throttles:
                reading = service.read(seconds, usage)
                if name != self._on_trial:
                    service.monitor.observe(reading, used, jobs=jobs, has_source=service.has_source)
        urgent = {
            e.target
            for n, e in self._services.items()
            if e.monitor.throttles or n == self._on_trial
        }
        for target, (source, _) in self._sources.items():
            source.is_urgent = target in urgent
        self._apply()
        if not self._on_trial and self._may_try(state):
            self._start_trial(sample.time, used, tasks)

    def _follow_services(self, state: State, tasks: asyncio.TaskGroup) -> None:
        wanted = {
            name: instance.workload.latency
            for name, allocation in state.allocations.items()
            if allocation.request.qos is not Qos.RECLAIMED
            and (instance := state.instances[name]).has_processes
        }
        targets = set(filter(None, wanted.values()))
        for target in self._sources.keys() - targets:
            self._sources.pop(target)[1].cancel()
        for target in targets - self._sources.keys():
            self._sources[target] = (source := source_for(target)), tasks.create_task(source.run())
        kept = {n: e for n, e in self._services.items() if n in wanted and wanted[n] == e.target}
        self._services = {
            name: kept.get(name) or WatchedService(self._sources[each][0] if each else None)
            for name, each in wanted.items()
        }

    def _rates_of(self, jobs: list[str], sample: Sample, seconds: float) -> dict[Suspect, float]:
        """Return what the busy jobs use. Their disk use is read only while it matters."""
        enforcer, usages = self._controller.enforcer, sample.instances
        used = {Suspect(job, Resource.CPU): usages[job].cpu for job in jobs if job in usages}
        before, self._disk_bytes = self._disk_bytes, {}
        if used and any(e.is_awake or e.monitor.throttles for e in self._services.values()):
            self._disk_throttle.find_busy_disks()
            for job in [suspect.job for suspect, cpu in used.items() if cpu]:
                self._disk_bytes[job] = total = disk_bytes(enforcer.members(job))
                used[Suspect(job, Resource.DISK)] = max(total - before.get(job, total), 0) / seconds
        throttled = {suspect for _, suspect, _ in self._throttled()}
        return {s: n for s, n in used.items() if n >= _LEAST_RATE[s.throttled_in] or s in throttled}

    def _may_try(self, state: State) -> bool:
        """A pause in the middle of a trial would look like its effect."""
        return not state.settings.observe and not state.suppression.pause

    def _start_trial(
        self, now: float, used: Mapping[Suspect, float], tasks: asyncio.TaskGroup
    ) -> None:
        def can_hold(suspect: Suspect) -> bool:
            if used[suspect] < _LEAST_RATE[suspect.throttled_in]:
                return False
            folders = self._controller.enforcer.cgroup_folders(suspect.job)
            return can_throttle(folders) if suspect.throttled_in is Resource.DISK else bool(folders)

        for name, service in self._services.items() if used else ():
            suspects = service.monitor.suspects(now, used) if service.is_awake else {}
            if rates := {each: rate for each, rate in suspects.items() if can_hold(each)}:
                # One that is throttled for another service does not show its own rate.
                throttles = (t for each in self._services.values() for t in each.monitor.throttles)
                rates |= {
                    t.cause.suspect: t.own_rate for t in throttles if t.cause.suspect in rates
                }
                self._on_trial = name
                tasks.create_task(self._try(name, service, rates))
                return

    async def _try(self, name: str, service: WatchedService, rates: dict[Suspect, float]) -> None:
        began, verdict = time.monotonic(), None
        try:
            with suppress(OSError):
                verdict = await self._run_windows(name, service, rates)
        finally:
            self._on_trial, self._held = "", {}
        if verdict is None:
            service.monitor.rest(time.monotonic())
        else:
            service.monitor.conclude(verdict, rates, began, time.monotonic())
            found = ", ".join(f"{e.suspect.job} ({e.resource})" for e in verdict.causes)
            log.info("%s: a trial found %s to harm it", name, found or "no batch work")
        self._trials[("found" if verdict.causes else "cleared") if verdict else "abandoned"] += 1
        self._apply()

    async def _run_windows(
        self, name: str, service: WatchedService, rates: Mapping[Suspect, float]
    ) -> Verdict | None:
        """Return None if the trial had to be abandoned."""
        signal, seconds = service.monitor.signal, service.monitor.window_seconds
        if not (meter := self._controller.enforcer.meter(name)):
            return None
        if service.source:
            service.source.is_urgent = True
        steps = run_trial(signal, rates, lambda: bool(random.getrandbits(1)))
        try:
            held = next(steps)
            while True:
                self._held = {each: rate_at(FLOOR, each, rates[each]) for each in held}
                self._apply()
                reading = await _measure(service, meter, seconds)
                if (
                    reading is None
                    or self._services.get(name) is not service
                    or not {each.job for each in held}.issubset(_jobs(self._controller.state))
                    or (signal is Signal.LATENCY and not service.has_source)
                    or not self._may_try(self._controller.state)
                ):
                    return None
                held = steps.send(reading)
        except StopIteration as end:
            verdict: Verdict = end.value
            return verdict

    def _throttled(self) -> Iterator[tuple[str, Suspect, float]]:
        for name, service in self._services.items():
            # At the floor during a trial, so that a cause which is known already hides no other.
            rates = service.monitor.throttles.rates(at_floor=name == self._on_trial)
            yield from ((name, *each) for each in rates.items())

    def _apply(self) -> None:
        controller, rates = self._controller, dict(self._held)
        for _, suspect, rate in self._throttled():
            rates[suspect] = min(rate, rates.get(suspect, rate))
        jobs = _jobs(controller.state) if rates else ()
        rates = {suspect: rate for suspect, rate in rates.items() if suspect.job in jobs}
        quotas = {
            s.job: round(n * MILLI) for s, n in rates.items() if s.throttled_in is Resource.CPU
        }
        with controller.problems.recording(_SUBJECT):
            if (new := reclaim.with_quotas(controller.state, quotas)) is not controller.state:
                controller.commit(new)
            caps = [
                (controller.enforcer.cgroup_folders(suspect.job), round(rate))
                for suspect, rate in rates.items()
                if suspect.throttled_in is Resource.DISK
            ]
            if caps or self._on_trial:
                self._disk_throttle.apply(caps)
            elif self._disk_throttle.journal:
                self._disk_throttle.restore()


def _jobs(state: State) -> list[str]:
    """One that is being stopped needs its full rate, to finish in time."""
    return [name for name in state.reclaimed if not state.instances[name].ending]


async def _measure(service: WatchedService, meter: Meter, seconds: float) -> Reading | None:
    await asyncio.sleep(_SETTLING_SECONDS)
    if service.source:
        await service.source.refresh()
    began, counted = time.monotonic(), service.since(Counter())
    meter.read(began)
    await asyncio.sleep(seconds)
    usage = meter.read(ended := time.monotonic())
    if service.source:
        await service.source.refresh()
    return service.reading_of(ended - began, usage, service.since(counted)) if usage else None
