"""What was measured over one interval."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

# Every wake-up waits a little. Past both of these, work is being kept from its CPUs.
NOTICEABLE_WAIT, TOLERATED_WAIT_PER_USE = 0.02, 0.1


class Usage(Struct, frozen=True, gc=False):
    """Times are in CPUs: seconds for each second, summed over threads."""

    cpu: float = 0.0
    wait: float = 0.0
    """Time that was spent ready to run, apart from throttling."""
    throttled: float = 0.0
    memory: int = 0
    """The bytes that the kernel cannot simply drop: anonymous and shared memory."""
    disk_stall: float = 0.0
    memory_stall: float = 0.0
    """The share of the time in which some thread was stalled, from the cgroup's pressure files."""

    def __mul__(self, fraction: float) -> "Usage":
        times = self.cpu * fraction, self.wait * fraction, self.throttled * fraction
        return Usage(*times, round(self.memory * fraction))

    @property
    def demand(self) -> float:
        """What it would have used with CPUs to spare."""
        return self.cpu + self.wait

    @property
    def is_stalled(self) -> bool:
        return bool(self.disk_stall or self.memory_stall)

    @property
    def delayed(self) -> bool:
        return self.wait > max(NOTICEABLE_WAIT, TOLERATED_WAIT_PER_USE * self.cpu)


class Sample(Struct, frozen=True, kw_only=True):
    """The use of every instance, and of the machine."""

    time: float
    """When the interval ended, in seconds on a clock that never goes back."""
    instances: Mapping[str, Usage] = {}
    """An instance that could not be measured is left out."""
    emulators: Mapping[str, Usage] = {}
    """What pinned VMs use in `share`. Under `instances` they have only their vCPUs."""
    unmanaged: float = 0.0
    """The CPU that other processes and interrupts used, outside the reserved CPUs."""
    memory: tuple[int, int] | None = None
    """The bytes that are still available, and of how many."""
    numa_memory: Mapping[int, tuple[int, int]] = {}
    """The same for each NUMA node. It is read only where work relies on some of them."""
    by_node: Mapping[str, Mapping[int, int]] = {}
    """Where reclaimed instances have their memory. It is read only while a node is short."""


def total(usages: Iterable[Usage]) -> Usage:
    """Stalls do not add up, and are left out."""
    cpu, wait, throttled, memory = 0.0, 0.0, 0.0, 0
    for each in usages:
        cpu += each.cpu
        wait += each.wait
        throttled += each.throttled
        memory += each.memory
    return Usage(cpu, wait, throttled, memory)
