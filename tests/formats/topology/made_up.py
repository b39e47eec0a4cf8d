"""Small machines written out by the tests themselves, and checks that hold for any topology."""

import io
import tarfile

import pytest

from corelot.formats.topology.load import read_machine
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"

LSCPU = """\
# A comment, as lscpu starts with.
# CPU,Core,Socket,Node,,L1d,L1i,L2,L3
0,0,0,0,,0,0,0,0
1,1,1,1,,1,1,1,1
2,0,0,0,,0,0,0,0
3,1,1,1,,1,1,1,1
"""

HWLOC = """\
<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
<object type="Machine" cpuset="0x0000000f" complete_cpuset="0x0000001f">
<object type="NUMANode" os_index="0" cpuset="0x0000000f" local_memory="8388608">
<page_type size="4096" count="1024"/><page_type size="2097152" count="2"/></object>
<object type="NUMANode" os_index="2" cpuset="0x0000000f" local_memory="4096"/>
<object type="Package" cpuset="0x0000000f"><object type="L2Cache" cpuset="0x0000000f">
<object type="L3iCache" cpuset="0x00000003"><object type="Core" cpuset="0x00000003">
<object type="PU" os_index="0"/><object type="PU" os_index="1"/></object></object>
<object type="Core" cpuset="0x0000000c">
<object type="PU" os_index="2"/><object type="PU" os_index="3"/></object>
</object></object></object>
<distances2 type="NUMANode" kind="9" indexing="os">
<indexes>0 2</indexes><u64values>900 50 50 900</u64values></distances2>
<distances2 type="NUMANode" kind="5" indexing="os">
<indexes>2 0</indexes><u64values>10 17 </u64values><u64values>18 10 </u64values></distances2>
</topology>
"""


def sysfs():
    """Two sockets, each one NUMA node of two cores; CPUs n and n + 4 are siblings."""
    files = {f"{CPU}/online": "0-7", f"{CPU}/present": "0-7", f"{CPU}/possible": "0-63"}
    sockets = ["0-1,4-5", "2-3,6-7"]
    for cpu in range(8):
        core, socket = f"{cpu % 4},{cpu % 4 + 4}", sockets[cpu % 4 // 2]
        files[f"{CPU}/cpu{cpu}/topology/thread_siblings_list"] = core
        files[f"{CPU}/cpu{cpu}/topology/core_siblings_list"] = socket
        for index, (level, kind, sharers) in enumerate([(1, "Data", core), (3, "Unified", socket)]):
            cache = f"{CPU}/cpu{cpu}/cache/index{index}"
            files |= {f"{cache}/level": level, f"{cache}/type": kind}
            files[f"{cache}/shared_cpu_list"] = sharers
    for node, distances in enumerate(["10 21", "21 10"]):
        files[f"{NODE}/node{node}/cpulist"] = sockets[node]
        files[f"{NODE}/node{node}/distance"] = distances
        files[f"{NODE}/node{node}/meminfo"] = f"Node {node} MemTotal:  1048576 kB"
    files["proc/meminfo"] = "MemTotal:  2097152 kB\nHugePages_Total:  0\nHugepagesize:  2048 kB"
    return files


def pci(address, pci_class, node, *folders):
    device = f"sys/bus/pci/devices/{address}"
    files = {f"{device}/{folder}/uevent": "" for folder in folders}
    return {f"{device}/class": pci_class, f"{device}/numa_node": node, **files}


def without(files, *fragments):
    return {path: text for path, text in files.items() if not any(f in path for f in fragments)}


def write_folder(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"{text}\n")
    return folder


def tar(files, *, prefix="", compression="", symlinks=None, hard_links=None):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=f"w:{compression}") as archive:
        for path, text in files.items():
            content = f"{text}\n".encode() if not isinstance(text, bytes) else text
            member = tarfile.TarInfo(prefix + path)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for kind, links in ((tarfile.SYMTYPE, symlinks), (tarfile.LNKTYPE, hard_links)):
            for path, target in (links or {}).items():
                member = tarfile.TarInfo(prefix + path)
                member.type, member.linkname = kind, target
                archive.addfile(member)
    return packed.getvalue()


def read(folder, content):
    """Read text or bytes from a file whose name says nothing of its format."""
    file = folder / "machine"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_machine(str(file))


def refusal(folder, content):
    """Return the message for bad content, with the file's name shortened to `machine`."""
    with pytest.raises(InputError) as caught:
        read(folder, content)
    return str(caught.value).replace(str(folder / "machine"), "machine")


def lists(groups):
    return [str(group) for group in groups]


def assert_consistent(topology):
    assert topology.cpus
    assert CpuSet.union(topology.cores) == CpuSet.union(topology.sockets) == topology.cpus
    nodes = [node.cpus for node in topology.numa]
    for groups in (topology.cores, topology.sockets, topology.llcs, nodes, topology.core_types):
        assert sum(map(len, groups)) == len(CpuSet.union(groups))
        assert CpuSet.union(groups) <= topology.cpus
    for groups in (topology.cores, topology.sockets, topology.llcs):
        assert all(groups)
        assert list(groups) == sorted(groups, key=lambda group: group.first)
    assert topology.offline.isdisjoint(topology.cpus)
    assert topology.isolated <= topology.cpus
