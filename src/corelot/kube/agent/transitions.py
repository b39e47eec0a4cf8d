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
from corelot.allocate.numa_assignment import admit_assigned
from corelot.host.enforcer import ProcessId
from corelot.kube.agent.container_resources import Held, own_cpus
from corelot.kube.agent.pods import BoundPod
from corelot.model.cpuset import CpuSet
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import Qos

# Advice and eviction pass over instances with no process. A pod has many, none of them ours.
_CONTAINERS = ProcessId(0, 0)


def sync_pods(state: State, pods: Mapping[str, BoundPod], running: Mapping[str, Held]) -> State:
    """Return the very same state if nothing is to change. Both mappings are by uid."""
    new = state
    for name, each in state.instances.items():
        if (each.pod not in pods or pods[each.pod].finished) and each.pod not in running:
            rest = {other: kept for other, kept in new.instances.items() if other != name}
            new = replace(new, instances=rest, node_state=new.node_state.without(name))
    names = {each.pod: name for name, each in new.instances.items()}
    # Unmanaged pods run whatever we say, so the others must fit around them.
    present = (pod for pod in pods.values() if not pod.finished)
    waiting = sorted(
        present, key=lambda pod: (pod.numa_assignment is not None, pod.created, pod.ref)
    )
    while waiting:
        before = new.node_state
        for pod in waiting:
            name = names.setdefault(pod.ref.uid, _free_name(new, pod))
            new = _followed(new, name, pod, running.get(pod.ref.uid))
        # One that shrank may have made room for one before it.
        refused = (pod for pod in waiting if new.instances[names[pod.ref.uid]].message)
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


def _free_name(state: State, pod: BoundPod) -> str:
    """A pod that was deleted by force may still run when another takes its name."""
    name = f"{pod.ref.namespace}/{pod.ref.name}"
    return f"{name}~{pod.ref.uid[:8]}" if name in state.instances else name


def _followed(state: State, name: str, pod: BoundPod, held: Held | None) -> State:
    workload, old = replace(pod.workload, name=name), state.node_state.allocations.get(name)
    known = state.instances.get(name)
    instance = known or Instance(workload=workload, pod=pod.ref.uid)
    allocation = _allocation(state.node_state, name, pod, held or {})
    if isinstance(allocation, Refusal) and old is None:
        refused = replace(instance, workload=workload, message=allocation.message)
        return replace(state.with_instance(refused), refusals={**state.refusals, name: allocation})
    if isinstance(allocation, Refusal):
        instance = replace(instance, message=f"cannot be changed: {allocation.message}")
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
        process=_CONTAINERS,
        ending=instance.ending or (StopReason.REMOVE if stopping else None),
    )
    return state if instance == known else state.with_instance(instance)


def _allocation(
    node_state: NodeState, name: str, pod: BoundPod, held: Held
) -> Allocation | Refusal:
    request, old = pod.workload.request, node_state.allocations.get(name)
    if pod.fault:
        return Refusal(Reason.UNSUPPORTED, lambda: pod.fault)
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
