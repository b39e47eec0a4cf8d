"""From what an earlier agent stored to the state of this one. No I/O."""

from msgspec.structs import replace

from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State, allocatable_of
from corelot.agent.state.instance import Exit, Phase
from corelot.agent.store.state_store import Stored
from corelot.allocate.allocatable import default_reserved
from corelot.allocate.hotplug import refit, refit_after_reboot
from corelot.allocate.pools.advice import NO_ADVICE
from corelot.auction.node_fit import headroom
from corelot.model.cpuset import EMPTY
from corelot.model.node import AgentSettings
from corelot.model.node_constraints import OperatingSystem
from corelot.model.topology import Topology
from corelot.model.tsc import Tsc
from corelot.model.workload import RECLAIM, Qos, WorkloadType


def recover(
    stored: Stored,
    settings: AgentSettings,
    topology: Topology,
    *,
    node: str,
    boot: str,
    host_tsc: Tsc | None = None,
    os: OperatingSystem = OperatingSystem.LINUX,
) -> State:
    header = stored.header
    rebooted = header.boot != boot
    reserved = default_reserved(topology) if rebooted else header.default_reserved
    allocatable = allocatable_of(node, topology, settings, reserved)
    state = State(
        node=node,
        boot=boot,
        os=os,
        settings=settings,
        default_reserved=reserved,
        instances=stored.instances,
        node_state=refit(allocatable, stored.allocations),
        pools=header.pools,
        advice=NO_ADVICE if rebooted else header.advice,
        host_tsc=host_tsc,
        lendable=header.pools.get(RECLAIM, EMPTY),
    )
    return (
        _after_reboot(state, stored)
        if rebooted
        else transitions.update_pools(_without_headroom(state))
    )


def _without_headroom(state: State) -> State:
    """Headroom is not stored, so work that waits for some goes on waiting for the first sample."""
    node_state = state.node_state
    queued = (each for each in state.instances.values() if each.phase is Phase.QUEUED)
    if not any(each.workload.request.qos is Qos.RECLAIMED for each in queued):
        return state
    withheld = max(headroom(node_state) - node_state.reclaimed, 0)
    return replace(state, node_state=replace(node_state, withheld=withheld))


def _after_reboot(state: State, stored: Stored) -> State:
    """Every process is gone, and its pid may be a stranger's."""
    instances = {name: replace(each, adoptee=None) for name, each in state.instances.items()}
    for name, instance in list(instances.items()):
        if instance.has_processes:
            # A VM starts again with its host, as a service does.
            again = instance.workload.type is WorkloadType.VM and not instance.migrated
            after = instance.ended(Exit(None, ran=not again))
            if after is None:
                del instances[name]
            else:
                instances[name] = replace(after, message="the machine was restarted", problem=None)
    placed = (Phase.STARTING, Phase.BACKOFF)
    allocations = {
        n: each
        for n, each in stored.allocations.items()
        if n in instances and instances[n].phase in placed
    }
    node_state = refit_after_reboot(state.allocatable, allocations)
    for name, instance in instances.items():
        if name in node_state.allocations:
            instances[name] = replace(instance, phase=Phase.STARTING, failures=0)
        elif name in allocations:
            instances[name] = replace(instance.anew(instance.wanted), restarts=instance.restarts)
        elif instance.update:
            instances[name] = transitions.finished(instance, instance.update)
    return transitions.update_pools(replace(state, instances=instances, node_state=node_state))
