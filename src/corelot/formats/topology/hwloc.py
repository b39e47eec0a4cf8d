"""Read a topology from the XML that hwloc 2 and 3 write (`lstopo --of xml`)."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from corelot.formats.topology import normalise
from corelot.formats.topology.core_types import find_core_types
from corelot.formats.topology.normalise import (
    errors_at,
    namespace_names,
    parse_id,
    parse_mask,
    parse_number,
    parse_pci_class,
)
from corelot.formats.topology.xml_elements import Element, parse_elements
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import InputError
from corelot.model.topology import Device, DeviceKind, NumaNode, Topology, pci_address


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


_EXPORT_AGAIN = "export the machine again with `lstopo --disallowed --of xml`"
_DATA_CACHE = re.compile(r"L([1-9])Cache")  # Instruction caches are L1iCache and so on.
_CORE_TYPES = ("IntelCore", "IntelAtom", "IntelLowPower")  # Fastest first.
_SPEEDS = ("LinuxCapacity", "FrequencyMaxMHz")  # The better measure first.
_LATENCY = 1 << 2  # The bit in a matrix's kind that tells it from one of bandwidths.

Value = TypeVar("Value")


def read_hwloc(text: str, name: str) -> Topology:
    elements = parse_elements(text, name, _EXPORT_AGAIN)
    _check_version(elements[0], name)
    return _Export(elements, name).topology()


def _check_version(root: Element, name: str) -> None:
    place = f"{name}:{root.line}"
    version = root.attributes.get("version", "1.x")  # hwloc 1 wrote none.
    if root.tag != "topology":
        raise InputError(f"{place}: <{root.tag[:40]}> is not hwloc's <topology>; {_EXPORT_AGAIN}")
    if version.partition(".")[0] not in ("2", "3"):
        raise InputError(
            f"{place}: this is hwloc XML {version[:40]}, and corelot reads 2.x and 3.x; "
            "convert it with hwloc 2: `lstopo --input OLD.xml NEW.xml`"
        )


class _Export:
    def __init__(self, elements: Sequence[Element], name: str) -> None:
        self._name = name
        self._root = elements[0]
        self._objects: dict[str, list[Element]] = defaultdict(list)
        for element in elements:
            if element.tag == "object":
                self._objects[element.attributes.get("type", "")].append(element)
        self._cpus = CpuSet.of(self._by_id("PU"))

    def topology(self) -> Topology:
        if not self._cpus:
            raise InputError(f"{self._name}: it has no CPUs (objects of type PU); {_EXPORT_AGAIN}")
        cores = normalise.covering_cores(self._disjoint("Core"), self._cpus)
        present = CpuSet.union(
            self._value(machine, "complete_cpuset", parse_mask)
            for machine in self._objects["Machine"]
            if "complete_cpuset" in machine.attributes
        )
        nodes = self._nodes()
        return Topology(
            cpus=self._cpus,
            cores=cores,
            sockets=normalise.covering_sockets(self._disjoint("Package"), self._cpus),
            llcs=normalise.last_level(self._caches()),
            numa=nodes,
            core_types=self._core_types(cores),
            offline=present - self._cpus,
            devices=read_devices(
                self._root, partial(self._node_of, nodes), self._name, _EXPORT_AGAIN
            ),
        )

    def _node_of(self, nodes: Sequence[NumaNode], element: Element) -> int | None:
        """hwloc hangs a device whose node is not known from the whole machine."""
        cpus = self._cpus_of(element)
        found = [node.id for node in nodes if node.cpus & cpus]
        return found[0] if len(found) == 1 else None

    def _by_id(self, kind: str) -> dict[int, Element]:
        found: dict[int, Element] = {}
        for element in self._objects[kind]:
            number = self._value(element, "os_index", parse_id)
            if number in found:
                with self._errors_at(element):
                    raise InputError(f"{kind} {number} is also on line {found[number].line}")
            found[number] = element
        return found

    def _disjoint(self, kind: str) -> Iterator[CpuSet]:
        seen = EMPTY
        for element in self._objects[kind]:
            cpus = self._cpus_of(element)
            if cpus & seen:
                with self._errors_at(element):
                    raise InputError(f"this {kind} overlaps another, in CPUs {cpus & seen}")
            seen |= cpus
            yield cpus

    def _caches(self) -> Iterator[tuple[int, CpuSet]]:
        for kind, elements in self._objects.items():
            if found := _DATA_CACHE.fullmatch(kind):
                yield from ((int(found[1]), self._cpus_of(element)) for element in elements)

    def _nodes(self) -> tuple[NumaNode, ...]:
        elements = self._by_id("NUMANode")
        sizes = {
            node: self._value(element, "local_memory", parse_number)
            for node, element in elements.items()
            if "local_memory" in element.attributes
        }
        distances = self._distances()
        nodes = [
            NumaNode(
                id=node,
                cpus=self._cpus_of(element),
                # hwloc leaves out a size of zero, and all sizes if it knows none.
                memory=sizes.get(node, 0) if sizes else None,
                hugepages=self._hugepages(element),
                distances={
                    to: far for to, far in distances.get(node, {}).items() if to in elements
                },
                on_gpu=element.attributes.get("subtype") == "GPUMemory" or None,
            )
            for node, element in elements.items()
        ]
        with errors_at(self._name, _EXPORT_AGAIN):
            normalise.refuse_crossing((node.cpus for node in nodes), "NUMA nodes")

        # A node that holds only memory carries the CPUs near it. Their real node is the one
        # with ordinary memory, then the narrowest, then the first: Linux numbers those first.
        def claim(node: NumaNode) -> tuple[bool, int, int]:
            special = elements[node.id].attributes.get("subtype", "DRAM") != "DRAM"
            return special, len(node.cpus), node.id

        return normalise.disjoint_nodes(sorted(nodes, key=claim))

    def _hugepages(self, node: Element) -> dict[int, int]:
        pages = sorted(
            (self._value(page, "size", parse_number), self._value(page, "count", parse_number))
            for page in node.tagged("page_type")
        )
        return {size: size * count for size, count in pages[1:] if count}  # [0] is normal pages.

    def _distances(self) -> dict[int, dict[int, int]]:
        for matrix in self._root.tagged("distances2"):
            if (
                matrix.attributes.get("type") == "NUMANode"
                and matrix.attributes.get("indexing") == "os"
                and self._value(matrix, "kind", parse_number) & _LATENCY
            ):
                with self._errors_at(matrix):
                    return _parse_matrix(matrix)
        return {}

    def _core_types(self, cores: Sequence[CpuSet]) -> tuple[CpuSet, ...]:
        labelled = dict.fromkeys(_CORE_TYPES, EMPTY)
        speeds: dict[str, dict[int, int]] = {measure: {} for measure in _SPEEDS}
        ranked: dict[int, CpuSet] = defaultdict(CpuSet)
        for kind in self._root.tagged("cpukind"):
            cpus = self._cpus_of(kind)
            for info in kind.tagged("info"):
                key, value = info.attributes.get("name"), info.attributes.get("value")
                if key == "CoreType" and value in labelled:
                    labelled[value] |= cpus
                elif key in speeds:
                    speeds[key] |= dict.fromkeys(cpus, self._value(info, "value", parse_number))
            if kind.attributes.get("forced_efficiency", "-1") != "-1":
                ranked[self._value(kind, "forced_efficiency", parse_number)] |= cpus
        kinds = list(labelled.values())
        if not any(kinds) and not any(speeds.values()):
            # Windows and macOS rank real kinds. On Linux every favoured core has its own rank.
            kinds = [ranked[rank] for rank in sorted(ranked, reverse=True)]
        return find_core_types(cores, labelled=kinds, speeds=list(speeds.values()))

    def _cpus_of(self, element: Element) -> CpuSet:
        return self._value(element, "cpuset", parse_mask) & self._cpus

    def _value(self, element: Element, attribute: str, parse: Callable[[str], Value]) -> Value:
        with self._errors_at(element):
            return parse(element.required(attribute))

    def _errors_at(self, element: Element) -> AbstractContextManager[None]:
        return errors_at(f"{self._name}:{element.line}", _EXPORT_AGAIN)


def _parse_matrix(matrix: Element) -> dict[int, dict[int, int]]:
    def numbers(tag: str) -> list[int]:
        parts = ("".join(part.text) for part in matrix.tagged(tag))
        return [parse_number(word) for part in parts for word in part.split()]

    nodes, values = numbers("indexes"), numbers("u64values")
    if len(values) != len(nodes) ** 2:
        raise InputError(f"{len(nodes)} nodes need {len(nodes) ** 2} distances, not {len(values)}")
    rest = iter(values)
    return {node: {other: next(rest) for other in nodes} for node in nodes}
