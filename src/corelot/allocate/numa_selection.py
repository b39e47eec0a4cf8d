"""Choose the NUMA nodes of a bound request, and what it takes from each."""

from functools import lru_cache, partial
from itertools import groupby
from operator import ge

from corelot.allocate import set_cover
from corelot.allocate.allocatable import UNLIMITED, Allocatable, in_proportion
from corelot.allocate.dedicated_cpus import NO_TIERS, Tiers, takeable
from corelot.allocate.explicit_placement import where_is
from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import allowed_cpus
from corelot.allocate.refusal_text import describe, figure, join
from corelot.allocate.set_cover import Vector
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.quantity import MILLI, format_millicores
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.workload import (
    NUMA_EXCLUSIVE,
    QOS_DEDICATED,
    QOS_RECLAIMED,
    QOS_SHARED,
    NumaPolicy,
    Request,
)

_MOST_NODES_NAMED = 8


def choose_nodes(
    state: NodeState, request: Request, *, held: NumaSet = EMPTY, tiers: Tiers = NO_TIERS
) -> NumaSet | Refusal:
    """Return as few nodes as the request would need on an empty machine, `held` among them.

    Nodes that have all the CPUs in an earlier tier go first.
    """
    need, rooms = _need_and_rooms(state, request)
    if not held.mask and (single := _single_node(state, request, tiers, rooms, need)) is not None:
        return NumaSet(1 << single)
    return _several_nodes(state, request, held, tiers, rooms, need)


def _several_nodes(
    state: NodeState,
    request: Request,
    held: NumaSet,
    tiers: Tiers,
    rooms: dict[int, Vector],
    need: Vector,
) -> NumaSet | Refusal:
    width = 1 if request.numa is NumaPolicy.SINGLE else _width(state.allocatable, request)
    if width is None:
        return Refusal(Reason.NUMA, partial(_explain, state, request, len(rooms), rooms, held))
    nodes = _closest(state.allocatable, rooms, need, width, held)
    if not nodes:
        return Refusal(Reason.NUMA, partial(_explain, state, request, width, rooms, held))
    for tier in tiers if nodes != held else ():
        within = {
            node: (min(room[0], _millicores_in(state, request, tier, node)), *room[1:])
            for node, room in rooms.items()
        }
        if sum(within[node][0] for node in nodes) >= need[0]:
            break
        if better := _closest(state.allocatable, within, need, width, held):
            return better
    return nodes


def _single_node(
    state: NodeState, request: Request, tiers: Tiers, rooms: dict[int, Vector], need: Vector
) -> int | None:
    # Filling the tightest node keeps the roomy ones for larger requests. A node that is
    # taken whole should hold no reserved CPU, and that is the roomiest.
    sign = -1 if request.numa is NUMA_EXCLUSIVE and request.rounds_up else 1
    ranked = []
    for node, room in rooms.items():
        if room[0] >= need[0] and all(map(ge, room, need)):
            ranked.append((sign * room[0], room, node))
    ranked.sort()
    for tier in tiers if len(ranked) > 1 else ():
        for _, _, node in ranked:
            if _millicores_in(state, request, tier, node) >= need[0]:
                return node
    return ranked[0][2] if ranked else None


def _millicores_in(state: NodeState, request: Request, tier: int, node: int) -> int:
    on_node, cpus = state.allocatable.numa[node].cpus.mask, state.unallocated.mask & tier
    if request.whole_cores:
        cpus = state.topology.whole_cores(CpuSet(cpus)).mask
    if on_node & ~cpus and request.numa is NUMA_EXCLUSIVE:  # It would get the others too.
        return 0
    return (on_node & cpus).bit_count() * MILLI


def memory_nodes_for(state: NodeState, request: Request, nodes: NumaSet) -> NumaSet | Refusal:
    """Return where work on these very nodes has its memory, or why they do not hold it.

    If none of them has RAM, it borrows from the nearest nodes that have enough.
    """
    if request.numa is NumaPolicy.SINGLE and len(nodes) > 1:
        return Refusal(Reason.NUMA, lambda: f"needs one NUMA node, not {where_is(request, nodes)}")
    need, rooms = _need_and_rooms(state, request)
    if all(node in rooms for node in nodes):
        has = set_cover.total(rooms, nodes)
        if set_cover.covers(has, need):
            return nodes
        millicores, *_, any_cpu, any_memory = has
        if millicores >= need[0] and any_cpu and not any_memory:
            return _borrowed(state, request, nodes)
    where = where_is(request, nodes)
    return Refusal(Reason.NUMA, lambda: _shortfall(state, request, rooms, where, list(nodes)))


def _borrowed(state: NodeState, request: Request, nodes: NumaSet) -> NumaSet | Refusal:
    allocatable, wanted = state.allocatable, state.allocatable.numa_amounts(request)
    lenders = (node for node in allocatable.memory_nodes if not state.numa_free[node].closed)
    far = {node: min(allocatable.distance(own, node) for own in nodes) for node in lenders}
    chosen = EMPTY
    for _, nearest in groupby(sorted(far, key=far.__getitem__), far.__getitem__):
        chosen |= NumaSet.of(nearest)
        rooms = [state.numa_free[node].amounts for node in chosen]
        if all(sum(room.get(kind, 0) for room in rooms) >= n for kind, n in wanted.items()):
            return chosen
    lacking = join([describe(kind, size) for kind, size in wanted.items()] or ["memory"])
    message = f"needs {lacking}; NUMA node {nodes} has none, and the others have too little to lend"
    return Refusal(Reason.NUMA, lambda: message)


def split_millicores(state: NodeState, request: Request, nodes: NumaSet) -> dict[int, int]:
    """Split a shared request over its nodes. Each node named keeps a CPU open for it."""
    cpus = {node: len(state.unallocated & state.allocatable.numa[node].cpus) for node in nodes}
    room = {node: state.free_millicores_on(node) for node in nodes}
    return in_proportion(request.millicores, room) or {max(cpus, key=cpus.__getitem__): 0}


def split_amounts(state: NodeState, request: Request, nodes: NumaSet) -> dict[int, dict[str, int]]:
    wanted = state.allocatable.numa_amounts(request)
    if nodes.mask.bit_count() == 1:
        return {nodes.mask.bit_length() - 1: wanted}
    return _split(state, wanted, nodes)


def _split(state: NodeState, wanted: dict[str, int], nodes: NumaSet) -> dict[int, dict[str, int]]:
    split: dict[int, dict[str, int]] = {node: {} for node in nodes}
    for name, amount in wanted.items():
        room = {node: state.numa_free[node].amounts.get(name, 0) for node in nodes}
        for node, part in in_proportion(amount, room).items():
            split[node][name] = part
    return split


def _need_and_rooms(state: NodeState, request: Request) -> tuple[Vector, dict[int, Vector]]:
    """Return what the request needs, and what each node that is open to it has left of that.

    The last two: even a request for nothing needs a CPU to run on and a node with memory.
    """
    allocatable, qos = state.allocatable, request.qos
    wanted, is_reclaimed = allocatable.numa_amounts(request), qos is QOS_RECLAIMED
    usable = (allocatable.eligible if is_reclaimed else state.unallocated).mask
    if narrowed := request.whole_cores or request.power:
        usable = takeable(state, request).mask
    whole, memory_nodes = request.numa is NUMA_EXCLUSIVE, allocatable.memory_nodes.mask
    rooms, cells = {}, allocatable.numa
    for node, room in state.numa_free.items():
        if room.closed or (whole and not _is_unused(state, request, node)):
            continue
        cpus = (cells[node].cpus.mask & usable).bit_count()
        millicores = cpus * MILLI
        if room.demand.members and qos is QOS_SHARED:
            millicores = max(millicores - room.demand.millicores, 0)
        # Dedicated work must leave whole CPUs to shared work, which `takeable` has done already.
        elif room.demand.members and qos is QOS_DEDICATED and not narrowed:
            cpus = max(cpus - room.demand.floor, 0)
            millicores = cpus * MILLI
        has: Vector = (millicores,)
        for kind in wanted:
            has += (left if (left := room.amounts.get(kind, 0)) > 0 else 0,)
        rooms[node] = has + (cpus > 0, memory_nodes >> node & 1)  # noqa: RUF005
    return (0 if is_reclaimed else request.millicores, *wanted.values(), 1, 1), rooms


def _is_unused(state: NodeState, request: Request, node: int) -> bool:
    cell, unheld = state.allocatable.numa[node], state.unallocated
    if request.power:
        unheld &= allowed_cpus(state.allocatable, request.power)
    is_bare = not state.numa_free[node].bound and cell.cpus <= unheld
    return is_bare and cell.numa_node.cpus.isdisjoint(state.held_isolated)


@lru_cache(maxsize=1024)
def _width(allocatable: Allocatable, request: Request) -> int | None:
    need, rooms = _need_and_rooms(NodeState.empty(allocatable), request)
    return set_cover.fewest(rooms, need)


def _closest(
    allocatable: Allocatable, rooms: dict[int, Vector], need: Vector, width: int, held: NumaSet
) -> NumaSet:
    if any(node not in rooms for node in held):
        return EMPTY
    if held:
        has = set_cover.total(rooms, held)
        if set_cover.covers(has, need):
            return held
        need = tuple(max(wants - part, 0) for wants, part in zip(need, has, strict=True))
    elif width == 1:
        return EMPTY
    if width <= len(held):
        return EMPTY

    def distance(a: int, b: int) -> int:
        return allocatable.distance(a, b) + allocatable.distance(b, a)

    others = {node: room for node, room in rooms.items() if node not in held}
    more = set_cover.closest(others, need, width - len(held), distance, beside=list(held))
    return held | NumaSet.of(more) if more else EMPTY


def _explain(
    state: NodeState, request: Request, width: int, rooms: dict[int, Vector], held: NumaSet
) -> str:
    if len(held) >= width:
        return _shortfall(state, request, rooms, f"NUMA node {held}, where it runs", list(held))
    kind = "unused NUMA node" if request.numa is NUMA_EXCLUSIVE else "NUMA node"
    where = f"one {kind}" if width <= 1 else f"{width} {kind}s"
    return _shortfall(state, request, rooms, where, list(state.numa_free))


def _shortfall(
    state: NodeState, request: Request, rooms: dict[int, Vector], where: str, nodes: list[int]
) -> str:
    wants_cpu = request.qos is not QOS_RECLAIMED
    amounts = state.allocatable.numa_amounts(request)
    wanted = [describe(kind, size) for kind, size in amounts.items()]
    if wants_cpu and request.millicores:
        noun = "free isolated CPU" if request.isolated else "free CPU"
        cpus = counted(format_millicores(request.millicores), noun)
        wanted.insert(0, f"{cpus} in whole cores" if request.whole_cores else cpus)

    def has(node: int) -> str:
        if node not in rooms:
            return f"node {node} is in use"
        millicores, *memory, any_cpu, any_memory = rooms[node]
        parts = [
            figure(kind, size) if size < UNLIMITED // 2 else "enough"
            for kind, size in zip(amounts, memory, strict=True)
        ]
        if wants_cpu and request.millicores:
            parts.insert(0, format_millicores(millicores))
        elif not any_cpu:
            parts.insert(0, "no free CPU")
        return f"node {node} has {join(parts if any_memory else [*parts, 'no memory'])}"

    roomiest = sorted(nodes, key=lambda node: rooms.get(node, ()), reverse=True)
    found = [has(node) for node in sorted(roomiest[:_MOST_NODES_NAMED])]
    if len(nodes) > _MOST_NODES_NAMED:
        found.append(f"and none of the other {len(nodes) - _MOST_NODES_NAMED} has more CPUs")
    return f"needs {join(wanted or ['a free CPU'])} on {where}; {', '.join(found)}"
