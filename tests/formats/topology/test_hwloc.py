import pytest

from corelot.formats.topology import xml_elements
from tests.formats.topology.made_up import HWLOC, lists, read, refusal


def edited(old, new):
    assert old in HWLOC
    return HWLOC.replace(old, new)


@pytest.mark.parametrize("version", ["2.0", "3.0"])
def test_reads_an_export(tmp_path, version):
    topology = read(tmp_path, edited('"2.0"', f'"{version}"'))
    assert lists(topology.cores) == ["0-1", "2-3"]
    assert lists(topology.sockets) == lists(topology.llcs) == ["0-3"]
    assert str(topology.offline) == "4"
    near, far = topology.numa
    assert (str(near.cpus), near.memory, near.hugepages) == ("0-3", 8 << 20, {2 << 20: 4 << 20})
    assert (far.id, str(far.cpus), far.memory) == (2, "", 4096)
    assert (near.distances, far.distances) == ({0: 10, 2: 18}, {0: 17, 2: 10})


def test_special_memory_does_not_own_the_cpus_near_it(tmp_path):
    text = edited('"NUMANode" os_index="0"', '"NUMANode" subtype="HBM" os_index="0"')
    assert lists(node.cpus for node in read(tmp_path, text).numa) == ["", "0-3"]


def test_a_node_without_a_size_is_empty_when_others_have_one(tmp_path):
    assert read(tmp_path, edited(' local_memory="4096"', "")).numa[1].memory == 0


def test_cores_and_packages_may_be_filtered_out(tmp_path):
    topology = read(tmp_path, edited('"Core"', '"Group"').replace('"Package"', '"Group"'))
    assert (lists(topology.cores), lists(topology.sockets)) == (["0", "1", "2", "3"], ["0-3"])


@pytest.mark.parametrize(
    ("slow", "fast", "hybrid"),
    [
        ({}, {}, True),
        ({"LinuxCapacity": 1002}, {"LinuxCapacity": 1024}, False),
        ({"LinuxCapacity": 446}, {"LinuxCapacity": 1024}, True),
        ({"FrequencyMaxMHz": 4600}, {"FrequencyMaxMHz": 5200}, False),
        ({"FrequencyMaxMHz": 4600, "CoreType": "IntelAtom"}, {"CoreType": "IntelCore"}, True),
    ],
)
def test_kinds_of_cpu(tmp_path, slow, fast, hybrid):
    kinds = "".join(
        f'<cpukind cpuset="{mask}" forced_efficiency="{rank}">'
        + "".join(f'<info name="{name}" value="{value}"/>' for name, value in infos.items())
        + "</cpukind>"
        for rank, (mask, infos) in enumerate([("0x3", slow), ("0xc", fast)])
    )
    topology = read(tmp_path, edited("</topology>", f"{kinds}</topology>"))
    assert lists(topology.core_types) == (["2-3", "0-1"] if hybrid else [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_real_encoding_counts_over_the_declared_one(tmp_path, encoding):
    assert read(tmp_path, HWLOC.replace("\n", "\r\n").encode(encoding)) == read(tmp_path, HWLOC)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (' version="2.0"', "", "machine:3: this is hwloc XML 1.x"),
        ('"2.0"', '"4.0"', "machine:3: this is hwloc XML 4.0"),
        ("topology", "network", "machine:3: <network> is not hwloc's <topology>"),
        ("</topology>\n", "", "machine:18: the XML is cut short or broken"),
        ('SYSTEM "hwloc2.dtd"', '[<!ENTITY a "b">]', "machine:2: entity and attribute"),
        ('SYSTEM "hwloc2.dtd"', '[<!ATTLIST a b CDATA "c">]', "machine:2: entity and attribute"),
        ('"PU"', '"Misc"', "machine: it has no CPUs"),
        ('"PU" os_index="3"', '"PU" os_index="0"', "machine:12: PU 0 is also on line 10"),
        ('"PU" os_index="3"', '"PU"', "machine:12: <object> has no os_index"),
        ('os_index="3"', 'os_index="4000000000"', "machine:12: id 4000000000 is above"),
        ("0x0000000c", "0x0000000e", "machine:11: this Core overlaps another, in CPUs 1"),
        ("0x0000000c", "twelve", "machine:11: 'twelve' is not a mask"),
        ('"8388608"', '"8Mi"', "machine:5: '8Mi' is not a whole number"),
        ("18 10 ", "18", "machine:16: 2 nodes need 4 distances, not 3"),
    ],
)
def test_a_bad_export_is_refused_with_its_line(tmp_path, old, new, message):
    found = refusal(tmp_path, edited(old, new))
    assert found.startswith(message)
    assert "`lstopo " in found


def test_elements_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(xml_elements, "MAX_ELEMENTS", 5)
    assert "more than 5 elements" in refusal(tmp_path, HWLOC)
