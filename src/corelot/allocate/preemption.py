"""Choose the reclaimed work that has to go, so that a service fits."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from corelot.allocate.admission import admit
from corelot.allocate.node_state import Allocation, NodeState
from corelot.model.workload import Request, Workload

Admission = Callable[[NodeState], NodeState | None]
"""Returns the node state with the service in it, if that fits."""


class _Candidate(NamedTuple):
    """An instance or a whole gang. They sort from the least to the most worth keeping."""

    priority: int
    instances: int
    size: int
    names: tuple[str, ...]


def admitting(requests: Mapping[str, Request]) -> Admission:
    """Return the admission of all of these instances, or of none."""

    def admitted(state: NodeState) -> NodeState | None:
        for name, request in requests.items():
            if not isinstance(allocation := admit(state, request), Allocation):
                return None
            state = state.with_allocation(name, allocation)
        return state

    return admitted


def choose_victims(
    state: NodeState, evictable: Mapping[str, Workload], admitted: Admission
) -> Sequence[str]:
    """Return instances without which a refused service fits; none if even all would not do.

    No victim has a higher priority than is needed, and none could be spared.
    """
    candidates = _candidates(state, evictable)
    if not candidates or not admitted(state.without_all(evictable)):
        return ()
    emptied = state
    for priority in sorted({each.priority for each in candidates}):
        peers = [each for each in candidates if each.priority == priority]
        emptied = emptied.without_all(name for each in peers for name in each.names)
        if admitted(emptied):
            break
    for each in peers:
        if each.instances == 1 and admitted(state.without_all(each.names)):
            return each.names
    # Put back the most important first, and of those the smallest, so that few have to go.
    victims: list[str] = []
    lower = (each for each in candidates if each.priority <= priority)
    for each in sorted(lower, key=lambda each: (-each.priority, each.size / each.instances)):
        spared = emptied.with_allocations({name: state.allocations[name] for name in each.names})
        if admitted(spared):
            emptied = spared
        else:
            victims += each.names
    return victims


def reason_for_eviction(service: str) -> str:
    return f"{service} needs the room that it held"


def _candidates(state: NodeState, evictable: Mapping[str, Workload]) -> list[_Candidate]:
    groups: defaultdict[tuple[bool, str], list[str]] = defaultdict(list)
    for name, workload in evictable.items():
        groups[workload.gang, workload.name if workload.gang else name].append(name)
    return sorted(
        _Candidate(
            evictable[names[0]].priority,
            len(names),
            sum(sum(state.allocations[name].request.amounts.values()) for name in names),
            tuple(names),
        )
        for names in groups.values()
    )
