"""Made-up clusters and batches."""

from hypothesis import strategies as st
from msgspec.structs import replace

from corelot.auction.existing import seat
from corelot.auction.types import Item, Running, items_of
from corelot.model.node import Node, Offer, Traits
from corelot.model.node_constraints import Needs, Operator, Requirement, System, Taint, Toleration
from corelot.model.quantity import GIB
from corelot.model.settings import Rules
from corelot.model.workload import Workload, WorkloadType
from tests.support.machines import cpus, even, requests, topologies

SMALL = even(2, 4)


def node(name, topology=SMALL, *, reserved="", zone="", labels=None, taints=(), **offer):
    traits = Traits(zone=zone, labels=labels or {}, taints=tuple(map(Taint, taints)))
    offer = Offer(reserved_cpus=cpus(reserved), **offer)
    return Node(name=name, topology=topology, offer=offer, traits=traits)


def workload(name, request, replicas=1, *, task=False, **more):
    kind = WorkloadType.TASK if task else WorkloadType.SERVICE
    return Workload(name=name, request=request, indices=tuple(range(replicas)), type=kind, **more)


def bidders_of(*nodes, running=()):
    return seat(nodes, running)[0]


_needs = st.one_of(
    st.just(Needs()),
    st.builds(
        Needs,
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
        os=st.sampled_from([None, None, System.LINUX]),
        unsupported=st.sampled_from([()] * 9 + [("spec.resourceClaims",)]),
    ),
)
_offers = st.builds(
    Offer,
    reserved_cpus=st.sampled_from([None, cpus("")]),
    reserved_millicores=st.sampled_from([0, 0, 80]),
    reserved_memory=st.sampled_from([0, GIB]),
    disk=st.sampled_from([None, 10 * GIB, 40 * GIB]),
    slots=st.sampled_from([3, 10, 250]),
    resources=st.sampled_from([(), (("gpu", 2),)]),
)
_traits = st.builds(
    Traits,
    zone=st.sampled_from(["a", "b", "c"]),
    os=st.sampled_from([System.LINUX] * 4 + [System.WINDOWS]),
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
        needs=draw(_needs),
    )


@st.composite
def auctions(draw):
    """Items, bidders that run some work already, and rules."""
    machines = draw(st.lists(topologies(), min_size=1, max_size=2))
    kinds = draw(st.lists(st.tuples(st.sampled_from(machines), _offers), min_size=1, max_size=3))
    nodes = [
        Node(name=f"n{n}", topology=topology, offer=offer, traits=draw(_traits))
        for n in range(draw(st.sampled_from([2, 3, 5, 8, 40])))
        for topology, offer in [kinds[n % len(kinds)]]
    ]
    workloads = [draw(_workloads(f"w{n}")) for n in range(draw(st.integers(1, 8)))]
    running = [
        Running(Item(f"old{n}", owner, 9), where.name, starting=starting)
        for n, (owner, where, starting) in enumerate(
            draw(
                st.lists(
                    st.tuples(st.sampled_from(workloads), st.sampled_from(nodes), st.booleans()),
                    max_size=4,
                )
            )
        )
    ]
    rules = Rules(
        starting_weight=draw(st.sampled_from([0.25, 0.0])),
        first_fit_weight=draw(st.sampled_from([0.0, 0.0, 0.1])),
        max_starting=draw(st.sampled_from([0, 0, 0, 9])),
    )
    return items_of(workloads), bidders_of(*nodes, running=running), rules
