"""Who goes first."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter

from corelot.auction.types import PendingInstance
from corelot.model.workload import QOS_RECLAIMED, TASK, Workload

Groups = list[list[PendingInstance]]
_Class = tuple[tuple[bool, int], bool, int, int, bool]

_memory = attrgetter("workload.request.memory")
_NODE_BOUND, _FIRST_INSTANCE, _TASK, _OTHER_INSTANCE = range(4)


def ordered_groups_of(items: Iterable[PendingInstance]) -> Groups:
    """Put the items in order, as groups that are placed whole: a gang, or a single item.

    Of two items with one name the first is kept. Equals stay in the order of submission.
    """
    seen: set[str] = set()
    classes: defaultdict[_Class, list[PendingInstance]] = defaultdict(list)
    for item in items:
        if item.name not in seen:
            seen.add(item.name)
            classes[_class_of(item)].append(item)
    found: Groups = []
    gangs: dict[str, list[PendingInstance]] = {}
    largest_first = (sorted(classes[each], key=_memory, reverse=True) for each in sorted(classes))
    for item in chain.from_iterable(largest_first):
        if not item.workload.gang:
            found.append([item])
        elif item.workload.name in gangs:
            gangs[item.workload.name].append(item)
        else:
            found.append(gangs.setdefault(item.workload.name, [item]))
    return found


def rank(workload: Workload) -> tuple[bool, int]:
    """Reclaimed work gets what the others leave, whatever its priority: they would evict it."""
    return workload.request.qos is QOS_RECLAIMED, -workload.priority


def _class_of(item: PendingInstance) -> _Class:
    """Every service gets one instance before any gets a second."""
    workload = item.workload
    if item.node_bound:  # It has only the one node to go to.
        group, index = _NODE_BOUND, 0
    elif workload.type is TASK:
        group, index = _TASK, 0
    else:
        group, index = (_OTHER_INSTANCE if item.index else _FIRST_INSTANCE), item.index
    # Work that could go anywhere must not take the only CPUs, or NUMA node, that another can use.
    explicit = workload.request.explicit
    has_choice = not item.node_bound and not (explicit and explicit.cpus)
    return rank(workload), has_choice, group, index, explicit is None
