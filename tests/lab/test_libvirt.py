"""What `plan --libvirt` prints, judged by libvirt's own schema and parser."""

import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.needs import need

SCHEMA = Path("/usr/share/libvirt/schemas/domain.rng")
RATE = 2_400_000_000
VM = {"name": "vm", "type": "vm", "qos": "dedicated", "cpu": 4, "memory": "2Gi", "numa": "bind"}
HOSTS = [
    {
        "name": "old",
        "machine": "cores=8 threads=2",
        "tsc": {"hz": RATE},
        "running": [{"instance": "vm.0", "tsc_hz": RATE}],
    },
    {
        "name": "new",
        "machine": "sockets=2 numa=2 cores=4 threads=2",
        "tsc": {"hz": RATE + 2000},
        "reserved_cpus": "0-2",
        "hugepages": {"2Mi": "4Gi"},
    },
]


def virsh(command):
    """Its test driver lives in the process, and needs no daemon."""
    need(shutil.which("virsh"), "needs virsh")
    arguments = ["virsh", "--quiet", "--connect", "test:///default", command]
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


def validates(xml):
    need(SCHEMA.exists() and shutil.which("xmllint"), "needs libvirt's schemas and xmllint")
    arguments = ["xmllint", "--noout", "--relaxng", SCHEMA, "-"]
    return subprocess.run(arguments, input=xml, text=True, capture_output=True).returncode == 0


def test_a_drains_destination_is_printed_as_libvirt_takes_it(cli, tmp_path):
    files = {"nodes": HOSTS, "workloads": [{**VM, "whole_cores": True, "invtsc": True}]}
    printed = cli("plan", files, "--drain", "old", "--libvirt", "vm")
    assert "vm.0 on new" in printed.err
    assert validates(printed.out)
    assert not validates(printed.out.replace("frequency=", "rate="))
    (tmp_path / "vm.xml").write_text(printed.out)
    domain = ElementTree.fromstring(virsh(f"define {tmp_path}/vm.xml; dumpxml vm.0"))
    assert [pin.get("cpuset") for pin in domain.iter("vcpupin")] == ["4", "12", "5", "13"]
    assert domain.find("cputune/emulatorpin").get("cpuset") == "3,6-11,14-15"
    assert domain.find("vcpu").get("cpuset") == "3,6-11,14-15"
    assert domain.find("cpu/feature").get("name") == "invtsc"
    assert domain.find("numatune/memory").attrib == {"mode": "strict", "nodeset": "1"}
    assert domain.find("cpu/topology").get("threads") == "2"
    assert domain.find("clock/timer").attrib == {"name": "tsc", "frequency": str(RATE)}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"hugepages": {"2Mi": "1Gi"}},
        {"qos": "shared", "cpu": "500m", "memory": 0, "numa": "any"},
    ],
)
def test_other_vms_are_valid_too(plan, keys):
    found = plan({"nodes": HOSTS[1:], "workloads": [{**VM, **keys}]}, "--libvirt", "vm.0")
    assert validates(found["libvirt"]["xml"])


def test_libvirts_own_capabilities_are_read(cli, tmp_path):
    (tmp_path / "host.xml").write_text(virsh("capabilities"))
    found = json.loads(cli("topology", "host.xml", "--json").out)
    assert (found["numa"], found["tsc"]) == ({"0": "0-7", "1": "8-15"}, None)
