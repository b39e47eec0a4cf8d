"""From one state of the agent to the next. No I/O: the agent stores the result, then applies it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from corelot.agent.state import preemption, reclaim, rollouts
from corelot.agent.state.agent_state import State, allocatable_of
from corelot.agent.state.instance import FINISHED, Change, Exit, Instance, Phase, StopReason
from corelot.allocate.admission import resizable
from corelot.allocate.allocatable import default_reserved
from corelot.allocate.hotplug import heal, refit
from corelot.allocate.node_state import Allocation, NodeState, may_spill
from corelot.allocate.placement import policy_of
from corelot.auction.batch import hold_auction
from corelot.auction.node_filters import mismatch
from corelot.auction.node_fit import readmit_for
from corelot.formats.qemu_command import without_incoming
from corelot.formats.text.limits import agent_instances
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import InputError, suggest
from corelot.model.node import AgentSettings
from corelot.model.node_constraints import OperatingSystem
from corelot.model.refusal import Reason, Refusal
from corelot.model.topology import Topology
from corelot.model.workload import MemoryPolicy, Qos, Workload, WorkloadType

KEPT_FOR_A_SERVICE = Refusal(Reason.EVICTED, lambda: "needs room that is kept for a service")


def apply(
    state: State, workloads: Sequence[Workload], *, prune: bool = False
) -> tuple[State, dict[str, Change]]:
    """Queue new instances and update changed ones.

    `prune` removes other workloads, apart from those of `corelot run`.
    """
    wanted = {workload.name for workload in workloads}
    if prune:
        wanted |= {each.workload.name for each in state.instances.values() if not each.attached}
    others = sum(each.workload.name not in wanted for each in state.instances.values())
    agent_instances().add(others + sum(len(workload.indices) for workload in workloads))
    check_case(state, [workload.name for workload in workloads])
    instances, changes = dict(state.instances), {}
    for workload in workloads:
        for index in workload.indices:
            name, one = workload.instance_name(index), replace(workload, indices=(index,))
            instances[name], changes[name] = _applied(instances.get(name), one)
    instances |= rollouts.begin(state.instances, instances, changes)
    surplus = [
        n for n, each in instances.items() if each.workload.name in wanted and n not in changes
    ]
    refusals = {
        n: r for n, r in state.refusals.items() if changes.get(n) in (None, Change.UNCHANGED)
    }
    state = _without(replace(state, instances=instances, refusals=refusals), surplus)
    state = update_pools(state)
    for name, change in changes.items():  # Only its new allocation tells that it gains a NUMA node.
        instance = state.instances[name]
        if change is Change.UPDATED and instance.own_process and name not in state.refusals:
            is_due = instance.ending or (instance.update and name not in state.awaiting)
            changes[name] = Change.RESTARTED if is_due else change
    return state, changes | dict.fromkeys(surplus, Change.REMOVED)


def check_case(state: State, names: Sequence[str]) -> None:
    """On Windows, names that differ only in case would share a log."""
    if state.os is not OperatingSystem.WINDOWS:
        return
    known = {each.workload.name for each in state.instances.values()}
    folded = {name.casefold(): name for name in known}
    for name in (name for name in names if name not in known):
        if (other := folded.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"{name} and {other} differ only in case, so on Windows they would share a log; "
                "rename one, or stop the old one first"
            )


def stop(state: State, names: Sequence[str]) -> tuple[State, list[str]]:
    """Remove workloads or single instances, and return the instances."""
    stopped = dict.fromkeys(each for name in names for each in instances_called(state, name))
    return update_pools(_without(state, stopped)), list(stopped)


def restart(state: State, names: Sequence[str]) -> tuple[State, dict[str, Change]]:
    """Restart workloads or single instances. A task that has ended runs again."""
    instances, changes = dict(state.instances), {}
    for name in (each for called in names for each in instances_called(state, called)):
        instance = replace(instances[name], rollout_error="", rejected=None)
        _check_restartable(instance)
        if instance.update and name in state.refusals:
            raise InputError(f"the update of {name} waits for room; apply one that fits first")
        changes[name] = Change.RESTARTED
        if instance.phase in FINISHED:
            instance = replace(instance.anew(instance.wanted), tsc_hz=instance.tsc_hz)
        elif instance.phase is Phase.QUEUED or instance.ending:
            changes[name] = Change.UNCHANGED
        else:
            instance = replace(instance, update=instance.wanted, restart_due=True)
        instances[name] = instance
    return update_pools(replace(state, instances=instances)), changes


def ready(state: State, name: str) -> State:
    return update_pools(rollouts.ready(state, name))


def not_ready(state: State, name: str, why: str) -> State:
    """`why` follows the name of the instance, as in "exited with status 1"."""
    return update_pools(_without(*rollouts.roll_back(state, name, why)))


def timed_out(state: State, name: str) -> State:
    instance = state.instances[name]
    return state.with_instance(replace(instance, ending=instance.ending or StopReason.TIMEOUT))


def gone(state: State, name: str, message: str) -> State:
    """Free the room of an instance whose process or container does not run."""
    before = state.instances[name]
    after = replace(before.anew(before.workload), phase=Phase.GONE, message=message)
    after = finished(replace(after, ran_on=state.placement(name)), before.wanted)
    node_state = state.node_state.without(name)
    return update_pools(replace(state.with_instance(after), node_state=node_state))


def instances_called(state: State, name: str) -> list[str]:
    """Return those of a workload, or the one instance. Raise `InputError` if there is none."""
    if not (found := state.named(name)):
        known = sorted({each.workload.name for each in state.instances.values()})
        advice = suggest(name, known) if known else "the agent has no workloads"
        raise InputError(f"nothing is called {name[:60]!r}; {advice}")
    return found


def stop_all(state: State) -> State:
    return update_pools(_without(state, state.instances))


def admit_queued(state: State, names: Collection[str] | None = None) -> State:
    """Admit these instances, or all that wait, as `plan` would. Record why the rest do not fit."""
    items = [each.item for n, each in state.admissible.items() if names is None or n in names]
    result = hold_auction(items, [state.node_info()], state.settings.auction)
    admitted = {n: replace(state.instances[n], phase=Phase.STARTING) for n in result.assignments}
    node_state = result.node_states[state.node]
    state = replace(state, instances={**state.instances, **admitted}, node_state=node_state)
    refusals = {
        name: preemption.blaming_units(state, state.instances[name].workload.request, refusal)
        for name, refusal in result.refusals.items()
    }
    state = replace(state, refusals={**state.refusals, **refusals})
    # A new replica that is refused no longer holds up a rollout.
    is_due = admitted or any(state.instances[name].unready for name in refusals)
    return update_pools(state) if is_due else state


def ended(state: State, name: str, how: Exit) -> State:
    """Record that an instance's whole tree is gone."""
    before = state.instances[name]
    after = before.ended(how)
    if after is None:
        return update_pools(_without(state.with_instance(replace(before, process=None)), [name]))
    if after.phase in FINISHED:
        after = finished(replace(after, ran_on=state.placement(name)), after.wanted)
    elif after.phase is Phase.BACKOFF and rollouts.fails_by_exiting(after):
        why = after.message.removeprefix("it ")
        return not_ready(state.with_instance(after), name, why)
    elif after.phase is not Phase.QUEUED:
        return update_pools(state.with_instance(after))
    return update_pools(
        replace(state.with_instance(after), node_state=state.node_state.without(name))
    )


def finished(task: Instance, workload: Workload) -> Instance:
    """Apply a workload to a task that has ended. Only another process is a reason to run again."""
    if _same_process(task.workload, workload):
        return replace(task, workload=workload, update=None)
    return task.anew(workload)


def with_topology(
    state: State, topology: Topology, settings: AgentSettings, neighbour_cpus: CpuSet | None = None
) -> State:
    """Follow a change of the machine, of the settings, or of what other agents have dedicated."""
    old = state.node_state
    if neighbour_cpus is None:
        known = old.allocatable.node_config.neighbour_cpus
        neighbour_cpus = EMPTY if settings.ignore_neighbours else known
    reserved = state.default_reserved if old.allocations else default_reserved(topology)
    allocatable = allocatable_of(state.node, topology, settings, reserved, neighbour_cpus)
    node_state = replace(refit(allocatable, old.allocations), withheld=old.withheld)
    if allocatable.node_config.schedule != old.allocatable.node_config.schedule:
        state = replace(state, period=None)
    return update_pools(
        replace(state, settings=settings, default_reserved=reserved, node_state=node_state)
    )


def with_neighbours(state: State, theirs: CpuSet) -> State:
    """Give up CPUs that other agents have dedicated, but none that shared work was admitted on."""
    node_state, topology = state.node_state, state.topology
    before = node_state.allocatable.node_config.neighbour_cpus
    theirs &= topology.cpus - node_state.allocatable.reserved
    poolable = node_state.unallocated | before - topology.isolated
    spare = max(len(poolable) - node_state.demand.floor, 0)
    unspared = sorted(theirs & poolable, key=lambda cpu: cpu not in before)[spare:]
    after = theirs - CpuSet.of(unspared)
    return state if after == before else with_topology(state, topology, state.settings, after)


def update_pools(state: State) -> State:
    """Put free room to use, first for what is degraded and then for updates, and lay out pools.

    Services that still have none evict reclaimed work.
    """
    state = replace(state, node_state=heal(_spilling(state)))
    while True:
        before = state.node_state
        state = _try_updates(state)
        if state.node_state is before:
            state = preemption.make_room(state)
        if state.node_state is before:  # One that shrank or went may have made room for another.
            break
    waiting = {
        n for n, each in state.instances.items() if each.phase is Phase.QUEUED or each.update
    }
    refusals = {name: refusal for name, refusal in state.refusals.items() if name in waiting}
    return reclaim.laid_out(replace(rollouts.without_finished(state), refusals=refusals))


def _check_restartable(instance: Instance) -> None:
    name, launch = instance.workload.name, instance.workload.launch
    if launch.unit:
        raise InputError(f"systemd runs {name}; use `systemctl restart {launch.unit}`")
    if launch.is_external or instance.attached:
        raise InputError(f"the agent did not start {name}, and cannot start it again")
    if instance.migrated:
        raise InputError(f"the guest of {name} has moved away, and would then run twice")


def _spilling(state: State) -> NodeState:
    """Let work that was held to its NUMA nodes spill from them, once its process has ended."""
    node_state = state.node_state
    for name, allocation in state.allocations.items():
        if not allocation.spills and may_spill(allocation.request, allocation.numa_nodes):
            instance = state.instances[name]
            if not instance.process or instance.phase is Phase.INACTIVE:
                node_state = node_state.with_allocation(name, replace(allocation, spills=True))
    return node_state


def _applied(old: Instance | None, workload: Workload) -> tuple[Instance, Change]:
    if old is None:
        return Instance(workload=workload), Change.CREATED
    if old.attached:
        raise InputError(f"{workload.name} was started by `corelot run`; stop it, or rename this")
    if workload.type is WorkloadType.VM and old.phase is Phase.FAILED and not old.migrated:
        return replace(old.anew(workload), tsc_hz=old.tsc_hz), Change.RESTARTED
    if old.process and workload.vcpu_mismatch and workload != old.wanted:
        raise InputError(
            f"{workload.name} would be shut down and not start again: {workload.vcpu_mismatch}"
        )
    if workload == old.wanted and old.ending is not StopReason.REMOVE:
        return old, Change.UNCHANGED
    if old.ending:
        return replace(old, update=workload, ending=StopReason.UPDATE), Change.RESTARTED
    if old.phase is Phase.QUEUED:
        return old.anew(workload), Change.UPDATED
    if old.phase in FINISHED:
        new, restart = finished(old, workload), not _same_process(old.workload, workload)
    else:
        is_needless = workload == old.workload and not old.restart_due
        new = replace(old, update=None if is_needless else workload)
        restart = _takes_restart(old, workload)
    stays_up = old.is_external and workload.launch.is_external
    return new, Change.RESTARTED if restart and not stays_up else Change.UPDATED


def _same_process(old: Workload, new: Workload) -> bool:
    # A VM that has arrived need not keep the flag that it was received with.
    arrived = old.type is WorkloadType.VM and new.launch.command == without_incoming(
        old.launch.command
    )
    launch = replace(old.launch, command=new.launch.command) if arrived else old.launch
    return (launch, old.type) == (new.launch, new.type)


def _takes_restart(instance: Instance, new: Workload) -> bool:
    old, rate = instance.workload, instance.tsc_hz
    if old.launch.unit:  # It is moved as it runs.
        return old.launch.unit != new.launch.unit
    if instance.restart_due:
        return True
    # Writing down the rate that it has changes nothing.
    other_rate = new.constraints.tsc_hz not in (None, rate) or (
        new.lacks_rate and not old.lacks_rate and not rate
    )
    return other_rate or not _same_process(old, new) or not resizable(old.request, new.request)


def _try_updates(state: State) -> State:
    """Replicas that are down anyway go first. The others wait until those work."""
    if not (due := [each for each in state.instances.values() if each.update and not each.ending]):
        return state
    restarting: defaultdict[str, set[str]] = defaultdict(set)
    for name, each in state.instances.items():
        if rollouts.is_restarting(state, name):
            restarting[each.workload.name].add(name)
    for instance in sorted(due, key=lambda each: each.process is not None):
        name, busy = instance.name, restarting[instance.workload.name]
        # A gang is of no use in part, so it gains nothing from taking turns.
        has_turn = instance.wanted.gang or not busy or name in busy
        state = _try_update(state, instance, has_turn=has_turn)
        if rollouts.is_restarting(state, name):
            busy.add(name)
    return state


def _try_update(state: State, instance: Instance, *, has_turn: bool) -> State:
    """A process is stopped for an update only once the update has its room."""
    name, old, new = instance.name, instance.workload, instance.wanted
    restarts = _takes_restart(instance, new)
    if instance.process and restarts and not has_turn:
        return state
    allocation = _readmit(state, name, new)
    if isinstance(allocation, Refusal):
        # A service goes on as it was, also through its restarts. An outdated task must not begin.
        as_it_was = state.allocations[name].request == old.request
        if instance.process or (old.type is WorkloadType.SERVICE and as_it_was):
            refusal = preemption.blaming_units(state, new.request, allocation)
            return replace(state, refusals={**state.refusals, name: refusal})
        queued = state.with_instance(replace(instance.anew(new), restarts=instance.restarts))
        return replace(queued, node_state=state.node_state.without(name))
    # Only a process itself can extend its memory policy to another NUMA node.
    other_nodes = allocation.numa_nodes != state.allocations[name].numa_nodes
    if not instance.process:
        instance = replace(
            instance.anew(new),
            phase=Phase.STARTING,
            restarts=instance.restarts,
            tsc_hz=instance.tsc_hz,
            unready=rollouts.is_rolled_out(new) and (restarts or instance.unready),
        )
    elif restarts or (instance.own_process and other_nodes):
        if not has_turn:
            return state
        instance = replace(instance, ending=StopReason.UPDATE, unready=rollouts.is_rolled_out(new))
    else:
        instance = replace(instance, workload=new, update=None)
        if allocation.spills and policy_of(state.allocations[name]) is MemoryPolicy.BIND:
            allocation = replace(allocation, spills=False)
    refusals = {other: refusal for other, refusal in state.refusals.items() if other != name}
    node_state = state.node_state.with_allocation(name, allocation)
    return replace(state.with_instance(instance), node_state=node_state, refusals=refusals)


def _readmit(state: State, name: str, new: Workload) -> Allocation | Refusal:
    node_state = state.node_state
    allocation = mismatch(state.node, state.attributes, new.constraints) or readmit_for(
        node_state, name, new.request
    )
    if isinstance(allocation, Allocation) and new.request.qos is Qos.RECLAIMED:
        after = replace(state, node_state=node_state.with_allocation(name, allocation))
        if allocation is not node_state.allocations[name] and preemption.displaces(
            state, after, name
        ):
            return KEPT_FOR_A_SERVICE
    return allocation


def _without(state: State, names: Iterable[str]) -> State:
    """Forget instances. One with a process stays, with its CPUs, until that has been stopped."""
    instances, node_state = dict(state.instances), state.node_state
    for name in names:
        if instances[name].process:
            instances[name] = replace(instances[name], ending=StopReason.REMOVE, update=None)
        else:
            del instances[name]
            node_state = node_state.without(name)
    return replace(state, instances=instances, node_state=node_state)
