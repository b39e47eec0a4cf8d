"""A machine's CPUs, memory, clocks and devices. Speeds are in kHz, as in Linux."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from msgspec import Struct

from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.tsc import Tsc

_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7])")


class DeviceKind(StrEnum):
    """What a PCI device is for."""

    NETWORK = "network"
    GPU = "gpu"
    NVME = "nvme"
    OTHER = "other"
    """A server has hundreds. They are not shown, but `near` takes their addresses."""

    @classmethod
    def of_class(cls, pci_class: int) -> DeviceKind:
        """`pci_class` is the base class and the subclass, a byte each."""
        if pci_class == 0x0108:
            return cls.NVME
        if pci_class >> 8 == 0x02 or pci_class == 0x0C06:  # The second is older InfiniBand.
            return cls.NETWORK
        return cls.GPU if pci_class >> 8 == 0x03 else cls.OTHER


class Device(Struct, frozen=True):
    """A card or drive that work can ask to be near."""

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


KHZ_PER_MHZ = 1000
PERFORMANCE, POWERSAVE = "performance", "powersave"
PREFERENCES = ("default", PERFORMANCE, "balance_performance", "balance_power", "power")


class Scaling(Struct, frozen=True):
    """CPUs whose cpufreq policies offer the same. None stands for what the source does not say."""

    cpus: CpuSet
    khz: tuple[int, int] | None
    driver: str = ""
    governors: tuple[str, ...] | None = None
    preferences: tuple[str, ...] | None = None
    steps: tuple[int, ...] = ()
    """The only speeds that it can be asked for, in kHz. Boost lies above the last."""
    floor: int = 0
    """The driver's own lowest speed, where that is above the hardware's."""

    @property
    def active(self) -> bool:
        """Whether the driver governs by itself. Only then does `powersave` follow the load."""
        return sorted(self.governors or ()) == [PERFORMANCE, POWERSAVE]


class Die(Struct, frozen=True):
    """What has one uncore clock: that of its caches and memory controllers."""

    package: int
    die: int
    khz: tuple[int, int] | None = None

    def __str__(self) -> str:
        return f"package {self.package} die {self.die}"


class Clocks(Struct, frozen=True, kw_only=True):
    """What cpufreq, cpuidle and the uncore offer."""

    scalings: tuple[Scaling, ...] = ()
    """Empty on a machine without cpufreq."""
    shared_policies: tuple[CpuSet, ...] = ()
    """The policies that have several online CPUs. One setting holds for all of those."""
    shared_clocks: tuple[CpuSet, ...] = ()
    """CPUs with policies of their own, that run at the speed of the fastest."""
    idle_states: tuple[tuple[str, int], ...] | None = None
    """Pairs of name and microseconds to wake up; None when the source does not say."""
    dies: tuple[Die, ...] | None = None
    writable: bool = True

    @property
    def khz(self) -> tuple[int, int] | None:
        """The range of the machine as a whole."""
        ranges = [each.khz for each in self.scalings if each.khz]
        return (min(r[0] for r in ranges), max(r[1] for r in ranges)) if ranges else None


def mhz(khz: int) -> int:
    return khz // KHZ_PER_MHZ


def format_range(low: int, high: int) -> str:
    return f"{mhz(low)}-{mhz(high)} MHz"


LOCAL_DISTANCE, REMOTE_DISTANCE = 10, 20  # What Linux assumes when the firmware gives no table.
_IN_SOCKET_DISTANCE = 12
_GPU_DISTANCE = 80  # As on POWER9 and Grace. CXL, persistent and on-package memory are nearer.


@dataclass(frozen=True)
class NumaNode:
    """Some CPUs, and the memory that is local to them."""

    id: int
    cpus: CpuSet
    """Its online CPUs; empty for a node that holds only memory."""
    memory: int | None = None
    """Bytes, huge pages included; None when the source does not say."""
    hugepages: Mapping[int, int] = field(default_factory=dict)
    """Bytes set aside as huge pages, by page size. Sizes without pages are left out."""
    distances: Mapping[int, int] = field(default_factory=dict)
    """By node id; empty when the source does not say."""
    on_gpu: bool | None = field(default=None, compare=False)
    """Whether its memory is a GPU's; None when the source does not say."""

    def distance_to(self, other: int) -> int:
        return self.distances.get(other, LOCAL_DISTANCE if other == self.id else REMOTE_DISTANCE)


@dataclass(frozen=True)
class Topology:
    """Every group holds online CPUs only, and groups are ordered by their first CPU.

    `cores` and `sockets` each cover `cpus` exactly once. Caches and NUMA nodes may be missing,
    and a CPU may be in no node.
    """

    cpus: CpuSet
    cores: tuple[CpuSet, ...]
    sockets: tuple[CpuSet, ...]
    llcs: tuple[CpuSet, ...] = ()
    numa: tuple[NumaNode, ...] = ()
    """Ordered by id."""
    core_types: tuple[CpuSet, ...] = ()
    """On a hybrid chip, the CPUs of each kind of core, fastest first; otherwise empty."""
    offline: CpuSet = EMPTY
    isolated: CpuSet = EMPTY
    memory: int | None = None
    """The machine's bytes, for a source that does not give them node by node."""
    hugepages: Mapping[int, int] = field(default_factory=dict)
    """Likewise its huge pages."""
    mhz: tuple[int, int] | None = None
    """The lowest and highest clock speed of the hardware."""
    clocks: Clocks | None = None
    """None for a source that says no more of them than `mhz`. A cpuset does not narrow these."""
    tsc: Tsc | None = None
    """Only libvirt's capabilities and our own snapshots tell it."""
    devices: tuple[Device, ...] | None = None
    """None for a source that says nothing of them."""
    guesses: tuple[str, ...] = field(default=(), compare=False)
    """What the source left open, and what was assumed."""

    def __hash__(self) -> int:
        return hash((self.cpus, self.sockets, len(self.cores), self.mhz, self.total_memory))

    @cached_property
    def threads_per_core(self) -> int:
        """The size of the largest core."""
        return max(map(len, self.cores), default=1)

    @cached_property
    def controls(self) -> Clocks:
        """What can be set here. Given only a range, each CPU is taken to have a policy."""
        if self.clocks or not self.mhz:
            return self.clocks or Clocks()
        low, high = self.mhz
        return Clocks(scalings=(Scaling(self.cpus, (low * KHZ_PER_MHZ, high * KHZ_PER_MHZ)),))

    @cached_property
    def total_memory(self) -> int | None:
        known = [node.memory for node in self.numa if node.memory is not None]
        return sum(known) if known and len(known) == len(self.numa) else self.memory

    @property
    def listed_devices(self) -> list[Device]:
        """The network cards, GPUs and NVMe drives."""
        return [each for each in self.devices or () if each.kind is not DeviceKind.OTHER]

    @cached_property
    def devices_by_name(self) -> dict[str, list[Device]]:
        """By address too. A bond's name stands for all of its cards."""
        found: dict[str, list[Device]] = {}
        for device in self.devices or ():
            for name in filter(None, (device.address, *device.names)):
                found.setdefault(name, []).append(device)
        return found

    @cached_property
    def gpu_nodes(self) -> NumaSet:
        """Unless the source says, those are the nodes that are not known to be near any CPU."""
        hosts = [node for node in self.numa if node.cpus]

        def is_far(node: NumaNode) -> bool:
            distances = (each.distances.get(node.id, _GPU_DISTANCE) for each in hosts)
            return not node.cpus and min(distances, default=0) >= _GPU_DISTANCE

        return NumaSet.of(n.id for n in self.numa if (is_far(n) if n.on_gpu is None else n.on_gpu))

    def distance(self, one: NumaNode, other: NumaNode) -> int:
        """Where the firmware ranks no node before another, those of one socket are nearer."""
        stated = one.distance_to(other.id)
        if self._has_even_distances and any(s & one.cpus and s & other.cpus for s in self.sockets):
            return min(stated, _IN_SOCKET_DISTANCE)
        return stated

    def nodes_of(self, cpus: CpuSet) -> NumaSet:
        return NumaSet.of(node.id for node in self.numa if node.cpus.mask & cpus.mask)

    def whole_cores(self, cpus: CpuSet) -> CpuSet:
        """Return those of `cpus` whose siblings are all among them too."""
        return CpuSet(cpus.mask & ~self.cores_touched(self.cpus.mask & ~cpus.mask))

    def with_siblings(self, cpus: CpuSet) -> CpuSet:
        """Return every CPU of every core that `cpus` touches."""
        return CpuSet(self.cores_touched(cpus.mask))

    def restricted_to(self, cpus: CpuSet, memory_nodes: NumaSet) -> Topology:
        """Return the part of the machine that a cpuset may use."""
        nodes = [replace(n, cpus=n.cpus & cpus, on_gpu=n.id in self.gpu_nodes) for n in self.numa]
        return replace(
            self,
            cpus=self.cpus & cpus,
            cores=ordered_groups(core & cpus for core in self.cores),
            sockets=ordered_groups(socket & cpus for socket in self.sockets),
            llcs=ordered_groups(cache & cpus for cache in self.llcs),
            numa=tuple(
                node if node.id in memory_nodes else replace(node, memory=0, hugepages={})
                for node in nodes
            ),
            core_types=tuple(kind & cpus for kind in self.core_types if kind & cpus),
            isolated=self.isolated & cpus,
        )

    @cached_property
    def _has_even_distances(self) -> bool:
        return len({far for n in self.numa for to, far in n.distances.items() if to != n.id}) <= 1

    def cores_touched(self, cpus: int) -> int:
        """Like `with_siblings`, for bare masks."""
        found = 0
        for pattern, offsets, first_threads in self._core_patterns:
            touched = 0
            for offset in offsets:
                touched |= cpus >> offset
            # Cores are disjoint, so the product has no carries: it stamps the pattern on each.
            found |= (touched & first_threads) * pattern
        return found

    @cached_property
    def _core_patterns(self) -> list[tuple[int, tuple[int, ...], int]]:
        """Cores grouped by how their threads are spaced; real machines have one or two ways."""
        first_threads: dict[int, int] = {}
        for core in self.cores:
            pattern = core.mask >> core.first
            first_threads[pattern] = first_threads.get(pattern, 0) | 1 << core.first
        return [(each, tuple(CpuSet(each)), firsts) for each, firsts in first_threads.items()]


def ordered_groups(groups: Iterable[CpuSet]) -> tuple[CpuSet, ...]:
    """Return the distinct groups that are not empty, ordered by first CPU."""
    return tuple(sorted({group for group in groups if group}, key=lambda g: (g.first, g.mask)))
