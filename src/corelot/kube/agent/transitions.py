"""From the pods of a node to the agent's next state. No I/O.

A pod holds its allocation from its bind until it has ended and none of its containers runs, so init
containers and restarts change nothing in the node state.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Instance, Phase, StopReason
from corelot.allocate.admission import readmit, resizable
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.scheduler_assignment import admit_assigned
from corelot.formats.kubernetes.pods.latency_source import ONLY_ITSELF, at_own_address, is_own
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.formats.kubernetes.scheduler_contract import unmanaged, unrequested_cpus_error
from corelot.kube.agent.container_resources import Held, own_cpus
from corelot.model.cpuset import CpuSet
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import Qos, Request, Workload


def sync_pods(state: State, pods: Mapping[str, Pod], running: Mapping[str, Held]) -> State:
    """Return the very same state if nothing is to change. Both mappings are by uid."""
    new = state
    for name, each in state.instances.items():
        if (each.pod not in pods or pods[each.pod].finished) and each.pod not in running:
            rest = {other: kept for other, kept in new.instances.items() if other != name}
            new = replace(new, instances=rest, node_state=new.node_state.without(name))
    names = {each.pod: name for name, each in new.instances.items()}
    # Unmanaged pods run whatever we say, so the others must fit around them.
    present = (pod for pod in pods.values() if not pod.finished)
    waiting = sorted(present, key=lambda pod: (_is_managed(pod), pod.created, pod.ref))
    while waiting:
        before = new.node_state
        for pod in waiting:
            name = names.setdefault(pod.uid, _free_name(new, pod))
            new = _followed(new, name, pod, running.get(pod.uid))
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


def _fault(pod: Pod) -> str:
    """Say why a pod's annotations cannot be followed."""
    template = pod.template
    if pod.numa_assignment is None:
        return pod.assignment_fault
    if (latency := template.workload.latency) and not is_own(latency, pod.addresses):
        return f"corelot/latency: {ONLY_ITSELF}"
    return template.fault or unrequested_cpus_error(template.workload, template.requests)


def _is_managed(pod: Pod) -> bool:
    return pod.numa_assignment is not None and not _fault(pod)


def _workload_of(pod: Pod, name: str) -> Workload:
    """The scheduler has seen to the constraints, and the kubelet counts disk and devices."""
    asked = pod.template.workload
    if not _is_managed(pod):
        asked = unmanaged(Workload(name=name), pod.template.requests)
    request = replace(asked.request, disk=0, resources=(), pins_vcpus=False)
    latency = asked.latency and at_own_address(asked.latency, pod.addresses)
    return Workload(name=name, priority=asked.priority, request=request, latency=latency)


def _free_name(state: State, pod: Pod) -> str:
    """A pod that was deleted by force may still run when another takes its name."""
    name = f"{pod.ref.namespace}/{pod.ref.name}"
    return f"{name}~{pod.uid[:8]}" if name in state.instances else name


def _followed(state: State, name: str, pod: Pod, held: Held | None) -> State:
    workload, old = _workload_of(pod, name), state.allocations.get(name)
    known = state.instances.get(name)
    instance = known or Instance(workload=workload, pod=pod.uid)
    allocation = _allocation(state.node_state, name, pod, workload.request, held or {})
    if isinstance(allocation, Refusal) and old is None:
        refused = replace(instance, workload=workload, message=allocation.message)
        return replace(state.with_instance(refused), refusals={**state.refusals, name: allocation})
    if isinstance(allocation, Refusal):
        # Its address may be another pod's by now.
        kept = replace(instance.workload, latency=workload.latency)
        instance = replace(
            instance, workload=kept, message=f"cannot be changed: {allocation.message}"
        )
    else:
        managed = pod.numa_assignment is not None
        ramping = instance.ramping if old else managed and state.ramps_up(workload)
        instance = replace(
            instance, workload=workload, unmanaged=not managed, ramping=ramping, message=""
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


def _allocation(
    node_state: NodeState, name: str, pod: Pod, request: Request, held: Held
) -> Allocation | Refusal:
    old = node_state.allocations.get(name)
    if fault := _fault(pod):
        return Refusal(Reason.UNSUPPORTED, lambda: fault)
    if old and old.request == request:
        return old
    if pod.numa_assignment is None:
        return Allocation(request=request)
    rest = node_state.without(name)
    if not old or not resizable(old.request, request):
        return admit_assigned(rest, request, pod.numa_assignment)
    if request.millicores < old.request.millicores:  # It gives up those of the one that shrank.
        kept = own_cpus(node_state.allocatable.masks, old.cpus, pod, held)
        old = replace(old, cpus=CpuSet.union(kept.values()) or old.cpus)
    return readmit(rest, old, request)
