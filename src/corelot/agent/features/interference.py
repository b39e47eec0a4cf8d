"""Watch each service for harm, run trials on batch work, and throttle the jobs that cause it."""

import asyncio
import logging
import math
import random
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from msgspec.structs import replace

from corelot.advise.interference.harm import Signal
from corelot.advise.interference.steal import StealDetector
from corelot.advise.interference.throttle import FLOOR, Restriction, rate_at
from corelot.advise.interference.trial import Cause, Suspect, Verdict, run_trial
from corelot.advise.interference.write_quota import INTERVAL_SECONDS
from corelot.advise.usage import Sample
from corelot.agent.client import Json
from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature
from corelot.agent.features.demotion import DemotionFeature
from corelot.agent.features.resctrl import ResctrlFeature
from corelot.agent.home import Home
from corelot.agent.latency.job_throttler import JobThrottler, jobs_of
from corelot.agent.latency.source import LatencySource
from corelot.agent.latency.watched_service import WatchedService, source_for
from corelot.agent.state.agent_state import State
from corelot.agent.state.events import Event, Kind
from corelot.agent.store.state_store import Store
from corelot.daemon.metrics import Metric
from corelot.host.linux.cgroup.disk_throttle import DiskThrottle
from corelot.host.linux.resctrl import Resctrl
from corelot.host.linux.usage.free_resources import stolen_seconds
from corelot.model.errors import CorelotError, explain
from corelot.model.workload import LatencyTarget, Launch, Qos

log = logging.getLogger(__name__)

_SETTLING_SECONDS = 0.05  # What was under way when a window began belongs to the last one.
_LONGEST_SETTLING_SECONDS = 4.0


def latency_features(
    home: Home, store: Store, boot: str, *, observe: bool, root: Path = Path("/")
) -> list[HostFeature[BaseController]]:
    """Return those that protect latency on any Linux machine. `root` is where its /sys is."""
    resctrl = ResctrlFeature(home.name, Resctrl(str(root / "sys")))
    interference = InterferenceFeature(store, boot, resctrl, observe=observe)
    return [interference] if observe else [DemotionFeature(store, boot), resctrl, interference]


def _launches(state: State) -> dict[str, Launch]:
    return {job: state.instances[job].workload.launch for job in jobs_of(state)}


class InterferenceFeature(HostFeature[BaseController]):
    """It runs one trial at a time."""

    _controller: BaseController

    def __init__(self, store: Store, boot: str, resctrl: ResctrlFeature, *, observe: bool) -> None:
        self._disk_throttle = DiskThrottle(store.undo_journal("disk_caps", boot, int))
        self._resctrl, self._only_observes = resctrl, observe
        self._services: dict[str, WatchedService] = {}
        self._sources: dict[LatencyTarget, tuple[LatencySource, asyncio.Task[None]]] = {}
        """Replicas share theirs. Each is a task, so a slow one holds up nothing else."""
        self._on_trial = ""
        """The service."""
        self._suspects: Mapping[Suspect, float] = {}
        self._held: Mapping[Suspect, float] = {}
        """The rates of those that the trial holds back in this window."""
        self._recorded: dict[tuple[str, Cause], str] = {}
        """What the history says is done, by service and cause."""
        self._launches: Mapping[str, Launch] = {}
        self._trials: Counter[str] = Counter()
        self._renewal: asyncio.Task[None] | None = None
        self._steal, self._stolen = StealDetector(), math.inf

    def start(self, controller: BaseController) -> None:
        self._controller = controller
        self._throttler = JobThrottler(controller, self._disk_throttle, self._resctrl)
        runs_trials = bool(controller.enforcer.root) and not self._only_observes
        controller.state = replace(controller.state, runs_trials=runs_trials)
        self._apply()  # The last agent may have died with caps in force.

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                last = await self._controller.next_sample()
                while True:
                    sample = await self._controller.next_sample()
                    with self._controller.problems.recording("watching services"):
                        self._observe(sample, sample.time - last.time, tasks)
                    last = sample
        finally:
            self._services = {}
            self._throttler.release()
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
        for service, each in self._restrictions():
            if (suspect := each.cause.suspect).job in placed:
                entry = {
                    "service": service,
                    "resource": each.cause.resource,
                    "rate": each.rate and round(each.rate, 3),
                    "action": self._throttler.describe(each),
                }
                placed[suspect.job].setdefault("throttles", []).append(entry)

    def routes(self) -> list[web.RouteDef]:
        async def why(request: web.Request) -> web.Response:
            from corelot.agent.api.why import explain_workload  # Only `corelot why` needs it.

            name, services = request.match_info["name"], self._services
            document = await explain_workload(name, self._controller, services, self._throttler)
            return web.json_response(
                document | {"on_trial": document["instance"] == self._on_trial}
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
            (name, each.cause.suspect.job, each.cause.resource.value): each.share
            # Of two limits for one resource, the tighter counts.
            for name, each in sorted(self._restrictions(), key=lambda pair: -pair[1].share)
        }
        text = "The share of its own rate that a job keeps, for the sake of a service."
        yield Metric("throttle_ratio", text, shares, ("name", "culprit", "resource"))
        trials = {outcome: self._trials[outcome] for outcome in ("found", "cleared", "abandoned")}
        yield Metric("trials_total", "Trials of batch work.", trials, ("outcome",))

    def _observe(self, sample: Sample, seconds: float, tasks: asyncio.TaskGroup) -> None:
        state = self._controller.state
        self._follow_services(state, tasks)
        held = {each.cause.suspect.job for _, each in self._restrictions()}
        held |= {each.job for each in self._suspects}
        matters = bool(held) or any(each.is_awake for each in self._services.values())
        used = self._throttler.measure(sample.instances, seconds, disks=matters, held=held)
        is_stolen = self._is_stolen(seconds, matters=matters and bool(used))
        self._follow_jobs(state, sample.time)
        for name in self._services.keys() & sample.instances.keys():
            service, usage = self._services[name], sample.instances[name]
            was_awake, service.is_awake = service.is_awake, bool(usage.cpu or usage.is_stalled)
            if was_awake or service.is_awake or service.source or service.monitor.throttles:
                reading = service.read(seconds, usage)
                if not is_stolen and name != self._on_trial:
                    service.monitor.observe(reading, used, has_source=service.has_source)
        urgent = {
            e.target
            for n, e in self._services.items()
            if e.monitor.throttles or n == self._on_trial
        }
        for target, (source, _) in self._sources.items():
            source.is_urgent = target in urgent
        self._apply()
        if self._throttler.has_write_quotas and (not self._renewal or self._renewal.done()):
            self._renewal = tasks.create_task(self._renew_write_quotas())
        if not (self._on_trial or is_stolen) and self._may_try(state):
            self._start_trial(sample.time, used, tasks)

    async def _renew_write_quotas(self) -> None:
        """A trial renews them between its windows, since each new quota lets a job run a little."""
        while self._throttler.has_write_quotas and not self._on_trial:
            self._apply()
            await asyncio.sleep(INTERVAL_SECONDS)

    def _is_stolen(self, seconds: float, *, matters: bool) -> bool:
        before, self._stolen = self._stolen, stolen_seconds() if matters else math.inf
        if math.inf in (before, self._stolen):
            return False
        cpus = len(self._controller.state.topology.cpus)
        return self._steal.is_unusual((self._stolen - before) / seconds / cpus)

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

    def _follow_jobs(self, state: State, now: float) -> None:
        """What a trial found of a job does not hold for another command under the same name."""
        before, self._launches = self._launches, _launches(state)
        same = {job for job, launch in self._launches.items() if before.get(job) == launch}
        for monitor in (each.monitor for each in self._services.values()):
            if monitor.throttles or monitor.cleared:
                monitor.keep_only(same, now)

    def _may_try(self, state: State) -> bool:
        """A pause in the middle of a trial would look like its effect."""
        return state.runs_trials and not state.suppression.pause

    def _start_trial(
        self, now: float, used: Mapping[Suspect, float], tasks: asyncio.TaskGroup
    ) -> None:
        for name, service in self._services.items() if used else ():
            # A runaway waits for what it has not asked for, which is no job's fault.
            is_due = service.is_awake and name not in self._controller.state.runaways
            suspects = service.monitor.suspects(now, used) if is_due else {}
            if rates := {s: n for s, n in suspects.items() if self._throttler.can_hold(s, n)}:
                # One that is throttled for another service does not show its own rate.
                for each in self._services.values():
                    rates |= {
                        s: n for s, n in each.monitor.throttles.own_rates.items() if s in rates
                    }
                self._on_trial, self._suspects = name, rates
                tasks.create_task(self._try(name, service, rates))
                return

    async def _try(self, name: str, service: WatchedService, rates: dict[Suspect, float]) -> None:
        began, verdict = time.monotonic(), None
        try:
            with suppress(OSError):
                verdict = await self._run_windows(name, service, rates)
        finally:
            self._on_trial, self._suspects, self._held = "", {}, {}
        if verdict is None:
            service.monitor.rest(time.monotonic())
        else:
            causes = [self._throttler.blame_buffered_writes(each, rates) for each in verdict.causes]
            verdict, separable = verdict._replace(causes=causes), self._throttler.separable(name)
            service.monitor.conclude(verdict, rates, began, time.monotonic(), separable)
            found = ", ".join(f"{e.suspect.job} ({e.resource})" for e in verdict.causes)
            log.info("%s: a trial found %s to harm it", name, found or "no batch work")
        self._trials[("found" if verdict.causes else "cleared") if verdict else "abandoned"] += 1
        self._apply()

    async def _run_windows(
        self, name: str, service: WatchedService, rates: Mapping[Suspect, float]
    ) -> Verdict | None:
        """Return None if the trial had to be abandoned."""
        signal, tried = service.monitor.signal, self._launches
        factor = service.source.urgent_request_factor if service.source else 1
        seconds = service.monitor.window_seconds(factor)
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
                await self._settle(held)
                reading = await service.measure(meter, seconds)
                launches = _launches(self._controller.state)
                if (
                    reading is None
                    or self._services.get(name) is not service
                    or any(job not in launches for job, _ in held)
                    or any(launches[job] != tried.get(job) for job, _ in rates if job in launches)
                    or (signal is Signal.LATENCY and not service.has_source)
                    or not self._may_try(self._controller.state)
                ):
                    return None
                held = steps.send(reading)
        except StopIteration as end:
            verdict: Verdict = end.value
            return verdict

    async def _settle(self, held: Collection[Suspect]) -> None:
        """Wait for the pages that they have dirtied too, while those get fewer."""
        deadline, before = time.monotonic() + _LONGEST_SETTLING_SECONDS, math.inf
        await asyncio.sleep(_SETTLING_SECONDS)
        while 0 < (left := self._throttler.still_writing(held)) < before:
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(3 * _SETTLING_SECONDS)
            before = left

    def _restrictions(self) -> Iterator[tuple[str, Restriction]]:
        for name, service in self._services.items():
            # At the floor during a trial, so that a cause which is known already hides no other.
            for each in service.monitor.throttles.restrictions(at_floor=name == self._on_trial):
                yield name, each

    def _apply(self) -> None:
        with self._controller.problems.recording("throttles"):
            self._throttler.apply(self._restrictions(), self._held, self._suspects)
        if not self._on_trial:
            self._record_throttles()

    def _record_throttles(self) -> None:
        before = self._recorded
        self._recorded = now = {
            (service, each.cause): self._throttler.describe(each)
            for service, each in self._restrictions()
        }
        changed = {
            key: now.get(key, "no longer limited")
            for key in before | now
            if before.get(key) != now.get(key)
        }
        self._controller.record(
            Event(
                cause.suspect.job,
                Kind.LIMIT,
                f"{action}; a trial found it to harm {service} ({cause.resource})",
            )
            for (service, cause), action in changed.items()
        )
