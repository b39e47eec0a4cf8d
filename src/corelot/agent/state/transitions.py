"""From one state of the agent to the next. No I/O: the agent stores the result, then applies it."""

from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum

from msgspec.structs import replace

from corelot.agent.state import preemption, reclaim
from corelot.agent.state.agent_state import State, allocatable_of
from corelot.agent.state.instance import FINISHED, Exit, Instance, Phase, StopReason
from corelot.allocate.admission import resizable
from corelot.allocate.allocatable import default_reserved
from corelot.allocate.hotplug import heal, refit
from corelot.allocate.node_state import Allocation, NodeState, may_spill
from corelot.allocate.placement import policy_of
from corelot.auction.batch import hold_auction
from corelot.auction.node_filters import mismatch
from corelot.auction.node_fit import readmit_for, try_node
from corelot.formats.qemu_command import without_incoming
from corelot.formats.text.limits import agent_instances
from corelot.host.enforcer import ProcessId
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError, InputError, suggest
from corelot.model.node import AgentSettings
from corelot.model.refusal import Reason, Refusal, some_of
from corelot.model.topology import Topology
from corelot.model.workload import MemoryPolicy, Qos, Workload, WorkloadType

_MOST_HOLDERS_NAMED = 8
_KEPT_FOR_A_SERVICE = Refusal(Reason.EVICTED, lambda: "needs room that is kept for a service")


class Change(StrEnum):
    """What `apply` means for one instance."""

    CREATED = "created"
    UNCHANGED = "unchanged"
    UPDATED = "updated"
    RESTARTED = "restarted"
    REMOVED = "removed"


def apply(state: State, workloads: Sequence[Workload]) -> tuple[State, dict[str, Change]]:
    """Queue new instances and update changed ones. Other workloads are left as they are."""
    wanted = {workload.name: workload for workload in workloads}
    others = sum(each.workload.name not in wanted for each in state.instances.values())
    agent_instances().add(others + sum(len(workload.indices) for workload in workloads))
    instances, changes = dict(state.instances), {}
    for workload in workloads:
        for index in workload.indices:
            name, one = workload.instance_name(index), replace(workload, indices=(index,))
            instances[name], changes[name] = _applied(instances.get(name), one)
    surplus = [
        n for n, each in instances.items() if each.workload.name in wanted and n not in changes
    ]
    refusals = {
        n: r for n, r in state.refusals.items() if changes.get(n) in (None, Change.UNCHANGED)
    }
    state = _without(replace(state, instances=instances, refusals=refusals), surplus)
    state = update_pools(state)
    for name, change in changes.items():  # Only its new allocation tells that it gains a NUMA node.
        if change is Change.UPDATED and state.instances[name].ending:
            changes[name] = Change.RESTARTED
    return state, changes | dict.fromkeys(surplus, Change.REMOVED)


def stop(state: State, names: Sequence[str]) -> tuple[State, list[str]]:
    """Remove workloads or single instances, and return the instances."""
    stopped = dict.fromkeys(each for name in names for each in instances_called(state, name))
    return update_pools(_without(state, stopped)), list(stopped)


def instances_called(state: State, name: str) -> list[str]:
    """Return those of a workload, or the one instance. Raise `InputError` if there is none."""
    if not (found := state.named(name)):
        known = sorted({each.workload.name for each in state.instances.values()})
        advice = suggest(name, known) if known else "the agent has no workloads"
        raise InputError(f"nothing is called {name[:60]!r}; {advice}")
    return found


def stop_all(state: State) -> State:
    return update_pools(_without(state, state.instances))


def expect(state: State, workload: Workload, process: ProcessId) -> State:
    """Evict what is in the way of a process. Attach it once it is no longer `awaiting`."""
    _check_attachable(state, workload, process)
    name = workload.instance_name(0)
    if name in state.expected:
        raise CorelotError(f"another {workload.name} waits for room; use another --name")
    if (
        mismatch(state.node, state.attributes, workload.constraints)
        or workload.request.qos is Qos.RECLAIMED
    ):
        return state
    after = update_pools(replace(state, expected={**state.expected, name: workload}))
    return after if name in after.awaiting or after.node_state is not state.node_state else state


def no_longer_expected(state: State, name: str) -> State:
    return update_pools(_not_expecting(state, name)) if name in state.expected else state


def attach(state: State, workload: Workload, process: ProcessId) -> State:
    """Admit a process that exists already, now or not at all."""
    _check_attachable(state, workload, process)
    wanted = workload.constraints, workload.request
    allocation = try_node(state.node, state.attributes, state.node_state, *wanted)
    if isinstance(allocation, Refusal):
        refusal = preemption.blaming_units(state, workload.request, allocation)
        short_of_cpus = allocation.reason in (Reason.CPU, Reason.NUMA, Reason.HEADROOM)
        raise CorelotError(f"no room: it {refusal.message}{_holders(state) * short_of_cpus}")
    instance = Instance(workload=workload, attached=True)
    instance = instance.started(process, ramping=state.ramps_up(workload)).running()
    node_state = state.node_state.with_allocation(instance.name, allocation)
    after = _not_expecting(
        replace(state.with_instance(instance), node_state=node_state), instance.name
    )
    if preemption.displaces(state, after, instance.name):
        raise CorelotError(f"no room: it {_KEPT_FOR_A_SERVICE.message}")
    after = update_pools(after)
    if not after.resource_specs()[instance.name].cpus:
        cause = "every CPU is reserved, dedicated or a dedicated one's sibling"
        raise CorelotError(f"no room: {cause}{_holders(state)}")
    return after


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
    return update_pools(state) if admitted else state


def ended(state: State, name: str, how: Exit) -> State:
    """Record that an instance's whole tree is gone."""
    before = state.instances[name]
    after = before.ended(how)
    if after is None:
        return update_pools(_without(state.with_instance(replace(before, process=None)), [name]))
    if after.phase in FINISHED:
        after = finished(replace(after, ran_on=state.placement(name)), after.wanted)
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
        for name in [n for n, each in state.instances.items() if each.update and not each.ending]:
            state = _try_update(state, state.instances[name])
        if state.node_state is before:
            state = preemption.make_room(state)
        if state.node_state is before:  # One that shrank or went may have made room for another.
            break
    waiting = {
        n for n, each in state.instances.items() if each.phase is Phase.QUEUED or each.update
    }
    refusals = {name: refusal for name, refusal in state.refusals.items() if name in waiting}
    return reclaim.laid_out(replace(state, refusals=refusals))


def _check_attachable(state: State, workload: Workload, process: ProcessId) -> None:
    if workload.type is WorkloadType.VM:
        raise InputError("type: corelot has to start a VM itself; use `corelot apply`")
    if workload.launch.unit:
        raise InputError("unit: systemd runs that; use `corelot apply`")
    if state.named(workload.name):
        raise CorelotError(f"{workload.name} exists; use another --name, or stop that one")
    for name, each in state.instances.items():
        if each.process == process:
            raise CorelotError(f"this process is {name} already")


def _not_expecting(state: State, name: str) -> State:
    return replace(state, expected={n: each for n, each in state.expected.items() if n != name})


def _holders(state: State) -> str:
    """Those of `corelot run` come first: one lasts for as long as anything that it left behind."""
    cpus = {name: each.cpus for name, each in state.allocations.items() if each.cpus}
    names = sorted(cpus, key=lambda name: not state.instances[name].attached)
    held = [f"{name} holds CPU {cpus[name]}" for name in names]
    return f"; {some_of(held, _MOST_HOLDERS_NAMED)}" if held else ""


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
        new = replace(old, update=None if workload == old.workload else workload)
        restart = _takes_restart(old, workload)
    return new, Change.RESTARTED if restart else Change.UPDATED


def _same_process(old: Workload, new: Workload) -> bool:
    # A VM that has arrived need not keep the flag that it was received with.
    arrived = old.type is WorkloadType.VM and new.launch.command == without_incoming(
        old.launch.command
    )
    launch = replace(old.launch, command=new.launch.command) if arrived else old.launch
    return (launch, old.type) == (new.launch, new.type)


def _takes_restart(instance: Instance, new: Workload) -> bool:
    old, rate = instance.workload, instance.tsc_hz
    if instance.unit:  # It is moved as it runs.
        return instance.unit != new.launch.unit
    # Writing down the rate that it has changes nothing.
    other_rate = new.constraints.tsc_hz not in (None, rate) or (
        new.lacks_rate and not old.lacks_rate and not rate
    )
    return other_rate or not _same_process(old, new) or not resizable(old.request, new.request)


def _try_update(state: State, instance: Instance) -> State:
    """A process is stopped for an update only once the update has its room."""
    name, old, new = instance.name, instance.workload, instance.wanted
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
        )
    elif _takes_restart(instance, new) or (instance.own_process and other_nodes):
        instance = replace(instance, ending=StopReason.UPDATE)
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
            return _KEPT_FOR_A_SERVICE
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
