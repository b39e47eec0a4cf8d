"""A cluster, as the Kubernetes objects in some files describe it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from corelot.auction.types import PendingInstance, RunningInstance
from corelot.formats.kubernetes import admission, volumes
from corelot.formats.kubernetes.disruption_budgets import with_budgets
from corelot.formats.kubernetes.fields import Notes
from corelot.formats.kubernetes.index import (
    KUBEVIRT_KINDS,
    POWER_KINDS,
    Kind,
    Object,
    is_stored,
    list_objects,
)
from corelot.formats.kubernetes.kubevirt import Vm, cluster_config, read_vms
from corelot.formats.kubernetes.nodes.node import read_node
from corelot.formats.kubernetes.nodes.nrt import NrtZones, read_zones
from corelot.formats.kubernetes.nodes.nrt_usage import PodUsage, attribute_use
from corelot.formats.kubernetes.other_kinds import unread_workloads
from corelot.formats.kubernetes.pods.controllers import PodOwner, read_controller
from corelot.formats.kubernetes.pods.expand import InstanceExpander, Lacking
from corelot.formats.kubernetes.pods.pinning import as_seen_by_agent, is_selected
from corelot.formats.kubernetes.pods.pod import Pod, read_pod
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.power_objects import PowerObjectSource, read_power_objects
from corelot.formats.kubernetes.provisioning import Provisioner
from corelot.formats.text import fields, limits
from corelot.formats.text.documents import Document
from corelot.model.node import Node

_NOT_WORK = {
    *(*POWER_KINDS, *KUBEVIRT_KINDS, *volumes.KINDS, *admission.KINDS),
    *(Kind.NODE, Kind.TOPOLOGY, Kind.STORAGE_CLASS, Kind.BUDGET),
}


@dataclass
class ClusterObjects:
    """The nodes and the work that some Kubernetes objects describe."""

    nodes: list[Node]
    """In file order."""
    running: list[RunningInstance]
    """Bound pods, node by node."""
    pending: list[PendingInstance]
    """Unbound pods, and the replicas that controllers still lack, in file order."""
    skipped: Counter[str]
    """By kind."""
    notes: list[str]
    power: list[PowerObjectSource]
    tsc_hz: int | None
    """The rate that KubeVirt is configured to give new VMs."""


def read_objects(
    documents: Sequence[Document],
    other_nodes: Sequence[Node] = (),
    stand_in: Callable[[], Node] | None = None,
    instance_counter: limits.LimitCounter | None = None,
    node_counter: limits.NodeCounter | None = None,
) -> ClusterObjects:
    """Read the documents that have an `apiVersion`.

    `other_nodes` are from our own files, which the counters have counted. `stand_in` gives the
    node for documents that have none.
    """
    notes = Notes()
    objects, others = list_objects(documents, notes)
    objects = [*map(admission.Admission(objects, notes).admitted, objects)]
    zones = _read_topologies(objects, notes)
    nodes = _read_nodes(objects, zones, other_nodes, notes, node_counter or limits.NodeCounter())
    if stand_in and not nodes:
        nodes = [stand_in()]  # DaemonSets need to know of it.
    counter = instance_counter or limits.plan_instances()
    volume_index = _read_volume_objects(objects)
    nodes = [*map(volume_index.with_volume_limits, nodes)]
    running, pending = _read_work(
        objects, [*nodes, *other_nodes], zones, volume_index, notes, counter
    )
    running = with_budgets(running, pending, objects)
    unread = unread_workloads(others, objects)
    pending += unread.values()
    skipped = Counter(each.key.kind for each in others if each not in unread)
    power = list(read_power_objects(objects, notes))
    return ClusterObjects(
        nodes, running, pending, skipped, notes.lines(), power, cluster_config(objects).tsc_hz
    )


def _read_topologies(objects: Sequence[Object], notes: Notes) -> dict[str, NrtZones]:
    nodes = {each.key.name for each in objects if each.key.kind == Kind.NODE}
    found = {}
    for each in objects:
        if each.key.kind != Kind.TOPOLOGY:
            continue
        name, zones = each.key.name, each.read(read_zones)
        if name not in nodes:
            notes.add("NodeResourceTopology is left out, as no Node has its name", name)
        elif not any(zone.cpus for zone in zones.zones):
            notes.add("NodeResourceTopology is left out, as no zone of type Node has CPUs", name)
        else:
            found[name] = zones
            if zones.strict:
                warning = "these kubelets refuse unaligned pods; plan for that with corelot/numa"
                notes.add(warning, name)
    return found


def _read_nodes(
    objects: Iterable[Object],
    zones: dict[str, NrtZones],
    others: Iterable[Node],
    notes: Notes,
    counter: limits.NodeCounter,
) -> list[Node]:
    taken = {node.name for node in others}
    nodes = []
    for each in objects:
        if each.key.kind != Kind.NODE:
            continue
        if (name := each.key.name) in taken:
            cause = f"{name!r} is also given under `nodes`; rename or remove one"
            raise each.error(cause, "metadata", "name")
        own = zones[name].zones if name in zones else ()
        node = each.read(partial(read_node, name, own, notes))
        if name in zones and zones[name].agent:
            node = replace(node, attributes=replace(node.attributes, agent=True))
        if name in zones and (devices := zones[name].devices):
            node = replace(node, node_config=replace(node.node_config, numa_resources=devices))
        each.check(partial(counter.add, node))
        nodes.append(node)
    return nodes


def _read_work(
    objects: Sequence[Object],
    nodes: Sequence[Node],
    zones: dict[str, NrtZones],
    volume_index: volumes.VolumeIndex,
    notes: Notes,
    counter: limits.LimitCounter,
) -> tuple[list[RunningInstance], list[PendingInstance]]:
    work = {
        each: _read_pod_or_controller(each) for each in objects if each.key.kind not in _NOT_WORK
    }
    vms = list(
        read_vms(
            objects,
            [each for each in work.values() if isinstance(each, Pod)],
            nodes,
            notes,
            counter,
        )
    )
    launchers = {vm.launcher for vm in vms}
    work = {source: each for source, each in work.items() if each not in launchers}
    pods = {source: each for source, each in work.items() if isinstance(each, Pod)}
    controllers = [each for each in work.values() if isinstance(each, PodOwner)]
    names, has_agents = _Names(), any(each.agent for each in zones.values())
    provisioner = Provisioner(objects, volume_index, notes)
    instances = InstanceExpander(
        list(pods.values()), controllers, volume_index, provisioner, notes, has_agents=has_agents
    )
    usage = partial(_usage_of, zones, volume_index)
    lacking = _count(work, instances, nodes, counter)
    on_nodes: defaultdict[str, list[PodUsage]] = defaultdict(list)
    for source, pod in pods.items():
        if pod.template.node and not pod.finished:
            pod_usage = usage(instances.running(pod), pod, pod.template.requests)
            names.claim(pod_usage.running.item, source)
            on_nodes[pod.template.node].append(pod_usage)
    pending = []
    for source, each in work.items():
        if isinstance(each, PodOwner):
            pending += [
                names.claim(item, source) for item in instances.missing(each, lacking[each])
            ]
        elif not (each.template.node or each.finished or each.terminating):
            pending.append(names.claim(instances.item(each), source))
    for vm in vms:
        item = _with_disks(vm, volume_index, provisioner, notes)
        names.claim(item, vm.source)
        if vm.node:
            on_nodes[vm.node].append(usage(vm.running(item), vm.launcher, vm.requests))
        elif not vm.ending:
            pending.append(item)
    return _running_on(nodes, on_nodes, zones, notes), pending


def _with_disks(
    vm: Vm, volume_index: volumes.VolumeIndex, provisioner: Provisioner, notes: Notes
) -> PendingInstance:
    """KubeVirt makes the claims of DataVolumes itself, so one that is missing bars no VM."""
    key, pod = vm.source.key, vm.item.pod
    for name in () if vm.node else vm.claims:
        provisioner.provide(key, name)
    known = tuple(name for name in vm.claims if volume_index.volume_of(key.namespace, name))
    if known != vm.claims:
        notes.add("the disks of VMs are taken to be within reach of every node", key.title)
    if pod and (new := volume_index.new_claims(key.namespace, known)):
        pod = replace(pod, pod_constraints=replace(pod.pod_constraints, new_claims=new))
    workload = volume_index.with_volumes(vm.item.workload, key.namespace, known)
    return replace(vm.item, workload=workload, pod=pod and volume_index.with_namespace_labels(pod))


def _usage_of(
    zones: dict[str, NrtZones],
    volume_index: volumes.VolumeIndex,
    running: RunningInstance,
    pod: Pod | None,
    requests: PodRequests,
) -> PodUsage:
    if pod and (published := zones.get(running.node)) and published.agent:
        labels = volume_index.namespace_labels(pod.key.namespace)
        running = as_seen_by_agent(
            running, pod, selected=is_selected(published.namespace_selector, labels)
        )
    return PodUsage(running, requests)


def _count(
    work: dict[Object, Pod | PodOwner],
    instances: InstanceExpander,
    nodes: Sequence[Node],
    counter: limits.LimitCounter,
) -> dict[PodOwner, Lacking]:
    """Return what each controller has yet to make, unless that is more than a plan takes."""
    lacking = {}
    for source, each in work.items():
        if isinstance(each, PodOwner):
            lacking[each] = instances.lacking(each, nodes)
        source.check(partial(counter.add, len(lacking[each]) if isinstance(each, PodOwner) else 1))
    return lacking


def _read_volume_objects(objects: Iterable[Object]) -> volumes.VolumeIndex:
    volume_index = volumes.VolumeIndex()
    for source in objects:
        if source.key.kind in volumes.KINDS:
            source.read(partial(volume_index.learn, source.key))
    return volume_index


def _read_pod_or_controller(source: Object) -> Pod | PodOwner:
    if source.key.kind == Kind.POD:
        return source.read(partial(read_pod, source.key))
    return source.read(partial(read_controller, source.key))


def _running_on(
    nodes: Sequence[Node],
    on_nodes: dict[str, list[PodUsage]],
    zones: dict[str, NrtZones],
    notes: Notes,
) -> list[RunningInstance]:
    running = []
    for node in nodes:
        here = on_nodes.pop(node.name, [])
        if node.name in zones and not zones[node.name].agent:
            running += attribute_use(node, zones[node.name].in_use, here)
        else:
            running += [pod_usage.running for pod_usage in here]
    for name in on_nodes:
        notes.add("pods on nodes that are not in the files stay there, outside the plan", name)
    return running


class _Names:
    def __init__(self) -> None:
        self._sources: dict[str, Object] = {}

    def claim(self, item: PendingInstance, source: Object) -> PendingInstance:
        if item.name in self._sources and is_stored(fields.mapping(source.value)["metadata"]):
            item = replace(item, name=f"{source.key.kind.lower()}:{item.name}")
        if (first := self._sources.setdefault(item.name, source)) is not source:
            other = f"{first.key.kind} {first.key.title} at {first.place}"
            cause = f"{other} also has an instance named {item.name!r}; rename one"
            raise source.error(cause, "metadata", "name")
        return item
