"""Restart the replicas of a service one at a time, and roll back a change that fails. No I/O."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Change, Instance, Phase, Revision, StopReason
from corelot.model.workload import Workload, WorkloadType


def is_rolled_out(workload: Workload) -> bool:
    return workload.type is WorkloadType.SERVICE and not workload.launch.is_external


def begin(
    before: Mapping[str, Instance], after: Mapping[str, Instance], changes: Mapping[str, Change]
) -> dict[str, Instance]:
    """Return the instances of an `apply`, each with the revision that it would go back to."""
    restarting = {after[n].workload.name for n, c in changes.items() if c is Change.RESTARTED}
    found = {}
    for name, change in changes.items():
        old, new = before.get(name), after[name]
        if change is not Change.UNCHANGED and is_rolled_out(new.wanted):
            if old and is_rolled_out(old.workload):
                working = old.wanted if old.rollout_error else old.workload
                new = replace(new, previous=old.previous or Revision(working, old.inherited))
            elif not old and new.workload.name in restarting:
                new = replace(new, previous=Revision(), unready=True)
            elif not old and new.workload.ready:
                new = replace(new, unready=True)
        if new.rollout_error:
            # One that was not rolled back has yet to show that it works.
            unready = new.unready or not new.rejected
            new = replace(new, rollout_error="", rejected=None, unready=unready)
        found[name] = new
    return found


def is_restarting(state: State, name: str) -> bool:
    """Tell whether it holds up the other replicas of its workload."""
    instance = state.instances[name]
    is_under_way = instance.ending is StopReason.UPDATE or instance.unready
    is_placed_soon = instance.phase is Phase.QUEUED and not (
        instance.held or name in state.refusals or name in state.deferred
    )
    return (
        is_under_way
        and (name in state.allocations or is_placed_soon)
        and is_rolled_out(instance.wanted)
    )


def fails_by_exiting(instance: Instance) -> bool:
    """An exit counts against a change until that has reached all replicas."""
    earlier = instance.previous and instance.previous.workload
    is_changed = instance.previous is not None and earlier != instance.workload
    return instance.unready or (is_changed and not instance.update)


def without_rejected(state: State, workloads: Sequence[Workload]) -> list[Workload]:
    """Leave out what was rolled back, so that an agent which starts does not try it again."""
    rejected = [each.rejected for each in state.instances.values() if each.rejected]
    names = {
        workload.name
        for workload in workloads
        for each in rejected
        if each.indices[0] in workload.indices and replace(workload, indices=each.indices) == each
    }
    return [each for each in workloads if each.name not in names]


def ready(state: State, name: str) -> State:
    return state.with_instance(replace(state.instances[name], unready=False))


def roll_back(state: State, name: str, why: str) -> tuple[State, list[str]]:
    """Undo the rollout in which an instance has failed. Also return those that it had created."""
    failed = state.instances[name]
    state = ready(state, name)
    if failed.update:  # Something newer has been applied, and gets its own chance.
        return state, []
    error, changed, created = f"{name} {why}", {}, []
    for other in state.named(failed.workload.name):
        instance = state.instances[other]
        if instance.restart_due and not instance.ending:
            instance = replace(instance, update=None, restart_due=False)
        if instance.previous and instance.ending is not StopReason.REMOVE:
            if earlier := instance.previous.workload:
                instance = _going_back(instance, earlier, is_placed=other in state.allocations)
            else:
                created.append(other)
        changed[other] = replace(instance, rollout_error=instance.rollout_error or error)
    return replace(state, instances={**state.instances, **changed}), created


def without_finished(state: State) -> State:
    """Forget the earlier revisions of workloads whose replicas have all been updated.

    An update that waits for room may do so for days, and then keeps only its own.
    """
    if not (kept := {n: each for n, each in state.instances.items() if each.previous}):
        return state
    unfinished = {
        each.workload.name
        for name, each in state.instances.items()
        if (each.update and name not in state.refusals) or is_restarting(state, name)
    }
    done = {
        name: replace(each, previous=None)
        for name, each in kept.items()
        if each.workload.name not in unfinished and not each.update
    }
    return replace(state, instances={**state.instances, **done}) if done else state


def outcomes(before: State, after: State, changes: Mapping[str, Change]) -> dict[str, Change]:
    """Say what has come of the changes that were asked of the state `before`."""
    found = dict(changes)
    failed = {each.workload.name for each in after.instances.values() if each.rollout_error}
    for name, change in changes.items():
        old, new = before.instances.get(name), after.instances.get(name)
        if change is Change.REMOVED:
            continue
        if new is None:
            if name.rpartition(".")[0] in failed:
                found[name] = Change.ROLLED_BACK
        elif new.rollout_error and old:
            is_untouched = old.process and old.process == new.process and not new.update
            if change is not Change.UNCHANGED:
                found[name] = Change.UNCHANGED if is_untouched else Change.ROLLED_BACK
        elif new.rollout_error and new.ending:
            found[name] = Change.ROLLED_BACK
        elif new.update and not new.ending:
            found[name] = Change.PENDING
    return found


def _going_back(instance: Instance, earlier: Workload, *, is_placed: bool) -> Instance:
    assert instance.previous
    inherited, rejected = instance.previous.inherited, instance.wanted
    instance = replace(instance, previous=None, inherited=inherited, rejected=rejected)
    if not is_placed:
        return instance.anew(earlier)
    # One that is being stopped has the allocation of the update already.
    is_untouched = earlier == instance.workload and not instance.ending
    return replace(instance, update=None if is_untouched else earlier)
