"""Read a host from libvirt's capabilities (`virsh capabilities`)."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from corelot.formats.topology import normalise
from corelot.formats.topology.normalise import errors_at, parse_id, parse_number
from corelot.formats.topology.xml_elements import Element, parse_elements
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import InputError
from corelot.model.quantity import KIB
from corelot.model.topology import NumaNode, Topology
from corelot.model.tsc import RATES, Tsc

_EXPORT_AGAIN = "export the host again with `virsh capabilities`"

Value = TypeVar("Value")


class Capabilities:
    """The host in the output of `virsh capabilities`."""

    def __init__(self, text: str, name: str) -> None:
        self._name, self._root = name, parse_elements(text, name, _EXPORT_AGAIN)[0]

    def tsc(self) -> Tsc | None:
        """libvirt gives a rate only for a TSC that is invariant."""
        for counter in _below(self._root, "host/cpu/counter"):
            if counter.attributes.get("name") == "tsc":
                hz = self._value(counter, "frequency", parse_number)
                return Tsc(hz, counter.attributes.get("scaling") == "yes") if hz in RATES else None
        return None

    def topology(self) -> Topology:
        cells = list(_below(self._root, "host/topology/cells/cell"))
        listed = [cpu for cell in cells for cpu in _below(cell, "cpus/cpu")]
        present = {self._value(cpu, "id", parse_id): cpu for cpu in listed}
        # An offline CPU has only its id.
        online = {n: cpu for n, cpu in present.items() if "siblings" in cpu.attributes} or present
        if not (cpus := CpuSet.of(online)):
            raise InputError(f"{self._name}: it lists no CPUs in <cells>; {_EXPORT_AGAIN}")
        cores = [self._cpus(cpu, "siblings") & cpus for cpu in online.values()]
        sockets = normalise.grouped_by(
            {n: c.attributes.get("socket_id") for n, c in online.items()}
        )
        caches = [
            (self._value(bank, "level", parse_number), self._cpus(bank, "cpus") & cpus)
            for bank in _below(self._root, "host/cache/bank")
        ]
        nodes = {node.id: node for node in (self._node(cell, cpus) for cell in cells)}
        if len(nodes) < len(cells):
            raise InputError(f"{self._name}: two cells have one id; {_EXPORT_AGAIN}")
        return Topology(
            cpus=cpus,
            cores=normalise.covering_cores(cores, cpus),
            sockets=normalise.covering_sockets(sockets.values(), cpus),
            llcs=normalise.last_level(caches),
            numa=normalise.disjoint_nodes(nodes.values()),
            offline=CpuSet.of(present) - cpus,
            tsc=self.tsc(),
        )

    def _node(self, cell: Element, online: CpuSet) -> NumaNode:
        pages = sorted(
            (self._value(each, "size", parse_number) * KIB, self._number(each))
            for each in cell.tagged("pages")
        )
        cpus = CpuSet.of(self._value(cpu, "id", parse_id) for cpu in _below(cell, "cpus/cpu"))
        return NumaNode(
            id=self._value(cell, "id", parse_id),
            cpus=cpus & online,
            memory=next((self._number(each) * KIB for each in cell.tagged("memory")), None),
            hugepages={size: size * n for size, n in pages[1:] if n},  # [0] is normal pages.
            distances={
                self._value(each, "id", parse_id): self._value(each, "value", parse_number)
                for each in _below(cell, "distances/sibling")
            },
        )

    def _cpus(self, element: Element, attribute: str) -> CpuSet:
        stated = attribute in element.attributes
        return self._value(element, attribute, CpuSet.parse) if stated else EMPTY

    def _number(self, element: Element) -> int:
        with errors_at(f"{self._name}:{element.line}", _EXPORT_AGAIN):
            return parse_number("".join(element.text).strip())

    def _value(self, element: Element, attribute: str, parse: Callable[[str], Value]) -> Value:
        with errors_at(f"{self._name}:{element.line}", _EXPORT_AGAIN):
            return parse(element.required(attribute))


def _below(element: Element, path: str) -> Iterator[Element]:
    first, _, rest = path.partition("/")
    for child in element.tagged(first):
        yield from _below(child, rest) if rest else (child,)
