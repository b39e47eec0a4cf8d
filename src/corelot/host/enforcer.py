"""What the agent asks of an operating system."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from corelot.advise.usage import Usage
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.errors import CorelotError, explain
from corelot.model.workload import Limits

AGENT = "agent"  # The agent confines itself under this name. Those of instances end in `.N`.


class ProcessId(Struct, frozen=True):
    """Pids are used again; a pid with its start time is not."""

    pid: int
    started: int


NOBODY = ProcessId(0, 0)  # No main process, as for a pod, or a unit that does not run.


class CpuClaim(Struct, frozen=True):
    """CPUs that are dedicated for as long as one of these processes lives."""

    cpus: CpuSet
    holders: tuple[ProcessId, ...]


class ThreadPins(Struct, frozen=True):
    """Where each thread of a VM runs."""

    vcpus: dict[int, CpuSet]
    """By thread id. Empty until QEMU has named them."""
    others: CpuSet


class ResourceSpec(Struct, frozen=True, kw_only=True):
    """What should hold for a process and all its descendants."""

    process: ProcessId
    cpus: CpuSet
    """Empty leaves the CPUs as they are: the kernel would read it as all of them."""
    numa_nodes: NumaSet
    """Likewise."""
    millicores: int = 0
    """The request, from which its weight follows."""
    protected_memory: int = 0
    """The bytes that the kernel is to reclaim only once it finds no others."""
    exclusive: bool = False
    """Its CPUs are dedicated to it, so it needs no weight and must have no quota."""
    idle: bool = False
    demoted: bool = False
    """It is a runaway, and has idle priority for now among the work of its own class."""
    paused: bool = False
    """With CPUs, the pause is a short one."""
    limits: Limits = Limits()
    threads: ThreadPins | None = None
    """All of these are within `cpus`."""
    unit: str = ""
    """The systemd unit that it is. All of that unit's processes then count as the tree."""
    container: bool = False
    """It is a container or a domain that no unit stands for, and stays in its own cgroup."""


@dataclass
class EnforceResult:
    """The names whose settings were changed, and why others could not be."""

    changed: set[str] = field(default_factory=set)
    problems: dict[str, str] = field(default_factory=dict)
    routine: set[str] = field(default_factory=set)
    """Those of the changed that only grew a new branch, and that nobody had tampered with."""

    def __or__(self, later: "EnforceResult") -> "EnforceResult":
        problems = later.problems | self.problems
        return EnforceResult(self.changed | later.changed, problems, self.routine | later.routine)

    @contextmanager
    def recording(self, name: str) -> Iterator[None]:
        """Keep the first failure for this name, and go on with the others."""
        try:
            yield
        except (OSError, CorelotError) as error:
            self.problems.setdefault(name, explain(error))


class Meter(Protocol):
    """Measures the CPU and memory use of one instance."""

    def read(self, now: float) -> Usage | None:
        """Return the use since the last reading; None for the first, or if it cannot be read."""

    def cpu_clock(self, stack: ExitStack) -> Callable[[], float] | None:
        """Return a quick reader of the CPU seconds that it has used, which any thread may call.

        The reader may raise `OSError`, and lasts as long as the stack.
        """


class BaseEnforcer(Protocol):
    """Compares with what the system holds now, so a second run writes nothing."""

    @property
    def method(self) -> str: ...

    @property
    def root(self) -> str | None:
        """The folder of the cgroup that holds everything, if there is one."""

    @property
    def warnings(self) -> list[str]:
        """What it cannot enforce here."""

    def usable(self) -> tuple[CpuSet, NumaSet]:
        """Return the CPUs and memory nodes that workloads can be given now."""

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        """Bring these up to date. A CPU leaves its old owner before it joins the new one."""

    def members(self, name: str) -> list[int]:
        """Return the pids of the whole tree."""

    def cgroup_folders(self, name: str) -> Mapping[str, str]:
        """Return those of the cgroup that holds the whole tree, by hierarchy, if one does."""

    def meter(self, name: str) -> Meter | None:
        """Return a new meter of the whole tree; None before it has entered."""

    def free_memory_and_total(self) -> tuple[int, int] | None:
        """Return the bytes that workloads can still get, and the bytes there are in all."""


class Enforcer(BaseEnforcer, Protocol):
    """One for processes that the agent starts and stops itself."""

    def adopt(self, name: str, wanted: ResourceSpec) -> None:
        """Take charge of a process that an earlier agent confined."""

    async def enter(self, name: str, wanted: ResourceSpec) -> list[str]:
        """Confine a process that has not yet run its command, or raise `CorelotError`.

        Return what does not hold for this process, beyond the `warnings`.
        """

    def protect(self, memory: int, *, limit_batch: bool) -> None:
        """Keep so much memory for services. A limit on batch must be renewed each second."""

    def unknown(self) -> dict[str, ProcessId]:
        """Return the main process of each instance that runs, and was not adopted or entered."""

    def oom_kills(self, name: str) -> int:
        """Return how many of its processes the OOM killer is known to have killed."""

    def kill(self, name: str) -> None: ...

    def release(self, name: str) -> None:
        """Forget a tree that has no members left."""

    def close(self) -> None:
        """Undo what was set up for the agent itself."""


class UnitManager(Protocol):
    """Units that the system's service manager starts and stops."""

    def check(self, units: Mapping[str, str], new: Collection[str], root: str | None) -> None:
        """Raise `InputError` for any of the `new` workloads. `units` has those of all workloads."""

    def follow(self, name: str, unit: str) -> ProcessId:
        """Return what it runs now: `NOBODY`, or its main process; for a slice, only its cgroup."""

    def parts(self, name: str) -> list[str]:
        """Return the units that start and stop with it."""

    def release(self, name: str) -> None:
        """Put its settings back."""

    def restore_all_but(self, placed: Mapping[str, str]) -> list[str]:
        """`placed` has units by instance. Say which of the others cannot be put back now."""

    def reconcile(self) -> list[str]:
        """Do what is due each second for the units that run. Say what failed."""

    def stop_reconciling(self) -> None:
        """Undo what must not last without an agent."""
