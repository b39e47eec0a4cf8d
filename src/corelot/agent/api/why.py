"""The document of `corelot why`: how a service fares, where its time goes, and who is to blame."""

import asyncio
import time
from collections.abc import Iterator, Mapping

from corelot.advise.interference.harm import Reading, Resource, Signal
from corelot.advise.interference.likely_causes import Consumer, likely_causes
from corelot.advise.interference.service_monitor import ServiceMonitor
from corelot.advise.interference.trial import Limit
from corelot.advise.usage import Usage
from corelot.agent.client import Json
from corelot.agent.controller import BaseController
from corelot.agent.latency.job_throttler import JobThrottler
from corelot.agent.latency.watched_service import WatchedService
from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.host.linux.usage.consumers import Survey, survey
from corelot.model.errors import CorelotError, InputError
from corelot.model.quantity import MIB, MILLI, format_resource_rate
from corelot.model.workload import Qos

_SURVEY_SECONDS = 1.0
_INTERRUPTS = "interrupts"
_HEAVY_INTERRUPTS = 0.15  # CPUs. The kernel does not count their time as a thread's wait.


async def explain_workload(
    name: str,
    controller: BaseController,
    services: Mapping[str, WatchedService],
    throttler: JobThrottler,
) -> Json:
    """Of several instances, this explains the one that fares worst."""
    state = controller.state
    names = transitions.instances_called(state, name)
    if state.instances[names[0]].workload.request.qos is Qos.RECLAIMED:
        raise InputError(f"{name} is reclaimed work, which yields to all else; name a service")
    if not (running := [each for each in names if each in controller.wanted]):
        raise CorelotError(f"{name} is not running; see `corelot status`")

    def trouble(instance: str) -> tuple[bool, bool]:
        monitor = services[instance].monitor if instance in services else ServiceMonitor(None)
        return monitor.suffers, bool(monitor.throttles)

    name = max(running, key=trouble)
    usage, seen = await _look_at(name, controller)
    service = services.get(name)
    monitor = service.monitor if service else ServiceMonitor(None)
    disk = max(usage.disk_stall, seen.uninterruptible - usage.memory_stall)
    reading = Reading(1.0, usage.cpu, usage.wait, disk, usage.memory_stall)
    causes = sorted(_proven(monitor, throttler), key=lambda cause: -cause["relief"])
    tried = {each.job for each in monitor.cleared} | {each["culprit"] for each in causes}
    likely = [e for e in _likely(name, controller, reading, seen) if e["culprit"] not in tried]
    if name in state.runaways:
        likely = [_runaway(name, state, usage), *(e for e in likely if e["resource"] != "cpu")]
    suffers = monitor.suffers
    if monitor.signal is Signal.STALLS:  # A stall that has become usual counts if it has a cause.
        suffers = monitor.is_stalled(reading) or bool(likely)
    causes += likely if suffers else ()
    times = {"running": usage.cpu, "throttled": usage.throttled}
    times |= {f"{resource}_stall": share for resource, share in reading.stalls.items()}
    return {
        "instance": name,
        "signal": monitor.signal,
        "suffers": suffers,
        "latency": service and service.latency_entry(),
        "time": {key: round(value, 3) for key, value in times.items()},
        "causes": causes,
        "cleared": sorted({s.job for s in monitor.cleared} - {each["culprit"] for each in causes}),
    }


async def _look_at(name: str, controller: BaseController) -> tuple[Usage, Survey]:
    enforcer, wanted = controller.enforcer, controller.wanted[name]
    pids, meter = enforcer.members(name), enforcer.meter(name)
    cpus = controller.state.topology.cpus if controller.state.settings.observe else wanted.cpus
    if meter:
        meter.read(time.monotonic())
    seen = await asyncio.to_thread(survey, pids, cpus, _SURVEY_SECONDS)
    return (meter and meter.read(time.monotonic())) or Usage(), seen


def _proven(monitor: ServiceMonitor, throttler: JobThrottler) -> Iterator[Json]:
    restrictions = list(monitor.throttles.restrictions())
    paused = {e.cause.suspect.job for e in restrictions if e.cause.suspect.limit is Limit.PAUSE}
    for each in restrictions:
        cause, suspect = each.cause, each.cause.suspect
        if suspect.job in paused and suspect.limit is not Limit.PAUSE:
            continue
        if cause.signal is Signal.LATENCY:
            before, after = map(Signal.LATENCY.harm, (cause.free, cause.held))
            effect = f"{before:.1%} of requests were slow while it ran, and {after:.1%}"
        else:
            before, after = (sum(each.stalls.values()) for each in (cause.free, cause.held))
            effect = f"the service stalled {before:.0%} of the time while it ran, and {after:.0%}"
        held = "it was held back" + f" with {cause.held_with} more" * bool(cause.held_with)
        yield {
            "culprit": suspect.job,
            "resource": cause.resource,
            "proven": True,
            "relief": round(before - after, 4),
            "evidence": f"in {cause.pairs} pairs of windows, {effect} while {held}",
            "action": throttler.describe(each)
            + f", {each.share:.1%} of what it used" * bool(each.rate),
        }


def _runaway(name: str, state: State, usage: Usage) -> Json:
    """It waits for CPU time that it has not requested, whoever gets that."""
    requested = state.instances[name].workload.request.millicores / MILLI
    return {
        "culprit": name,
        "resource": Resource.CPU,
        "proven": False,
        "evidence": f"it wants {usage.demand:.2f} CPUs and requests {requested:g}",
        "action": "as a runaway, it yields to the others in its pool; raise its `cpu`",
    }


def _likely(
    name: str, controller: BaseController, reading: Reading, seen: Survey
) -> Iterator[Json]:
    consumers = _consumers(controller, seen)
    own = consumers.pop(name, Consumer(name, {}))
    stalls = reading.stalls
    if seen.interrupts >= _HEAVY_INTERRUPTS:
        stalls[Resource.CPU] += seen.interrupts
    for consumer, resource in likely_causes(stalls, own, consumers.values()):
        use = consumer.uses[resource]
        amount = (
            f"{use / MIB:,.0f}Mi"
            if resource is Resource.MEMORY
            else format_resource_rate(resource, use)
        )
        busiest = f"; the busiest device is {seen.busiest_interrupt}"
        yield {
            "culprit": consumer.name,
            "resource": resource,
            "proven": False,
            **({"pid": consumer.pid} if consumer.pid else {}),
            "evidence": f"it uses {amount}, and the service stalls on that for "
            f"{min(stalls[resource], 1):.0%} of the time"
            + busiest
            * bool(consumer.name == _INTERRUPTS and seen.busiest_interrupt),
            "action": f"none, because {_why_untouched(consumer, controller)}",
        }


def _consumers(controller: BaseController, seen: Survey) -> dict[str, Consumer]:
    """Add up the processes of each instance. Any other process stands for itself."""
    instances = controller.wanted.keys() & controller.state.instances.keys()
    owners = {pid: name for name in instances for pid in controller.enforcer.members(name)}
    found = {_INTERRUPTS: Consumer(_INTERRUPTS, {Resource.CPU: seen.interrupts})}
    for pid, use in seen.processes.items():
        name = owners.get(pid) or f"{use.name} (process {pid})"
        uses = {Resource.CPU: use.cpu, Resource.DISK: use.disk, Resource.MEMORY: use.memory}
        if name in found:
            uses = {resource: n + found[name].uses[resource] for resource, n in uses.items()}
        found[name] = Consumer(name, uses, None if pid in owners else pid)
    return found


def _why_untouched(consumer: Consumer, controller: BaseController) -> str:
    state = controller.state
    if consumer.name == _INTERRUPTS:
        return "corelot moves interrupts only off dedicated CPUs"
    if consumer.name not in state.instances:
        return "corelot does not manage it"
    if controller.enforcer.method in ("observe", "none"):
        return "the agent only observes"
    if consumer.name not in state.reclaimed:
        return "only reclaimed work is throttled"
    if not controller.enforcer.cgroup_folders(consumer.name):
        return "throttling needs cgroups"
    return "no trial has confirmed it yet"
