"""The agent's state as `status --json` shows it."""

import re

from msgspec.structs import replace

from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import FINISHED, Instance, Phase
from corelot.agent.state.vms import sibling_warning
from corelot.allocate.placement import Placement
from corelot.formats.report.as_written import node_keys, running_keys
from corelot.formats.report.entries import (
    Json,
    node_entry,
    placed_entry,
    refusal_entry,
    tsc_entry,
    vm_entry,
)
from corelot.formats.report.power import warnings_of
from corelot.model.cpuset import EMPTY
from corelot.model.refusal import Reason, Refusal
from corelot.model.tsc import diff_labels
from corelot.model.workload import WorkloadType

_NOT_YET_TRIED = {"reason": "queued", "message": "waits for admission"}
_AWAITS_ROOM = {"reason": "queued", "message": "waits for other work to stop and leave it room"}
_AWAITS_TURN = {"reason": "queued", "message": "waits for another replica to be ready"}


def status_document(state: State, agent: Json) -> Json:
    placed, unplaced = {}, {}
    for name, instance in state.instances.items():
        refusal = state.refusals.get(name)
        if instance.phase is Phase.QUEUED:
            why = _AWAITS_ROOM if name in state.awaiting else _why_queued(instance, refusal)
            unplaced[name] = {**why, **_evictions(instance)}
            continue
        placed[name] = _instance_entry(state, instance)
        if refusal:
            placed[name]["pending"] = refusal_entry(refusal)
        elif name in state.awaiting:
            placed[name]["pending"] = _AWAITS_ROOM
        elif instance.update and not instance.ending:
            placed[name]["pending"] = _AWAITS_TURN
    node = {**node_entry(state.pools, state.power), **_rates(state)}
    if not any(each.pod for each in state.instances.values()):
        node["description"] = node_keys(state.allocatable, state.attributes, state.os)
    return {
        "placed": placed,
        "unplaced": unplaced,
        "nodes": {state.node: node},
        "stats": {"auction_seconds": 0.0},
        "agent": agent,
    }


def shown_state(instance: Instance, placement: Placement | None) -> str:
    if placement and instance.phase in (Phase.STARTING, Phase.RUNNING):
        if not placement.cpus:
            return "paused"
        if placement.degraded and instance.phase is Phase.RUNNING:
            return "degraded"
    return instance.phase.value


def _rates(state: State) -> Json:
    if not (host := state.attributes.tsc):
        return {}
    in_use = [each.tsc_hz for each in state.instances.values() if each.process]
    rates = diff_labels(host, filter(None, [*in_use, state.settings.auction.tsc_hz]), ()).add
    return {
        "tsc": tsc_entry(host),
        "tsc_rates": sorted(rates),
        "tsc_configured": host is state.settings.attributes.tsc,
    }


def _why_queued(instance: Instance, refusal: Refusal | None) -> Json:
    if instance.held:
        message = f"evicted, because {instance.evicted_for}; it returns when there is room"
        parts = filter(None, (message, _last_exit(instance)))
        return {"reason": Reason.EVICTED.value, "message": "; ".join(parts)}
    return refusal_entry(refusal) if refusal else _NOT_YET_TRIED


def _last_exit(instance: Instance) -> str:
    return instance.last_exit and f"its last run {instance.last_exit}"


def _evictions(instance: Instance) -> Json:
    if not instance.evictions:
        return {}
    return {"evictions": instance.evictions, "evicted_for": instance.evicted_for}


def _instance_entry(state: State, instance: Instance) -> Json:
    workload, placement = instance.workload, state.placement(instance.name)
    last = instance.ran_on or Placement(EMPTY, EMPTY, "", degraded=False)
    where = placement or replace(last, cpus=EMPTY)
    entry = {
        **placed_entry(state.node, where, workload.request, state.os),
        "type": workload.type.value,
        "state": shown_state(instance, placement),
        "pid": (instance.process.pid or None) if instance.process else None,
        "restarts": instance.restarts,
        "exit_status": instance.exit_status,
        "message": instance.message or _last_exit(instance),
        **_evictions(instance),
    }
    if workload.type is WorkloadType.VM:
        entry |= vm_entry(workload, instance.tsc_hz or workload.constraints.tsc_hz)
    if allocation := state.allocations.get(instance.name):
        entry["request"] = running_keys(workload, allocation, entry.get("tsc_hz"))
    if instance.vcpus:
        pins = state.vcpu_pins(instance.name).items()
        entry["vcpus"] = [{"thread": thread, "cpus": str(cpus)} for thread, cpus in pins]
        entry["message"] = entry["message"] or sibling_warning(state, instance.name)
    if instance.problem:
        entry["problem"] = instance.problem
    if instance.unit:
        entry["unit"] = instance.unit
    if state.settings.observe and instance.has_processes:  # It is neither paused nor short of CPUs.
        entry["state"] = instance.phase.value
    optional = {
        "demoted": placement and state.demoted.get(instance.name),
        "ramping": instance.ramping,
        "paused_for": entry["state"] == "paused" and state.suppression.pause,
        "stopping": bool(instance.ending),
        "unready": instance.unready,
        "rollout_error": instance.rollout_error,
        "container": workload.launch.container,
        "domain": workload.launch.domain,
        "adopted": instance.is_adopted,
    }
    entry |= {key: value for key, value in optional.items() if value}
    if instance.phase in FINISHED:
        entry["last_cpus"] = str(last.cpus)
    return entry


def warnings_for(state: State, name: str) -> list[str]:
    """Return what whoever starts an instance with a profile should hear."""
    allocation = state.allocations.get(name)
    if not allocation or not (profile := allocation.request.power):
        return []
    return [each for each in warnings_of(state.power) if profile in re.split("[ ,:;]", each)]
