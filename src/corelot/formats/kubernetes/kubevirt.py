"""KubeVirt's VirtualMachines and their instances, each counted once with its launcher pod."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from corelot.auction.types import PendingInstance, RunningInstance
from corelot.formats.config.vm_keys import read_rate
from corelot.formats.config.workloads import read_labels, read_replica_count
from corelot.formats.kubernetes.fields import Notes, one_of, required
from corelot.formats.kubernetes.index import (
    KUBEVIRT_KINDS,
    Key,
    Kind,
    Object,
    is_terminating,
    read_owner,
)
from corelot.formats.kubernetes.kubevirt_launcher import KubeVirtConfig, read_config
from corelot.formats.kubernetes.kubevirt_spec import read_domain
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.formats.kubernetes.pods.pod_constraints import read_pod_constraints
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.resource_list import CPU
from corelot.formats.kubernetes.tsc_labels import labelled_rates
from corelot.formats.kubernetes.volumes import VolumeIndex
from corelot.formats.text import fields
from corelot.formats.text.fields import Value, optional
from corelot.formats.text.limits import LimitCounter
from corelot.model.node import Node
from corelot.model.node_constraints import Operator, Requirement
from corelot.model.pod_constraints import PodIdentity
from corelot.model.workload import Qos, Workload, WorkloadType

_SCHEDULABLE, _PINS_CPUS = "kubevirt.io/schedulable", "cpumanager"
_TEMPLATE_PATHS: dict[str, str] = {
    Kind.VM: "spec.template",
    Kind.VM_REPLICA_SET: "spec.template",
    Kind.VM_POOL: "spec.virtualMachineTemplate.spec.template",
}
_STRATEGIES = one_of("Always", "RerunOnFailure", "Once", "Manual", "Halted", "WaitAsReceiver")
_ENDED = ("Succeeded", "Failed")
_CLAIMS = ("persistentVolumeClaim.claimName", "dataVolume.name")


class Vm(NamedTuple):
    """A KubeVirt VM, with its launcher pod if that is in the input."""

    source: Object
    item: PendingInstance
    node: str
    """Empty while it has none."""
    starting: bool = False
    ending: bool = False
    launcher: Pod | None = None
    claims: tuple[str, ...] = ()

    def running(self, item: PendingInstance) -> RunningInstance:
        assigned = self.launcher.numa_assignment if self.launcher else None
        return RunningInstance(
            item,
            self.node,
            starting=self.starting,
            movable=not self.ending,
            numa_assignment=assigned,
        )

    @property
    def requests(self) -> PodRequests:
        """What the kubelet counts for it."""
        if self.launcher:
            return self.launcher.template.requests
        request = self.item.workload.request
        pinned = request.millicores * (request.qos is Qos.DEDICATED)
        amounts = {CPU: request.millicores, **request.numa_amounts}
        return PodRequests(tuple(sorted(amounts.items())), bool(pinned), pinned)


def read_vms(
    objects: Sequence[Object],
    pods: Sequence[Pod],
    nodes: Sequence[Node],
    notes: Notes,
    counter: LimitCounter,
) -> Iterator[Vm]:
    taken = {pod.key.title for pod in pods}
    labels = [node.attributes.labels for node in nodes]
    enabled = {
        key for key in (_SCHEDULABLE, _PINS_CPUS) if any(has.get(key) == "true" for has in labels)
    }
    sources = [each for each in objects if each.key.kind in KUBEVIRT_KINDS]
    for found, indices in _vms_and_pools(sources, pods, notes):
        source, key = found.source, found.source.key
        source.check(partial(counter.add, len(indices) or 1))
        found = found._replace(claims=source.read(_claims))
        item, identity = found.item, source.read(partial(_identity, key))
        if key.title in taken:
            item = _item(f"vm:{key.title}", item.workload)
        if found.launcher:  # Other pods' rules see its labels, which KubeVirt adds to.
            identity = VolumeIndex().identity(key.namespace, found.launcher.template)
        item = _on_hosts(replace(item, pod=identity), enabled)
        replicas = (replace(item, name=f"{item.name}.{n}", index=n) for n in indices)
        yield from (found._replace(item=each) for each in (replicas if indices else [item]))


def cluster_config(objects: Sequence[Object]) -> KubeVirtConfig:
    configs = (each.read(read_config) for each in objects if each.key.kind == Kind.KUBEVIRT)
    return next(configs, KubeVirtConfig())


def _vms_and_pools(
    sources: Sequence[Object], pods: Sequence[Pod], notes: Notes
) -> Iterator[tuple[Vm, range]]:
    """A pool or a replica set comes with the indices of the VMs that it lacks."""
    config, launchers = cluster_config(sources), dict[Key, list[Pod]]()
    for pod in pods:
        if pod.owner and pod.owner.kind == Kind.VM_INSTANCE and not pod.finished:
            launchers.setdefault(pod.owner, []).append(pod)
    ended = {each.key: each.read(_phase) for each in sources if each.key.kind == Kind.VM_INSTANCE}
    live = {key for key, phase in ended.items() if phase not in _ENDED}
    made = Counter(
        each.read(partial(_owner, each.key))
        for each in sources
        if each.key in live or each.key.kind == Kind.VM
    )
    for source in sources:
        key, own = source.key, source.key._replace(kind=Kind.VM_INSTANCE)
        if key in live:
            read = partial(_read_instance, source, config, launchers.get(key, []))
            yield source.read(read), range(0)
        elif key.kind in _TEMPLATE_PATHS and not (key.kind == Kind.VM and own in live):
            indices = range(0 if key.kind == Kind.VM else source.read(_replicas))[made[key] :]
            if indices or key.kind == Kind.VM:
                if found := source.read(
                    partial(_read_unstarted, source, config, ended.get(own, ""))
                ):
                    yield found, indices
                else:
                    notes.add("VMs that are halted or have ended are left out", key.title)


def _read_instance(
    source: Object, config: KubeVirtConfig, launchers: Sequence[Pod], value: Value
) -> Vm:
    node = optional(value, "status.nodeName", fields.text, "")
    # During a migration it has a second pod, which takes room as any pod does.
    launcher = next((pod for pod in launchers if node in ("", pod.template.node)), None)
    workload = read_domain(value, config, launcher.template.requests if launcher else None)
    if rate := recorded_rate(value):
        workload = workload.constrained(tsc_hz=rate)
    if any(optional(value, "status.conditions", fields.list_of(_bars_migration), ())):
        workload = replace(workload, guest=replace(workload.guest, migratable=False))
    if launcher:
        # Its selector has the CPU model; the rate is ours to judge.
        pod = launcher.template.workload
        added = [each for each in pod.constraints.selector if not labelled_rates(dict([each]))]
        selector = tuple(sorted({*workload.constraints.selector, *added}))
        workload = replace(workload, priority=pod.priority).constrained(selector=selector)
    return Vm(
        source,
        _item(source.key.title, workload),
        node or (launcher.template.node if launcher else ""),
        starting=optional(value, "status.phase", fields.text, "Running") != "Running",
        ending=optional(value, "metadata", is_terminating, False),
        launcher=launcher,
    )


def _read_unstarted(
    source: Object, config: KubeVirtConfig, last_phase: str, value: Value
) -> Vm | None:
    read = partial(_read_vm, config, last_phase)
    if source.key.kind == Kind.VM_POOL:
        read_pool = partial(
            required, key="virtualMachineTemplate", read=read, example="{spec: ...}"
        )
        workload = required(value, "spec", read_pool, "{virtualMachineTemplate: ...}")
    else:
        workload = read(value)
    return None if workload is None else Vm(source, _item(source.key.title, workload), "")


def _read_vm(config: KubeVirtConfig, last_phase: str, value: Value) -> Workload | None:
    """One that says neither `running` nor `runStrategy` was written to be planned."""
    strategy = optional(value, "spec.runStrategy", _STRATEGIES, "Always")
    stopped = optional(value, "status.printableStatus", fields.text, "") == "Stopped"
    is_over = {
        "Halted": True,
        "Manual": True,
        "Once": stopped or last_phase in _ENDED,
        "RerunOnFailure": stopped or last_phase == "Succeeded",
    }
    wanted = optional(value, "spec.running", fields.boolean, not is_over.get(strategy))
    if not wanted or optional(value, "metadata", is_terminating, False):
        return None

    def read_template(spec: Value) -> Workload:
        read = partial(read_domain, config=config, launcher=None)
        workload = required(spec, "template", read, "{spec: {domain: ...}}")
        is_typed = optional(spec, "instancetype", fields.mapping, None) is not None
        return workload.barred("instancetype") if is_typed else workload

    return required(value, "spec", read_template, "{template: ...}")


def _identity(key: Key, value: Value) -> PodIdentity:
    def read(instance: Value) -> PodIdentity:
        labels: dict[str, str] = optional(instance, "metadata.labels", read_labels, {})
        read_spec = partial(read_pod_constraints, key.namespace, labels)
        own = fields.under("spec", read_spec, fields.mapping(instance)["spec"])
        pairs = tuple(sorted(labels.items()))
        return PodIdentity(namespace=key.namespace, labels=pairs, pod_constraints=own)

    return optional(value, _TEMPLATE_PATHS.get(key.kind, "spec.template"), read, None) or read(
        value
    )


def _owner(key: Key, value: Value) -> Key | None:
    return optional(value, "metadata", partial(read_owner, namespace=key.namespace), None)


def _replicas(value: Value) -> int:
    return optional(value, "spec.replicas", read_replica_count, 1)


def _item(name: str, workload: Workload) -> PendingInstance:
    return PendingInstance(name, replace(workload, name=name), 0)


def off_unschedulable(item: PendingInstance) -> PendingInstance:
    """Keep a VM of our own files off the nodes that KubeVirt has marked."""
    if item.workload.type is not WorkloadType.VM:
        return item
    return _requiring(item, [_SCHEDULABLE], set())


def _on_hosts(item: PendingInstance, enabled: set[str]) -> PendingInstance:
    dedicated = item.workload.request.qos is Qos.DEDICATED
    return _requiring(item, [_SCHEDULABLE, _PINS_CPUS] if dedicated else [_SCHEDULABLE], enabled)


def _requiring(item: PendingInstance, labels: Sequence[str], enabled: set[str]) -> PendingInstance:
    """A label must be `true`. If no node has it so, as in a sketch, it only must not be `false`."""
    added = tuple(
        Requirement(key, Operator.IN, ("true",))
        if key in enabled
        else Requirement(key, Operator.NOT_IN, ("false",))
        for key in labels
    )
    own = item.workload.constraints.terms
    terms = (added,) if own is None else tuple((*term, *added) for term in own if term)
    return replace(item, workload=item.workload.constrained(terms=terms))


def _phase(value: Value) -> str:
    return optional(value, "status.phase", fields.text, "")


def recorded_rate(instance: Value) -> int | None:
    """KubeVirt records 0 when no node tells a rate."""
    path = "status.topologyHints.tscFrequency"
    return optional(instance, path, lambda rate: None if rate == "0" else read_rate(rate), None)


def _claims(value: Value) -> tuple[str, ...]:
    def read(volume: Value) -> str:
        return "".join(optional(volume, path, fields.text, "") for path in _CLAIMS)

    paths = ("spec.volumes", *(f"{each}.spec.volumes" for each in _TEMPLATE_PATHS.values()))
    names = (name for path in paths for name in optional(value, path, fields.list_of(read), ()))
    return tuple(dict.fromkeys(filter(None, names)))


def _bars_migration(condition: Value) -> bool:
    status = optional(condition, "status", fields.text, "").lower()
    return status == "false" and optional(condition, "type", fields.text, "") == "LiveMigratable"
