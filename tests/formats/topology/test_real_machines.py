"""Captures of real machines, against the answers that come with them."""

import json
import shutil
import subprocess
from functools import cache

import pytest

from corelot.formats.report.topology import topology_document
from corelot.formats.topology.load import read_machine
from corelot.formats.topology.sysfs.snapshot import save_snapshot
from tests.formats.topology.made_up import NODE, assert_consistent, lists
from tests.support.needs import need, shared

TAR, XML, LSCPU = "tar.gz", "xml", "lscpu.txt"
FORMATS = {
    "arm-2s": (TAR, XML, LSCPU),
    "arm-gb10": (TAR, XML, LSCPU),
    "epyc-7451": (TAR, XML, LSCPU),
    "epyc-9654": (XML,),
    "intel-hybrid": (TAR, XML),
    "itanium-17nodes": (TAR,),
    "opteron-sparse": (TAR, XML, LSCPU),
    "power7-smt4": (TAR, XML),
    "power9-gpu-nodes": (TAR, XML, LSCPU),
    "s390-lpar": (TAR, LSCPU),
    "windows-4s": (XML,),
    "xeon-24nodes": (XML,),
    "xeon-2s": (TAR, XML, LSCPU),
    "xeon-2s-offline": (TAR, LSCPU),
    "xeon-2s-snc-memnodes": (TAR, XML),
    "xeon-4s": (TAR, XML),
    "xeon-4s-3nodes": (TAR, XML, LSCPU),
}
FILES = [(name, form) for name, forms in FORMATS.items() for form in forms]
SNAPSHOTS = [name for name, form in FILES if form == TAR]
HYBRIDS = {"intel-hybrid": ["0-7", "8-15"], "arm-gb10": ["5-9,15-19", "0-4,10-14"]}


@cache
def machine(name, form):
    return read_machine(str(shared(f"machines/{name}.{form}")))


@pytest.fixture(scope="module", params=SNAPSHOTS)
def unpacked(request, tmp_path_factory):
    """A snapshot's folder, and the topology read from its archive."""
    need(shutil.which("tar"), "needs tar")
    folder = tmp_path_factory.mktemp(request.param)
    archive = shared(f"machines/{request.param}.{TAR}")
    # Idle states are a third of the files, and the first CPU's are enough.
    others = "--exclude=cpu[1-9]*/cpuidle"
    subprocess.run(["tar", "-xzf", archive, "-C", folder, others], check=True)
    return folder, machine(request.param, TAR)


@pytest.mark.parametrize(("name", "form"), FILES)
def test_gives_the_expected_values(name, form):
    expected = json.loads(shared(f"machines/{name}.expected.json").read_text())
    if form == LSCPU:  # It has a row for each CPU, so none for a node without CPUs.
        expected["numa"] = {node: cpus for node, cpus in expected["numa"].items() if cpus}
    document = topology_document(machine(name, form))
    assert {key: document[key] for key in expected} == expected
    assert_consistent(machine(name, form))


@pytest.mark.parametrize(("name", "form"), [file for file in FILES if file[1] != LSCPU])
def test_only_hybrid_chips_have_core_types(name, form):
    assert lists(machine(name, form).core_types) == HYBRIDS.get(name, [])


def test_a_folder_reads_like_its_archive(unpacked):
    folder, from_archive = unpacked
    assert read_machine(str(folder)) == from_archive


def test_a_saved_snapshot_reads_back_equal(unpacked, tmp_path):
    folder, from_archive = unpacked
    save_snapshot(folder, tmp_path / "saved.tar.gz")
    assert read_machine(str(tmp_path / "saved.tar.gz")) == from_archive


def test_a_node_has_the_memory_in_its_own_meminfo(unpacked):
    folder, topology = unpacked
    sizes = {}
    for meminfo in folder.glob(f"{NODE}/node*/meminfo"):
        _, node, key, kib = meminfo.read_text().split()[:4]
        assert key == "MemTotal:"
        sizes[int(node)] = int(kib) * 1024
    assert {node.id: node.memory for node in topology.numa if node.memory is not None} == sizes


@pytest.mark.parametrize("name", [name for name in SNAPSHOTS if XML in FORMATS[name]])
def test_hwloc_and_the_kernel_agree_on_memory_and_huge_pages(name):
    from_xml, from_kernel = (
        [(node.memory, node.hugepages) for node in machine(name, form).numa] for form in (XML, TAR)
    )
    assert from_xml == from_kernel


@pytest.mark.parametrize("form", [TAR, XML])
@pytest.mark.parametrize(
    ("name", "node", "row"),
    [
        ("arm-2s", 2, [32, 25, 10, 16]),
        ("opteron-sparse", 1, [16, 10, 22, 16, 16, 22, 22, 16]),
        ("power7-smt4", 12, [40, 40, 40, 40, 40, 40, 10, 20]),
        ("power9-gpu-nodes", 251, [80, 80, 80, 10, 80, 80, 80, 80]),
        ("xeon-2s-snc-memnodes", 1, [21, 10, 21, 11, 28, 28, 17, 28]),
    ],
)
def test_distances_go_by_node_id(name, node, row, form):
    nodes = {each.id: each for each in machine(name, form).numa}
    assert nodes[node].distances == dict(zip(nodes, row, strict=True))


def test_distances_leave_out_an_offline_node():
    assert machine("xeon-2s-offline", TAR).numa[0].distances == {1: 10}


def test_huge_pages():
    topology = machine("xeon-2s", TAR)
    assert [node.hugepages for node in topology.numa] == [{2 << 20: 4 << 30}] * 2
    assert topology.hugepages == {2 << 20: 8 << 30}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("xeon-2s", "offline", ""),  # CPUs 32-111 are only possible.
        ("xeon-2s-offline", "offline", "0-3,21-23"),
        ("s390-lpar", "offline", "0,6-7"),
        ("xeon-2s-snc-memnodes", "isolated", "4-7,60-63"),
        ("xeon-4s", "isolated", ""),
        ("intel-hybrid", "mhz", [400, 4800]),
        ("arm-gb10", "mhz", [338, 3900]),
        ("epyc-7451", "mhz", [1200, 2300]),
        ("xeon-2s", "mhz", None),
        ("xeon-2s", "memory", (47925628 + 49519964) * 1024),
        ("epyc-7451", "memory", None),
    ],
)
def test_details(name, key, value):
    assert topology_document(machine(name, TAR))[key] == value
