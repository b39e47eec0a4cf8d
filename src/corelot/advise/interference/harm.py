"""What a service went through over some time, and how much harm that is."""

import math
from collections.abc import Iterable, Mapping
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import astuple

from corelot.advise.usage import Usage

Latencies = Mapping[float, int]
"""The number of requests in each bucket, by the bucket's upper edge in seconds."""

_LEAST_CPU = 0.001  # So that a service which hardly ran does not divide by zero.
_EDGE_ROUNDING = 1.0001


class Resource(StrEnum):
    """What a service and its neighbour compete for."""

    CPU = "cpu"
    DISK = "disk"
    MEMORY = "memory"
    CACHE = "cache"
    """Or memory bandwidth. Both slow a service without stalling it."""


class Reading(Struct, frozen=True):
    """Times are totals in seconds, so readings add up."""

    seconds: float = 0.0
    cpu: float = 0.0
    cpu_stall: float = 0.0
    disk_stall: float = 0.0
    memory_stall: float = 0.0
    requests: int = 0
    slow: int = 0
    """The requests that took longer than the target."""

    @classmethod
    def of(cls, seconds: float, usage: Usage, latencies: Latencies, target: float) -> "Reading":
        rates = usage.cpu, usage.wait, usage.disk_stall, usage.memory_stall
        cpu, wait, disk, memory = (rate * seconds for rate in rates)
        slow = slow_requests(latencies, target)
        return cls(seconds, cpu, wait, disk, memory, sum(latencies.values()), slow)

    @property
    def stalls(self) -> dict[Resource, float]:
        """The share of the time in which it was stalled on each resource."""
        seconds = self.seconds or 1.0
        return {
            Resource.CPU: self.cpu_stall / seconds,
            Resource.DISK: self.disk_stall / seconds,
            Resource.MEMORY: self.memory_stall / seconds,
        }


class Signal(StrEnum):
    """What tells that a service suffers."""

    LATENCY = "latency"
    STALLS = "stalls"

    def harm(self, reading: Reading) -> float:
        """Return the share of slow requests, or the stall for each second of CPU time.

        Neither grows with the load as such.
        """
        if self is Signal.LATENCY:
            return reading.slow / (reading.requests or 1)
        return sum(reading.stalls.values()) / max(reading.cpu / (reading.seconds or 1), _LEAST_CPU)


def summed(readings: Iterable[Reading]) -> Reading:
    return Reading(*map(sum, zip(*map(astuple, readings), strict=True)))


def is_slow(edge: float, target: float) -> bool:
    """A bucket that reaches past the target counts as slow, since any request in it may be."""
    return edge > target * _EDGE_ROUNDING


def slow_requests(latencies: Latencies, target: float) -> int:
    return sum(count for edge, count in latencies.items() if is_slow(edge, target))


def exceeds(reading: Reading, share: float) -> bool:
    """Tell whether more than this share of requests was slow, by more than chance would make it."""
    expected = share * reading.requests
    return reading.slow > expected + math.sqrt(expected)


def quantile_of(latencies: Latencies, quantile: float) -> float | None:
    """Return the upper edge of the bucket that holds it, or None without any request."""
    left = quantile * sum(latencies.values())
    for edge in sorted(latencies):
        left -= latencies[edge]
        if left <= 1e-9 and latencies[edge]:
            return edge
    return None
