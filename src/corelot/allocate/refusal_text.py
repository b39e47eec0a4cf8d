"""Refusals for want of room, with an account of where the room went."""

from collections.abc import Sequence

from corelot.allocate.dedicated_cpus import takeable
from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import allowed_cpus, offered
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import MILLI, format_bytes, format_millicores
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.workload import DISK, HUGEPAGES, MEMORY, SLOTS, NumaPolicy, Request


def reason_for(name: str) -> Reason:
    if name in (MEMORY, DISK, SLOTS):
        return Reason(name)
    return Reason.HUGEPAGES if name.startswith(HUGEPAGES) else Reason.RESOURCES


def describe(name: str, amount: int) -> str:
    """Return words such as `8Gi of memory`."""
    if name == SLOTS:
        return counted(amount, "instance slot")
    if name.startswith(HUGEPAGES):
        return f"{format_bytes(amount)} of {name.removeprefix(f'{HUGEPAGES}-')} huge pages"
    return f"{figure(name, amount)} of {name}"


def figure(name: str, amount: int) -> str:
    in_bytes = name in (MEMORY, DISK) or name.startswith(HUGEPAGES)
    return format_bytes(amount) if in_bytes else str(amount)


def join(parts: Sequence[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def too_little(state: NodeState, name: str, amount: int) -> Refusal:
    def explain() -> str:
        total = state.allocatable.amounts.get(name, 0)
        left = max(state.amounts.get(name, 0), 0)
        has = f"{figure(name, left)} of {figure(name, total)} free" if total else "none"
        return f"needs {describe(name, amount)}; the machine has {has}"

    return Refusal(reason_for(name), explain)


def too_few_cpus(state: NodeState, request: Request, count: int) -> Refusal:
    def explain() -> str:
        wanted = counted(count, "isolated CPU" if request.isolated else "dedicated CPU")
        if request.numa is NumaPolicy.EXCLUSIVE and count * MILLI > request.millicores:
            wanted += " (whole NUMA nodes)"
        elif request.whole_cores:
            wanted += " in whole cores"
        spare = min(len(takeable(state, request)), state.spare_for(request))
        if request.pins_vcpus and not state.demand.floor:
            wanted += ", and a shared one for QEMU's other threads"
        elif request.shared_millicores:
            wanted += f", and {format_millicores(request.shared_millicores)} in a shared pool"
        account = _account_of_isolated(state) if request.isolated else _account(state)
        return f"needs {wanted}; {max(spare, 0)} can be had: {account}"

    return Refusal(Reason.CPU, explain)


def unrequested_cpus(request: Request, count: int) -> Refusal:
    def explain() -> str:
        whole = "NUMA nodes" if request.numa is NumaPolicy.EXCLUSIVE else "cores"
        asked = counted(format_millicores(request.millicores), "dedicated CPU")
        return (
            f"requests {asked}, and whole {whole} come to {count} here; "
            f"a pod gets no more than it requests, so request {count}"
        )

    return Refusal(Reason.CPU, explain)


def withheld_cpus(state: NodeState, request: Request, missing: CpuSet) -> Refusal:
    """Refuse work that names CPUs which nobody holds, and which it still cannot have."""
    allocatable, wanted = state.allocatable, f"needs CPU {request.named_cpus}"
    if request.power and (unable := request.named_cpus - allowed_cpus(allocatable, request.power)):
        obstacle = offered(allocatable, request.power).obstacle
        cause = f"CPU {unable} cannot have the power profile {request.power}: {obstacle}"
        return Refusal(Reason.POWER, lambda: f"{wanted}; {cause}")

    def explain() -> str:
        node = min(allocatable.millicores_by_node(missing))
        floor = counted(state.numa_free[node].demand.floor, "CPU")
        left = len((state.unallocated & allocatable.cpus_of(node)) - request.named_cpus)
        return f"{wanted}; shared work on NUMA node {node} needs {floor}, and would have {left}"

    return Refusal(Reason.CPU, explain)


def explain_shared(state: NodeState, request: Request) -> str:
    wanted = counted(format_millicores(request.millicores), "CPU")
    wanted = wanted if request.millicores else "a CPU"
    left = format_millicores(max(state.free_millicores, 0))
    return f"needs {wanted} in a shared pool; {left} left: {_account(state)}"


def _account(state: NodeState) -> str:
    allocatable = state.allocatable
    kept_back = allocatable.node_config.reserved_millicores
    isolated, neighbours = state.topology.isolated, allocatable.node_config.neighbour_cpus
    uses = {
        "isolated by the kernel": len(isolated & state.topology.cpus) * MILLI,
        "reserved": len(allocatable.reserved) * MILLI + kept_back,
        "dedicated": len(allocatable.eligible - state.unallocated) * MILLI,
        "dedicated by other agents": len(neighbours - isolated) * MILLI,
        "requested by shared work": state.demand.millicores - kept_back,
    }
    parts = [f"{format_millicores(amount)} {use}" for use, amount in uses.items() if amount]
    if state.demand.members and not state.demand.millicores:
        parts.append("1 kept for shared work")
    total = counted(len(allocatable.topology.cpus), "CPU")
    return ", ".join([f"the machine has {total}", *parts])


def _account_of_isolated(state: NodeState) -> str:
    allocatable = state.allocatable
    if not (isolated := allocatable.topology.isolated & allocatable.topology.cpus):
        return "the kernel isolates none; boot it with isolcpus"
    theirs = isolated & allocatable.node_config.neighbour_cpus
    uses = {
        "reserved": isolated - allocatable.isolated - theirs,
        "dedicated": allocatable.isolated - state.unallocated,
        "dedicated by other agents": theirs,
    }
    parts = [f"{len(cpus)} {use}" for use, cpus in uses.items() if cpus]
    return ", ".join([f"the kernel isolates {counted(len(isolated), 'CPU')} ({isolated})", *parts])
