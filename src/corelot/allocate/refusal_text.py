"""Refusals for want of room, with an account of where the room went."""

from corelot.allocate.dedicated_cpus import takeable
from corelot.allocate.node_state import Ledger
from corelot.allocate.power.admission import allowed_cpus, offered
from corelot.allocate.wording import describe, figure, reason_for
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import MILLI, format_millicores
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.workload import NumaPolicy, Request


def too_little(ledger: Ledger, name: str, amount: int) -> Refusal:
    def explain() -> str:
        total, left = ledger.capacity.amounts.get(name, 0), max(ledger.amounts.get(name, 0), 0)
        has = f"{figure(name, left)} of {figure(name, total)} free" if total else "none"
        return f"needs {describe(name, amount)}; the machine has {has}"

    return Refusal(reason_for(name), explain)


def too_few_cpus(ledger: Ledger, request: Request, count: int) -> Refusal:
    def explain() -> str:
        wanted = counted(count, "isolated CPU" if request.isolated else "dedicated CPU")
        if request.numa is NumaPolicy.EXCLUSIVE and count * MILLI > request.millicores:
            wanted += " (whole NUMA nodes)"
        elif request.whole_cores:
            wanted += " in whole cores"
        spare = min(len(takeable(ledger, request)), ledger.spare_for(request))
        if request.emulator and not ledger.demand.floor:
            wanted += ", and a shared one for QEMU's other threads"
        account = _account_of_isolated(ledger) if request.isolated else _account(ledger)
        return f"needs {wanted}; {max(spare, 0)} can be had: {account}"

    return Refusal(Reason.CPU, explain)


def withheld_cpus(ledger: Ledger, request: Request, missing: CpuSet) -> Refusal:
    """Refuse work that names CPUs which nobody holds, and which it still cannot have."""
    capacity, wanted = ledger.capacity, f"needs CPU {request.named_cpus}"
    if request.power and (unable := request.named_cpus - allowed_cpus(capacity, request.power)):
        obstacle = offered(capacity, request.power).obstacle
        cause = f"CPU {unable} cannot have the power profile {request.power}: {obstacle}"
        return Refusal(Reason.POWER, lambda: f"{wanted}; {cause}")

    def explain() -> str:
        node = min(capacity.millicores_by_node(missing))
        floor = counted(ledger.cells[node].demand.floor, "CPU")
        left = len((ledger.open & capacity.cpus_of(node)) - request.named_cpus)
        return f"{wanted}; shared work on NUMA node {node} needs {floor}, and would have {left}"

    return Refusal(Reason.CPU, explain)


def explain_shared(ledger: Ledger, request: Request) -> str:
    wanted = (
        counted(format_millicores(request.millicores), "CPU") if request.millicores else "a CPU"
    )
    left = max(ledger.free_millicores, 0)
    return f"needs {wanted} in a shared pool; {format_millicores(left)} left: {_account(ledger)}"


def _account(ledger: Ledger) -> str:
    capacity = ledger.capacity
    kept_back = capacity.offer.reserved_millicores
    uses = {
        "isolated by the kernel": len(capacity.topology.isolated & capacity.topology.cpus) * MILLI,
        "reserved": len(capacity.reserved) * MILLI + kept_back,
        "dedicated": len(capacity.eligible - ledger.open) * MILLI,
        "dedicated by other agents": len(capacity.offer.elsewhere - capacity.topology.isolated)
        * MILLI,
        "requested by shared work": ledger.demand.millicores - kept_back,
    }
    parts = [f"{format_millicores(amount)} {use}" for use, amount in uses.items() if amount]
    if ledger.demand.members and not ledger.demand.millicores:
        parts.append("1 kept for shared work")
    total = counted(len(capacity.topology.cpus), "CPU")
    return ", ".join([f"the machine has {total}", *parts])


def _account_of_isolated(ledger: Ledger) -> str:
    capacity = ledger.capacity
    if not (isolated := capacity.topology.isolated & capacity.topology.cpus):
        return "the kernel isolates none; boot it with isolcpus"
    theirs = isolated & capacity.offer.elsewhere
    uses = {
        "reserved": isolated - capacity.isolated - theirs,
        "dedicated": capacity.isolated - ledger.open,
        "dedicated by other agents": theirs,
    }
    parts = [f"{len(cpus)} {use}" for use, cpus in uses.items() if cpus]
    return ", ".join([f"the kernel isolates {counted(len(isolated), 'CPU')} ({isolated})", *parts])
