"""What a plan says about VMs."""

from functools import cache

from msgspec.structs import replace

from corelot.auction.whatif.migration_targets import MigrationTargets, migration_targets
from corelot.auction.whatif.plan import Plan, PlanInput
from corelot.formats.kubernetes.tsc_labels import labelled_rates, rate_label
from corelot.formats.report.entries import Json, tsc_entry, vm_entry
from corelot.model.errors import InputError
from corelot.model.refusal import counted
from corelot.model.tsc import MHZ, Tsc, diff_labels, format_rate
from corelot.model.workload import Workload, WorkloadType

_SLOWEST_LIKELY = 100 * MHZ


def add_vms(document: Json, plan: Plan) -> None:
    """Add each VM's rate and where it could move, and each node's rates."""
    given = plan.plan_input
    vms = {
        name: (workload, position)
        for position, node in enumerate(plan.nodes)
        for name in node.placements
        if (workload := given.item(name).workload).type is WorkloadType.VM
    }
    nodes = (
        [replace(node.node_info, node_state=node.node_state) for node in plan.nodes] if vms else []
    )
    for name, found in migration_targets(vms, nodes).items():
        document["placed"][name] |= _entry(vms[name][0], found)
    waiting = {name: given.items[name].workload.constraints.tsc_hz for name in document["unplaced"]}
    for name, rate in waiting.items():
        if rate:
            document["unplaced"][name]["tsc_hz"] = rate
    rates = {
        given.auction.tsc_hz,
        *waiting.values(),
        *(w.constraints.tsc_hz for w, _ in vms.values()),
    }
    _add_rates(document, plan, list(filter(None, rates)))


def check_vm(name: str, given: PlanInput) -> None:
    if given.item(name).workload.type is not WorkloadType.VM:
        raise InputError(f"--libvirt {name}: it is not a VM; set its type to vm")


def notes_on_vms(given: PlanInput) -> list[str]:
    """Point out a VM that could not start, and a rate that looks like kHz taken for Hz."""
    items = (*given.items.values(), *(each.item for each in given.running.values()))
    rates = {each.name: each.attributes.tsc.hz for each in given.node_infos if each.attributes.tsc}
    rates |= {item.name: rate for item in items if (rate := item.workload.constraints.tsc_hz)}
    slow = [(name, rate) for name, rate in rates.items() if rate < _SLOWEST_LIKELY]
    notes = [f"{n} has a TSC rate of only {format_rate(hz)}; rates are in Hz" for n, hz in slow[:1]]
    pinned = {
        item.workload.name: item.workload for item in items if item.workload.request.pins_vcpus
    }
    return notes + [
        f"{name}: {vm.vcpu_mismatch}" for name, vm in pinned.items() if vm.vcpu_mismatch
    ]


def _entry(workload: Workload, found: MigrationTargets) -> Json:
    entry: Json = {"type": workload.type.value, **vm_entry(workload, workload.constraints.tsc_hz)}
    entry |= {"compatible_nodes": found.compatible, "migration_targets": found.targets}
    if not found.targets:
        entry["stranded"] = workload.not_migratable_reason or _why_stranded(workload, found)
    return entry


def _why_stranded(workload: Workload, found: MigrationTargets) -> str:
    if found.compatible:
        return f"there is no room on the {counted(found.compatible, 'other node')} that it may use"
    if rate := workload.constraints.tsc_hz:
        return f"no other node that it may use can give {format_rate(rate)}"
    return "there is no other node that it may use"


def _add_rates(document: Json, plan: Plan, in_use: list[int]) -> None:
    @cache
    def rates_of(host: Tsc | None) -> list[int]:
        return sorted(diff_labels(host, in_use, ()).add)

    for node in plan.nodes:
        attributes, entry = node.node_info.attributes, document["nodes"][node.node_info.name]
        entry["tsc_rates"] = rates = rates_of(attributes.tsc)
        if attributes.tsc:
            entry["tsc"] = tsc_entry(attributes.tsc)
        if present := labelled_rates(attributes.labels):
            diff = diff_labels(attributes.tsc, rates, present)
            entry["tsc_labels"] = {
                "add": [rate_label(rate) for rate in sorted(diff.add - present)],
                "remove": [rate_label(rate) for rate in sorted(diff.remove)],
            }
