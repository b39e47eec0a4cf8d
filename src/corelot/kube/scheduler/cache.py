"""The cluster as the watches have shown it, with our own binds counted at once. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from corelot.allocate.scheduler_assignment import NumaAssignment
from corelot.auction.node_fit import headroom
from corelot.auction.running_instances import account_running
from corelot.auction.types import NodeInfo, PendingInstance, RunningInstance
from corelot.formats.kubernetes.fields import Notes
from corelot.formats.kubernetes.index import Key, Kind
from corelot.formats.kubernetes.nodes.node import read_node
from corelot.formats.kubernetes.nodes.nrt import NrtZones, read_zones
from corelot.formats.kubernetes.pods.annotations import OURS
from corelot.formats.kubernetes.pods.pinning import (
    is_managed,
    is_selected,
    needs_pinning,
    pinned_cpus,
    why_forbidden,
)
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.formats.kubernetes.resource_list import CPU, STORAGE, read_amounts
from corelot.formats.kubernetes.volumes import VolumeIndex
from corelot.kube.client.api import Object
from corelot.kube.scheduler.pod_requests import KUBELET_CPU, item_of
from corelot.model.cpuset import EMPTY
from corelot.model.node import Node
from corelot.model.selectors import Labels
from corelot.model.workload import MEMORY

# These would get past a PriorityClass and past policies.
_BARRED = {f"{OURS}priority", f"{OURS}tolerations"}


class AssumedBinding(NamedTuple):
    """Where a pod is counted, from before the API server has confirmed its bind."""

    node: str
    numa_assignment: NumaAssignment | None
    is_nomination: bool = False
    """kube-scheduler has preempted others there for it, and will bind it once they are gone."""


class Cache:
    """Each method that takes an object tells whether waiting pods may now fit."""

    def __init__(self, node_selector: Labels) -> None:
        self._selector = tuple(node_selector.items())
        self.nodes: dict[str, Node] = {}
        self.pods: dict[str, Pod] = {}
        self.nominees: set[str] = set()
        self.volume_index = VolumeIndex()
        self.listeners: list[Callable[[str], None]] = []
        """They are told of each node whose `node_info` has changed."""
        self._written: dict[str, Object] = {}
        self._zones: dict[str, NrtZones] = {}
        self._namespace_selectors: Counter[tuple[tuple[str, str], ...]] = Counter()
        self._assumed: dict[str, AssumedBinding] = {}
        self._bound: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._node_infos: dict[str, NodeInfo] = {}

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
        before, after = self._zones.pop(name, None), None
        if before:
            self._namespace_selectors -= Counter([tuple(before.namespace_selector.items())])
        try:
            if value and (zones := read_zones(value)).agent and any(z.cpus for z in zones.zones):
                after = self._zones[name] = zones._replace(heartbeat="", in_use={})
                self._namespace_selectors[tuple(zones.namespace_selector.items())] += 1
        finally:
            if after != before:
                self._outdate(name)
                self._reread(name)
        if not (before and after):
            return before != after
        has_more = (after.headroom or 0) > (before.headroom or 0)
        return has_more or after._replace(headroom=0) != before._replace(headroom=0)

    def take_volume_object(self, key: Key, value: Object | None) -> bool:
        if value is None:
            self.volume_index.forget(key)
        elif not self.volume_index.learn(key, value):
            return False
        if key.kind == Kind.CSI_NODE:
            self._reread(key.name)
        for name in self._affected_by(key):  # Their pods may look different to others now.
            self._outdate(name)
        return True

    def take_pod(self, uid: str, new: Pod | None) -> bool:
        old = self.pods.pop(uid, None)
        if new is None or new.finished:
            return self.forget(uid)
        self.pods[uid], known = new, self._assumed.get(uid)
        if new.template.node:
            binding = AssumedBinding(new.template.node, new.numa_assignment)
        elif known and not known.is_nomination:
            return False  # Its bind is under way.
        elif new.nominated and not (new.ours or new.terminating):
            binding = AssumedBinding(new.nominated, None, is_nomination=True)
        else:
            return self.forget(uid)
        if old and known == binding and _footprint(old) == _footprint(new):
            return False
        moved = self.forget(uid)
        self.assume(uid, binding)
        return moved

    def assume(self, uid: str, where: AssumedBinding) -> None:
        self._assumed[uid] = where
        if where.is_nomination:
            self.nominees.add(uid)
        self._bound[where.node][uid] = None
        self._outdate(where.node)

    def forget(self, uid: str) -> bool:
        if (where := self._assumed.pop(uid, None)) is None:
            return False
        self.nominees.discard(uid)
        del self._bound[where.node][uid]
        if not self._bound[where.node]:
            del self._bound[where.node]
        self._outdate(where.node)
        return True

    def is_waiting(self, uid: str) -> bool:
        return uid in self.pods and self.pods[uid].schedulable and uid not in self._assumed

    def is_placed(self, uid: str) -> bool:
        return uid in self._assumed

    def pods_on(self, node: str) -> list[Pod]:
        """Nominated ones are left out."""
        return [self.pods[u] for u in self._bound.get(node, ()) if u not in self.nominees]

    def is_pinned_on(self, node: str, pod: Pod) -> bool:
        """Tell whether the node has an agent that would give the pod its class."""
        if not (zones := self._zones.get(node)) or pod.opts_out:
            return False
        selector = zones.namespace_selector
        return not selector or is_selected(
            selector, self.volume_index.namespace_labels(pod.key.namespace)
        )

    def objection(self, pod: Pod) -> str:
        """Say why no agent would follow the annotations of a pod that is not bound yet."""
        if pod.opts_out or not pod.template.annotations:
            return ""
        labels = self.volume_index.namespace_labels(pod.key.namespace)
        selectors = self._namespace_selectors
        if not selectors or any(is_selected(dict(each), labels) for each in selectors):
            return why_forbidden(pod, labels)
        wanted = ",".join(map("=".join, min(selectors)))
        why = f"needs pinning, and agents pin only in namespaces with the labels {wanted}"
        return why * needs_pinning(pod.template)

    def item(self, uid: str) -> PendingInstance:
        """Return a waiting pod, as it is to be auctioned."""
        pod = self.pods[uid]
        template, item = pod.template, item_of(pod, self.volume_index, managed=not pod.opts_out)
        workload = self.volume_index.with_volumes(item.workload, pod.ref.namespace, template.claims)
        workload = workload.constrained(
            selector=workload.constraints.selector + self._selector,
            agent=needs_pinning(template) and not pod.opts_out,
        )
        barred = [f"the annotation {key}" for key, _ in template.annotations if key in _BARRED]
        return replace(item, workload=replace(workload.barred(*barred), gang=False))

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
        pod = self.pods[uid]
        managed = node.attributes.agent and is_managed(
            pod, selected=self.is_pinned_on(node.name, pod)
        )
        return RunningInstance(
            item_of(pod, self.volume_index, managed=managed),
            node.name,
            cpus=pinned_cpus(pod) if managed else EMPTY,
            starting=pod.phase == "Pending",
            numa_assignment=self._assumed[uid].numa_assignment if managed else None,
            size_known=pod.template.requests.known,
        )

    def _affected_by(self, key: Key) -> Iterable[str]:
        if key.kind != Kind.CLAIM:
            return list(self.nodes if key.kind == Kind.NAMESPACE else self._node_infos)
        users = (uid for uid in self._assumed if key.name in self.pods[uid].template.claims)
        return [self._assumed[uid].node for uid in users]

    def _outdate(self, node: str) -> None:
        self._node_infos.pop(node, None)
        for listener in self.listeners:
            listener(node)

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
        self._outdate(name)
        if node:
            self.nodes[name] = node
        else:
            self.nodes.pop(name, None)

    def _read(self, name: str) -> Node:
        written, zones = self._written[name], self._zones.get(name)
        node = read_node(name, zones.zones if zones else (), Notes(), written)
        node = self.volume_index.with_volume_limits(node)
        counter = KUBELET_CPU, read_amounts(written["status"]["allocatable"]).get(CPU, 0)
        config = replace(node.node_config, resources=(*node.node_config.resources, counter))
        return replace(
            node, node_config=config, attributes=replace(node.attributes, agent=bool(zones))
        )


def _footprint(pod: Pod) -> object:
    template = pod.template
    pins = pod.assigned_cpus, pod.pinned is False, pod.opts_out
    return template.workload, template.requests, template.labels, pod.terminating, pod.phase, pins
