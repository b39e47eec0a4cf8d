"""Evict reclaimed work for the services that wait, and keep the room for them. No I/O.

Nothing here is stored but the evictions: who waits for them follows from the state each time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import EVICTIONS, Instance, Phase, StopReason
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.preemption import Admission, admitting, choose_victims, reason_for_eviction
from corelot.auction.node_filters import mismatch
from corelot.auction.node_fit import readmit_for
from corelot.auction.order import ordered_groups_of
from corelot.auction.types import PendingInstance
from corelot.model.refusal import Refusal, some_of
from corelot.model.workload import Qos, Request, Workload

_LEAVING = frozenset({StopReason.REMOVE, *EVICTIONS})


@dataclass
class _Preemption:
    """What the waiting services need of reclaimed work."""

    victims: dict[str, str] = field(default_factory=dict)
    """The service that each has to go for."""
    awaiting: set[str] = field(default_factory=set)
    """The services that fit once the victims, and all that is being stopped, have ended."""
    refused: set[str] = field(default_factory=set)
    crowded_out: set[str] = field(default_factory=set)
    """Those of the refused that fit now, but only in the room of one that awaits it."""


def make_room(state: State) -> State:
    """Evict what is in the way of a service, and say who must not be admitted meanwhile."""
    plan = _plan(state) if state.reclaimed else _Preemption()
    for name, service in plan.victims.items():
        state = _evicted(state, state.instances[name], reason_for_eviction(service))
    if not plan.victims.keys() <= state.allocations.keys():  # Room is free already.
        return make_room(state)
    deferred = plan.awaiting | plan.crowded_out
    if plan.awaiting or state.expected:
        deferred |= {n for n, each in state.instances.items() if _is_reclaimed(each.wanted)}
    if not deferred and not state.deferred:
        return state
    return replace(
        state,
        awaiting=frozenset(plan.awaiting),
        deferred=frozenset(deferred),
        refusals={n: r for n, r in state.refusals.items() if n not in plan.awaiting},
    )


def displaces(before: State, after: State, name: str) -> bool:
    """Tell whether an instance that has come or grown takes room that a service waits for."""
    if after.node_state.allocations[name].request.qos is not Qos.RECLAIMED:
        return bool(before.awaiting) and not before.awaiting.isdisjoint(_plan(after).refused)
    old, new = _plan(before), _plan(after)
    return not (new.victims.keys() <= old.victims.keys() and new.refused <= old.refused)


def blaming_units(state: State, request: Request, refusal: Refusal) -> Refusal:
    """Name the reclaimed work that corelot cannot stop, if it is all that a service is refused for.

    A paused unit, container or process keeps its memory, huge pages and devices.
    """
    batch = state.reclaimed
    units = [name for name in batch if state.instances[name].is_external]
    if request.qos is Qos.RECLAIMED or not units:
        return refusal

    def explain() -> str:
        admitted, node_state = admitting({"": request}), state.node_state
        with_units = node_state.without_all({*batch} - {*units})
        if admitted(with_units) or not admitted(node_state.without_all(batch)):
            return refusal.message
        return f"{refusal.message}; corelot never evicts what it did not start: {some_of(units)}"

    return Refusal(refusal.reason, explain)


def _plan(state: State) -> _Preemption:
    plan, now = _Preemption(), state.node_state
    if state.settings.observe or not (waiting := list(_waiting(state))):
        return plan
    placed = {name: state.instances[name] for name in now.allocations}
    later = now.without_all(name for name, each in placed.items() if each.ending in _LEAVING)
    evictable = {
        n: placed[n].wanted for n, each in later.allocations.items() if _may_go(placed[n], each)
    }
    hopeless: set[object] = set()  # Thousands of replicas can ask for the same.
    for names, asked, admitted in waiting:
        after = None
        if asked not in hopeless and not (after := admitted(later)):
            victims = choose_victims(later, evictable, admitted)
            plan.victims |= dict.fromkeys(victims, names[0])
            evictable = {n: each for n, each in evictable.items() if n not in victims}
            after = admitted(later.without_all(victims)) if victims else None
        if after is None:
            hopeless.add(asked)
            plan.refused.update(names)
            plan.crowded_out.update(names if plan.awaiting and admitted(now) else ())
        elif at_once := admitted(now):
            now, later = at_once, after
        else:
            plan.awaiting.update(names)
            later = after
    return plan


def _waiting(state: State) -> Iterator[tuple[list[str], object, Admission]]:
    """Yield the services' names, what they ask for and their admission, in their turn."""

    def may_run(workload: Workload) -> bool:
        return not _is_reclaimed(workload) and not mismatch(
            state.node, state.attributes, workload.constraints
        )

    queued = []
    for name, each in state.instances.items():
        if each.update and not each.ending and name in state.allocations:
            if may_run(each.update):
                yield [name], name, partial(_updated, name, each.update.request)
        elif each.phase is Phase.QUEUED and not (each.held or each.pod) and may_run(each.workload):
            queued.append(each.item)
    expected = [[PendingInstance(name, workload, 0)] for name, workload in state.expected.items()]
    for group in (*ordered_groups_of(queued), *expected):
        if not 0 < state.settings.auction.max_starting < len(group):
            requests = {item.name: item.workload.request for item in group}
            yield list(requests), tuple(requests.values()), admitting(requests)


def _updated(name: str, request: Request, node_state: NodeState) -> NodeState | None:
    allocation = readmit_for(node_state, name, request)
    return None if isinstance(allocation, Refusal) else node_state.with_allocation(name, allocation)


def _is_reclaimed(workload: Workload) -> bool:
    return workload.request.qos is Qos.RECLAIMED


def _may_go(instance: Instance, allocation: Allocation) -> bool:
    ours = not instance.is_external and not instance.pod
    return ours and allocation.request.qos is Qos.RECLAIMED and _is_reclaimed(instance.wanted)


def _evicted(state: State, instance: Instance, why: str) -> State:
    instance = replace(instance, evictions=instance.evictions + 1, evicted_for=why)
    if instance.process:
        return state.with_instance(replace(instance, ending=StopReason.EVICT))
    queued = replace(instance, workload=instance.wanted, update=None, phase=Phase.QUEUED, held=True)
    return replace(state.with_instance(queued), node_state=state.node_state.without(instance.name))
