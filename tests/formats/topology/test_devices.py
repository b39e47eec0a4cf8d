import pytest

from corelot.formats.topology.load import read_machine
from corelot.formats.topology.sysfs.snapshot import save_snapshot
from corelot.host.linux.machine import LiveMachine
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError
from tests.formats.topology.made_up import HWLOC, pci, read, refusal, sysfs, write_folder

NET = "sys/class/net"
SERVER = {
    **sysfs(),
    **pci("0000:00:00.0", "0x060000", 0),
    **pci("0000:00:03.0", "0x020000", -1, "virtio2/net/eth0"),
    **pci("0000:3b:00.0", "0x020000", 0, "net/eth1", "infiniband/mlx5_0"),
    **pci("0000:3b:00.2", "0x020000", 0),  # A virtual function under vfio-pci.
    **pci("0000:af:00.0", "0x030200", 1, "drm/card0", "drm/controlD64", "drm/renderD128"),
    **pci("10000:01:00.0", "0x010802", 1, "nvme/nvme0/nvme0c0n1", "nvme/nvme0/power"),
    f"{NET}/eth1/device/numa_node": 0,
    f"{NET}/eth1/upper_bond0/type": 1,
    f"{NET}/bond0/upper_bond0.7/type": 1,
    f"{NET}/usb0/device/modalias": "usb",
    f"{NET}/lo/type": 772,
}
XML = """\
<topology version="3.0"><object type="Machine" cpuset="0x3">
<object type="Package" cpuset="0x1"><object type="NUMANode" os_index="0" cpuset="0x1"/>
<object type="PU" os_index="0"/></object>
<object type="Package" cpuset="0x2"><object type="NUMANode" os_index="4" cpuset="0x2"/>
<object type="NUMANode" os_index="5" cpuset="0x2" subtype="HBM"/><object type="PU" os_index="1"/>
<object type="Bridge"><object type="Bridge" pci_busid="0000:80:00.0" pci_type="0604 [1:2]">
<object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0108 [144d:a808] [144d:a801] 00">
<object type="OSDev" name="nvme1n1"/><object type="OSDev" name="nvme1n2"/></object>
</object></object></object>
<object type="Bridge"><object type="PCIDev" pci_busid="0000:00:03.0" pci_type="0200 [1af4:1000]">
<object type="OSDev" name="eth0"/></object></object>
<object type="OSDev" name="usb0"><info name="Address" value="02:00:00:00:00:01"/></object>
<object type="OSDev" name="pmem0"/>
</object></topology>
"""


def rows(topology):
    return [
        (each.kind, each.address, " ".join(each.names), each.numa_node) for each in topology.devices
    ]


def test_sysfs_and_its_snapshot(tmp_path):
    root = write_folder(tmp_path / "root", SERVER)
    save_snapshot(root, tmp_path / "saved")
    assert read_machine(str(tmp_path / "saved")) == read_machine(str(root))
    assert rows(read_machine(str(root))) == [
        ("other", "0000:00:00.0", "", 0),
        ("network", "0000:00:03.0", "eth0", None),
        ("network", "0000:3b:00.0", "eth1 bond0 bond0.7 mlx5_0", 0),
        ("network", "0000:3b:00.2", "", 0),
        ("gpu", "0000:af:00.0", "card0 renderD128", 1),
        ("nvme", "10000:01:00.0", "nvme0 nvme0n1", 1),
        ("network", "", "usb0", None),
    ]


def test_hwloc(tmp_path):
    assert rows(read(tmp_path, XML)) == [
        ("network", "0000:00:03.0", "eth0", None),
        ("nvme", "0000:81:00.0", "nvme1 nvme1n1 nvme1n2", 4),
        ("network", "", "usb0", None),
    ]


def test_a_source_without_them_does_not_say_that_there_are_none(tmp_path):
    assert read(tmp_path, HWLOC).devices is None
    assert read_machine(str(write_folder(tmp_path / "root", sysfs()))).devices is None


def test_damage_is_refused_with_its_place(tmp_path):
    assert "machine:7: '81:00' is not a PCI" in refusal(
        tmp_path, XML.replace("0000:81:00.0", "81:00")
    )
    with pytest.raises(InputError, match=r"00\.0/numa_node: 'x' is not a whole number"):
        read_machine(
            str(write_folder(tmp_path / "root", SERVER | pci("0000:3b:00.0", "0200", "x")))
        )


def test_the_picture_lists_cards_gpus_and_drives(cli, tmp_path):
    lines = cli("topology", write_folder(tmp_path / "root", SERVER)).out.splitlines()
    assert [line.split() for line in lines[-7:-5]] == [
        ["DEVICE", "PCI", "NUMA", "NAMES"],
        ["network", "0000:00:03.0", "unknown", "eth0"],
    ]


def test_an_agent_sees_a_new_device_and_passes_over_other_events(tmp_path):
    machine = LiveMachine(write_folder(tmp_path, SERVER))

    def after(event, files):
        write_folder(tmp_path, {"sys/kernel/uevent_seqnum": event, **files})
        return machine.topology(CpuSet.parse("0-7"), CpuSet.parse("0-1"))

    first = after(1, {})
    assert after(2, {f"{NET}/veth1/type": 1}) is first
    assert "eth9" in after(3, pci("0000:3b:00.2", "0x020000", 0, "net/eth9")).devices_by_name
