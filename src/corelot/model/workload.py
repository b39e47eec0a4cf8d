"""What a user asks to run.

The agent stores these values as JSON, less their defaults. So a new field needs a default, and
neither a name nor a default may change.
"""

from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.node_constraints import NodeConstraints
from corelot.model.quantity import MILLI, format_bytes

SHARE, RESERVE, RECLAIM, DEDICATED = "share", "reserve", "reclaim", "dedicated"
MEMORY, DISK, SLOTS, HUGEPAGES = "memory", "disk", "slots", "hugepages"
PROBE_PORTS = {"http": 80, "redis": 6379, "tcp": None}


class Qos(StrEnum):
    """The class of a workload, which decides its CPUs and who yields to whom."""

    DEDICATED = "dedicated"
    SHARED = "shared"
    RECLAIMED = "reclaimed"
    SYSTEM = "system"


class NumaPolicy(StrEnum):
    """Whether work is bound to NUMA nodes, to only one, or has them whole."""

    ANY = "any"
    BIND = "bind"
    SINGLE = "single"
    EXCLUSIVE = "exclusive"


class MemoryPolicy(StrEnum):
    """The kernel's policy for where a process gets its pages."""

    BIND = "bind"
    PREFERRED = "preferred"
    INTERLEAVE = "interleave"


class Selection(StrEnum):
    """How dedicated CPUs are chosen."""

    PACKED = "packed"
    DISTRIBUTED = "distributed"
    CACHE = "cache"
    SPREAD = "spread"


class WorkloadType(StrEnum):
    """Whether work is kept running, runs once, or is a QEMU."""

    SERVICE = "service"
    TASK = "task"
    VM = "vm"


# In Python 3.11 looking up a member costs three calls, so code that runs for each instance of a
# large auction uses these.
QOS_DEDICATED, QOS_SHARED, QOS_RECLAIMED = Qos.DEDICATED, Qos.SHARED, Qos.RECLAIMED
NUMA_ANY, NUMA_EXCLUSIVE, TASK = NumaPolicy.ANY, NumaPolicy.EXCLUSIVE, WorkloadType.TASK


def hugepages_name(page_size: int) -> str:
    """Return the name under which huge pages of one size are counted, as in Kubernetes."""
    return f"{HUGEPAGES}-{format_bytes(page_size)}"


class ExplicitPlacement(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where on a machine an instance must run."""

    cpus: CpuSet = EMPTY
    numa_nodes: NumaSet = EMPTY
    near: str = ""
    """A device's name or PCI address. It binds the work where the device's node is known."""
    isolated: bool = False
    """On CPUs that the kernel isolates, and on no others."""


class Request(
    Struct,
    frozen=True,
    kw_only=True,
    omit_defaults=True,
    rename={"explicit": "site", "pins_vcpus": "emulator"},
):
    """What one instance needs of a machine. Admission sees nothing else of a workload."""

    qos: Qos = Qos.SHARED
    millicores: int = 0
    memory: int = 0
    hugepages: tuple[tuple[int, int], ...] = ()
    """Pairs of page size and bytes."""
    disk: int = 0
    resources: tuple[tuple[str, int], ...] = ()
    """Pairs of name and count, such as of GPUs."""
    numa: NumaPolicy = NumaPolicy.ANY
    pool: str = SHARE
    lend: bool = False
    whole_cores: bool = False
    selection: Selection = Selection.PACKED
    power: str = ""
    """The name of the profile for its exclusive CPUs."""
    pins_vcpus: bool = False
    """Its exclusive CPUs are for vCPUs, and its other threads are a member of `share`."""
    explicit: ExplicitPlacement | None = None
    """None, and never an empty one: most work has none, and admission then checks nothing more."""
    memory_policy: MemoryPolicy | None = None
    """None stands for the kernel's own; for bound work, `bind` with `memory`, else `preferred`."""
    shared_millicores: int = 0
    """What a pod with exclusive CPUs requests beside them, for its containers in `share`."""
    rounds_up: bool = True
    """Whole cores and whole NUMA nodes may come to more than it requests. A pod's may not."""
    power_parts: tuple[tuple[str, int], ...] = ()
    """The profile and number of CPUs of each container, in a pod where the profiles differ."""

    @property
    def also_shares(self) -> bool:
        """Whether dedicated work has a part that runs in `share`."""
        return self.pins_vcpus or bool(self.shared_millicores)

    @property
    def isolated(self) -> bool:
        return self.explicit is not None and self.explicit.isolated

    @property
    def named_cpus(self) -> CpuSet:
        return self.explicit.cpus if self.explicit else EMPTY

    @property
    def numa_amounts(self) -> dict[str, int]:
        """The bytes that come from NUMA nodes, by kind of memory."""
        amounts = {MEMORY: self.memory} if self.memory else {}
        for page_size, size in self.hugepages:
            amounts[hugepages_name(page_size)] = size
        return amounts

    @property
    def amounts(self) -> dict[str, int]:
        """Everything but CPU that is counted against the machine, by name."""
        amounts = {SLOTS: 1, MEMORY: self.memory} if self.memory else {SLOTS: 1}
        if self.hugepages:
            amounts |= self.numa_amounts
        if self.disk:
            amounts[DISK] = self.disk
        if self.resources:
            amounts.update(self.resources)
        return amounts


class Limits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Hard caps, as opposed to requests."""

    millicores: int | None = None
    memory: int | None = None


class LatencyTarget(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How fast a service should answer. It has either a histogram or a probe."""

    seconds: float
    quantile: float = 0.99
    metrics: str = ""
    histogram: str = ""
    probe: str = ""


class Launch(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a process is started. A change to any of it takes a restart."""

    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    user: str | None = None
    rlimits: dict[str, tuple[int, int]] = {}
    """Soft and hard limit by name; -1 is unlimited."""
    unit: str = ""
    """The systemd unit that starts it, in place of all the above."""
    pid: int = 0
    container: str = ""
    """Likewise a process that runs already, or the name of a Docker or Podman container."""
    domain: str = ""
    """Likewise the name of a libvirt domain."""

    @property
    def container_or_domain(self) -> str:
        """Its name. Either may end and come back."""
        return self.container or self.domain

    @property
    def is_external(self) -> bool:
        """Whether something else starts and stops it, and corelot only confines it."""
        return bool(self.unit or self.pid or self.container_or_domain)


class Readiness(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """When a service that was restarted counts as working."""

    after: float = 3.0
    """The seconds for which it has to stay up."""
    probe: str = ""
    timeout: float = 60.0
    """The seconds from its start within which the probe has to be answered."""


class VmSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What only a VM has."""

    migratable: bool = True
    reenlightenment: bool = False
    """It starts without a fixed TSC rate, but needs one to migrate."""
    start_timeout: float = 30.0
    vcpus: int = 0
    threads: int = 0
    """In each core of the guest. Both are 0 where they are not known."""


class Workload(
    Struct, frozen=True, kw_only=True, omit_defaults=True, rename={"constraints": "needs"}
):
    """One entry under `workloads`."""

    name: str
    type: WorkloadType = WorkloadType.SERVICE
    indices: tuple[int, ...] = (0,)
    priority: int = 0
    gang: bool = False
    constraints: NodeConstraints = NodeConstraints()
    request: Request = Request()
    limits: Limits = Limits()
    launch: Launch = Launch()
    stop_signal: str = "TERM"
    stop_timeout: float = 10.0
    guest: VmSpec = VmSpec()
    latency: LatencyTarget | None = None
    ready: Readiness | None = None
    timeout: float | None = None
    retries: int = 0

    @property
    def lacks_rate(self) -> bool:
        """Whether it is a VM that wants a fixed TSC rate, and has yet to get one."""
        wants = self.constraints.invtsc or self.guest.reenlightenment
        return wants and not self.constraints.tsc_hz

    @property
    def not_migratable_reason(self) -> str:
        """Why a VM cannot be migrated, if it cannot."""
        if not self.guest.migratable:
            return "it is marked as not migratable"
        return "it needs a fixed TSC rate to migrate, and none is known" * self.lacks_rate

    @property
    def vcpu_mismatch(self) -> str:
        """What is wrong with a VM that is to be pinned, if its command tells so already."""
        vcpus, cpus = self.guest.vcpus, self.request.millicores // MILLI
        wrong = self.request.pins_vcpus and vcpus not in (0, cpus)
        return f"-smp makes {vcpus} vCPUs and cpu is {cpus}; make them agree" * wrong

    def constrained(self, **changes: Any) -> "Workload":
        """Return it with other values in these fields of its constraints."""
        return replace(self, constraints=replace(self.constraints, **changes))

    def barred(self, *unsupported: str) -> "Workload":
        """Return it with more constraints that corelot cannot evaluate."""
        return self.constrained(unsupported=self.constraints.unsupported + unsupported)

    def instance_name(self, index: int) -> str:
        return f"{self.name}.{index}"
