"""Turn pods and controllers into instances, each of them once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from corelot.auction.types import PendingInstance, RunningInstance
from corelot.formats.kubernetes.fields import Notes
from corelot.formats.kubernetes.index import Key, Kind
from corelot.formats.kubernetes.pods.controllers import JOB_KINDS, PodOwner
from corelot.formats.kubernetes.pods.node_constraints import named
from corelot.formats.kubernetes.pods.ownership import Ownership
from corelot.formats.kubernetes.pods.pinning import unrequested, within_requests
from corelot.formats.kubernetes.pods.pod import Pod, Template
from corelot.formats.kubernetes.provisioning import Provisioner
from corelot.formats.kubernetes.volumes import VolumeIndex
from corelot.model.node import Node
from corelot.model.power import RESOURCE_PREFIX
from corelot.model.workload import Request, Workload, WorkloadType

Lacking: TypeAlias = Sequence[int | str]
"""Indices of replicas, or for a DaemonSet names of nodes."""


class InstanceExpander:
    """Ask it for the bound pods first, so that they get the lowest indices."""

    def __init__(
        self,
        pods: Sequence[Pod],
        controllers: Sequence[PodOwner],
        volume_index: VolumeIndex,
        provisioner: Provisioner,
        notes: Notes,
        *,
        has_agents: bool,
    ) -> None:
        """Where our agents run, a pod gets no more than it requests."""
        self._volumes, self._notes, self._has_agents = volume_index, notes, has_agents
        self._provisioner, self._ownership = provisioner, Ownership(controllers)
        self._with_active_jobs = {
            each.owner for each in controllers if each.key.kind == Kind.JOB and not each.stopped
        }
        self._owners: dict[Pod, Key] = {}
        self._pods_of: defaultdict[PodOwner | None, list[Pod]] = defaultdict(list)
        self._workloads: dict[tuple[Key, int, tuple[str, ...]], Workload] = {}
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
        made_for_it = {f"{pod.key.name}-{name}": claim for name, claim in pod.template.ephemeral}
        for name in () if pod.template.node else pod.template.claims:
            self._provisioner.provide(top, name, made_for_it.get(name))
        identity = self._volumes.identity(
            pod.key.namespace, pod.template, terminating=pod.terminating
        )
        return PendingInstance(
            pod.key.title, self._workload(top, pod.template), index, daemon or pod.static, identity
        )

    def lacking(self, controller: PodOwner, nodes: Sequence[Node]) -> Lacking:
        if self._ownership.in_charge(controller.key) is not controller:
            return ()
        if controller.key.kind == Kind.CRON_JOB and controller.key in self._with_active_jobs:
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
            elif key.kind in JOB_KINDS and controller.suspended:
                self._notes.add("left out, since they are suspended", key.title)
            return
        for claim in template.claims:
            self._provisioner.provide(top, claim)
        has_own_claims = bool(controller.claim_templates or template.ephemeral)
        for position, each in enumerate(lacking):
            if has_own_claims or not position:
                own = self._with_own_claims(controller, f"{key.name}-{each}")
                identity = self._volumes.identity(key.namespace, own)
                workload = self._workload(top, own)
            name, number = f"{key.title}.{each}", len(pods) + position
            if isinstance(each, int):
                yield PendingInstance(name, workload, each, pod=identity)
            else:
                on_node = workload.constrained(terms=((named(each),),))
                yield PendingInstance(name, on_node, number, node_bound=True, pod=identity)

    def _with_own_claims(self, controller: PodOwner, pod: str) -> Template:
        """A StatefulSet's pod finds again the claims of the one before it."""
        template = controller.template
        own = {f"{name}-{pod}": claim for name, claim in controller.claim_templates}
        own |= {f"{pod}-{name}": claim for name, claim in template.ephemeral}
        for name, claim in own.items():
            self._provisioner.provide(controller.key, name, claim)
        return replace(template, claims=(*template.claims, *own))

    def _learn_from(self, pod: Pod) -> None:
        owner = None if pod.static else self._ownership.owner_of(pod)
        self._owners[pod] = owner = owner or pod.key
        self._pods_of[self._ownership.in_charge(owner)].append(pod)

    def _workload(self, top: Key, template: Template) -> Workload:
        nameless = template.workload
        self._warn(top, template)
        variant = (top, id(nameless), template.claims)
        if variant not in self._workloads:
            kind = WorkloadType.TASK if top.kind in JOB_KINDS else nameless.type
            workload = replace(nameless, name=top.title, type=kind)
            if self._has_agents:
                excess = [f"what it needs, since {why}" for why in [unrequested(template)] if why]
                workload = within_requests(workload).barred(*excess)
            self._workloads[variant] = self._volumes.with_volumes(
                workload, top.namespace, template.claims
            )
        return self._workloads[variant]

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


def _asks_for_profile(request: Request) -> bool:
    return any(name.startswith(RESOURCE_PREFIX) for name, _ in request.resources)
