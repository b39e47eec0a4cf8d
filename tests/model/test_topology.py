from hypothesis import given, strategies as st

from corelot.model.cpuset import CpuSet
from tests.support.machines import cpus, even, topologies


@given(topologies(), st.data())
def test_core_arithmetic_agrees_with_looking_at_each_core(topology, data):
    some = CpuSet.of(data.draw(st.sets(st.sampled_from(list(topology.cpus)))))
    assert topology.with_siblings(some) == CpuSet.union(c for c in topology.cores if c & some)
    assert topology.whole_cores(some) == CpuSet.union(c for c in topology.cores if c <= some)


def test_a_cpuset_leaves_part_of_the_machine():
    part = even(2, 2, memory=8).restricted_to(cpus("1-2,5"), cpus("0"))
    assert part.cores == (cpus("1,5"), cpus("2"))
    assert [(str(node.cpus), node.memory) for node in part.numa] == [("1,5", 8), ("2", 0)]
