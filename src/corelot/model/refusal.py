"""Why something has no place."""

from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct


class Reason(StrEnum):
    """The `reason` of a refusal in JSON."""

    CPU = "cpu"
    MEMORY = "memory"
    HUGEPAGES = "hugepages"
    NUMA = "numa"
    DEVICE = "device"
    SLOTS = "slots"
    DISK = "disk"
    RESOURCES = "resources"
    HEADROOM = "headroom"
    POWER = "power"
    EVICTED = "evicted"
    OS = "os"
    SELECTOR = "selector"
    TAINTS = "taints"
    AGENT = "agent"
    VOLUMES = "volumes"
    PORTS = "ports"
    SPREAD = "spread"
    AFFINITY = "affinity"
    TSC = "tsc"
    NOT_MIGRATABLE = "not_migratable"
    DISRUPTION_BUDGET = "disruption_budget"
    MAX_STARTING = "max_starting"
    GANG = "gang"
    BINDING = "binding"
    UNSUPPORTED = "unsupported"
    NO_NODES = "no_nodes"


class Refusal(Struct, frozen=True, eq=False):
    """Most refusals are never shown, so the text is made only when someone asks for it."""

    reason: Reason
    explain: Callable[[], str]

    @property
    def message(self) -> str:
        return self.explain()


def counted(count: int | str, noun: str) -> str:
    """Return `1 CPU` or `2 CPUs`."""
    figure = count if isinstance(count, str) else f"{count:,}"
    return f"{figure} {noun}" if figure == "1" else f"{figure} {noun}s"


def some_of(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
