"""Admit the process of a `corelot run`, which exists already. No I/O."""

from msgspec.structs import replace

from corelot.agent.state import preemption
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Instance
from corelot.agent.state.transitions import KEPT_FOR_A_SERVICE, update_pools
from corelot.auction.node_filters import mismatch
from corelot.auction.node_fit import try_node
from corelot.formats.config.lifecycle_keys import EXTERNAL_KEYS
from corelot.host.enforcer import ProcessId
from corelot.model.errors import CorelotError, InputError
from corelot.model.refusal import Reason, Refusal, some_of
from corelot.model.workload import Qos, Workload, WorkloadType

_MOST_HOLDERS_NAMED = 8
_NO_CPU_LEFT = Refusal(
    Reason.CPU,
    lambda: "needs a CPU, and every CPU is reserved, dedicated or a dedicated one's sibling",
)


class NoRoomError(CorelotError):
    """A process cannot be attached now, and may be once other work has ended."""

    def __init__(self, refusal: Refusal, details: str = "") -> None:
        self.refusal = refusal
        super().__init__(f"no room: it {refusal.message}{details}")


def expect(state: State, workload: Workload, process: ProcessId) -> State:
    """Evict what is in the way of a process. Attach it once it is no longer `awaiting`."""
    _check_attachable(state, workload, process)
    name = workload.instance_name(0)
    if name in state.expected:
        raise CorelotError(f"another {workload.name} waits for room; use another --name")
    if (
        mismatch(state.node, state.attributes, workload.constraints)
        or workload.request.qos is Qos.RECLAIMED
    ):
        return state
    after = update_pools(replace(state, expected={**state.expected, name: workload}))
    return after if name in after.awaiting or after.node_state is not state.node_state else state


def no_longer_expected(state: State, name: str) -> State:
    return update_pools(_not_expecting(state, name)) if name in state.expected else state


def attach(state: State, workload: Workload, process: ProcessId) -> State:
    """Admit a process that exists already, now or not at all."""
    _check_attachable(state, workload, process)
    wanted = workload.constraints, workload.request
    allocation = try_node(state.node, state.attributes, state.node_state, *wanted)
    if isinstance(allocation, Refusal):
        refusal = preemption.blaming_units(state, workload.request, allocation)
        short_of_cpus = allocation.reason in (Reason.CPU, Reason.NUMA, Reason.HEADROOM)
        raise NoRoomError(refusal, _holders(state) * short_of_cpus)
    instance = Instance(workload=workload, attached=True)
    instance = instance.started(process, ramping=state.ramps_up(workload)).running()
    node_state = state.node_state.with_allocation(instance.name, allocation)
    after = _not_expecting(
        replace(state.with_instance(instance), node_state=node_state), instance.name
    )
    if preemption.displaces(state, after, instance.name):
        raise NoRoomError(KEPT_FOR_A_SERVICE)
    after = update_pools(after)
    if not after.resource_specs()[instance.name].cpus:
        raise NoRoomError(_NO_CPU_LEFT, _holders(state))
    return after


def check_fits_alone(state: State, workload: Workload) -> None:
    """Raise `NoRoomError` if waiting for other work to end would be of no use."""
    empty = replace(state.node_state.without_all(state.allocations), withheld=0)
    found = try_node(state.node, state.attributes, empty, workload.constraints, workload.request)
    if isinstance(found, Refusal):
        raise NoRoomError(found, ", even with nothing else on this machine")


def _check_attachable(state: State, workload: Workload, process: ProcessId) -> None:
    for key in EXTERNAL_KEYS:
        if getattr(workload.launch, key):
            raise InputError(f"{key}: that is not the process which asks; use `corelot apply`")
    if workload.type is WorkloadType.VM:
        raise InputError("type: corelot has to start a VM itself; use `corelot apply`")
    if workload.retries:
        raise InputError("retries: corelot cannot run this command again; use `corelot apply`")
    if state.named(workload.name):
        raise CorelotError(f"{workload.name} exists; use another --name, or stop that one")
    for name, each in state.instances.items():
        if each.process == process:
            raise CorelotError(f"this process is {name} already")


def _not_expecting(state: State, name: str) -> State:
    return replace(state, expected={n: each for n, each in state.expected.items() if n != name})


def _holders(state: State) -> str:
    """Those of `corelot run` come first: one lasts for as long as anything that it left behind."""
    cpus = {name: each.cpus for name, each in state.allocations.items() if each.cpus}
    names = sorted(cpus, key=lambda name: not state.instances[name].attached)
    held = [f"{name} holds CPU {cpus[name]}" for name in names]
    return f"; {some_of(held, _MOST_HOLDERS_NAMED)}" if held else ""
