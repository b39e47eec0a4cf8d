import os

import pytest
from hypothesis import given, strategies as st

from corelot.formats.topology.load import read_machine
from corelot.formats.topology.sysfs.archive import ArchiveTree
from corelot.formats.topology.sysfs.topology import read_sysfs
from corelot.model.errors import InputError
from tests.formats.topology.made_up import (
    CPU,
    NODE,
    assert_consistent,
    lists,
    refusal,
    sysfs,
    tar,
    without,
    write_folder,
)

GIB = 1 << 30


def tree_of(files):
    return ArchiveTree(tar(files), "made-up")


def topology_of(files):
    return read_sysfs(tree_of(files))


def per_cpu(name, values):
    return {f"{CPU}/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


def per_core(name, values):
    return per_cpu(name, values * 2)


def test_reads_a_plain_machine():
    topology = topology_of(sysfs())
    assert lists(topology.cores) == ["0,4", "1,5", "2,6", "3,7"]
    assert lists(topology.sockets) == lists(topology.llcs) == ["0-1,4-5", "2-3,6-7"]
    assert [node.memory for node in topology.numa] == [GIB, GIB]
    assert topology.numa[1].distances == {0: 21, 1: 10}
    assert (topology.memory, topology.mhz, str(topology.offline)) == (2 * GIB, None, "")


@pytest.mark.parametrize("inner", ["", "host", "host/sys"])
def test_finds_sys_and_proc_from_above_or_within(tmp_path, inner):
    write_folder(tmp_path / "host", sysfs())
    assert read_machine(str(tmp_path / inner)) == topology_of(sysfs())


def test_sys_may_have_another_name(tmp_path):
    (write_folder(tmp_path, sysfs()) / "sys").rename(tmp_path / "host-sys")
    assert read_machine(str(tmp_path / "host-sys")).numa == topology_of(sysfs()).numa


def test_a_node_never_takes_the_memory_of_the_machine():
    topology = topology_of(without(sysfs(), "node1", "node0/meminfo"))
    assert (topology.numa[0].memory, topology.total_memory) == (None, 2 * GIB)


def test_huge_pages_come_from_meminfo_only_without_their_folders():
    files = sysfs() | {
        "proc/meminfo": "MemTotal: 9 kB\nHugePages_Total: 3\nHugepagesize: 2048 kB",
        f"{NODE}/node0/meminfo": "Node 0 MemTotal: 9 kB\nNode 0 HugePages_Total: 3",
        f"{NODE}/node1/hugepages/hugepages-1048576kB/nr_hugepages": 1,
        f"{NODE}/node1/hugepages/hugepages-2048kB/nr_hugepages": 0,
    }
    topology = topology_of(files)
    assert [node.hugepages for node in topology.numa] == [{2 << 20: 6 << 20}, {GIB: GIB}]
    assert topology.hugepages == {2 << 20: 6 << 20}


def test_a_row_of_distances_that_fits_no_list_of_nodes_is_unknown():
    assert topology_of(sysfs() | {f"{NODE}/node0/distance": "10 20 30"}).numa[0].distances == {}


def test_offline_cpus_leave_every_group():
    topology = topology_of(sysfs() | {f"{CPU}/online": "0-3,5-7", f"{CPU}/isolated": "3-4"})
    assert (str(topology.offline), str(topology.isolated)) == ("4", "3")
    assert_consistent(topology)


def test_ids_stand_in_for_missing_sibling_lists():
    files = without(sysfs(), "siblings") | per_core("topology/core_id", [0, 1, 0, 1])
    files |= per_core("topology/physical_package_id", [0, 0, 1, 1])
    assert topology_of(files) == topology_of(sysfs())


def test_a_sandbox_that_lists_only_cpus_gives_one_socket_of_single_threads():
    topology = topology_of({f"{CPU}/online": "0-2"})
    assert (lists(topology.cores), lists(topology.sockets)) == (["0", "1", "2"], ["0-2"])
    assert topology.llcs == topology.numa == ()


def test_emulated_nodes_do_not_share_cpus():
    topology = topology_of(sysfs() | {f"{NODE}/node2/cpulist": "0-1,4-5"})
    assert lists(node.cpus for node in topology.numa) == ["0-1,4-5", "2-3,6-7", ""]


def test_an_instruction_cache_is_never_the_last_level():
    topology = topology_of(sysfs() | per_cpu("cache/index1/type", ["Instruction"] * 8))
    assert topology.llcs == topology.cores


def test_the_clock_range_spans_all_cpus():
    files = sysfs() | per_core("cpufreq/cpuinfo_min_freq", [800_000, 400_000, 800_000, 800_000])
    files |= per_core("cpufreq/cpuinfo_max_freq", [3_000_000, 3_000_000, 3_200_000, "<unknown>"])
    assert topology_of(files).mhz == (400, 3200)


@pytest.mark.parametrize(
    ("name", "values", "kinds"),
    [
        ("cpufreq/cpuinfo_max_freq", [4_000_000, 3_500_000, 3_500_000, 3_500_000], []),
        ("cpufreq/cpuinfo_max_freq", [6_000_000, 5_500_000, 5_000_000, 4_600_000], []),
        ("cpu_capacity", [1024, 1002, 980, 980], []),
        ("cpu_capacity", [400, 410, 800, 1024], ["3,7", "2,6", "0-1,4-5"]),
        ("cpufreq/cpuinfo_max_freq", [5_100_000] + [3_300_000] * 3, ["0,4", "1-3,5-7"]),
    ],
)
def test_only_a_large_step_in_speed_makes_a_hybrid(name, values, kinds):
    files = sysfs() | per_core("cpu_capacity", [1024] * 4) | per_core(name, values)
    assert lists(topology_of(files).core_types) == kinds


def test_the_vendors_labels_count_however_close_the_speeds():
    files = sysfs() | per_core("cpufreq/cpuinfo_max_freq", [4_600_000] * 3 + [5_200_000])
    files |= {"sys/devices/cpu_core/cpus": "3,7", "sys/devices/cpu_atom/cpus": "0-2,4-6"}
    assert lists(topology_of(files).core_types) == ["3,7", "0-2,4-6"]
    assert topology_of(files | {f"{CPU}/online": "3,7"}).core_types == ()


class ChangingTree:
    """A live machine that becomes the next of `states` after every so many reads."""

    live = True

    def __init__(self, states, reads_per_state):
        self.states, self.reads_per_state, self.reads = states, reads_per_state, 0

    def __getattr__(self, method):
        self.reads += 1
        turn = min(self.reads // self.reads_per_state, len(self.states) - 1)
        return getattr(self.states[turn], method)


def going_offline(cpu):
    """The states in the kernel's order: the folders go first, and the list changes last."""
    stripped = without(sysfs(), f"cpu{cpu}/topology", f"cpu{cpu}/cache")
    online = ",".join(str(each) for each in range(8) if each != cpu)
    return [tree_of(files) for files in (sysfs(), stripped, stripped | {f"{CPU}/online": online})]


@pytest.mark.parametrize("cpu", [0, 5])
def test_a_cpu_going_offline_at_any_moment_gives_the_machine_before_or_after(cpu):
    states = going_offline(cpu)
    before, after = read_sysfs(states[0]), read_sysfs(states[-1])
    results = [read_sysfs(ChangingTree(states, reads)) for reads in range(1, 220)]
    assert all(result in (before, after) for result in results)
    assert (results[0], results[-1]) == (after, before)


CROSSING = tree_of(sysfs() | {f"{CPU}/cpu1/topology/core_siblings_list": "1-2"})
UNSETTLED = [*going_offline(0), *going_offline(5), CROSSING]


@given(st.lists(st.sampled_from(UNSETTLED), min_size=1, max_size=40), st.integers(1, 30))
def test_a_machine_that_never_settles_is_still_consistent(states, reads_per_state):
    assert_consistent(read_sysfs(ChangingTree(states, reads_per_state)))


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        (f"{CPU}/online", "all", f"{CPU}/online: 'all' is not an id or a range"),
        (f"{CPU}/online", "0-99999999", "id 99999999 is too large"),
        (f"{CPU}/online", "0," * 70_000, "online: too large for a kernel file"),
        (f"{NODE}/node99999999/cpulist", "", f"{NODE}: id 99999999 is above the highest"),
        (f"{NODE}/node2/cpumap", "xyz", "cpumap: 'xyz' is not a mask"),
        (f"{NODE}/node2/cpumap", "1" + ",0" * 256, "ids above the highest"),
        (f"{NODE}/node1/cpulist", "1-3,6-7", "NUMA nodes with CPUs 1-3,6-7 and 0-1,4-5 overlap"),
        (f"{CPU}/cpu1/topology/thread_siblings_list", "1-2", "the cores with CPUs"),
        (f"{NODE}/node0/distance", "10 far", "distance: 'far' is not a whole number"),
        (f"{NODE}/node0/meminfo", "Node 0 MemTotal: -1 kB", "'-1' is not a whole number"),
        ("proc/meminfo", "hello", "proc/meminfo: it has no MemTotal line"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_damaged_snapshot_is_refused(tmp_path, path, text, message):
    found = refusal(tmp_path, tar(sysfs() | {path: text}))
    assert found.startswith("machine: ")
    assert message in found
    assert found.endswith("`corelot topology --save FILE`")


def test_a_snapshot_without_online_cpus_is_refused(tmp_path):
    assert "no CPU is online" in refusal(tmp_path, tar({f"{CPU}/cpu0/online": 0}))


def test_a_folder_must_hold_exactly_one_machine(tmp_path):
    with pytest.raises(InputError, match=f"there is no {CPU} in it"):
        read_machine(str(tmp_path))
    for name in "ab":
        write_folder(tmp_path / name, {f"{CPU}/online": "0"})
    with pytest.raises(InputError, match="holds 2 machines, such as a/sys and b/sys"):
        read_machine(str(tmp_path))


def test_a_pipe_in_a_folder_is_not_waited_for(tmp_path):
    os.mkfifo(write_folder(tmp_path, sysfs()) / CPU / "isolated")
    assert read_machine(str(tmp_path)) == topology_of(sysfs())
