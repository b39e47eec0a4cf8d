"""What a node tells the cluster about itself, as objects and patches. No I/O."""

from collections.abc import Mapping

from corelot.agent.state.agent_state import State
from corelot.allocate.node_state import NodeState
from corelot.formats.kubernetes import scheduler_contract
from corelot.formats.kubernetes.index import Kind
from corelot.formats.kubernetes.resource_list import CPU
from corelot.formats.kubernetes.tsc_labels import RATE
from corelot.kube.client.api import Object
from corelot.model.power import RESOURCE_PREFIX
from corelot.model.quantity import MILLI
from corelot.model.selectors import Labels
from corelot.model.tsc import Tsc
from corelot.model.workload import MEMORY, hugepages_name

_TOPOLOGY_API = "topology.node.k8s.io/v1alpha2"
_SCALABLE = RATE.replace("frequency", "scalable")
_OUR_RATE = "agent.corelot/tsc-frequency"
"""The annotation that tells our labels from KubeVirt's: the rate that we last wrote."""


def topology_object(
    state: State, mode: str, headroom: int, heartbeat: str, namespace_selector: Labels
) -> Object:
    node_state = state.node_state
    attributes = {
        scheduler_contract.AGENT: mode,
        scheduler_contract.THREADS_PER_CORE: node_state.topology.threads_per_core,
        scheduler_contract.HEADROOM: headroom,
        scheduler_contract.HEARTBEAT: heartbeat,
    }
    if namespace_selector:
        pairs = map("=".join, namespace_selector.items())
        attributes[scheduler_contract.NAMESPACE_SELECTOR] = ",".join(pairs)
    return {
        "apiVersion": _TOPOLOGY_API,
        "kind": Kind.TOPOLOGY.value,
        "metadata": {"name": state.node},
        "attributes": _listed(attributes),
        "zones": [_zone(node_state, node) for node in node_state.numa_free],
    }


def node_patch(node: Object, resources: Mapping[str, int] | None, tsc: Tsc | None) -> Object:
    """Return a merge patch for `nodes/status`, which is empty if there is nothing to change."""
    patch: Object = {}
    for key in ("capacity", "allocatable") if resources is not None else ():
        has = node.get("status", {}).get(key, {})
        wanted = {name: None for name in has if name.startswith(RESOURCE_PREFIX)}
        due = {name: _canonical(count) for name, count in (resources or {}).items()}
        if changes := _changes(has, {**wanted, **due}):
            patch.setdefault("status", {})[key] = changes
    metadata = node["metadata"]
    labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
    if labels.get(RATE) in (None, annotations.get(_OUR_RATE)) and (tsc or _OUR_RATE in annotations):
        rate, scalable = (str(tsc.hz), str(tsc.scalable).lower()) if tsc else (None, None)
        if changes := _changes(labels, {RATE: rate, _SCALABLE: scalable}):
            # With the version, a label that KubeVirt has written meanwhile is not overwritten.
            version = metadata["resourceVersion"]
            patch["metadata"] = {
                "resourceVersion": version,
                "labels": changes,
                "annotations": {_OUR_RATE: rate},
            }
    return patch


def _canonical(count: int) -> str:
    """As the server prints it back."""
    return f"{count // 1000}k" if count and not count % 1000 else str(count)


def _changes(has: Mapping[str, str], wanted: Mapping[str, str | None]) -> dict[str, str | None]:
    return {key: value for key, value in wanted.items() if has.get(key) != value}


def _listed(attributes: Mapping[str, object]) -> list[Object]:
    return [{"name": name, "value": str(value)} for name, value in attributes.items()]


def _zone(node_state: NodeState, node: int) -> Object:
    cell, room = node_state.allocatable.numa[node], node_state.numa_free[node]
    pages = {hugepages_name(page): size for page, size in cell.numa_node.hugepages.items()}
    present = {MEMORY: (cell.numa_node.memory or 0) - sum(pages.values()), **pages}
    spare = max(len(cell.cpus & node_state.unallocated) * MILLI - room.demand.millicores, 0)
    available = f"{spare}m" if spare % MILLI else spare // MILLI
    resources = [(CPU, len(cell.numa_node.cpus), len(cell.cpus), available)]
    for name, amount in cell.amounts.items():
        left = 0 if room.closed else max(room.amounts[name], 0)
        resources.append((name, max(present.get(name, 0), amount), amount, left))
    fields = "name", "capacity", "allocatable", "available"
    cpus = cell.numa_node.cpus
    cores = " ".join(str(core & cpus) for core in node_state.topology.cores if core & cpus)
    return {
        "name": f"node-{node}",
        "type": "Node",
        "attributes": _listed(
            {scheduler_contract.CORES: cores, scheduler_contract.RESERVED: cpus - cell.cpus}
        ),
        "costs": [
            {"name": f"node-{n}", "value": node_state.allocatable.distance(node, n)}
            for n in node_state.numa_free
        ],
        "resources": [dict(zip(fields, map(str, each), strict=True)) for each in resources],
    }
