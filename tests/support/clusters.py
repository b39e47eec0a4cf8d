"""Made-up clusters and batches."""

from hypothesis import strategies as st
from msgspec.structs import replace

from corelot.auction.running_instances import account_running
from corelot.auction.types import PendingInstance, RunningInstance, items_of
from corelot.model.node import Node, NodeAttributes, NodeConfig
from corelot.model.node_constraints import (
    NodeConstraints,
    OperatingSystem,
    Operator,
    Requirement,
    Taint,
    Toleration,
)
from corelot.model.quantity import GIB
from corelot.model.settings import AuctionConfig
from corelot.model.workload import Workload, WorkloadType
from tests.support.machines import cpus, even, requests, topologies

SMALL = even(2, 4)


def node(name, topology=SMALL, *, reserved="", zone="", labels=None, taints=(), **node_config):
    attributes = NodeAttributes(zone=zone, labels=labels or {}, taints=tuple(map(Taint, taints)))
    node_config = NodeConfig(reserved_cpus=cpus(reserved), **node_config)
    return Node(name=name, topology=topology, node_config=node_config, attributes=attributes)


def workload(name, request, replicas=1, *, task=False, **more):
    kind = WorkloadType.TASK if task else WorkloadType.SERVICE
    return Workload(name=name, request=request, indices=tuple(range(replicas)), type=kind, **more)


def node_infos_of(*nodes, running=()):
    return account_running(nodes, running)[0]


_constraints = st.one_of(
    st.just(NodeConstraints()),
    st.builds(
        NodeConstraints,
        selector=st.sampled_from([(), (), (("tier", "1"),), (("kubernetes.io/hostname", "n1"),)]),
        terms=st.sampled_from(
            [
                None,
                None,
                ((),),
                (
                    (Requirement("tier", Operator.GT, ("1",)),),
                    (Requirement(None, Operator.IN, ("n0",)),),
                ),
                (
                    (
                        Requirement("tier", Operator.NOT_IN, ("2",)),
                        Requirement("x", Operator.DOES_NOT_EXIST),
                    ),
                ),
            ]
        ),
        tolerations=st.sampled_from([(), (Toleration("gpu"),), (Toleration(""),)]),
        os=st.sampled_from([None, None, OperatingSystem.LINUX]),
        unsupported=st.sampled_from([()] * 9 + [("spec.resourceClaims",)]),
    ),
)
_node_configs = st.builds(
    NodeConfig,
    reserved_cpus=st.sampled_from([None, cpus("")]),
    reserved_millicores=st.sampled_from([0, 0, 80]),
    reserved_memory=st.sampled_from([0, GIB]),
    disk=st.sampled_from([None, 10 * GIB, 40 * GIB]),
    slots=st.sampled_from([3, 10, 250]),
    resources=st.sampled_from([(), (("gpu", 2),)]),
)
_attributes = st.builds(
    NodeAttributes,
    zone=st.sampled_from(["a", "b", "c"]),
    os=st.sampled_from([OperatingSystem.LINUX] * 4 + [OperatingSystem.WINDOWS]),
    labels=st.sampled_from([{}, {"tier": "1"}, {"tier": "2"}]),
    taints=st.sampled_from([(), (), (), (Taint("gpu"),)]),
)


@st.composite
def _workloads(draw, name):
    extra = {
        "disk": draw(st.sampled_from([0, 0, 3 * GIB])),
        "resources": draw(st.sampled_from([(), (), (), (("gpu", 1),)])),
    }
    return workload(
        name,
        replace(draw(requests), **extra),
        draw(st.integers(1, 7)),
        task=draw(st.integers(0, 3)) == 0,
        gang=draw(st.integers(0, 4)) == 0,
        priority=draw(st.sampled_from([0, 0, 0, 1])),
        constraints=draw(_constraints),
    )


@st.composite
def auctions(draw):
    """Items, nodes that run some work already, and rules."""
    machines = draw(st.lists(topologies(), min_size=1, max_size=2))
    kinds = draw(
        st.lists(st.tuples(st.sampled_from(machines), _node_configs), min_size=1, max_size=3)
    )
    nodes = [
        Node(name=f"n{n}", topology=topology, node_config=node_config, attributes=draw(_attributes))
        for n in range(draw(st.sampled_from([2, 3, 5, 8, 40])))
        for topology, node_config in [kinds[n % len(kinds)]]
    ]
    workloads = [draw(_workloads(f"w{n}")) for n in range(draw(st.integers(1, 8)))]
    running = [
        RunningInstance(PendingInstance(f"old{n}", owner, 9), where.name, starting=starting)
        for n, (owner, where, starting) in enumerate(
            draw(
                st.lists(
                    st.tuples(st.sampled_from(workloads), st.sampled_from(nodes), st.booleans()),
                    max_size=4,
                )
            )
        )
    ]
    rules = AuctionConfig(
        starting_weight=draw(st.sampled_from([0.25, 0.0])),
        first_fit_weight=draw(st.sampled_from([0.0, 0.0, 0.1])),
        max_starting=draw(st.sampled_from([0, 0, 0, 9])),
    )
    return items_of(workloads), node_infos_of(*nodes, running=running), rules
