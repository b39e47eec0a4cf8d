from hypothesis import given, strategies as st

from corelot.allocate.placement import pin_vcpus, split_cores
from corelot.formats.topology.shape import read_shape
from corelot.model.cpuset import CpuSet

HOST = read_shape("sockets=2 numa=2 cores=4 threads=2")  # Siblings are n and n + 8.


def pins(guest_cores, cpus):
    found = pin_vcpus(guest_cores, CpuSet.parse(cpus), HOST)
    return [str(found[vcpu]) for vcpu in sorted(found)]


def test_guest_siblings_are_host_siblings():
    assert pins([[0, 1], [2, 3]], "1-2,9-10") == ["1", "9", "2", "10"]


def test_a_guest_core_passes_over_half_a_host_core():
    assert pins([[0, 1], [2]], "0,2,10") == ["2", "10", "0"]


def test_with_cpus_to_spare_guest_cores_get_host_cores_of_their_own():
    assert pins([[0], [1]], "4-7,12-15") == ["4", "5"]


def test_a_vcpu_whose_cpu_is_gone_shares_the_others():
    assert pins([[0], [1], [2]], "1,9") == ["1", "9", "1,9"]


def test_split_cores_are_counted():
    cores = [[0, 1], [2, 3]]
    assert split_cores(cores, pin_vcpus(cores, CpuSet.parse("1-3,9"), HOST), HOST) == 1


@given(st.sets(st.integers(0, 15), min_size=1), st.integers(1, 4), st.data())
def test_each_vcpu_has_a_cpu_of_its_own(granted, threads, data):
    count = data.draw(st.integers(0, len(granted) // threads))
    cores = [range(core * threads, (core + 1) * threads) for core in range(count)]
    found = pin_vcpus(cores, CpuSet.of(granted), HOST)
    assert sorted(found) == list(range(count * threads))
    assert all(len(cpus) == 1 and cpus.first in granted for cpus in found.values())
    assert len(set(found.values())) == len(found)
