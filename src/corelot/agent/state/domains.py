"""What the agent decides for a libvirt domain. No I/O."""

from corelot.agent.state.agent_state import State
from corelot.allocate.placement import pin_vcpus
from corelot.formats.libvirt_domain import MOVABLE, Domain, Pins
from corelot.host.enforcer import ResourceSpec
from corelot.model.cpuset import EMPTY, NumaSet
from corelot.model.errors import CorelotError
from corelot.model.quantity import MILLI, format_bytes
from corelot.model.refusal import counted
from corelot.model.tsc import format_rate, whole_khz
from corelot.model.workload import MEMORY


def check(state: State, name: str, domain: Domain) -> None:
    """Raise `CorelotError` if the domain cannot have what its workload asks for."""
    _check_vcpus(state, name, domain)
    _nodes(state, name, domain)


def wanted_pins(state: State, name: str, spec: ResourceSpec, domain: Domain) -> Pins:
    _check_vcpus(state, name, domain)
    own = domain.pins
    vcpus, others = dict.fromkeys(own.vcpus, spec.cpus), spec.cpus
    if spec.threads:
        vcpus = pin_vcpus(domain.cores, state.cpus_of(name), state.topology)
        others = spec.threads.others
    return Pins(vcpus, others, dict.fromkeys(own.iothreads, others), _nodes(state, name, domain))


def tsc_problem(state: State, name: str, domain: Domain) -> str:
    """Say how the domain's clock differs from what its workload states."""
    workload, rate = state.instances[name].workload, domain.tsc_hz
    stated, host = workload.constraints.tsc_hz, state.attributes.tsc
    if stated and not (rate and whole_khz(rate) == whole_khz(stated)):
        return f"tsc_hz is {format_rate(stated)}, and its domain has {_rate(rate)}; {_set(stated)}"
    if workload.constraints.invtsc and not domain.invtsc:
        return "invtsc is true, and its domain lacks <feature policy='require' name='invtsc'/>"
    if rate and host and not host.starts(rate):
        return (
            f"its domain has {_rate(rate)}, and this host's of {format_rate(host.hz)} does not fit"
        )
    return ""


def migration_warning(state: State, domain: Domain) -> str:
    if domain.tsc_hz or not (domain.invtsc or domain.reenlightenment):
        return ""
    host = state.attributes.tsc
    remedy = f"; {_set(whole_khz(host.hz))}" if host else ""
    return f"its domain cannot migrate without a fixed TSC rate{remedy}"


def _check_vcpus(state: State, name: str, domain: Domain) -> None:
    request, count = state.allocations[name].request, len(domain.pins.vcpus)
    if request.pins_vcpus and count != (cpus := request.millicores // MILLI):
        has = counted(count, "vCPU")
        raise CorelotError(f"its domain has {has} and cpu is {cpus}; make them agree")


def _rate(hz: int | None) -> str:
    return f"the TSC rate {format_rate(hz)}" if hz else "no fixed TSC rate"


def _set(hz: int) -> str:
    return f"put <timer name='tsc' frequency='{hz}'/> in its <clock>, and start it again"


def _nodes(state: State, name: str, domain: Domain) -> NumaSet:
    """Return those to bind its memory to, or none to leave that as the domain has it."""
    allocation, placed = state.allocations[name], state.placement(name)
    if not (placed and allocation.numa_nodes):
        return EMPTY
    nodes, own = placed.numa_nodes, domain.pins.memory
    if domain.memory_mode not in ("", MOVABLE):
        if own and own <= nodes:
            return EMPTY
        raise CorelotError(
            f"its domain has a {domain.memory_mode} <numatune> for NUMA node {own or 'any'}, which "
            f"libvirt cannot change while it runs, and it was given node {nodes}; "
            "name the domain's nodes in `numa_nodes`, or remove that element"
        )
    free = (room for node, room in state.node_state.numa_free.items() if node in nodes)
    room = sum(allocation.request.numa_amounts.values())
    room += sum(max(each.amounts[MEMORY], 0) for each in free)
    if domain.memory > room:
        size = format_bytes(domain.memory)
        raise CorelotError(
            f"its domain has {size}, more than NUMA node {nodes} has left; set `memory`"
        )
    return nodes
