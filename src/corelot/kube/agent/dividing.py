"""Which of a dedicated pod's CPUs each of its containers gets. No I/O."""

from collections.abc import Mapping

from corelot.allocate.cpu_selection import TopologyMasks, packed
from corelot.kube.agent.pods import BoundPod, ContainerSpec
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.quantity import MILLI

Held = Mapping[str, CpuSet]
"""The CPUs of a pod's containers, by name."""


def divide(units: TopologyMasks, cpus: CpuSet, pod: BoundPod, held: Held) -> dict[str, CpuSet]:
    """Containers that are not listed, such as those for debugging, get what is under ""."""
    own = own_cpus(units, cpus, pod, held)
    rest = cpus - CpuSet.union(own.values())
    sharing = [each.name for each in pod.containers if not each.init and each.name not in own]
    # Whole cores and whole nodes come to more than was asked for.
    if not sharing and len(cpus) * MILLI > pod.workload.request.millicores:
        own[pod.main] |= rest
    parts, free = {"": rest or cpus}, cpus
    for each in pod.containers:
        if each.init:  # Only the sidecars before it are running.
            parts[each.name] = _some(units, free, _whole(each) or len(free)) or cpus
        else:
            parts[each.name] = own.get(each.name) or parts[""]
            free -= own.get(each.name, EMPTY)
    return parts


def own_cpus(units: TopologyMasks, cpus: CpuSet, pod: BoundPod, held: Held) -> dict[str, CpuSet]:
    """Return the CPUs of the lasting containers that request whole ones."""
    sizes = {each.name: _whole(each) for each in pod.containers if _whole(each) and not each.init}
    own = dict.fromkeys(sizes, EMPTY)
    # All keep before any grows, so that resizing one moves no other.
    for keeping in (True, False):
        for name, size in sizes.items():
            within = cpus & held.get(name, EMPTY) if keeping else cpus
            own[name] |= _some(units, within, size - len(own[name]))
            cpus -= own[name]
    return own


def _whole(container: ContainerSpec) -> int:
    return 0 if container.millicores % MILLI else container.millicores // MILLI


def _some(units: TopologyMasks, cpus: CpuSet, count: int) -> CpuSet:
    if count >= len(cpus):
        return cpus
    return packed(units, cpus, count) if count else EMPTY
