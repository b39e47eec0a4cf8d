from contextlib import suppress

import pytest
from hypothesis import example, given, strategies as st

from corelot.formats.topology import windows_groups
from corelot.formats.topology.load import read_machine
from corelot.formats.topology.windows import Capture, read_windows
from corelot.formats.topology.windows_snapshot import save_capture
from corelot.model.cpuset import MAX_ID, CpuSet
from corelot.model.errors import InputError
from tests.formats.topology.made_up import assert_consistent
from tests.support.windows_machines import (
    LAYOUTS,
    Layout,
    affinities,
    cache,
    laid_out,
    masks_of,
    record,
)


def read(records, *memory):
    return read_windows(Capture(b"".join(records), *memory))


@given(st.sets(st.integers(0, 300) | st.sampled_from([63, 127, 191, MAX_ID])))
@example({63})
@example(set(range(128)))
def test_cpus_become_masks_and_come_back(ids):
    cpus = CpuSet.of(ids)
    masks, packed = windows_groups.group_masks(cpus), windows_groups.pack_affinities(cpus)
    assert masks == masks_of(ids)
    assert packed == affinities(masks_of(sorted(ids)))
    assert windows_groups.cpus_of(masks.items()) == cpus
    assert windows_groups.cpus_of(windows_groups.unpack_affinities(packed)) == cpus


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_groups_and_nodes_need_not_agree(layout):
    unknown = laid_out(24, (0, 4, 99), (4, 4, 24))
    topology = read([unknown, *reversed(layout.records())])
    assert (topology.cpus, topology.cores) == (layout.cpus, tuple(layout.cores))
    assert {node.id: node.cpus for node in topology.numa} == layout.nodes
    assert topology.sockets == topology.llcs == tuple(layout.nodes.values())
    assert topology.core_types == ()


def test_older_records_count_no_groups_and_node_numbers_have_gaps():
    cores = [record(0, [cpu]) for cpu in range(4)]
    nodes = [record(1, [0, 1], (8, 4, 0), count=0), record(1, [2, 3], (8, 4, 5), count=0)]
    topology = read([*cores, *nodes, cache(2, [0, 1], count=0), cache(3, [2], holds=1)])
    assert {node.id: str(node.cpus) for node in topology.numa} == {0: "0-1", 5: "2-3"}
    assert topology.llcs == (CpuSet.parse("0-1"),)


def test_a_higher_efficiency_class_is_a_faster_core():
    topology = read([record(0, [0]), record(0, [1]), record(0, [2, 3], (9, 1, 1))])
    assert [*map(str, topology.core_types)] == ["2-3", "0-1"]


@pytest.mark.parametrize(
    ("free", "capacities"),
    [
        ({0: 10, 1: 45}, [50, 50]),
        ({0: 10, 1: 70}, [30, 70]),
        ({0: 40, 1: 0}, [50, 50]),
        ({}, [50, 50]),
    ],
)
def test_memory_is_split_evenly_unless_what_is_free_says_otherwise(free, capacities):
    topology = read(LAYOUTS["2 x 35"].records(), 100, free)
    assert [node.memory for node in topology.numa] == capacities


def test_the_snapshot_of_a_very_large_machine_is_whole(tmp_path):
    save_capture(Capture(b"".join(Layout("0-1023").records())), tmp_path / "m.tar.gz")
    assert len(read_machine(str(tmp_path / "m.tar.gz")).cores) == 1024


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (bytes(8), "claims 0 bytes"),
        (record(0, [0])[:-1], "claims 48 bytes"),
        (record(0, [0], count=2), "cut short"),
        (record(0, [64 * 500]), "group 500"),
        (record(3, [0]), "no CPU"),
        (record(0, [0]) + record(1, [0], (8, 4, 2**31)), "NUMA node"),
    ],
)
def test_a_damaged_snapshot_is_refused_with_its_place(tmp_path, records, cause):
    save_capture(Capture(records), tmp_path / "m.tar.gz")
    with pytest.raises(InputError, match=f"m.tar.gz: windows/processors: .*{cause}"):
        read_machine(str(tmp_path / "m.tar.gz"))


@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=8))
def test_damaged_records_give_a_consistent_machine_or_a_message(damage):
    records = bytearray(b"".join(Layout("0-3").records()))
    for place, byte in damage:
        records[place % len(records)] = byte
    with suppress(InputError):
        assert_consistent(read([records], 100))
