"""The resource properties of a systemd unit: their values, on the bus and in files."""

from typing import NamedTuple

from corelot.host.enforcer import ResourceSpec
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.systemd.manager import INFINITY
from corelot.model.cpuset import CpuSet

CPUS, NODES = "AllowedCPUs", "AllowedMemoryNodes"
WEIGHT, QUOTA = "CPUWeight", "CPUQuotaPerSecUSec"
MEMORY, SWAP, MEMORY_LOW = "MemoryMax", "MemorySwapMax", "MemoryLow"
IO_ACCOUNTING = "IOAccounting"
SETS = (CPUS, NODES)
LIMITED_BY_OWN = (NODES, WEIGHT, QUOTA, MEMORY, MEMORY_LOW)

Properties = dict[str, int]
"""A set is its bit mask."""

_IDLE_SINCE, _IDLE, _LOWEST_WEIGHT = 252, 0, 1
_PERCENT_US = 10_000  # systemd stores a quota in whole percent, and reads that back on a reload.


class _Spelling(NamedTuple):
    key: str
    unset: int


_IN_FILES = {
    CPUS: _Spelling(CPUS, 0),
    NODES: _Spelling(NODES, 0),
    WEIGHT: _Spelling(WEIGHT, INFINITY),
    QUOTA: _Spelling("CPUQuota", INFINITY),
    MEMORY: _Spelling(MEMORY, INFINITY),
    SWAP: _Spelling(SWAP, INFINITY),
    MEMORY_LOW: _Spelling(MEMORY_LOW, 0),
    IO_ACCOUNTING: _Spelling(IO_ACCOUNTING, 0),
}


def properties_for(
    wanted: ResourceSpec,
    own: Properties,
    *,
    default_weight: int,
    throttle: int | None,
    version: int,
) -> Properties:
    """Return those that are not to stay the unit's `own`. `throttle` is in percent of a CPU."""
    nodes = wanted.numa_nodes.mask
    sets = {CPUS: wanted.cpus.mask, NODES: nodes & own[NODES] or nodes}
    found = {name: mask for name, mask in sets.items() if mask}
    weight = int(cgroup_files.share_of(wanted, unified=True).value)
    if wanted.idle:
        found[WEIGHT] = idle_weight(version)
        found[IO_ACCOUNTING] = 1  # Without it, the unit has no io.max by which to throttle it.
    elif wanted.demoted:
        found[WEIGHT] = idle_weight(version)
    elif weight > (own[WEIGHT] if is_set(WEIGHT, own[WEIGHT]) else default_weight):
        found[WEIGHT] = weight
    if wanted.paused:  # A frozen unit could not be stopped.
        found[QUOTA] = _PERCENT_US
    elif wanted.exclusive:
        found[QUOTA] = INFINITY
    elif millicores := wanted.limits.millicores:
        found[QUOTA] = -(-millicores // 10) * _PERCENT_US
    if throttle:
        found[QUOTA] = min(throttle * _PERCENT_US, found.get(QUOTA, own[QUOTA]))
    if wanted.protected_memory > own[MEMORY_LOW]:
        found[MEMORY_LOW] = wanted.protected_memory
    if wanted.limits.memory:
        # Or it could outgrow its own limit, and `down` would kill it.
        found[MEMORY] = min(wanted.limits.memory, own[MEMORY])
        found[SWAP] = 0  # The kernel has no limit for the sum of the two.
    return found


def idle_weight(version: int) -> int:
    return _IDLE if version >= _IDLE_SINCE else _LOWEST_WEIGHT


def is_pause(cpu_max: str) -> bool:
    """Tell whether this content of `cpu.max` is the quota of a paused unit."""
    quota, _, period = cpu_max.partition(" ")
    return quota.isdigit() and int(quota) * 100 <= int(period)


def is_set(name: str, value: int) -> bool:
    return value != _IN_FILES[name].unset


def to_bus(properties: Properties) -> list[tuple[str, tuple[str, bytes | int]]]:
    def typed(name: str, value: int) -> tuple[str, bytes | int]:
        if name in SETS:
            return "ay", value.to_bytes(-(-value.bit_length() // 8), "little")
        return ("b", bool(value)) if name == IO_ACCOUNTING else ("t", value)

    return [(name, typed(name, value)) for name, value in properties.items()]


def from_bus(value: bytes | int) -> int:
    return int(value) if isinstance(value, int) else int.from_bytes(value, "little")


def file_of(name: str) -> str:
    """Return the drop-in in which systemd keeps a runtime property."""
    return f"50-{_IN_FILES[name].key}.conf"


def drop_in(section: str, properties: Properties) -> str:
    lines = [f"[{section}]"]
    for name, value in properties.items():
        key = _IN_FILES[name].key
        if name != IO_ACCOUNTING:
            lines.append(f"{key}=")  # Or sets would add up.
        if is_set(name, value) or name == IO_ACCOUNTING:
            lines.append(f"{key}={_spelled(name, value)}")
    return "\n".join(lines) + "\n"


def _spelled(name: str, value: int) -> str:
    if name in SETS:
        return str(CpuSet(value))
    if name == QUOTA:
        return f"{value // _PERCENT_US}%"
    return "idle" if (name, value) == (WEIGHT, _IDLE) else str(value)
