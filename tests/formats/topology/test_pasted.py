"""What people paste: lscpu's other forms, numactl, prompts and fences."""

import json
import shutil
import subprocess
import tarfile

import pytest

from corelot.formats.report.topology import topology_document
from corelot.formats.topology.load import read_machine
from corelot.model.errors import InputError
from tests.support.needs import need, shared

PARSABLE = "# CPU,Core,Socket,Node\n0,0,0,0\n1,1,1,1\n2,0,0,0\n3,1,1,1\n"
EXTENDED = "CPU NODE SOCKET CORE\n  0 0 0 0\n  1 1 1 1\n  2 0 0 0\n  3 1 1 1\n"
SUMMARY = """Architecture: x86_64
CPU(s): 4
    Thread(s) per core: 2
    Socket(s): 2
NUMA node0 CPU(s): 0,2
NUMA node1 CPU(s): 1,3
"""
NUMACTL = """available: 3 nodes (0-2)
node 0 cpus: 0 2
node 0 size: 4096 MB
node 1 cpus: 1 3
node 1 size: 2048 MB
node 2 cpus:
node 2 size: 0 MB
node distances:
node   0   1   2
  0:  10  21  80
  1:  21  10  80
  2:  80  80  10
"""


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "pasted").write_text(text)
        return read_machine(str(tmp_path / "pasted"))

    return read_text


def layout(machine):
    return machine.cores, machine.sockets, [node.cpus for node in machine.numa if node.cpus]


@pytest.mark.parametrize("text", [PARSABLE, EXTENDED, SUMMARY])
@pytest.mark.parametrize(
    "around",
    [
        "$ lscpu\n{}$ ",
        "[root@db1 ~]# LC_ALL=C lscpu -p=CPU,CORE\n{}[root@db1 ~]#",
        "ann@db1:~$ sudo lscpu | cat\n{}ann@db1:~$",
        "# lscpu -e\n{}",
        "db1:~ # lscpu\n{}",
        "Here it is:\n\n```console\n$ lscpu\n{}```\nThanks",
    ],
)
def test_prompts_and_fences_change_nothing(read, text, around):
    assert layout(read(around.format(text).replace("\n", "\r\n"))) == layout(read(PARSABLE))


def test_numactl_gives_memory_and_distances_and_says_what_it_does_not(read):
    machine = read(NUMACTL)
    assert [(node.memory >> 20, node.distances[1]) for node in machine.numa] == [
        (4096, 21),
        (2048, 10),
        (0, 80),
    ]
    assert (len(machine.cores), "siblings" in machine.guesses[0]) == (4, True)
    with pytest.raises(InputError, match="lacks the CPUs of node 1-2"):
        read(NUMACTL.partition("node 1")[0])


@pytest.mark.parametrize("text", [PARSABLE, EXTENDED, SUMMARY])
def test_numactl_adds_to_lscpu(read, text):
    for both in (f"{text}$ numactl -H\n{NUMACTL}", f"{NUMACTL}$ lscpu\n{text}"):
        machine = read(both)
        assert (layout(machine), machine.total_memory) == (layout(read(PARSABLE)), 6 << 30)


def test_a_guess_is_told_by_topology_and_by_plan(cli, tmp_path):
    (tmp_path / "m").write_text(SUMMARY)
    assert "siblings" in cli("topology", "m").err
    assert "a: plain lscpu" in cli("plan", {"nodes": [{"name": "a", "machine": "m"}]}).err


def test_the_large_cores_of_a_hybrid_chip_come_first(read):
    machine = read("CPU(s): 6\nThread(s) per core: 2\nCore(s) per socket: 4\nSocket(s): 1\n")
    assert [*map(str, machine.cores)] == ["0-1", "2-3", "4", "5"]


@pytest.mark.parametrize("name", ["xeon-2s", "epyc-7451", "arm-2s", "power9-gpu-nodes"])
def test_each_form_of_the_real_lscpu_gives_a_real_machines_layout(read, tmp_path, name):
    need(shutil.which("lscpu"), "needs lscpu")
    with tarfile.open(snapshot := shared(f"machines/{name}.tar.gz")) as archive:
        archive.extractall(tmp_path / "root", filter="tar")
    root = next((tmp_path / "root").glob("**/sys/devices/system/cpu")).parents[3]
    real = layout(read_machine(str(snapshot)))
    for flags in ("", "-J", "-e", "-e -J", "-e -a"):
        command = ["env", "LC_ALL=C", "lscpu", "--sysroot", root, *flags.split()]
        assert layout(read(subprocess.check_output(command, text=True))) == real, flags


def test_its_own_json_is_read_back(read):
    for machine in (read(NUMACTL), read_machine(str(shared("machines/xeon-2s.xml")))):
        document = topology_document(machine)
        document.pop("warnings", None)
        assert topology_document(read(json.dumps(document))) == document


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("processor\t: 0\ncore id\t: 0\n", "this is /proc/cpuinfo; use `LC_ALL=C lscpu -p`"),
        ("<domainCapabilities/>", "this is virsh domcapabilities; use `virsh capabilities`"),
        ("Machine (8GB total)\n  Package L#0\n", "this is lstopo's text"),
        ("# dmidecode 3.4\n", "this is dmidecode's output"),
        ('{"apiVersion": "v1"}', "this is a Kubernetes object"),
    ],
)
def test_other_formats_are_refused_by_name(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("pasted", "clean"),
    [
        (f"(base) me@h:~$ lscpu -p\n{PARSABLE}sh-4.4#\n", PARSABLE),
        (f"# /usr/bin/lscpu -e\n{EXTENDED}", EXTENDED),
        (f"# uname -r\n{SUMMARY}", SUMMARY),
        (SUMMARY + PARSABLE, PARSABLE),
        ("".join(f"> {line}\n" for line in f"```\n{NUMACTL}```".splitlines()), NUMACTL),
        (NUMACTL.replace("cpus: 0 2", "cpus: 0\n2"), NUMACTL),
    ],
)
def test_a_ticket_gives_the_same_machine_as_the_clean_output(tmp_path, pasted, clean):
    (tmp_path / "pasted").write_text(pasted)
    (tmp_path / "clean").write_text(clean)
    one, other = (topology_document(read_machine(str(tmp_path / n))) for n in ("pasted", "clean"))
    assert one == other
