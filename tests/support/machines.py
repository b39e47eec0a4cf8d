"""Made-up machines and requests for tests of the pure code."""

from hypothesis import strategies as st

from corelot.allocate.admission import admit
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.node_state import Allocation, NodeState
from corelot.model.cpuset import CpuSet
from corelot.model.node import NodeConfig
from corelot.model.quantity import GIB, MIB
from corelot.model.topology import Device, DeviceKind, NumaNode, Topology, ordered_groups
from corelot.model.workload import (
    ExplicitPlacement,
    MemoryPolicy,
    NumaPolicy,
    Qos,
    Request,
    Selection,
)

cpus = CpuSet.parse


def from_rows(rows, *, memory=None, hugepages=None, **more):
    """Build a topology from rows of cpu, core, socket, NUMA node (or None) and cache."""

    def groups(column):
        keys = sorted({row[column] for row in rows} - {None})
        return {key: CpuSet.of(row[0] for row in rows if row[column] == key) for key in keys}

    return Topology(
        cpus=CpuSet.of(row[0] for row in rows),
        cores=ordered_groups(groups(1).values()),
        sockets=ordered_groups(groups(2).values()),
        llcs=ordered_groups(groups(4).values()),
        numa=tuple(NumaNode(n, on, memory, hugepages or {}) for n, on in groups(3).items()),
        **more,
    )


def even(nodes=2, cores=4, threads=2, **more):
    """A socket and cache for each node, `cores` in each, and second threads numbered last."""
    total = nodes * cores
    rows = [(c, c % total, *[c % total // cores] * 3) for c in range(total * threads)]
    return from_rows(rows, **more)


def card(address, node, *names):
    return Device(DeviceKind.NETWORK, address, names, node)


def cards_on(first, last):
    return (
        card("0000:01:00.0", first, "eth0", "bond0"),
        card("0000:81:00.0", last, "eth1", "bond0"),
        card("", None, "eth2"),
    )


TUNED = even(memory=8 * GIB, isolated=cpus("6-7,14-15"), devices=cards_on(0, 1))


def without(topology, offline):
    every_node = CpuSet.of(node.id for node in topology.numa)
    return topology.restricted_to(topology.cpus - offline, every_node)


def node_state_of(topology, reserved="", **node_config):
    asked = None if reserved is None else cpus(reserved)
    return NodeState.empty(Allocatable.of(topology, NodeConfig(reserved_cpus=asked, **node_config)))


def request(qos="shared", cpu=0, numa="any", selection="packed", **more):
    return Request(
        qos=Qos(qos),
        millicores=round(cpu * 1000),
        numa=NumaPolicy(numa),
        selection=Selection(selection),
        **more,
    )


def dedicated(cpu, **more):
    return request("dedicated", cpu, **more)


def explicit(**keys):
    sets = {key: cpus(keys[key]) for key in keys.keys() & {"cpus", "numa_nodes"}}
    return ExplicitPlacement(**keys | sets)


def holding(node_state, **requests):
    for name, wanted in requests.items():
        allocation = admit(node_state, wanted)
        assert isinstance(allocation, Allocation), allocation.message
        node_state = node_state.with_allocation(name, allocation)
    return node_state


@st.composite
def topologies(draw):
    """Small machines with every trap: uneven cores, sparse ids, CPUs and memory on their own."""
    node_ids = sorted(draw(st.sets(st.sampled_from([0, 1, 2, 17, 40]), min_size=1, max_size=4)))
    thread_counts = draw(st.sampled_from([[1], [2], [2], [4], [1, 2]]))
    nodes_per_socket, cores_per_cache = draw(st.integers(1, 2)), draw(st.integers(1, 4))
    homeless = draw(st.sampled_from([[], [], [], [None]]))
    cores = [
        (node, position // nodes_per_socket, (position, n // cores_per_cache), threads)
        for position, node in enumerate(node_ids + homeless)
        for n, threads in enumerate(
            draw(st.lists(st.sampled_from(thread_counts), min_size=1, max_size=5))
        )
    ]
    slots = [
        (thread, core) for core, (*_, threads) in enumerate(cores) for thread in range(threads)
    ]
    if draw(st.booleans()):
        slots.sort()
    rows = [(cpu, c, cores[c][1], cores[c][0], cores[c][2]) for cpu, (_, c) in enumerate(slots)]
    base = from_rows(rows)
    sizes = st.sampled_from([0, 4 * GIB, 8 * GIB, 8 * GIB, 16 * GIB])
    numa = [
        NumaNode(node.id, node.cpus, size, {2 * MIB: GIB} if size else {})
        for node in (*base.numa, *[NumaNode(50, CpuSet())] * draw(st.integers(0, 1)))
        for size in [draw(sizes) if node is not base.numa[0] else 8 * GIB]
    ]
    big = CpuSet.union(core for core in base.cores if len(core) > 1)
    hybrid = thread_counts == [1, 2] and big and big != base.cpus
    scattered = CpuSet.of(cpu for cpu in base.cpus if cpu % 3 == 1)
    return Topology(
        base.cpus,
        base.cores,
        base.sockets,
        base.llcs,
        tuple(numa),
        core_types=(big, base.cpus - big) if hybrid else (),
        isolated=draw(st.sampled_from([CpuSet(), CpuSet(), base.cores[-1], scattered])),
        devices=draw(st.sampled_from([cards_on(numa[0].id, numa[-1].id), (), None])),
    )


_memory = {
    "memory": st.sampled_from([0, 0, GIB, 3 * GIB, 10 * GIB]),
    "hugepages": st.sampled_from([(), (), (), ((2 * MIB, 512 * MIB),)]),
}
_fractions = st.sampled_from([0, 0.1, 0.5, 1, 1.5, 2, 5])
_places = st.sampled_from(
    [{"near": name} for name in ("eth0", "eth1", "eth2", "bond0")]
    + [{"numa_nodes": nodes} for nodes in ("0", "1", "0-1")]
)


@st.composite
def _requests_with_sites(draw):
    """Only such as a file can hold."""
    qos = draw(st.sampled_from(["dedicated", "dedicated", "dedicated", "shared", "reclaimed"]))
    keys, more = draw(_places), {key: draw(choices) for key, choices in _memory.items()}
    numa, cpu = draw(st.sampled_from(["any", "bind"])), draw(_fractions)
    if qos == "dedicated":
        named, isolated = draw(st.sampled_from(["", "", "1", "2-3", "1,4"])), draw(st.booleans())
        if named or isolated:
            keys = {**draw(st.sampled_from([{}, keys])), "cpus": named, "isolated": isolated}
        else:
            numa = draw(st.sampled_from([numa, "exclusive"]))
        cpu = len(cpus(named)) or draw(st.integers(1, 3))
        more["whole_cores"] = draw(st.booleans())
    policy = draw(st.sampled_from([None, *MemoryPolicy]))
    if numa == "any" and ("numa_nodes" in keys or policy in ("bind", "preferred")):
        numa = "bind"
    return request(qos, cpu, numa, explicit=explicit(**keys), memory_policy=policy, **more)


requests = st.one_of(
    _requests_with_sites(),
    st.builds(
        dedicated,
        st.sampled_from([1, 1, 2, 2, 3, 4, 7]),
        numa=st.sampled_from(["any", "any", "bind", "bind", "exclusive"]),
        selection=st.sampled_from(["packed", "distributed", "cache"]),
        whole_cores=st.booleans(),
        lend=st.booleans(),
        **_memory,
    ),
    st.builds(dedicated, st.integers(1, 4), selection=st.just("spread")),
    st.builds(
        request,
        cpu=_fractions,
        numa=st.sampled_from(["any", "any", "bind"]),
        pool=st.sampled_from(["share", "a", "b"]),
        **_memory,
    ),
    st.builds(request, st.just("reclaimed"), _fractions, st.sampled_from(["any", "bind"])),
    st.builds(request, st.just("system"), _fractions),
)
