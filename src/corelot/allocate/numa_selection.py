"""Choose the NUMA nodes of a bound request, and what it takes from each."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial

from corelot.allocate import set_cover
from corelot.allocate.allocatable import UNLIMITED, Allocatable
from corelot.allocate.dedicated_cpus import NO_TIERS, Tiers, takeable
from corelot.allocate.explicit_placement import where_is
from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import allowed_cpus
from corelot.allocate.refusal_text import describe, join
from corelot.allocate.set_cover import Vector
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.quantity import MILLI, format_bytes, format_millicores
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.workload import NumaPolicy, Qos, Request

_MOST_NODES_NAMED = 8


def choose_nodes(
    state: NodeState, request: Request, *, held: NumaSet = EMPTY, tiers: Tiers = NO_TIERS
) -> NumaSet | Refusal:
    """Return as few nodes as the request would need on an empty machine, `held` among them.

    Nodes that have all the CPUs in an earlier tier go first.
    """
    need, rooms = _need(request), _rooms(state, request)
    if not held and (single := _single_node(state, request, tiers, rooms, need)):
        return single
    width = 1 if request.numa is NumaPolicy.SINGLE else _width(state.allocatable, request)
    if width is None:
        return Refusal(Reason.NUMA, lambda: _explain(state, request, len(rooms), rooms, held))
    nodes = _closest(state.allocatable, rooms, need, width, held)
    if not nodes:
        return Refusal(Reason.NUMA, lambda: _explain(state, request, width, rooms, held))
    for cpus in _open_in(state, request, tiers) if nodes != held else ():
        most = partial(_millicores_in, state, request, cpus)
        if sum(min(rooms[node][0], most(node)) for node in nodes) >= need[0]:
            break
        within = {node: (min(r[0], most(node)), *r[1:]) for node, r in rooms.items()}
        if better := _closest(state.allocatable, within, need, width, held):
            return better
    return nodes


def _single_node(
    state: NodeState, request: Request, tiers: Tiers, rooms: dict[int, Vector], need: Vector
) -> NumaSet:
    # Filling the tightest node keeps the roomy ones for larger requests. A node that is
    # taken whole should hold no reserved CPU, and that is the roomiest.
    sign = -1 if request.numa is NumaPolicy.EXCLUSIVE and request.rounds_up else 1
    ranked = sorted([(sign * r[0], r, node) for node, r in rooms.items() if r[0] >= need[0]])
    for cpus in _open_in(state, request, tiers) if ranked else ():
        for _, room, node in ranked:
            enough = _millicores_in(state, request, cpus, node) >= need[0]
            if enough and set_cover.covers(room, need):
                return NumaSet(1 << node)
    return next((NumaSet(1 << n) for _, room, n in ranked if set_cover.covers(room, need)), EMPTY)


def _open_in(state: NodeState, request: Request, tiers: Tiers) -> Iterator[int]:
    """Yield the unallocated CPUs of each tier that has more than the one before."""
    last = 0
    for tier in tiers:
        cpus = state.unallocated.mask & tier
        if request.whole_cores:
            cpus = state.topology.whole_cores(CpuSet(cpus)).mask
        if cpus != last:
            yield (last := cpus)


def _millicores_in(state: NodeState, request: Request, cpus: int, node: int) -> int:
    on_node = state.allocatable.numa[node].cpus.mask
    if request.numa is NumaPolicy.EXCLUSIVE and on_node & ~cpus:  # It would get the others too.
        return 0
    return (on_node & cpus).bit_count() * MILLI


def check_nodes(state: NodeState, request: Request, nodes: NumaSet) -> Refusal | None:
    """Say why these very nodes do not hold the request, if they do not."""
    if request.numa is NumaPolicy.SINGLE and len(nodes) > 1:
        return Refusal(Reason.NUMA, lambda: f"needs one NUMA node, not {where_is(request, nodes)}")
    rooms = _rooms(state, request)
    if all(node in rooms for node in nodes) and set_cover.covers(
        set_cover.total(rooms, nodes), _need(request)
    ):
        return None
    return Refusal(
        Reason.NUMA, lambda: _shortfall(request, rooms, where_is(request, nodes), list(nodes))
    )


def split_millicores(state: NodeState, request: Request, nodes: NumaSet) -> dict[int, int]:
    """Split a shared request over its nodes. Each node named keeps a CPU open for it."""
    cpus = {node: len(state.unallocated & state.allocatable.numa[node].cpus) for node in nodes}
    room = {node: state.free_millicores_on(node) for node in nodes}
    return _in_proportion(request.millicores, room) or {max(cpus, key=cpus.__getitem__): 0}


def split_amounts(state: NodeState, request: Request, nodes: NumaSet) -> dict[int, dict[str, int]]:
    if len(nodes) == 1:
        return {nodes.first: request.numa_amounts}
    split: dict[int, dict[str, int]] = {node: {} for node in nodes}
    for name, amount in request.numa_amounts.items():
        room = {node: state.numa_free[node].amounts.get(name, 0) for node in nodes}
        for node, part in _in_proportion(amount, room).items():
            split[node][name] = part
    return split


def _in_proportion(amount: int, room: Mapping[int, int]) -> dict[int, int]:
    parts, left = {}, sum(free for free in room.values() if free > 0)
    for node, free in room.items():
        if free > 0 and amount:
            parts[node] = -(-amount * free // left)
            amount, left = amount - parts[node], left - free
    return parts


def _need(request: Request) -> Vector:
    # The last two: even a request for nothing needs a CPU to run on and a node with memory.
    millicores = 0 if request.qos is Qos.RECLAIMED else request.millicores
    return (millicores, *request.numa_amounts.values(), 1, 1)


def _rooms(state: NodeState, request: Request) -> dict[int, Vector]:
    """Return what each node that is open to the request has left, in the order of `_need`."""
    allocatable, kinds = state.allocatable, request.numa_amounts
    narrowed = request.whole_cores or bool(request.power)
    usable = (allocatable.eligible if request.qos is Qos.RECLAIMED else state.unallocated).mask
    if narrowed:
        usable = takeable(state, request).mask
    # Dedicated work must leave whole CPUs to shared work, which `takeable` has done already.
    leaves_floor = request.qos is Qos.DEDICATED and not narrowed
    shared, whole = request.qos is Qos.SHARED, request.numa is NumaPolicy.EXCLUSIVE
    memory_nodes = allocatable.memory_nodes.mask
    unheld = state.unallocated
    if request.power:
        unheld &= allowed_cpus(allocatable, request.power)
    rooms = {}
    for node, room in state.numa_free.items():
        cell = allocatable.numa[node]
        if room.closed or (whole and (room.bound or not cell.cpus <= unheld)):
            continue
        if whole and cell.numa_node.cpus & state.held_isolated:
            continue
        cpus = (cell.cpus.mask & usable).bit_count()
        if leaves_floor and room.demand.members:
            cpus = max(cpus - room.demand.floor, 0)
        millicores = max(cpus * MILLI - room.demand.millicores, 0) if shared else cpus * MILLI
        memory = [max(room.amounts.get(kind, 0), 0) for kind in kinds]
        rooms[node] = (millicores, *memory, cpus > 0, memory_nodes >> node & 1)
    return rooms


@lru_cache(maxsize=1024)
def _width(allocatable: Allocatable, request: Request) -> int | None:
    return set_cover.fewest(_rooms(NodeState.empty(allocatable), request), _need(request))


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
        one, other = allocatable.numa[a].numa_node, allocatable.numa[b].numa_node
        return one.distance_to(b) + other.distance_to(a)

    others = {node: room for node, room in rooms.items() if node not in held}
    more = set_cover.closest(others, need, width - len(held), distance, beside=list(held))
    return held | NumaSet.of(more) if more else EMPTY


def _explain(
    state: NodeState, request: Request, width: int, rooms: dict[int, Vector], held: NumaSet
) -> str:
    if len(held) >= width:
        return _shortfall(request, rooms, f"NUMA node {held}, where it runs", list(held))
    kind = "unused NUMA node" if request.numa is NumaPolicy.EXCLUSIVE else "NUMA node"
    where = f"one {kind}" if width <= 1 else f"{width} {kind}s"
    return _shortfall(request, rooms, where, list(state.numa_free))


def _shortfall(request: Request, rooms: dict[int, Vector], where: str, nodes: list[int]) -> str:
    wants_cpu = request.qos is not Qos.RECLAIMED
    wanted = [describe(kind, size) for kind, size in request.numa_amounts.items()]
    if wants_cpu and request.millicores:
        noun = "free isolated CPU" if request.isolated else "free CPU"
        cpus = counted(format_millicores(request.millicores), noun)
        wanted.insert(0, f"{cpus} in whole cores" if request.whole_cores else cpus)

    def has(node: int) -> str:
        if node not in rooms:
            return f"node {node} is in use"
        millicores, *memory, any_cpu, any_memory = rooms[node]
        parts = [format_bytes(size) if size < UNLIMITED // 2 else "enough" for size in memory]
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
