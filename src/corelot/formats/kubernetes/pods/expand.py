"""Turn pods and controllers into instances, each of them once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from corelot.auction.types import PendingInstance, RunningInstance
from corelot.formats.kubernetes.fields import Notes
from corelot.formats.kubernetes.index import Key, Kind
from corelot.formats.kubernetes.pods.controllers import PodOwner
from corelot.formats.kubernetes.pods.node_constraints import named
from corelot.formats.kubernetes.pods.ownership import Ownership
from corelot.formats.kubernetes.pods.pinning import unrequested, within_requests
from corelot.formats.kubernetes.pods.pod import Pod, Template
from corelot.formats.kubernetes.volumes import VolumeIndex
from corelot.model.node import Node
from corelot.model.power import RESOURCE_PREFIX
from corelot.model.workload import Request, Workload, WorkloadType

Lacking: TypeAlias = Sequence[int | str]
"""Indices of replicas, or for a DaemonSet names of nodes."""

_BUILT_IN_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}


class InstanceExpander:
    """Ask it for the bound pods first, so that they get the lowest indices."""

    def __init__(
        self,
        pods: Sequence[Pod],
        controllers: Sequence[PodOwner],
        volume_index: VolumeIndex,
        notes: Notes,
        *,
        has_agents: bool,
    ) -> None:
        """Where our agents run, a pod gets no more than it requests."""
        self._volumes, self._notes, self._has_agents = volume_index, notes, has_agents
        self._ownership = Ownership(controllers)
        self._owners: dict[Pod, Key] = {}
        self._pods_of: defaultdict[PodOwner | None, list[Pod]] = defaultdict(list)
        self._priorities = dict(_BUILT_IN_PRIORITIES)
        self._workloads: dict[tuple[Key, int, int, tuple[str, ...]], Workload] = {}
        self._numbered: Counter[Key] = Counter()
        for pod in pods:
            self._learn_from(pod)

    def running(self, pod: Pod) -> RunningInstance:
        owner = self._owners[pod]
        controller = self._ownership.in_charge(owner)
        # Unless its controller waits, a terminating pod has a successor in the plan already.
        lasts = controller.counts(pod) if controller else not pod.terminating
        item = self.item(pod)
        return RunningInstance(
            item,
            pod.template.node,
            starting=pod.phase == "Pending",
            movable=lasts and not item.node_bound,
            numa_assignment=pod.numa_assignment,
            size_known=pod.template.requests.known,
        )

    def item(self, pod: Pod) -> PendingInstance:
        owner = self._owners[pod]
        top = self._ownership.top(owner)
        index = self._numbered[top]
        self._numbered[top] = index + 1
        daemon = owner.kind.partition(".")[0] == Kind.DAEMON_SET  # Of whichever API group.
        identity = self._volumes.identity(
            pod.key.namespace, pod.template, terminating=pod.terminating
        )
        return PendingInstance(
            pod.key.title, self._workload(top, pod.template), index, daemon or pod.static, identity
        )

    def lacking(self, controller: PodOwner, nodes: Sequence[Node]) -> Lacking:
        if self._ownership.in_charge(controller.key) is not controller:
            return ()
        if controller.key.kind == Kind.DAEMON_SET:
            return list(controller.missing_nodes(self._pods_of[controller], nodes))
        return controller.missing_indices(self._pods_of[controller])

    def missing(self, controller: PodOwner, lacking: Lacking) -> Iterator[PendingInstance]:
        """Yield the pods that a controller has yet to make."""
        key, template = controller.key, controller.template
        if self._ownership.in_charge(key) is not controller:
            return
        if controller.misplaced_annotations:
            warning = "annotations of a controller do not reach its pods; move them to its template"
            self._notes.add(warning, key.title)
        pods, top = self._pods_of[controller], self._ownership.top(key)
        if not lacking:
            if key.kind == Kind.DAEMON_SET and not pods and not controller.stopped:
                self._notes.add("DaemonSets that match no node in the files", key.title)
            return
        identity = self._volumes.identity(key.namespace, template)
        workload = self._workload(top, template)
        for number, each in enumerate(lacking, start=len(pods)):
            name = f"{key.title}.{each}"
            if isinstance(each, int):
                yield PendingInstance(name, workload, each, pod=identity)
            else:
                on_node = workload.constrained(terms=((named(each),),))
                yield PendingInstance(name, on_node, number, node_bound=True, pod=identity)

    def _learn_from(self, pod: Pod) -> None:
        template = pod.template
        owner = None if pod.static else self._ownership.owner_of(pod)
        self._owners[pod] = owner = owner or pod.key
        self._pods_of[self._ownership.in_charge(owner)].append(pod)
        if template.priority_class and template.priority is not None:
            self._priorities[template.priority_class] = template.priority

    def _workload(self, top: Key, template: Template) -> Workload:
        nameless, priority = template.workload, self._priority(top, template)
        self._warn(top, template)
        variant = (top, id(nameless), priority, template.claims)
        if variant not in self._workloads:
            kind = WorkloadType.TASK if top.kind == Kind.JOB else nameless.type
            workload = replace(nameless, name=top.title, type=kind, priority=priority)
            if self._has_agents:
                excess = [f"what it needs, since {why}" for why in [unrequested(template)] if why]
                workload = within_requests(workload).barred(*excess)
            self._workloads[variant] = self._volumes.with_volumes(
                workload, top.namespace, template.claims
            )
        return self._workloads[variant]

    def _priority(self, top: Key, template: Template) -> int:
        if template.priority is not None or not template.priority_class:
            return template.workload.priority
        if template.priority_class not in self._priorities:
            warning = "no pod in the files shows the value of their priority class, so it is 0"
            self._notes.add(warning, top.title)
        return self._priorities.get(template.priority_class, 0)

    def _warn(self, top: Key, template: Template) -> None:
        if template.fault:
            self._notes.add("pods that can be read only in part", f"{top.title} ({template.fault})")
        if template.milli_bytes:
            warning = (
                "a unit is unlikely; 512m of memory is half a byte, and 512Mi is likelier meant"
            )
            self._notes.add(warning, top.title)
        request = template.workload.request
        if request.resources and not request.power and _asks_for_profile(request):
            warning = "no power profile, which takes a Guaranteed pod and one for each of its CPUs"
            self._notes.add(warning, top.title)
        # The server fills in the priority of every pod that it admits, along with the overhead.
        if template.runtime_class and template.priority is None:
            warning = "the overhead and node selector of their runtime class are not known"
            self._notes.add(warning, top.title)


def _asks_for_profile(request: Request) -> bool:
    return any(name.startswith(RESOURCE_PREFIX) for name, _ in request.resources)
