"""Read the PCI devices and network interfaces in sysfs."""

import re
from collections.abc import Iterable

from corelot.formats.topology.normalise import namespace_names, parse_id, parse_pci_class
from corelot.formats.topology.sysfs.files import SysfsFiles
from corelot.model.topology import Device, DeviceKind, pci_address

PCI = "sys/bus/pci/devices"
INTERFACES = "sys/class/net"

_UPPER = "upper_"
_GPU = re.compile(r"card[0-9]+|renderD[0-9]+")


def read_devices(files: SysfsFiles) -> tuple[Device, ...] | None:
    """Return them by address, then those that have none. None if the tree has no word of any."""
    addresses = [name for name in files.names(PCI) if pci_address(name) == name]
    interfaces = files.names(INTERFACES)
    if not addresses and not interfaces:
        return None
    devices = [_on_pci(files, address) for address in addresses]
    named = {name for device in devices for name in device.names}
    # Such as on USB or a system on a chip. Loopback, tunnels and the like have no `device`.
    for name in interfaces:
        if name not in named and "device" in files.names(f"{INTERFACES}/{name}"):
            node = _node(files, f"{INTERFACES}/{name}/device")
            devices.append(Device(DeviceKind.NETWORK, "", _with_uppers(files, [name]), node))
    return tuple(devices)


def _on_pci(files: SysfsFiles, address: str) -> Device:
    folder = f"{PCI}/{address}"
    entries = files.names(folder)

    def below(*children: str) -> list[str]:
        return [n for each in children if each in entries for n in files.names(f"{folder}/{each}")]

    # virtio has a bus of its own between the PCI device and the interface.
    virtio = [f"{folder}/{entry}/net" for entry in entries if entry.startswith("virtio")]
    interfaces = below("net") + [name for each in virtio for name in files.names(each)]
    names = [*_with_uppers(files, interfaces), *below("infiniband")]
    names += filter(_GPU.fullmatch, below("drm"))
    for drive in below("nvme"):
        spaces = map(namespace_names, files.names(f"{folder}/nvme/{drive}"))
        names += [drive, *(found[-1] for found in spaces if found)]
    kind = DeviceKind.of_class(files.parsed(f"{folder}/class", parse_pci_class) or 0)
    return Device(
        DeviceKind.NETWORK if interfaces else kind, address, tuple(names), _node(files, folder)
    )


def _with_uppers(files: SysfsFiles, interfaces: Iterable[str]) -> tuple[str, ...]:
    """Add the bonds, VLANs and bridges that are stacked on them."""
    names = list(interfaces)
    for name in names:
        for entry in files.names(f"{INTERFACES}/{name}"):
            if entry.startswith(_UPPER) and (upper := entry.removeprefix(_UPPER)) not in names:
                names.append(upper)
    return tuple(names)


def _node(files: SysfsFiles, folder: str) -> int | None:
    return files.parsed(f"{folder}/numa_node", lambda n: None if n == "-1" else parse_id(n))
