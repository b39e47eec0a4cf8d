"""What the XML of a libvirt domain says about its CPUs, its memory and its clock."""

from xml.etree.ElementTree import Element, ParseError, fromstring

from msgspec import Struct

from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.errors import CorelotError
from corelot.model.quantity import KIB

MARK = "urn:corelot:pins"
"""The namespace of the metadata that tells corelot's pins from the operator's."""

MOVABLE = "restrictive"
"""The only mode of `numatune` in which libvirt moves the memory of a running domain."""


class Pins(Struct, frozen=True):
    """Where a domain runs. An empty set stands for anywhere."""

    vcpus: dict[int, CpuSet]
    emulator: CpuSet
    iothreads: dict[int, CpuSet]
    memory: NumaSet = EMPTY

    def for_threads_of(self, now: "Pins") -> "Pins":
        """vCPUs and I/O threads can come and go while a domain runs."""
        return Pins(
            {vcpu: self.vcpus.get(vcpu, EMPTY) for vcpu in now.vcpus},
            self.emulator,
            {thread: self.iothreads.get(thread, EMPTY) for thread in now.iothreads},
            self.memory,
        )


class Domain(Struct, frozen=True, kw_only=True):
    """One domain, as `virsh dumpxml` shows it."""

    pins: Pins
    """With each vCPU that is plugged in."""
    threads_per_core: int
    memory: int
    memory_mode: str
    """Empty without `numatune`."""
    tsc_hz: int | None
    invtsc: bool
    reenlightenment: bool
    is_marked: bool

    @property
    def cores(self) -> list[list[int]]:
        found: dict[int, list[int]] = {}
        for vcpu in self.pins.vcpus:
            found.setdefault(vcpu // self.threads_per_core, []).append(vcpu)
        return list(found.values())


def read_domain(xml: str) -> Domain:
    try:
        return _read(fromstring(xml))
    except (ParseError, ValueError, KeyError) as error:
        raise CorelotError(f"libvirt's XML cannot be read: {error}") from None


def _read(root: Element) -> Domain:
    def attribute(path: str, name: str, default: str = "") -> str:
        return default if (found := root.find(path)) is None else found.get(name, default)

    def pin(path: str) -> CpuSet:
        return _cpus(attribute(f"cputune/{path}", "cpuset") or attribute("vcpu", "cpuset"))

    count = int(attribute("vcpu", "current") or root.findtext("vcpu", "1"))
    listed = [int(each.attrib["id"]) for each in root.iterfind("vcpus/vcpu[@enabled='yes']")]
    named = [int(each.attrib["id"]) for each in root.iterfind("iothreadids/iothread")]
    iothreads = named or range(1, int(root.findtext("iothreads", "0")) + 1)
    tuned = root.findall("numatune/memory") + root.findall("numatune/memnode")
    modes = {each.get("mode", "strict") for each in tuned}
    invtsc = attribute("cpu/feature[@name='invtsc']", "policy", "absent")
    return Domain(
        pins=Pins(
            {n: pin(f"vcpupin[@vcpu='{n}']") for n in listed or range(count)},
            pin("emulatorpin"),
            {n: pin(f"iothreadpin[@iothread='{n}']") for n in iothreads},
            NumaSet.union(_cpus(each.get("nodeset", "")) for each in tuned),
        ),
        threads_per_core=int(attribute("cpu/topology", "threads", "1")),
        memory=int(root.findtext("memory", "0")) * KIB,
        memory_mode=min(modes - {MOVABLE} or modes, default=""),
        tsc_hz=int(attribute("clock/timer[@name='tsc']", "frequency", "0")) or None,
        invtsc=invtsc in ("require", "force"),
        reenlightenment=attribute("features/hyperv/reenlightenment", "state") == "on",
        is_marked=root.find(f"metadata/{{{MARK}}}pinned") is not None,
    )


def _cpus(written: str) -> CpuSet:
    """libvirt's lists can leave some out, as in `0-7,^3`."""
    parts = written.split(",")
    given = CpuSet.parse(",".join(part for part in parts if "^" not in part))
    return given - CpuSet.parse(",".join(part[1:] for part in parts if "^" in part))
