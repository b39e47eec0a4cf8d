"""What an agent does for a pod, and what it refuses. Schedulers count pods by the same rules."""

from msgspec.structs import replace

from corelot.allocate.refusal_text import describe
from corelot.auction.types import RunningInstance
from corelot.formats.kubernetes.pods.annotations import CLASS_KEYS, OURS
from corelot.formats.kubernetes.pods.latency_source import ONLY_ITSELF, is_own
from corelot.formats.kubernetes.pods.pod import Pod, Template
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.resource_list import CPU, STORAGE, extended_in, hugepages_in
from corelot.formats.kubernetes.scheduler_contract import PRIVILEGED
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.power import RESOURCE_PREFIX
from corelot.model.quantity import MILLI, format_millicores
from corelot.model.refusal import counted
from corelot.model.selectors import Labels
from corelot.model.workload import MEMORY, SHARE, NumaPolicy, Qos, Request, Workload

NAMESPACE_NAME = "kubernetes.io/metadata.name"


def wants_pinning(request: Request) -> bool:
    return (request.qos, request.numa, request.pool) != (Qos.SHARED, NumaPolicy.ANY, SHARE)


def needs_pinning(template: Template) -> bool:
    """A plain Guaranteed pod gets CPUs of its own where it can, and also runs without."""
    request = template.workload.request
    if request.qos is not Qos.DEDICATED or dict(template.annotations).keys() & CLASS_KEYS:
        return wants_pinning(request)
    return request.numa is not NumaPolicy.ANY or request.whole_cores or bool(request.power)


def is_privileged(namespace: Labels) -> bool:
    """Tell by its labels. Only administrators create pods in kube-system."""
    return namespace.get(PRIVILEGED) == "true" or namespace.get(NAMESPACE_NAME) == "kube-system"


def is_selected(selector: Labels, namespace: Labels) -> bool:
    return selector.items() <= namespace.items()


def why_forbidden(pod: Pod, namespace: Labels) -> str:
    """Say why a pod's annotations cannot be followed, given the labels of its namespace."""
    template, workload = pod.template, pod.template.workload
    if workload.latency and template.node and not is_own(workload.latency, pod.addresses):
        return f"{OURS}latency: {ONLY_ITSELF}"
    if workload.request.qos is Qos.SYSTEM and not is_privileged(namespace):
        return f"the class system is only for namespaces with the label {PRIVILEGED}=true"
    return template.fault or unrequested(template)


def unrequested(template: Template) -> str:
    """What Kubernetes does not count would escape quotas and other schedulers."""
    asked = template.workload.request
    if not template.annotations or asked.qos is Qos.RECLAIMED:
        return ""
    own = kubelet_request(template.requests)
    needs = dict(asked.amounts)
    if asked.power and not asked.power_parts:
        needs[RESOURCE_PREFIX + asked.power] = asked.millicores // MILLI
    excess = [describe(name, n) for name, n in needs.items() if n > own.amounts.get(name, 0)]
    if asked.millicores > own.millicores:
        excess.insert(0, counted(format_millicores(asked.millicores), "CPU"))
    if not excess:
        return ""
    return (
        f"its annotations ask for {excess[0]}, which is more than its containers request; "
        "request that under `resources`"
    )


def within_requests(workload: Workload) -> Workload:
    """Have admission refuse whole cores or NUMA nodes that come to more than was requested."""
    request = workload.request
    if request.whole_cores or request.numa is NumaPolicy.EXCLUSIVE:
        return replace(workload, request=replace(request, rounds_up=False))
    return workload


def is_managed(pod: Pod, *, selected: bool) -> bool:
    """Tell whether its agent gives a bound pod its class, or is about to."""
    if pod.pinned is False or pod.opts_out or unrequested(pod.template):
        return False
    return selected and (pod.numa_assignment is not None or not pod.template.fault)


def as_seen_by_agent(running: RunningInstance, pod: Pod, *, selected: bool) -> RunningInstance:
    """A pod that the agent does not manage runs in `share`, whatever its class and annotations."""
    workload = running.item.workload
    if not is_managed(pod, selected=selected):
        item = replace(running.item, workload=unmanaged(workload, pod.template.requests))
        return replace(running, item=item, numa_assignment=None)
    item = replace(running.item, workload=within_requests(workload))
    return replace(running, item=item, cpus=pinned_cpus(pod))


def pinned_cpus(pod: Pod) -> CpuSet:
    """Return the exclusive CPUs that its agent has reported."""
    is_exclusive = pod.template.workload.request.qos is Qos.DEDICATED and pod.numa_assignment
    return pod.assigned_cpus if is_exclusive else EMPTY


def unmanaged(workload: Workload, requests: PodRequests) -> Workload:
    request = kubelet_request(requests)
    return workload if request == workload.request else replace(workload, request=request)


def kubelet_request(requests: PodRequests) -> Request:
    """Return a pod as the kubelet sees it: in `share`, with its own requests and no more."""
    amounts = dict(requests.amounts)
    return Request(
        millicores=amounts.get(CPU, 0),
        memory=amounts.get(MEMORY, 0),
        hugepages=hugepages_in(amounts),
        disk=amounts.get(STORAGE, 0),
        resources=extended_in(amounts),
    )
