"""The controllers that make pods from a template, and the pods that they lack."""

from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from corelot.auction.node_filters import mismatch
from corelot.formats.config.workloads import read_labels, read_replica_count
from corelot.formats.kubernetes.fields import read_selector, required, selector_of
from corelot.formats.kubernetes.index import Key, Kind, is_stored, is_terminating, read_owner
from corelot.formats.kubernetes.pods.annotations import read_annotations
from corelot.formats.kubernetes.pods.claims import ClaimTemplates, read_claim_template
from corelot.formats.kubernetes.pods.node_constraints import assigned_to, only_node
from corelot.formats.kubernetes.pods.pod import Pod, Template, read_template
from corelot.formats.text import fields
from corelot.formats.text.fields import Value, optional
from corelot.model.node import Node
from corelot.model.node_constraints import NO_EXECUTE, NO_SCHEDULE, Toleration
from corelot.model.selectors import Labels, Selector
from corelot.model.workload import Workload

JOB_KINDS = Kind.JOB, Kind.CRON_JOB

_JOB_ENDINGS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")


def _tolerate(effect: str, *conditions: str) -> tuple[Toleration, ...]:
    return tuple(Toleration(f"node.kubernetes.io/{each}", None, effect) for each in conditions)


_DAEMON_TOLERATIONS = _tolerate(NO_EXECUTE, "not-ready", "unreachable") + _tolerate(
    NO_SCHEDULE, "disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"
)
_HOST_NETWORK_TOLERATIONS = _tolerate(NO_SCHEDULE, "network-unavailable")


class PodOwner(Struct, frozen=True, eq=False, kw_only=True):
    """A Deployment, a Job or another controller of pods. A CronJob stands for one run."""

    key: Key
    owner: Key | None
    labels: Labels
    selector: Selector
    template: Template
    stopped: bool
    """It makes no more pods: it is being deleted, or it is a Job that is suspended or over."""
    awaits_termination: bool
    """It replaces a terminating pod only once that is gone."""
    misplaced_annotations: bool
    replicas: int
    first_ordinal: int
    completions: int | None = None
    succeeded: int = 0
    suspended: bool = False
    claim_templates: ClaimTemplates = ()

    def counts(self, pod: Pod) -> bool:
        return not pod.finished and (self.awaits_termination or not pod.terminating)

    def missing_indices(self, pods: Sequence[Pod]) -> Sequence[int]:
        """Return the replicas that it has yet to make. Not for a DaemonSet."""
        if self.stopped:
            return ()
        present = [pod for pod in pods if self.counts(pod)]
        if self.key.kind == Kind.STATEFUL_SET:
            names = {pod.key.name for pod in present}
            ordinals = range(self.first_ordinal, self.first_ordinal + self.replicas)
            return [each for each in ordinals if f"{self.key.name}-{each}" not in names]
        wanted = self._job_size(pods) if self.key.kind in JOB_KINDS else self.replicas
        return range(len(present), wanted)

    def missing_nodes(self, pods: Sequence[Pod], nodes: Sequence[Node]) -> Iterator[str]:
        """Yield the nodes on which a DaemonSet has yet to make a pod."""
        if self.stopped:
            return
        served = {
            pod.template.node or only_node(pod.template.workload.constraints)
            for pod in pods
            if self.counts(pod)
        }
        constraints = replace(self.template.workload.constraints, unsupported=())
        for node in nodes:
            if node.name not in served and not mismatch(node.name, node.attributes, constraints):
                yield node.name

    def _job_size(self, pods: Sequence[Pod]) -> int:
        succeeded = max(self.succeeded, sum(pod.phase == "Succeeded" for pod in pods))
        if self.completions is None:  # The first success tells that the work has run out.
            return 0 if succeeded else self.replicas
        return min(self.replicas, self.completions - succeeded)


def read_controller(key: Key, value: Value) -> PodOwner:
    if key.kind != Kind.CRON_JOB:
        return _read_controller(key, value)

    def read_job(job: Value) -> PodOwner:
        metadata = fields.mapping(value)["metadata"]
        return _read_controller(key, {**fields.mapping(job), "metadata": metadata})

    def read_schedule(spec: Value) -> PodOwner:
        run = required(spec, "jobTemplate", read_job, "{spec: {template: ...}}")
        suspended = run.suspended or optional(spec, "suspend", fields.boolean, False)
        return replace(run, stopped=run.stopped or suspended, suspended=suspended)

    return required(value, "spec", read_schedule, "{jobTemplate: ...}")


def _read_controller(key: Key, value: Value) -> PodOwner:
    stored = optional(value, "metadata", is_stored, False)

    def read_pods(spec: Value) -> Template:
        read = partial(read_template, namespace=key.namespace, stored=stored)
        return required(spec, "template", read, "{spec: {containers: [...]}}")

    template = required(value, "spec", read_pods, "{template: ...}")
    read_own_selector = (
        _read_plain_selector if key.kind == Kind.REPLICATION_CONTROLLER else read_selector
    )
    claim_templates = fields.list_of(read_claim_template)
    controller = PodOwner(
        key=key,
        owner=optional(value, "metadata", partial(read_owner, namespace=key.namespace), None),
        labels=optional(value, "metadata.labels", read_labels, {}),
        selector=optional(value, "spec.selector", read_own_selector, ()),
        template=replace(template, workload=_workload_of_pods(key, value, template)),
        stopped=optional(value, "metadata", is_terminating, False),
        awaits_termination=key.kind in (Kind.STATEFUL_SET, Kind.DAEMON_SET),
        misplaced_annotations=bool(optional(value, "metadata.annotations", read_annotations, ())),
        replicas=optional(value, "spec.replicas", read_replica_count, 1),
        first_ordinal=optional(value, "spec.ordinals.start", fields.count, 0),
        claim_templates=optional(value, "spec.volumeClaimTemplates", claim_templates, ()),
    )
    if key.kind in JOB_KINDS:
        return _as_job(controller, value)
    return replace(controller, selector=controller.selector or selector_of(template.labels))


def _read_plain_selector(value: Value) -> Selector:
    return selector_of(read_labels(value))


def _workload_of_pods(key: Key, value: Value, template: Template) -> Workload:
    """Return the template's workload, with what the controller adds as it makes a pod."""
    workload = template.workload
    if key.kind == Kind.DAEMON_SET:
        tolerations = workload.constraints.tolerations + _DAEMON_TOLERATIONS
        if optional(value, "spec.template.spec.hostNetwork", fields.boolean, False):
            tolerations += _HOST_NETWORK_TOLERATIONS
        workload = workload.constrained(tolerations=tuple(dict.fromkeys(tolerations)))
    if template.node:
        return replace(workload, constraints=assigned_to(template.node, workload.constraints))
    return workload


def _as_job(controller: PodOwner, value: Value) -> PodOwner:
    suspended = optional(value, "spec.suspend", fields.boolean, False)
    ended = any(optional(value, "status.conditions", fields.list_of(_is_ending), ()))
    has_failure_policy = optional(value, "spec.podFailurePolicy", fields.mapping, None) is not None
    replacement = optional(value, "spec.podReplacementPolicy", fields.text, "")
    return replace(
        controller,
        stopped=controller.stopped or suspended or ended,
        suspended=suspended,
        awaits_termination=has_failure_policy or replacement == "Failed",
        replicas=optional(value, "spec.parallelism", read_replica_count, 1),
        completions=optional(value, "spec.completions", fields.count, None),
        succeeded=optional(value, "status.succeeded", fields.count, 0),
    )


def _is_ending(condition: Value) -> bool:
    ending = optional(condition, "type", fields.text, "") in _JOB_ENDINGS
    return ending and optional(condition, "status", fields.text, "").lower() == "true"
