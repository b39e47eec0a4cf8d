"""What each container should have, given the agent's state. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from corelot.agent.state.agent_state import State
from corelot.allocate.cpu_selection import TopologyMasks, some_cpus
from corelot.formats.kubernetes.pods.pinning import NAMESPACE_NAME, is_privileged, is_selected
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.host.enforcer import ResourceSpec
from corelot.host.linux.cgroup.files import (
    DEFAULT_PERIOD,
    LEAST_QUOTA,
    LEAST_SHARES,
    NO_QUOTA,
    quota_of,
    shares_of,
)
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.quantity import MILLI
from corelot.model.selectors import Labels
from corelot.model.workload import SHARE, Qos

Held = Mapping[str, CpuSet]
"""The CPUs of a pod's containers, by name."""


class Namespaces(NamedTuple):
    """What the administrator allows the pods of each namespace."""

    labels: dict[str, Labels]
    selector: Labels
    """The agent manages the pods of the namespaces that match."""

    def labels_of(self, name: str) -> Labels:
        return {**self.labels.get(name, {}), NAMESPACE_NAME: name}

    def manages(self, pod: Pod) -> bool:
        return not pod.opts_out and is_selected(self.selector, self.labels_of(pod.key.namespace))

    def leaves_alone(self, container: "Container") -> bool:
        return container.opts_out and is_privileged(self.labels_of(container.namespace))


def divide(masks: TopologyMasks, cpus: CpuSet, pod: Pod, held: Held) -> dict[str, CpuSet]:
    """Containers that are not listed get what is under "". Those with no CPUs run in `share`."""
    own = own_cpus(masks, cpus, pod, held)
    rest = cpus - CpuSet.union(own.values())
    sharing = [
        each.name
        for each in pod.template.requests.containers
        if not each.init and each.name not in own
    ]
    # Whole cores and whole nodes come to more than was asked for.
    if not sharing and len(cpus) * MILLI > pod.template.workload.request.millicores:
        own[pod.template.requests.main] |= rest
    parts, free = {"": rest}, cpus
    for each in pod.template.requests.containers:
        if each.init:  # Only the sidecars before it are running.
            parts[each.name] = some_cpus(masks, free, each.whole_cpus or len(free)) or cpus
        else:
            parts[each.name] = own.get(each.name) or parts[""]
            free -= own.get(each.name, EMPTY)
    return parts


def own_cpus(masks: TopologyMasks, cpus: CpuSet, pod: Pod, held: Held) -> dict[str, CpuSet]:
    """Return the CPUs of the lasting containers that request whole ones."""
    sizes = {
        each.name: each.whole_cpus
        for each in pod.template.requests.containers
        if each.whole_cpus and not each.init
    }
    own = dict.fromkeys(sizes, EMPTY)
    if pod.template.workload.request.power_parts:  # The profiles are laid out in this order.
        held = {}
    # All keep before any grows, so that resizing one moves no other.
    for keeping in (True, False):
        for name, size in sizes.items():
            within = cpus & held.get(name, EMPTY) if keeping else cpus
            own[name] |= some_cpus(masks, within, size - len(own[name]))
            cpus -= own[name]
    return own


class ContainerResources(Struct, frozen=True):
    """A cpuset, a weight and a quota. What is empty or 0 is not set, or is left alone."""

    cpus: CpuSet = EMPTY
    mems: NumaSet = EMPTY
    shares: int = 0
    quota: int = 0

    def over(self, old: "ContainerResources") -> "ContainerResources":
        return ContainerResources(
            *(getattr(self, f) or getattr(old, f) for f in self.__struct_fields__)
        )

    def unlike(self, old: "ContainerResources") -> "ContainerResources":
        """Return only the fields that differ."""
        fields = (f for f in self.__struct_fields__ if getattr(self, f) != getattr(old, f))
        return ContainerResources(**{f: getattr(self, f) for f in fields})


@dataclass
class Container:
    """A container that has not stopped, as the runtime tells of it."""

    id: str
    name: str
    sandbox: str
    pod: str
    """Its uid."""
    cgroup: str
    pod_cgroup: str
    """Both are empty on Windows."""
    resources: ContainerResources
    """What it was last given, through the runtime or in its cgroup."""
    period: int = DEFAULT_PERIOD
    opts_out: bool = False
    namespace: str = ""


def wanted_resources(
    state: State,
    pods: Mapping[str, Pod],
    by_pod: Mapping[str, list[Container]],
    namespaces: Namespaces,
) -> dict[str, ContainerResources]:
    """Return them by container id, with those that make way before those that move in."""
    allocatable, resource_specs = state.allocatable, state.resource_specs()
    names = {each.pod: name for name, each in state.instances.items() if name in resource_specs}
    anywhere = state.node_state.unallocated or allocatable.reserved or allocatable.topology.cpus
    in_share = ContainerResources(state.pools[SHARE] or anywhere)
    others: dict[str, ContainerResources] = {}
    exclusive: dict[str, ContainerResources] = {}
    for uid, containers in by_pod.items():
        pod, instance = pods.get(uid), state.instances.get(names.get(uid, ""))
        if instance is None or instance.unmanaged:
            touched = (each for each in containers if not namespaces.leaves_alone(each))
            # Only an outside advisor moves such a pod to another pool.
            pool = state.advice.members.get(names.get(uid, ""), SHARE)
            in_pool = ContainerResources(state.pools.get(pool) or in_share.cpus)
            others |= {each.id: in_pool.over(as_kubelet_set(each, pod)) for each in touched}
            continue
        wanted, qos = resource_specs[instance.name], instance.workload.request.qos
        # The runtime fails a container if two plugins set its memory nodes.
        if wanted.numa_nodes == allocatable.any_memory:
            wanted = replace(wanted, numa_nodes=EMPTY)
        if qos is Qos.DEDICATED:
            exclusive |= _dedicated(state, wanted, pod, containers, in_share.cpus)
            continue
        for each in containers:
            resources = ContainerResources(wanted.cpus or anywhere, wanted.numa_nodes)
            if qos is Qos.RECLAIMED:
                resources = replace(resources, shares=LEAST_SHARES)
            others[each.id] = resources.over(as_kubelet_set(each, pod))
    return others | exclusive


def as_kubelet_set(container: Container, pod: Pod | None) -> ContainerResources:
    """Return what undoes our changes to a weight and a quota."""
    if pod is None:
        return ContainerResources()
    own, has = from_spec(container, pod), container.resources
    return ContainerResources(
        shares=own.shares * (has.shares == LEAST_SHARES),
        quota=own.quota * (has.quota in (NO_QUOTA, LEAST_QUOTA)),
    )


def held_by(containers: Iterable[Container]) -> dict[str, CpuSet]:
    return {each.name: each.resources.cpus for each in containers}


def _dedicated(
    state: State, wanted: ResourceSpec, pod: Pod | None, containers: list[Container], share: CpuSet
) -> dict[str, ContainerResources]:
    held, nodes = held_by(containers), wanted.numa_nodes
    if pod:
        parts = divide(state.allocatable.masks, wanted.cpus, pod, held)
    else:  # It was deleted by force, and its containers have yet to stop.
        parts = {"": EMPTY, **{name: cpus & wanted.cpus for name, cpus in held.items()}}
    sharing = ContainerResources(share & state.allocatable.cpus_on(nodes) or share, nodes)
    found = {}
    for each in containers:
        own = ContainerResources(
            parts.get(each.name, parts[""]), nodes, 0, NO_QUOTA * bool(each.resources.quota)
        )
        found[each.id] = (own if own.cpus else sharing).over(as_kubelet_set(each, pod))
    return found


def from_spec(container: Container, pod: Pod | None) -> ContainerResources:
    """Return the weight and the quota that the kubelet gives it."""
    specs = [
        each
        for each in (pod.template.requests.containers if pod else ())
        if each.name == container.name
    ]
    millicores, limit = (specs[0].millicores, specs[0].limit) if specs else (0, 0)
    return ContainerResources(shares=shares_of(millicores), quota=quota_of(limit, container.period))
