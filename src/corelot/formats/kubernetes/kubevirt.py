"""KubeVirt's VirtualMachines and their instances, each counted once with its launcher pod."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from corelot.auction.tsc_rates import at_rate
from corelot.auction.types import PendingInstance, RunningInstance
from corelot.formats.config.vm_keys import read_rate
from corelot.formats.config.workloads import read_labels
from corelot.formats.kubernetes.fields import Notes, one_of, optional, required
from corelot.formats.kubernetes.index import Key, Kind, Object, is_terminating
from corelot.formats.kubernetes.kubevirt_spec import read_domain
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.formats.kubernetes.pods.pod_constraints import read_pod_constraints
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.resource_list import CPU
from corelot.formats.kubernetes.tsc_labels import labelled_rates
from corelot.formats.kubernetes.volumes import VolumeIndex
from corelot.formats.text import fields
from corelot.formats.text.fields import Value
from corelot.model.node import Node
from corelot.model.node_constraints import Operator, Requirement
from corelot.model.pod_constraints import PodIdentity
from corelot.model.workload import Qos, Workload, WorkloadType

_SCHEDULABLE, _PINS_CPUS = "kubevirt.io/schedulable", "cpumanager"
_CLUSTER_RATE = "spec.configuration.developerConfiguration.minimumClusterTSCFrequency"
_STRATEGIES = one_of("Always", "RerunOnFailure", "Once", "Manual", "Halted", "WaitAsReceiver")
_ENDED = ("Succeeded", "Failed")
_CLAIMS = ("persistentVolumeClaim", "dataVolume")


class Vm(NamedTuple):
    source: Object
    item: PendingInstance
    node: str
    """Empty while it has none."""
    starting: bool = False
    ending: bool = False
    launcher: Pod | None = None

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
    objects: Sequence[Object], pods: Sequence[Pod], nodes: Sequence[Node], notes: Notes
) -> Iterator[Vm]:
    launchers: dict[Key, list[Pod]] = {}
    for pod in pods:
        if pod.owner and pod.owner.kind == Kind.VM_INSTANCE and not pod.finished:
            launchers.setdefault(pod.owner, []).append(pod)
    live = {
        each.key: each
        for each in objects
        if each.key.kind == Kind.VM_INSTANCE and each.read(_phase) not in _ENDED
    }
    ended = {each.key: each.read(_phase) for each in objects if each.key.kind == Kind.VM_INSTANCE}
    taken = {pod.key.title for pod in pods}
    enabled = {
        key
        for key in (_SCHEDULABLE, _PINS_CPUS)
        if any(n.attributes.labels.get(key) == "true" for n in nodes)
    }
    for source in objects:
        key, found = source.key, None
        if key in live:
            found = source.read(partial(_read_instance, source, launchers.get(key, [])))
        elif key.kind == Kind.VM and (own := key._replace(kind=Kind.VM_INSTANCE)) not in live:
            found = source.read(partial(_read_vm, source, ended.get(own, "")))
        if found:
            if source.read(_has_claims):
                notes.add("the disks of VMs are taken to be within reach of every node", key.title)
            item = (
                _item(f"vm:{key.title}", found.item.workload) if key.title in taken else found.item
            )
            item = replace(item, pod=source.read(partial(_identity, key)))
            if found.launcher:  # Other pods' rules see its labels, which KubeVirt adds to.
                item = replace(
                    item, pod=VolumeIndex().identity(key.namespace, found.launcher.template)
                )
            yield found._replace(item=_on_hosts(item, enabled))


def cluster_rate(objects: Sequence[Object]) -> int | None:
    return next(
        filter(None, (o.read(configured_rate) for o in objects if o.key.kind == Kind.KUBEVIRT)),
        None,
    )


def _read_instance(source: Object, launchers: Sequence[Pod], value: Value) -> Vm:
    node = optional(value, "status.nodeName", fields.text, "")
    # During a migration it has a second pod, which takes room as any pod does.
    launcher = next((pod for pod in launchers if node in ("", pod.template.node)), None)
    workload = read_domain(value, launcher.template.requests if launcher else None)
    if rate := recorded_rate(value):
        workload = at_rate(workload, rate)
    if any(optional(value, "status.conditions", fields.list_of(_bars_migration), ())):
        workload = replace(workload, guest=replace(workload.guest, migratable=False))
    if launcher:
        # Its selector has the CPU model; the rate is ours to judge.
        pod = launcher.template.workload
        added = [each for each in pod.constraints.selector if not labelled_rates(dict([each]))]
        constraints = replace(
            workload.constraints, selector=tuple(sorted({*workload.constraints.selector, *added}))
        )
        workload = replace(workload, priority=pod.priority, constraints=constraints)
    return Vm(
        source,
        _item(source.key.title, workload),
        node or (launcher.template.node if launcher else ""),
        starting=optional(value, "status.phase", fields.text, "Running") != "Running",
        ending=optional(value, "metadata", is_terminating, False),
        launcher=launcher,
    )


def _read_vm(source: Object, last_phase: str, value: Value) -> Vm | None:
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
        read = partial(read_domain, launcher=None)
        workload = required(spec, "template", read, "{spec: {domain: ...}}")
        if optional(spec, "instancetype", fields.mapping, None) is None:
            return workload
        constraints = replace(
            workload.constraints, unsupported=(*workload.constraints.unsupported, "instancetype")
        )
        return replace(workload, constraints=constraints)

    return Vm(
        source,
        _item(source.key.title, required(value, "spec", read_template, "{template: ...}")),
        "",
    )


def _identity(key: Key, value: Value) -> PodIdentity:
    def read(instance: Value) -> PodIdentity:
        labels: dict[str, str] = optional(instance, "metadata.labels", read_labels, {})
        pod_constraints = fields.under(
            "spec",
            partial(read_pod_constraints, key.namespace, labels),
            fields.mapping(instance)["spec"],
        )
        return PodIdentity(
            namespace=key.namespace,
            labels=tuple(sorted(labels.items())),
            pod_constraints=pod_constraints,
        )

    return optional(value, "spec.template", read, None) or read(value)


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
    constraints = item.workload.constraints
    terms = (
        (added,)
        if constraints.terms is None
        else tuple((*t, *added) for t in constraints.terms if t)
    )
    return replace(
        item, workload=replace(item.workload, constraints=replace(constraints, terms=terms))
    )


def _phase(value: Value) -> str:
    return optional(value, "status.phase", fields.text, "")


def configured_rate(kubevirt: Value) -> int | None:
    return optional(kubevirt, _CLUSTER_RATE, read_rate, None)


def recorded_rate(instance: Value) -> int | None:
    """KubeVirt records 0 when no node tells a rate."""
    path = "status.topologyHints.tscFrequency"
    return optional(instance, path, lambda rate: None if rate == "0" else read_rate(rate), None)


def _has_claims(value: Value) -> bool:
    volumes: Sequence[Mapping[str, Value]] = [
        volume
        for path in ("spec.volumes", "spec.template.spec.volumes")
        for volume in optional(value, path, fields.list_of(fields.mapping), ())
    ]
    return any(claim in volume for volume in volumes for claim in _CLAIMS)


def _bars_migration(condition: Value) -> bool:
    status = optional(condition, "status", fields.text, "").lower()
    return status == "false" and optional(condition, "type", fields.text, "") == "LiveMigratable"
