"""Read the meters, and the machine around them."""

import time
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from msgspec.structs import replace

from corelot.advise.memory_shortage import relied_on, short_nodes
from corelot.advise.usage import Sample, Usage
from corelot.allocate.node_state import NodeState
from corelot.host.enforcer import Meter
from corelot.host.platform import platform
from corelot.model.workload import Qos


@runtime_checkable
class _NumaMeter(Protocol):
    def memory_by_node(self, now: float) -> Mapping[int, int]: ...


class Sampler:
    """Makes one sample of what all meters show since the last."""

    def __init__(self) -> None:
        self._time = 0.0
        self._unused: dict[int, float] = {}
        self._meters: list[Meter] = []
        self._unmanaged = 0.0

    def sample(
        self,
        meters: Mapping[str, Meter],
        node_state: NodeState,
        memory: tuple[int, int] | None = None,
        vcpus: Mapping[str, Meter] = {},
        *,
        has_batch: bool = False,
    ) -> Sample:
        """`vcpus` has a second meter for each pinned VM. Queued work counts for `has_batch`."""
        now, unused = time.monotonic(), platform.unused_seconds()
        usages = {name: usage for name, meter in meters.items() if (usage := meter.read(now))}
        cpus = unused.keys() & self._unused.keys() & set(node_state.allocatable.eligible)
        busy = len(cpus) - sum(unused[c] - self._unused[c] for c in cpus) / (now - self._time)
        self._time, self._unused = now, unused
        managed = sum(
            usages[name].cpu
            for name, each in node_state.allocations.items()
            if name in usages
            and (each.request.qos is not Qos.SYSTEM or node_state.shares(each.request))
        )
        # When one came or went, what it used meanwhile would be blamed on others.
        if len(usages) == len(meters) and self._meters == list(meters.values()):
            self._unmanaged = max(busy - managed, 0.0)
        self._meters = list(meters.values())
        emulators = {}
        for name, meter in vcpus.items():
            if (guest := meter.read(now)) and (whole := usages.get(name)):
                cpu, wait = max(whole.cpu - guest.cpu, 0), max(whole.wait - guest.wait, 0)
                emulators[name] = Usage(cpu, wait)
                usages[name] = replace(whole, cpu=guest.cpu, wait=guest.wait, throttled=0.0)
        numa_memory = platform.numa_memory() if has_batch and relied_on(node_state) else {}
        by_node = {
            name: meter.memory_by_node(now)
            for name, meter in (meters.items() if short_nodes(node_state, numa_memory) else ())
            if node_state.allocations[name].request.qos is Qos.RECLAIMED
            and isinstance(meter, _NumaMeter)
        }
        return Sample(
            time=now,
            instances=usages,
            emulators=emulators,
            unmanaged=self._unmanaged,
            memory=_tighter(memory, node_state, usages),
            numa_memory=numa_memory,
            by_node=by_node,
        )


def _tighter(
    real: tuple[int, int] | None, node_state: NodeState, usages: Mapping[str, Usage]
) -> tuple[int, int] | None:
    """Keep to the `memory` of the settings, if less is left of that than of the real."""
    if not (configured := node_state.allocatable.node_config.memory):
        return real
    left = max(configured - sum(usage.memory for usage in usages.values()), 0)
    return real if real and real[0] * configured < left * real[1] else (left, configured)
