"""What would come of an `apply`, if all that it starts were to work. No I/O."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from corelot.agent.state import rollouts, transitions
from corelot.agent.state.agent_state import State
from corelot.agent.state.events import size_of, where
from corelot.agent.state.instance import EVICTIONS, Change, Exit, Instance, Phase
from corelot.allocate.placement import Placement
from corelot.formats.config.workloads import changed_keys
from corelot.formats.report.entries import Json
from corelot.host.enforcer import NOBODY


def played_out(state: State) -> State:
    """Return the state once all that is to stop has stopped, and all that fits has started."""
    while True:
        before = state.instances
        for name in [name for name, each in before.items() if each.ending]:
            state = transitions.ended(state, name, Exit(0))
        state = transitions.admit_queued(state)
        started = {
            name: replace(each.started(each.process or NOBODY).running(), unready=False)
            for name, each in state.instances.items()
            if not each.ending and (each.phase is Phase.STARTING or each.unready)
            if name in state.allocations
        }
        state = transitions.update_pools(replace(state, instances={**state.instances, **started}))
        if state.instances == before:
            return state


def actions(
    before: State, applied: State, after: State, changes: Mapping[str, Change]
) -> list[Json]:
    """Say what happens to each instance, also to those that the files do not name."""
    outcomes = rollouts.outcomes(before, after, changes)
    return [
        {"instance": name, "action": action, "message": message}
        for name in {**changes, **before.instances}
        for action, message in _actions(before, applied, after, name, outcomes.get(name))
    ]


def _actions(
    before: State, applied: State, after: State, name: str, change: Change | None
) -> Iterator[tuple[str, str]]:
    old, new = before.instances.get(name), after.instances.get(name)
    if new is None:
        if old and change:
            yield ("release" if old.is_external else "stop"), ""
        return
    was, now, refusal = before.placement(name), after.placement(name), after.refusals.get(name)
    why_not = f"it {refusal.message}" if refusal else ""
    if old and (new.evictions > old.evictions or applied.instances[name].ending in EVICTIONS):
        yield "evict", new.evicted_for
    elif change is Change.PENDING:
        yield "wait", why_not
    elif now is None:
        if change not in (None, Change.UNCHANGED):
            yield ("queue", why_not) if new.phase is Phase.QUEUED else ("update", "")
    elif not old or was is None:
        yield ("adopt" if new.is_external else "start"), f"on {where(now)}"
    else:
        yield from _of_placed(old, new, was, now, restarts=change is Change.RESTARTED)


def _of_placed(
    old: Instance, new: Instance, was: Placement, now: Placement, *, restarts: bool
) -> Iterator[tuple[str, str]]:
    keys = ", ".join(changed_keys(old.workload, new.wanted))
    if restarts:
        yield "restart", "; ".join(filter(None, (keys and f"for {keys}", f"on {where(now)}")))
    elif size_of(old.workload) != size_of(new.workload):
        yield "resize", f"from {size_of(old.workload)} to {size_of(new.workload)}, on {where(now)}"
    elif (was.cpus, was.numa_nodes) != (now.cpus, now.numa_nodes):
        yield "move", f"from {where(was)} to {where(now)}"
    elif keys:
        yield "update", keys
