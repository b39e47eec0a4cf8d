import pytest
from hypothesis import given, strategies as st

from corelot.allocate.admission import admit
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.scheduler_assignment import admit_assigned, assignment_of
from corelot.formats.config.workloads import read_workload
from corelot.formats.topology.shape import read_shape
from corelot.model.cpuset import EMPTY
from corelot.model.node import NodeConfig
from corelot.model.quantity import GIB


def empty(shape="sockets=2 cores=4 threads=2"):
    return NodeState.empty(
        Allocatable.of(read_shape(shape), NodeConfig(reserved_cpus=EMPTY, memory=32 * GIB))
    )


def request(cpu, qos="dedicated", numa="bind", memory=0):
    keys = {"cpu": str(cpu), "qos": qos, "numa": numa, "memory": f"{memory}Gi"}
    return read_workload({"name": "w", **keys}).request


@given(
    st.lists(
        st.builds(
            request,
            st.integers(1, 10),
            st.sampled_from(["dedicated", "shared"]),
            st.sampled_from(["any", "bind"]),
            st.integers(0, 20),
        ),
        max_size=8,
    )
)
def test_a_machine_with_other_cpu_ids_keeps_every_promise(requests):
    scheduler, agent = empty("sockets=2 cores=8"), empty()
    for number, each in enumerate(requests):
        if isinstance(won := admit(scheduler, each), Allocation):
            kept = admit_assigned(agent, each, assignment_of(won))
            assert assignment_of(kept) == assignment_of(won)
            scheduler, agent = (
                scheduler.with_allocation(str(number), won),
                agent.with_allocation(str(number), kept),
            )


def test_a_promise_gets_no_more_than_the_request():
    assert len(admit_assigned(empty(), request(2), {1: {"cpu": 8000}}).cpus) == 2


@pytest.mark.parametrize(
    ("asked", "numa_assignment", "complaint"),
    [
        (request(2), {7: {"cpu": 2000}}, "NUMA node 7, which the machine does not have"),
        (request(2, numa="exclusive"), {0: {}, 1: {}}, "2 whole NUMA nodes, and needs 1"),
        (request(9), {0: {"cpu": 9000}}, "9 CPUs on NUMA node 0, which has 8 free"),
    ],
)
def test_one_that_cannot_be_kept_is_refused(asked, numa_assignment, complaint):
    assert complaint in admit_assigned(empty(), asked, numa_assignment).message
