"""What happened between two states of the agent, and why. No I/O."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import FINISHED, Instance, Phase, StopReason
from corelot.allocate.placement import Placement
from corelot.formats.config.workloads import changed_keys
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import format_bytes, format_millicores
from corelot.model.workload import Qos, Workload


class Kind(StrEnum):
    """What an event tells of."""

    APPLY = "apply"
    QUEUE = "queue"
    START = "start"
    RESTART = "restart"
    READY = "ready"
    ROLLBACK = "rollback"
    RESIZE = "resize"
    MOVE = "move"
    EVICT = "evict"
    EXIT = "exit"
    STOP = "stop"
    LIMIT = "limit"
    PAUSE = "pause"
    RESUME = "resume"
    POOL = "pool"


class Event(NamedTuple):
    """One line of the history."""

    instance: str
    """Empty for the machine as a whole."""
    kind: Kind
    message: str
    is_minor: bool = False
    """It only follows from another event, and many of its kind can come at once."""


_WHY_STOPPED = {
    StopReason.REMOVE: "it was removed",
    StopReason.UPDATE: "it is to restart",
    StopReason.SHUTDOWN: "the host is shutting down",
}


def where(placement: Placement) -> str:
    cpus = f"CPU{'s' * (len(placement.cpus) > 1)} {placement.cpus}" if placement.cpus else "no CPU"
    return f"{cpus} ({placement.pool})"


def size_of(workload: Workload) -> str:
    request = workload.request
    memory = f" and memory {format_bytes(request.memory)}" if request.memory else ""
    return f"cpu {format_millicores(request.millicores)}{memory}"


def between(old: State, new: State) -> Iterator[Event]:
    if new.settings != old.settings:
        yield Event("", Kind.APPLY, "the agent's settings changed")
    if new.instances is not old.instances or new.refusals is not old.refusals:
        for name, was in old.instances.items():
            if name not in new.instances:
                yield _removal(was)
        for name, now in new.instances.items():
            before = old.instances.get(name)
            if now is not before:
                yield from (Event(name, *each) for each in _changes(before, now, new))
            if (refusal := new.refusals.get(name)) and name not in old.refusals:
                yield Event(
                    name, Kind.QUEUE, f"{'its update' if now.update else 'it'} {refusal.message}"
                )
    yield from _moves(old, new)
    yield from _pauses(old, new)
    for name in new.demoted.keys() - old.demoted.keys():
        yield Event(name, Kind.LIMIT, f"at idle priority beyond its request: {new.demoted[name]}")
    for name in old.demoted.keys() - new.demoted.keys():
        yield Event(name, Kind.LIMIT, "it has its normal priority again")


def _removal(instance: Instance) -> Event:
    if instance.ending is StopReason.TIMEOUT:
        return Event(instance.name, Kind.EXIT, "it ran past its timeout, and was stopped")
    if instance.attached and not instance.ending:
        return Event(instance.name, Kind.EXIT, "its processes have ended")
    message = "it was removed" + ", and has its own settings back" * instance.is_external
    return Event(instance.name, Kind.STOP, message)


def _changes(was: Instance | None, now: Instance, state: State) -> Iterator[tuple[Kind, str]]:
    if was is None:
        how = "by `corelot run`, " * now.attached
        yield (
            Kind.APPLY,
            f"created {how}as {now.workload.request.qos}, with {size_of(now.workload)}",
        )
        was = Instance(workload=now.workload)
    if was.process and was.process != now.process and was.phase is not Phase.INACTIVE:
        yield from _end(was, now)
    if now.rollout_error and not was.rollout_error:
        outcome = "the change is undone" if was.previous else "the rollout ends"
        yield Kind.ROLLBACK, f"{outcome}, because {now.rollout_error}"
    elif now.wanted != was.wanted and not now.rollout_error:
        # Never the values, since those of `env` can be secret.
        yield Kind.APPLY, f"changed {', '.join(changed_keys(was.wanted, now.wanted))}"
    yield from _consequences(was, now)
    yield from _progress(was, now, state)


def _consequences(was: Instance, now: Instance) -> Iterator[tuple[Kind, str]]:
    if now.evictions > was.evictions:
        yield Kind.EVICT, f"because {now.evicted_for}"
    if now.ending is StopReason.UPDATE and not was.ending and now.own_process:
        yield Kind.RESTART, _why_restarted(now)
    if size_of(now.workload) != size_of(was.workload):
        yield Kind.RESIZE, f"from {size_of(was.workload)} to {size_of(now.workload)}, as applied"


def _progress(was: Instance, now: Instance, state: State) -> Iterator[tuple[Kind, str]]:
    if now.phase is Phase.GONE and was.phase is not Phase.GONE:
        yield Kind.EXIT, now.message
    if now.process and now.process.started and now.process != was.process:
        placed = state.placement(now.name)
        what = f"process {now.process.pid}" if now.process.pid else now.unit
        started = f"{what} runs on {where(placed)}" if placed else f"{what} runs"
        if was.phase is Phase.BACKOFF:
            yield Kind.RESTART, f"{started}, after: {was.message}"
        else:
            yield Kind.START, started
    if (
        was.unready
        and not now.unready
        and now.phase is Phase.RUNNING
        and now.process == was.process
        and now.rollout_error == was.rollout_error
    ):
        probe = now.workload.ready and now.workload.ready.probe
        yield Kind.READY, "it answers its probe" if probe else "it has stayed up"


def _end(was: Instance, now: Instance) -> Iterator[tuple[Kind, str]]:
    if was.is_external:
        if not was.ending:
            yield Kind.EXIT, "its processes have ended"
    elif was.ending in _WHY_STOPPED:
        yield Kind.STOP, _WHY_STOPPED[was.ending] + (now.last_exit and f"; it {now.last_exit}")
    elif now.rollout_error != was.rollout_error and not was.ending:
        yield Kind.EXIT, now.rollout_error.removeprefix(f"{now.name} ")
    elif now.phase is Phase.BACKOFF or now.phase in FINISHED:
        yield Kind.EXIT, now.message or "it succeeded"


def _why_restarted(instance: Instance) -> str:
    if instance.rollout_error:
        return "to go back to what it was before the change"
    if keys := changed_keys(instance.workload, instance.wanted):
        return f"for the change of {', '.join(keys)}"
    return "`corelot restart` asked for it"


def _moves(old: State, new: State) -> Iterator[Event]:
    """A pool that follows its load has an event of its own, and its members have none."""
    if new.allocations is old.allocations and new.advice.members == old.advice.members:
        return
    for name, allocation in new.allocations.items():
        earlier = old.allocations.get(name)
        is_advised = old.advice.members.get(name) != new.advice.members.get(name)
        only_follows = earlier is allocation and not is_advised
        if earlier is None or (only_follows and (allocation.cpus or new.pools == old.pools)):
            continue
        was, now = old.placement(name), new.placement(name)
        if not (was and now and was.cpus and now.cpus) or where(was) == where(now):
            continue
        if only_follows:
            why = "with its pool, because other work came, went or changed"
        elif earlier.request != allocation.request:
            why = "as applied"
        else:
            why = "as advised" if is_advised else "because the usable or free CPUs have changed"
        yield Event(name, Kind.MOVE, f"from {where(was)} to {where(now)}, {why}", only_follows)


def _pauses(old: State, new: State) -> Iterator[Event]:
    if new.settings.observe or (old.pools, old.suppression) == (new.pools, new.suppression):
        return
    for name, allocation in new.allocations.items():
        if allocation.request.qos is not Qos.RECLAIMED or not new.instances[name].process:
            continue
        if name in old.allocations and (paused := _is_paused(new, name)) != _is_paused(old, name):
            if paused:
                yield Event(name, Kind.PAUSE, new.suppression.pause or "no CPU is left for it")
            else:
                yield Event(name, Kind.RESUME, "it has a CPU again")


def _is_paused(state: State, name: str) -> bool:
    return name in state.suppression.paused or state.cpus_of(name) == EMPTY
