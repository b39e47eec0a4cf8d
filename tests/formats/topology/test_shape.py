import re

import pytest
from hypothesis import given, strategies as st

from corelot.formats.topology.load import read_machine
from corelot.model.errors import InputError
from tests.formats.topology.made_up import assert_consistent, lists


def test_numbers_all_first_threads_then_all_second_threads():
    topology = read_machine("sockets=2 numa=4 cores=4 threads=2 mhz=1200-3600")
    assert lists(topology.cores[:2]) == ["0,8", "1,9"]
    assert lists(topology.sockets) == lists(topology.llcs) == ["0-3,8-11", "4-7,12-15"]
    assert lists(node.cpus for node in topology.numa[:2]) == ["0-1,8-9", "2-3,10-11"]
    assert (topology.mhz, topology.total_memory) == ((1200, 3600), None)


def test_groups_number_as_windows_does():
    topology = read_machine("sockets=2 cores=20 threads=2 groups=2")
    assert lists(topology.cores[19:21]) == ["38-39", "64-65"]
    assert lists(topology.sockets) == ["0-39", "64-103"]


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("cores=4", "sockets=1 numa=1 cores=4 threads=1 llcs=1"),
        ("sockets=2", "sockets=2 numa=2 cores=1 threads=1 llcs=2"),
        (" cores = 4, threads=2\n", "cores=4 threads=2"),
    ],
)
def test_defaults_and_spacing(short, full):
    assert read_machine(short) == read_machine(full)


def test_a_node_may_span_sockets():
    assert lists(node.cpus for node in read_machine("sockets=4 numa=2").numa) == ["0-1", "2-3"]


def test_nodes_and_caches_may_be_absent():
    topology = read_machine("cores=2 numa=0 llcs=0")
    assert topology.numa == topology.llcs == ()


@given(*[st.integers(1, 4)] * 4, st.booleans())
def test_an_even_shape_has_the_counts_asked_for(sockets, nodes_each, cores_each, threads, windows):
    nodes, cores = sockets * nodes_each, nodes_each * cores_each
    shape = f"sockets={sockets} numa={nodes} llcs={nodes} cores={cores} threads={threads}"
    topology = read_machine(shape + (f" groups={sockets}" if windows else ""))
    assert_consistent(topology)
    assert [len(core) for core in topology.cores] == [threads] * sockets * cores
    assert [len(socket) for socket in topology.sockets] == [cores * threads] * sockets
    assert [len(node.cpus) for node in topology.numa] == [cores_each * threads] * nodes


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("socket=2", "unknown key 'socket'; did you mean 'sockets'?"),
        ("cores=2 big", "'big' is not key=value"),
        ("cores=2 cores=4", "cores is given twice"),
        ("cores=0", "cores=0 is not a count; write a whole number from 1 up"),
        ("cores=two", "cores=two is not a count"),
        ("cores=", "cores= is not a count"),
        ("mhz=3600-1200", "like mhz=1200-3600"),
        ("sockets=2 cores=16 numa=3", "so try numa=2 or numa=4"),
        ("sockets=2 cores=3 numa=3", "numa=3 does not divide 6 cores in 2 sockets evenly"),
        ("sockets=2 cores=4 llcs=1", "so try llcs=2"),
        ("cores=48 threads=2 groups=1", "at most 64 CPUs; try groups=2"),
        ("cores=3 threads=2 groups=2", "try groups=1 or groups=3"),
        ("cores=131 groups=131", "at most 128 groups"),
        ("sockets=999999999 cores=999999999", "the most is 8192"),
    ],
)
def test_a_bad_shape_is_refused(shape, message):
    with pytest.raises(InputError, match=f"^the shape '{shape}': .*{re.escape(message)}"):
        read_machine(shape)
