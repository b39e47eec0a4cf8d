"""The files of a plan, ours and Kubernetes', as one input for the auction."""

import dataclasses
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from msgspec.structs import replace

from corelot.auction.running_instances import PinError
from corelot.auction.types import PendingInstance, RunningInstance, items_of
from corelot.auction.whatif.plan import PlanInput, build_plan_input
from corelot.formats.config.inputs import Inputs, SourceLocation
from corelot.formats.config.nodes import read_running
from corelot.formats.config.power_inputs import PowerInputs
from corelot.formats.config.schedule import period_at
from corelot.formats.config.vm_keys import VM_KEYS
from corelot.formats.config.workloads import KEYS
from corelot.formats.report.vms import notes_on_vms
from corelot.formats.text import fields
from corelot.model.node import Node
from corelot.model.refusal import counted
from corelot.model.tsc import whole_khz

_OF_ALL_INDICES = ("type", "priority", "selector", "tolerations", "os", *VM_KEYS)


def read_plan_input(
    inputs: Inputs, this_machine: Callable[[], Node] | None, drain: Collection[str]
) -> tuple[PlanInput, list[str]]:
    """Return the input, and what the user should know about the input.

    `this_machine` stands in when the input has no nodes.
    """
    workloads = [workload for workload, _ in inputs.workloads]
    nodes, items = list(inputs.nodes.values()), items_of(workloads)
    running, origins = _read_running(inputs)
    running, notes = _at_host_rates(running, inputs.nodes)
    config = inputs.auction
    power, theirs = PowerInputs(inputs), []
    if inputs.objects:
        from corelot.formats.kubernetes.cluster import read_objects
        from corelot.formats.kubernetes.kubevirt import off_unschedulable

        here = None if inputs.describes_nodes else this_machine
        objects = read_objects(
            inputs.objects, nodes, here, inputs.instance_counter, inputs.node_counter
        )
        _check_distinct(inputs, origins, [*objects.pending, *(e.item for e in objects.running)])
        items = [*map(off_unschedulable, items)]
        running = [replace(each, item=off_unschedulable(each.item)) for each in running]
        nodes, items = nodes + objects.nodes, items + objects.pending
        running, notes = running + objects.running, notes + objects.notes
        config = replace(config, tsc_hz=config.tsc_hz or objects.tsc_hz)
        power = PowerInputs(inputs, objects.power)
        theirs = [item.workload for item in objects.pending]
        if skipped := objects.skipped:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in skipped.most_common())
            notes.append(f"skipped {counted(skipped.total(), 'object')} of other kinds: {kinds}")
    if this_machine and not nodes and not inputs.describes_nodes:
        nodes = [this_machine()]
    power.check_names()
    configured = power.with_objects(nodes, chain(theirs, (each.item.workload for each in running)))
    try:
        given = build_plan_input(configured, running, items, config, drain)
    except PinError as error:
        if error.instance not in origins:
            raise
        raise origins[error.instance].error(error.cause, error.key) from None
    power.check_node_infos(given.node_infos)
    schedules, now = {node.name: node.node_config.schedule for node in configured}, time.time()
    periods = {name: period_at(each, now) for name, each in schedules.items() if each}
    given = dataclasses.replace(given, periods=periods)
    return given, notes + power.notes + notes_on_vms(given)


def _read_running(inputs: Inputs) -> tuple[list[RunningInstance], dict[str, SourceLocation]]:
    running: list[RunningInstance] = []
    origins: dict[str, SourceLocation] = {}
    for node in inputs.nodes:
        entry = inputs.origins["nodes", node]
        for position, value in enumerate(entry.value.get("running") or ()):
            origin = entry.below("running", position)
            running.append(
                origin.check(partial(read_running, value, node, partial(_keys_of, inputs)))
            )
            name = running[-1].item.name
            if (first := origins.setdefault(name, origin)) is not origin:
                raise origin.twice(name, first)
    return running, origins


def _at_host_rates(
    running: list[RunningInstance], nodes: Mapping[str, Node]
) -> tuple[list[RunningInstance], list[str]]:
    """A VM that runs with no `tsc_hz` has the rate of its host."""
    rated, guessed = [], []
    for each in running:
        item, host = each.item, nodes[each.node].attributes.tsc
        if host and item.workload.lacks_rate:
            guessed.append(item.name)
            item = replace(item, workload=item.workload.constrained(tsc_hz=whole_khz(host.hz)))
        rated.append(each if item is each.item else replace(each, item=item))
    note = (
        "running VMs with no tsc_hz, such as {}, are taken to have their host's rate; "
        "QEMU migrates them only if they were started with it"
    )
    return rated, [note.format(name) for name in guessed[:1]]


def _keys_of(inputs: Inputs, workload: str, index: int) -> Mapping[str, Any]:
    """Return what the files say of an instance. An entry that lists indices sizes those alone."""
    if (first := inputs.origins.get(("workloads", workload))) is None:
        return {}
    written = inputs.entries[workload].get(index, first).value
    if index not in inputs.entries[workload] and isinstance(written.get("replicas"), list):
        written = {key: written.get(key) for key in _OF_ALL_INDICES}
    return fields.fields({**written, "replicas": None}, KEYS)  # It may be a million long.


def _check_distinct(
    inputs: Inputs, running: Mapping[str, SourceLocation], theirs: Sequence[PendingInstance]
) -> None:
    for item in theirs:
        ours = inputs.origins.get(("workloads", item.workload.name))
        if origin := ours or running.get(item.name):
            raise origin.error(
                f"a Kubernetes object is also called {item.workload.name}; rename one"
            )
