"""The cluster as the watches have shown it, with our own binds counted at once. No I/O."""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from corelot.allocate.scheduler_assignment import NumaAssignment
from corelot.auction.node_filters import mismatch
from corelot.auction.node_fit import headroom
from corelot.auction.running_instances import account_running
from corelot.auction.types import NodeInfo, PendingInstance, RunningInstance
from corelot.formats.kubernetes.fields import Notes
from corelot.formats.kubernetes.index import Key
from corelot.formats.kubernetes.nodes.node import read_node
from corelot.formats.kubernetes.nodes.nrt import NrtZones, read_zones
from corelot.formats.kubernetes.pods.annotations import OURS
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.formats.kubernetes.resource_list import CPU, STORAGE, read_amounts
from corelot.formats.kubernetes.scheduler_contract import unrequested_cpus_error
from corelot.formats.kubernetes.volumes import VolumeIndex
from corelot.kube.client.api import Object
from corelot.kube.scheduler.pod_requests import (
    KUBELET_CPU,
    is_dedicated_unasked,
    item_of,
    needs_pinning,
)
from corelot.model.node import Node
from corelot.model.selectors import Labels
from corelot.model.workload import MEMORY

# No pod says how large its gang is. The others would get past a PriorityClass and past policies.
_BARRED = {f"{OURS}{key}" for key in ("gang", "priority", "tolerations")}


class AssumedBinding(NamedTuple):
    """Where a pod is counted, from before the API server has confirmed its bind."""

    node: str
    numa_assignment: NumaAssignment | None


class Cache:
    """Each method that takes an object tells whether waiting pods may now fit."""

    def __init__(self, node_selector: Labels) -> None:
        self._selector = tuple(node_selector.items())
        self.nodes: dict[str, Node] = {}
        self.pods: dict[str, Pod] = {}
        self.volume_index = VolumeIndex()
        self._written: dict[str, Object] = {}
        self._zones: dict[str, NrtZones] = {}
        self._assumed: dict[str, AssumedBinding] = {}
        self._bound: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._node_infos: dict[str, NodeInfo] = {}
        self._agents: set[str] = set()

    def take_node(self, name: str, value: Object | None) -> bool:
        self._written.pop(name, None)
        if value:  # Its list of images alone can be 20 kB.
            status = value.get("status", {})
            allocatable = {MEMORY: "0", STORAGE: "0", **status.get("allocatable", {})}
            self._written[name] = {
                "metadata": {key: value["metadata"].get(key) for key in ("uid", "labels")},
                "spec": value.get("spec"),
                "status": {"capacity": status.get("capacity"), "allocatable": allocatable},
            }
        return self._reread(name)

    def take_topology(self, name: str, value: Object | None) -> bool:
        """Only our agent's counts: nobody else would follow a NUMA assignment."""
        before = self._zones.pop(name, None)
        self._node_infos.pop(name, None)
        try:
            if value and (zones := read_zones(value)).agent and any(z.cpus for z in zones.zones):
                self._zones[name] = zones
        finally:
            changed = self._reread(name)
        after = self._zones.get(name)
        return changed or bool(before and after and (after.headroom or 0) > (before.headroom or 0))

    def take_volume_object(self, key: Key, value: Object | None) -> bool:
        if value is None:
            self.volume_index.forget(key)
        elif not self.volume_index.learn(key, value):
            return False
        self._node_infos.clear()  # The pods on them may look different to others now.
        return True

    def take_pod(self, uid: str, new: Pod | None) -> bool:
        old = self.pods.pop(uid, None)
        if new is None or new.finished:
            return self.forget(uid)
        self.pods[uid] = new
        if not (node := new.template.node):
            return False  # If it is assumed on a node, its bind is under way.
        binding = AssumedBinding(node, new.numa_assignment)
        if old and self._assumed.get(uid) == binding and _footprint(old) == _footprint(new):
            return False
        moved = self.forget(uid)
        self.assume(uid, binding)
        return moved

    def assume(self, uid: str, where: AssumedBinding) -> None:
        self._assumed[uid] = where
        self._bound[where.node][uid] = None
        self._node_infos.pop(where.node, None)

    def forget(self, uid: str) -> bool:
        if (where := self._assumed.pop(uid, None)) is None:
            return False
        del self._bound[where.node][uid]
        if not self._bound[where.node]:
            del self._bound[where.node]
        self._node_infos.pop(where.node, None)
        return True

    def is_waiting(self, uid: str) -> bool:
        return uid in self.pods and self.pods[uid].schedulable and uid not in self._assumed

    def item(self, uid: str) -> PendingInstance:
        """Return a waiting pod, as it is to be auctioned."""
        pod = self.pods[uid]
        template = pod.template
        asked = self.volume_index.with_volumes(
            template.workload, pod.ref.namespace, template.claims
        )
        asked = asked.constrained(selector=asked.constraints.selector + self._selector)
        pinned = wants_pins = needs_pinning(asked.request)
        if pinned and is_dedicated_unasked(pod):
            hosts = map(self.nodes.__getitem__, self._agents)
            pinned = any(
                not mismatch(node.name, node.attributes, asked.constraints) for node in hosts
            )
        barred = [f"the annotation {key}" for key, _ in template.annotations if key in _BARRED]
        if excess := unrequested_cpus_error(asked, template.requests):  # Its agent would refuse it.
            barred.append(f"{OURS}cpu, since {excess}")
        constraints = asked.constrained(agent=pinned).barred(*barred).constraints
        item = item_of(pod, self.volume_index, managed=pinned or not wants_pins)
        return replace(item, workload=replace(item.workload, constraints=constraints, gang=False))

    def node_info(self, name: str) -> NodeInfo:
        if name not in self._node_infos:
            node = self.nodes[name]
            [info], _ = account_running(
                [node], [self._running(uid, node) for uid in self._bound.get(name, ())]
            )
            if name in self._zones and (spare := self._zones[name].headroom) is not None:
                withheld = max(headroom(info.node_state) - spare, 0)
                info = replace(info, node_state=replace(info.node_state, withheld=withheld))
            self._node_infos[name] = info
        return self._node_infos[name]

    def _running(self, uid: str, node: Node) -> RunningInstance:
        pod, assigned = self.pods[uid], self._assumed[uid].numa_assignment
        pinned = node.attributes.agent and assigned is not None
        managed = pinned or (pod.ours and not needs_pinning(pod.template.workload.request))
        item = item_of(pod, self.volume_index, managed=managed)
        return RunningInstance(
            item,
            node.name,
            starting=pod.phase == "Pending",
            numa_assignment=assigned if pinned else None,
            size_known=pod.template.requests.known,
        )

    def _reread(self, name: str) -> bool:
        """A node that cannot be read is left out, and the error raised."""
        before = self.nodes.get(name)
        try:
            after = self._read(name) if name in self._written else None
        except BaseException:
            self._put(name, None)
            raise
        if after != before:
            self._put(name, after)
        return after != before

    def _put(self, name: str, node: Node | None) -> None:
        self._node_infos.pop(name, None)
        self._agents.discard(name)
        if node is None:
            self.nodes.pop(name, None)
            return
        self.nodes[name] = node
        if node.attributes.agent:
            self._agents.add(name)

    def _read(self, name: str) -> Node:
        written, zones = self._written[name], self._zones.get(name)
        node = read_node(name, zones.zones if zones else (), Notes(), written)
        counter = KUBELET_CPU, read_amounts(written["status"]["allocatable"]).get(CPU, 0)
        config = replace(node.node_config, resources=(*node.node_config.resources, counter))
        return replace(
            node, node_config=config, attributes=replace(node.attributes, agent=bool(zones))
        )


def _footprint(pod: Pod) -> object:
    template = pod.template
    return template.workload, template.requests, template.labels, pod.terminating, pod.phase
