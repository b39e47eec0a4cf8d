"""From the pods of a node to the agent's next state. No I/O.

A pod holds its allocation from its bind until it has ended and none of its containers runs, so init
containers and restarts change nothing in the node state.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Instance, Phase, StopReason
from corelot.allocate.admission import admit, readmit, resizable
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.scheduler_assignment import admit_assigned, admit_near, assignment_of
from corelot.formats.kubernetes.pods.annotations import OURS
from corelot.formats.kubernetes.pods.latency_source import at_own_address
from corelot.formats.kubernetes.pods.pinning import (
    kubelet_request,
    needs_pinning,
    wants_pinning,
    why_forbidden,
    within_requests,
)
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.kube.agent.container_resources import Held, Namespaces, own_cpus
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.node_constraints import OperatingSystem
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import NumaPolicy, Qos, Request, Workload


def sync_pods(
    state: State,
    pods: Mapping[str, Pod],
    running: Mapping[str, Held],
    namespaces: Namespaces,
    devices: Mapping[str, NumaSet] = {},
) -> State:
    """Return the very same state if nothing is to change. The mappings are by uid.

    `devices` has the NUMA nodes of the devices of pods whose first container is being created.
    """
    new = state
    for name, each in state.instances.items():
        if (each.pod not in pods or pods[each.pod].finished) and each.pod not in running:
            rest = {other: kept for other, kept in new.instances.items() if other != name}
            new = replace(new, instances=rest, node_state=new.node_state.without(name))
    names = {each.pod: name for name, each in new.instances.items()}
    present = (pod for pod in pods.values() if not pod.finished)
    waiting = sorted(present, key=_order_of_admission)
    while waiting:
        before = new.node_state
        for pod in waiting:
            name = names.setdefault(pod.uid, _free_name(new, pod))
            new = _followed(
                new, name, pod, running.get(pod.uid), namespaces, devices.get(pod.uid, EMPTY)
            )
        # One that shrank may have made room for one before it.
        refused = (pod for pod in waiting if new.instances[names[pod.uid]].message)
        waiting = [] if new.node_state is before else list(refused)
    same = new.node_state is state.node_state and new.instances == state.instances
    explained = new.refusals.keys() <= state.refusals.keys()
    return state if same and explained else transitions.update_pools(new)


def cancel_eviction(state: State, uid: str) -> State:
    """Take back an eviction that was refused, so that the pod can be paused again."""
    for each in state.instances.values():
        if each.pod == uid:
            return state.with_instance(replace(each, ending=None, evictions=each.evictions - 1))
    return state


def is_held_back(instance: Instance, pod: Pod) -> bool:
    """Tell whether no container of a pod may be created, since it does not have what it needs."""
    is_unpinned = instance.unmanaged or instance.phase is Phase.QUEUED
    return is_unpinned and bool(instance.message) and _must_wait(pod)


def numa_nodes_of(allocation: Allocation) -> NumaSet:
    """Return those that it is bound to, or has its CPUs on."""
    return NumaSet.of(assignment_of(allocation))


def _must_wait(pod: Pod) -> bool:
    """Only a plain Guaranteed pod runs without what it is due. Static pods hold up the cluster."""
    is_annotated = any(key.startswith(OURS) for key, _ in pod.template.annotations)
    return (is_annotated or needs_pinning(pod.template)) and not pod.static


def _takes_admission(request: Request) -> bool:
    """Any other pod runs in a pool, and the kubelet has seen to it that its requests fit."""
    return request.qos is Qos.DEDICATED or request.numa is not NumaPolicy.ANY


def _order_of_admission(pod: Pod) -> tuple[object, ...]:
    """First come those that run whatever we say, and then those that a scheduler has fitted."""
    request = pod.template.workload.request
    is_unassigned = pod.numa_assignment is None
    return _takes_admission(request), is_unassigned, not request.whole_cores, pod.created, pod.ref


def _workload_of(pod: Pod, name: str, *, managed: bool) -> Workload:
    """The scheduler has seen to the constraints, and the kubelet counts disk and devices."""
    asked, own = within_requests(pod.template.workload), kubelet_request(pod.template.requests)
    request = asked.request if managed else own
    request = replace(request, disk=0, resources=(), pins_vcpus=False)
    if request.qos is Qos.RECLAIMED:  # What it only states in annotations keeps out no other pod.
        request = replace(request, memory=min(request.memory, own.memory), hugepages=own.hugepages)
    latency = at_own_address(asked.latency, pod.addresses) if managed and asked.latency else None
    return Workload(name=name, priority=asked.priority, request=request, latency=latency)


def _free_name(state: State, pod: Pod) -> str:
    """A pod that was deleted by force may still run when another takes its name."""
    name = f"{pod.ref.namespace}/{pod.ref.name}"
    return f"{name}~{pod.uid[:8]}" if name in state.instances else name


def _followed(
    state: State, name: str, pod: Pod, held: Held | None, namespaces: Namespaces, devices: NumaSet
) -> State:
    template, old, known = pod.template, state.allocations.get(name), state.instances.get(name)
    has_asked = pod.ours or bool(template.annotations) or wants_pinning(template.workload.request)
    managed = has_asked and namespaces.manages(pod)
    forbidden = why_forbidden(pod, namespaces.labels_of(pod.key.namespace)) if managed else ""
    if managed and state.os is OperatingSystem.WINDOWS:
        forbidden = forbidden or _needs_linux(template.workload)
    workload = _workload_of(pod, name, managed=managed and not forbidden)
    instance, message = known or Instance(workload=workload, pod=pod.uid), ""
    if forbidden:
        allocation: Allocation | Refusal = Refusal(Reason.UNSUPPORTED, lambda: forbidden)
    else:
        allocation = _allocation(state.node_state, name, pod, workload.request, held or {})
    if isinstance(allocation, Allocation):
        if devices and held is None:
            allocation = _near(state.node_state.without(name), allocation, devices)
    elif old and not instance.unmanaged and not _is_excessive(old, pod):
        # Its address may be another pod's by now.
        workload = replace(instance.workload, latency=workload.latency)
        message, allocation = f"cannot be changed: {allocation.message}", old
    elif old or held is not None or not _must_wait(pod):
        workload, managed = _workload_of(pod, name, managed=False), False
        message = allocation.message
        allocation = (
            old if old and old.request == workload.request else Allocation(request=workload.request)
        )
    else:
        refused = replace(instance, workload=workload, message=allocation.message)
        return replace(state.with_instance(refused), refusals={**state.refusals, name: allocation})
    ramping = managed and (instance.ramping if old else state.ramps_up(workload))
    instance = replace(
        instance, workload=workload, unmanaged=not managed, ramping=ramping, message=message
    )
    if allocation is not old:
        state = replace(state, node_state=state.node_state.with_allocation(name, allocation))
    # A paused pod has to run to act on its stop signal.
    stopping = pod.terminating and instance.workload.request.qos is Qos.RECLAIMED
    instance = replace(
        instance,
        phase=Phase.STARTING if held is None else Phase.RUNNING,
        process=None,  # State from the last release has a pid of 0 here.
        ending=instance.ending or (StopReason.REMOVE if stopping else None),
    )
    return state if instance == known else state.with_instance(instance)


def _needs_linux(workload: Workload) -> str:
    asked = {"latency": workload.latency, "power": workload.request.power}
    return next((f"{OURS}{key} needs a Linux node" for key, given in asked.items() if given), "")


def _is_excessive(old: Allocation, pod: Pod) -> bool:
    requested = kubelet_request(pod.template.requests).millicores
    return old.request.qos is not Qos.RECLAIMED and old.request.millicores > requested


def _near(rest: NodeState, allocation: Allocation, devices: NumaSet) -> Allocation:
    if not _takes_admission(allocation.request) or numa_nodes_of(allocation) <= devices:
        return allocation
    nearer = admit_near(rest, allocation.request, devices)
    return nearer if isinstance(nearer, Allocation) else allocation


def _allocation(
    node_state: NodeState, name: str, pod: Pod, request: Request, held: Held
) -> Allocation | Refusal:
    old = node_state.allocations.get(name)
    if old and old.request == request:
        return old
    if not _takes_admission(request):
        return Allocation(request=request)
    rest = node_state.without(name)
    if not old or not resizable(old.request, request):
        assigned = admit_assigned(rest, request, pod.numa_assignment or {})
        # A pod that no scheduler of ours has seen may have taken the room.
        return assigned if isinstance(assigned, Allocation) else admit(rest, request)
    if request.millicores < old.request.millicores:  # It gives up those of the one that shrank.
        kept = own_cpus(node_state.allocatable.masks, old.cpus, pod, held)
        old = replace(old, cpus=CpuSet.union(kept.values()) or old.cpus)
    return readmit(rest, old, request)
