"""Ways to choose some CPUs from those that are free.

Each returns exactly `count` CPUs, which the caller has checked to be there. Units (sockets, NUMA
nodes, caches, cores) are tried fullest first, which keeps roomy ones for larger requests. A unit
is whole when all of *its* CPUs are free: judging by the machine's average hands out CPUs that
are not free on hybrid chips, and beside an offline sibling.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.topology import Topology


class TopologyMasks:
    """A topology as bare masks. Admission runs these loops tens of thousands of times a second."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        in_no_node = topology.cpus - CpuSet.union(node.cpus for node in topology.numa)
        by_node = [*(node.cpus for node in topology.numa), in_no_node]
        self.nodes = [cpus.mask for cpus in by_node if cpus]
        self.sockets = [socket.mask for socket in topology.sockets]
        self.caches = [cache.mask for cache in topology.llcs]
        self.core_of = {cpu: core.mask for core in topology.cores for cpu in core}
        self.core_zero = self.core_of.get(0, 0)
        nodes_outside = len(self.sockets) >= len(self.nodes)
        self.outer = self.nodes if nodes_outside else self.sockets
        inner = self.sockets if nodes_outside else self.nodes
        self.inner = {outer: [u & outer for u in inner if u & outer] for outer in self.outer}
        self.smallest_inner = min(
            (unit.bit_count() for units in self.inner.values() for unit in units), default=0
        )


def some_cpus(masks: TopologyMasks, cpus: CpuSet, count: int) -> CpuSet:
    """Return so many of these CPUs, packed, or all if there are no more."""
    if count >= len(cpus):
        return cpus
    return packed(masks, cpus, count) if count else CpuSet()


def packed(masks: TopologyMasks, free: CpuSet, count: int, *, by_cache: bool = False) -> CpuSet:
    """Take whole sockets and nodes, whole cores, then single CPUs, as the kubelet does."""
    pick = _Pick(masks, free, count)
    pick.whole_nodes_and_sockets()
    if by_cache:
        pick.aligned_to_caches()
    return pick.finish_within(pick.inner_units)


def spread(masks: TopologyMasks, free: CpuSet, count: int) -> CpuSet:
    """Like `packed`, but take one thread of each core of a socket before a second of any."""
    pick = _Pick(masks, free, count)
    pick.whole_nodes_and_sockets()
    for socket in pick.fullest_first(masks.sockets):
        while pick.need and pick.free & socket:
            for core in pick.cores_in(pick.free & socket):
                pick.lowest(core, 1)
    return pick.taken


def distributed(masks: TopologyMasks, free: CpuSet, count: int, *, group: int = 1) -> CpuSet:
    """Split evenly, `group` CPUs at a time, over the fewest NUMA nodes that allow it."""
    if count % group:
        return packed(masks, free, count)
    # The roomiest nodes leave the free counts most even, so there is no need to try subsets.
    nodes = sorted((node & free.mask for node in masks.nodes), key=lambda n: -n.bit_count())
    for width in range(1, len(nodes) + 1):
        if portions := _portions(nodes[:width], count // group, group):
            taken = EMPTY
            for node, size in portions:
                taken |= packed(masks, CpuSet(node) - taken, size)
            return taken
    return packed(masks, free, count)


def for_bound_block(
    masks: TopologyMasks, free: CpuSet, count: int, *, by_cache: bool = False
) -> CpuSet:
    """Take whole sockets, whole cores, then single CPUs: a pool's part of one NUMA node."""
    pick = _Pick(masks, free, count)
    pick.whole(pick.fullest_first(masks.sockets))
    if by_cache:
        pick.confine_to_a_cache()
    return pick.finish_within(lambda: pick.fullest_first(masks.sockets))


def numa_balanced(masks: TopologyMasks, free: CpuSet, count: int) -> CpuSet:
    """Take a core from each NUMA node in turn: a pool's part that may lie anywhere."""
    pick = _Pick(masks, free, count)
    while pick.need:
        for node in masks.nodes:
            whole = pick.free_whole_cores() if pick.need >= masks.topology.threads_per_core else 0
            if not whole:
                pick.lowest(node, 1)
            elif whole & node:
                pick.take(next(pick.cores_in(whole & node)))
    return pick.taken


def next_to(masks: TopologyMasks, free: CpuSet, count: int, neighbours: CpuSet) -> CpuSet:
    """Fill the caches and NUMA nodes that `neighbours` are in, so that others stay empty."""
    pick = _Pick(masks, free, count)
    rooms = [node & cache for node in masks.nodes for cache in (*masks.caches, ~sum(masks.caches))]

    def preference(room: int) -> tuple[bool, bool, int]:
        near = neighbours.mask | pick.taken.mask
        node = next(node for node in masks.nodes if node & room)
        return bool(room & near), bool(node & near), (room & pick.free).bit_count()

    while pick.need:
        room = max((room for room in rooms if room & pick.free), key=preference) & pick.free
        whole = pick.free_whole_cores() & room
        # The rest of a broken core first: it is of least use to anyone else.
        for core in chain(pick.cores_in(room & ~whole), pick.cores_in(whole)):
            pick.lowest(core, (core & pick.free).bit_count())
    return pick.taken


def least_useful(masks: TopologyMasks, free: CpuSet, count: int) -> CpuSet:
    """Take what dedicated work would miss least: threads of broken cores, then the last cores."""
    whole = masks.topology.whole_cores(free).mask
    taken, broken = 0, free.mask & ~whole
    for _ in range(count):
        if not broken:
            broken = masks.core_of[(whole & ~taken).bit_length() - 1]
        last = 1 << broken.bit_length() - 1
        taken, broken = taken | last, broken ^ last
    return CpuSet(taken)


def _portions(nodes: list[int], groups: int, group: int) -> list[tuple[int, int]]:
    """Deal an equal share to each node, then the rest in turns; nothing if they lack the room."""
    base, left = divmod(groups, len(nodes))
    spare = {node: node.bit_count() // group - base for node in nodes}
    if min(spare.values()) < 0 or sum(spare.values()) < left:
        return []
    extra = [(node, group) for turn in range(left) for node in nodes if spare[node] > turn]
    return [(node, base * group) for node in nodes] + extra[:left]


class _Pick:
    """A selection under way."""

    def __init__(self, masks: TopologyMasks, free: CpuSet, count: int) -> None:
        if count > len(free):
            raise ValueError(f"cannot choose {count} of the CPUs {free}")
        self.masks, self.free, self.need = masks, free.mask, count
        self._taken = 0

    @property
    def taken(self) -> CpuSet:
        return CpuSet(self._taken)

    def take(self, cpus: int) -> None:
        self._taken |= cpus
        self.free &= ~cpus
        self.need -= cpus.bit_count()

    def lowest(self, unit: int, most: int) -> None:
        for _ in range(min(most, self.need)):
            cpus = unit & self.free
            self.take(cpus & -cpus)

    def whole(self, units: Iterable[int]) -> None:
        for unit in units:
            if not self.need:
                return
            if unit & self.free == unit and unit.bit_count() <= self.need:
                self.take(unit)

    def fullest_first(self, units: list[int]) -> list[int]:
        free = self.free
        open_units = [unit for unit in units if unit & free]
        if len(open_units) > 1:
            open_units.sort(key=lambda unit: (unit & free).bit_count())
        return open_units

    def inner_units(self) -> Iterator[int]:
        for outer in self.fullest_first(self.masks.outer):
            yield from self.fullest_first(self.masks.inner[outer])

    def cores_in(self, cpus: int) -> Iterator[int]:
        while cpus:
            core = self.masks.core_of[(cpus & -cpus).bit_length() - 1]
            cpus &= ~core
            yield core

    def free_whole_cores(self) -> int:
        return self.masks.topology.whole_cores(CpuSet(self.free)).mask

    def whole_nodes_and_sockets(self) -> None:
        if self.need >= self.masks.smallest_inner:
            self.whole(self.fullest_first(self.masks.outer))
            self.whole(self.inner_units())

    def finish_within(self, ordered_units: Callable[[], Iterable[int]]) -> CpuSet:
        """Take whole cores, then single CPUs, from the units in their order at each step."""
        whole = self.free_whole_cores()
        for unit in ordered_units():
            self.whole(self.cores_in(whole & unit))
            if not self.need:
                return self.taken
        for unit in ordered_units():
            # Cores that are broken already go first, so that whole ones stay whole.
            broken = self.fullest_first(list(self.cores_in(unit & self.free & ~whole)))
            for core in chain(broken, self.cores_in(unit & self.free & whole)):
                self.lowest(core, (core & self.free).bit_count())
                if not self.need:
                    return self.taken
        return self.taken

    def aligned_to_caches(self) -> None:
        """Take whole last-level caches, and the rest from a single one if any has the room."""
        caches = [
            cache
            for node in self.fullest_first(self.masks.nodes)
            for cache in self.fullest_first([c for c in self.masks.caches if c & node])
        ]
        self.whole(caches)
        threads = self.masks.topology.threads_per_core
        for cache in caches:
            cores = islice(self.cores_in(cache & self.free), -(-self.need // threads))
            cpus = sum(cores) & self.free
            if self.need % 2 and cpus.bit_count() > self.need:
                cpus ^= 1 << cpus.bit_length() - 1
            if cpus.bit_count() == self.need:
                return self.take(cpus)
        # The kubelet gives up here, though a cache whose lowest cores are broken may have room.
        return self.confine_to_a_cache()

    def confine_to_a_cache(self) -> None:
        """Narrow the choice to the fullest cache that suffices, draining others until one does."""
        while self.need and (caches := self.fullest_first(self.masks.caches)):
            for cache in caches:
                if (cache & self.free).bit_count() >= self.need:
                    self.free &= cache
                    return
            self.take(max((cache & self.free for cache in caches), key=int.bit_count))
