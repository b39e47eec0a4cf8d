"""Name from counters alone what probably harms a service, where no trial can tell."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from corelot.advise.interference.harm import Resource
from corelot.model.quantity import GIB, MIB

_NOTICEABLE_STALL = {Resource.CPU: 0.02, Resource.DISK: 0.05, Resource.MEMORY: 0.02}
_LEAST_USE = {Resource.CPU: 0.1, Resource.DISK: 5.0 * MIB, Resource.MEMORY: 1.0 * GIB}
_LEAST_OF_LARGEST = 0.2
_MOST_PER_RESOURCE = 5


class Consumer(NamedTuple):
    """An instance, a process that corelot does not manage, or the interrupts."""

    name: str
    uses: Mapping[Resource, float]
    """CPUs where they can delay the service, bytes a second, and resident bytes."""
    pid: int | None = None


def likely_causes(
    stalls: Mapping[Resource, float], own: Consumer, others: Iterable[Consumer]
) -> Iterator[tuple[Consumer, Resource]]:
    """Yield the large users of each resource on which the service stalls, the worst first."""
    others = list(others)
    for resource in sorted(stalls, key=stalls.__getitem__, reverse=True):
        if stalls[resource] < _NOTICEABLE_STALL[resource]:
            continue
        ranked = sorted(others, key=lambda each: -each.uses.get(resource, 0))[:_MOST_PER_RESOURCE]
        largest = max((each.uses.get(resource, 0) for each in ranked), default=0)
        # A service that uses more of the disk or the memory than anyone mostly waits for itself.
        its_own = 0 if resource is Resource.CPU else own.uses.get(resource, 0)
        least = max(_LEAST_USE[resource], _LEAST_OF_LARGEST * largest, its_own)
        yield from ((each, resource) for each in ranked if each.uses.get(resource, 0) >= least)
