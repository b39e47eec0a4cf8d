"""An entry under a node's `running`: an instance that is there already."""

from collections.abc import Callable, Mapping
from typing import Any

from corelot.auction.tsc_rates import at_rate
from corelot.auction.types import PendingInstance, RunningInstance
from corelot.formats.config.nodes import RUNNING_KEYS
from corelot.formats.config.vm_keys import VM_KEYS
from corelot.formats.config.workloads import build_workload
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import MILLI
from corelot.model.workload import NumaPolicy, Qos, WorkloadType


def read_running(
    value: Value, node: str, keys_of: Callable[[str, int], Mapping[str, Any]]
) -> RunningInstance:
    """What the entry leaves out comes from `keys_of` its workload, if the files define that."""
    own = fields.fields(value, RUNNING_KEYS)
    name = fields.required(own, "instance", "web.0")
    owner, _, suffix = name.rpartition(".")
    numbered = owner and suffix.isascii() and suffix.isdigit()
    owner, index = (owner, int(suffix)) if numbered else (name, 0)
    # These say where it is now. Only its workload's keys say where it must be after a move.
    cpus, nodes = own.pop("cpus", EMPTY), own.pop("numa_nodes", EMPTY)
    found = {**keys_of(owner, index), **own, "replicas": (index,)}
    if any(own.get(key) for key in VM_KEYS) or "migratable" in own:
        found.setdefault("type", WorkloadType.VM)
    if cpus:
        if found.setdefault("qos", Qos.DEDICATED) is not Qos.DEDICATED:
            raise FieldError("only dedicated work has CPUs of its own; remove this", "cpus")
        if own.get("cpu", 0) > len(cpus) * MILLI:
            raise FieldError(f"these are {len(cpus)}, fewer than cpu; mend one of them", "cpus")
        found["cpu"] = found.get("cpu") or len(found.get("cpus", cpus)) * MILLI
    if nodes and found.setdefault("numa", NumaPolicy.BIND) is NumaPolicy.ANY:
        raise FieldError("work with `numa: any` is bound to no node; remove this", "numa_nodes")
    # Whatever the files would give a new one, this has its rate for life.
    workload = build_workload(owner, {**found, "tsc_hz": None} if "tsc_hz" in own else found, None)
    if "tsc_hz" in own:
        if workload.type is not WorkloadType.VM:
            raise FieldError("only a VM has this; set type to vm", "tsc_hz")
        workload = at_rate(workload, own["tsc_hz"])
    item = PendingInstance(name, workload, index)
    return RunningInstance(item, node, cpus, nodes, starting=own.get("starting", False))
