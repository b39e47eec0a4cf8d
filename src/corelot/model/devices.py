"""Network cards, GPUs and drives: what work can ask to be near."""

import re
from enum import StrEnum

from msgspec import Struct

_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7])")


class DeviceKind(StrEnum):
    NETWORK = "network"
    GPU = "gpu"
    NVME = "nvme"
    OTHER = "other"
    """A server has hundreds. They are not shown, but `near` takes their addresses."""

    @classmethod
    def of_class(cls, pci_class: int) -> "DeviceKind":
        """`pci_class` is the base class and the subclass, a byte each."""
        if pci_class == 0x0108:
            return cls.NVME
        if pci_class >> 8 == 0x02 or pci_class == 0x0C06:  # The second is older InfiniBand.
            return cls.NETWORK
        return cls.GPU if pci_class >> 8 == 0x03 else cls.OTHER


class Device(Struct, frozen=True):
    kind: DeviceKind
    address: str
    """As in `0000:3b:00.0`; empty for one that is not on PCI."""
    names: tuple[str, ...] = ()
    """Its own, then those of bonds and VLANs above it. One that vfio-pci drives has none."""
    numa_node: int | None = None
    """None when the firmware does not say."""


def pci_address(text: str) -> str | None:
    """Return an address as Linux writes it, or None if it is none. `lspci` leaves domain 0 out."""
    if not (found := _ADDRESS.fullmatch(text.lower())):
        return None
    domain, bus, slot, function = (int(part, 16) for part in found.groups("0"))
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function}"
