"""The JSON that `plan` and `status` have in common."""

from typing import Any

from corelot.allocate.placement import Placement
from corelot.allocate.pools.layout import Pools
from corelot.allocate.power.plan import NO_PLAN, PowerPlan
from corelot.formats.report.power import power_entry
from corelot.formats.topology.windows_groups import group_masks
from corelot.model.node_constraints import OperatingSystem
from corelot.model.refusal import Refusal
from corelot.model.tsc import Tsc
from corelot.model.workload import Request, Workload

Json = dict[str, Any]


def placed_entry(
    node: str, placement: Placement, request: Request, os: OperatingSystem = OperatingSystem.LINUX
) -> Json:
    entry: Json = {
        "node": node,
        "cpus": str(placement.cpus),
        "numa": str(placement.numa_nodes),
        "pool": placement.pool,
        "qos": request.qos.value,
    }
    if request.power:
        entry["power"] = request.power
    if os is OperatingSystem.WINDOWS:
        masks = group_masks(placement.cpus).items()
        entry["group_affinity"] = [{"cpu_group": group, "cpu_mask": mask} for group, mask in masks]
        entry["memory_affinity"] = "best-effort"  # Windows cannot bind memory to a node.
    if request.memory_policy:
        entry["memory_policy"] = request.memory_policy.value
    if placement.preferred:
        entry["preferred_numa"] = str(placement.preferred)
    if placement.warning:
        entry["warning"] = placement.warning
    return entry


def vm_entry(workload: Workload, rate: int | None) -> Json:
    migratable = workload.guest.migratable and bool(rate or not workload.lacks_rate)
    return {**({"tsc_hz": rate} if rate else {}), "migratable": migratable}


def tsc_entry(tsc: Tsc) -> Json:
    return {"hz": tsc.hz, "scalable": tsc.scalable}


def refusal_entry(refusal: Refusal) -> Json:
    return {"reason": refusal.reason.value, "message": refusal.message}


def node_entry(pools: Pools, power: PowerPlan = NO_PLAN) -> Json:
    return {
        "pools": {pool: str(cpus) for pool, cpus in pools.items()},
        **power_entry(power),
        "tsc_rates": [],
    }
