"""Read the I/O objects of hwloc's XML."""

from collections.abc import Callable, Iterator

from corelot.formats.topology.normalise import errors_at, namespace_names, parse_pci_class
from corelot.formats.topology.xml_elements import Element
from corelot.model.devices import Device, DeviceKind, pci_address
from corelot.model.errors import InputError


def read_devices(
    root: Element, node_of: Callable[[Element], int | None], name: str, remedy: str
) -> tuple[Device, ...] | None:
    """`node_of` gives the NUMA node of an object with CPUs. None for an export without I/O."""
    devices = []
    for element, owner in _io_objects(root):
        node = node_of(owner) if owner else None
        with errors_at(f"{name}:{element.line}", remedy):
            if element.attributes["type"] == "PCIDev":
                devices.append(_on_pci(element, node))
            # The numbers of the types changed in hwloc 3. Only interfaces have an address.
            elif any(info.attributes.get("name") == "Address" for info in element.tagged("info")):
                devices.append(Device(DeviceKind.NETWORK, "", (element.required("name"),), node))
    return tuple(sorted(devices, key=lambda d: (not d.address, d.address, d.names))) or None


def _io_objects(root: Element) -> Iterator[tuple[Element, Element | None]]:
    """Yield each device with the nearest object above it that has CPUs."""
    ahead: list[tuple[Element, Element | None]] = [(root, None)]
    while ahead:
        element, owner = ahead.pop()
        if element.attributes.get("type") in ("PCIDev", "OSDev"):
            yield element, owner
        else:
            owner = element if "cpuset" in element.attributes else owner
            ahead += ((child, owner) for child in element.tagged("object"))


def _on_pci(element: Element, node: int | None) -> Device:
    written = element.required("pci_busid")
    if not (address := pci_address(written)):
        raise InputError(f"{written[:40]!r} is not a PCI address")
    kind = DeviceKind.of_class(parse_pci_class(element.required("pci_type").partition(" ")[0]))
    names: list[str] = []
    for child in element.tagged("object"):
        if child.attributes.get("type") == "OSDev" and (own := child.attributes.get("name")):
            names += namespace_names(own) or [own]  # hwloc names no NVMe drive itself.
    return Device(kind, address, tuple(dict.fromkeys(names)), node)
