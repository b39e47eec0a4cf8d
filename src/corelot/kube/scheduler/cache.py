"""The cluster as the watches have shown it, with our own binds counted at once. No I/O."""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from corelot.allocate.numa_assignment import Promise
from corelot.auction.existing import seat
from corelot.auction.filters import headroom, mismatch
from corelot.auction.types import Bidder, Item, Running
from corelot.formats.kubernetes.contract import unbacked
from corelot.formats.kubernetes.index import Key
from corelot.formats.kubernetes.nodes.node import read_node
from corelot.formats.kubernetes.nodes.nrt import Zones, read_zones
from corelot.formats.kubernetes.notes import Notes
from corelot.formats.kubernetes.pods.annotations import OURS
from corelot.formats.kubernetes.resource_list import CPU, STORAGE, read_amounts
from corelot.formats.kubernetes.volumes import Surroundings
from corelot.kube.client.api import Object
from corelot.kube.scheduler.pod_info import (
    KUBELET_CPU,
    Tenant,
    is_dedicated_unasked,
    item_of,
    needs_pinning,
)
from corelot.model.node import Node
from corelot.model.selectors import Labels
from corelot.model.workload import MEMORY

# No pod says how large its gang is. The others would get past a PriorityClass and past policies.
_BARRED = {f"{OURS}{key}" for key in ("gang", "priority", "tolerations")}


class Seat(NamedTuple):
    node: str
    promise: Promise | None


class Cache:
    """Each method that takes an object tells whether waiting pods may now fit."""

    def __init__(self, node_selector: Labels) -> None:
        self._selector = tuple(node_selector.items())
        self.nodes: dict[str, Node] = {}
        self.tenants: dict[str, Tenant] = {}
        self.around = Surroundings()
        self._written: dict[str, Object] = {}
        self._zones: dict[str, Zones] = {}
        self._seats: dict[str, Seat] = {}
        self._seated: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._bidders: dict[str, Bidder] = {}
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
        """Only our agent's counts: nobody else would keep a promise."""
        before = self._zones.pop(name, None)
        self._bidders.pop(name, None)
        try:
            if value and (zones := read_zones(value)).agent and any(z.cpus for z in zones.zones):
                self._zones[name] = zones
        finally:
            changed = self._reread(name)
        after = self._zones.get(name)
        return changed or bool(before and after and (after.headroom or 0) > (before.headroom or 0))

    def take_surrounding(self, key: Key, value: Object | None) -> bool:
        if value is None:
            self.around.forget(key)
        elif not self.around.learn(key, value):
            return False
        self._bidders.clear()  # The pods on them may look different to others now.
        return True

    def take_pod(self, uid: str, new: Tenant | None) -> bool:
        old = self.tenants.pop(uid, None)
        if new is None or new.pod.finished:
            return self.unseat(uid)
        self.tenants[uid] = new
        if not (node := new.pod.template.node):
            return False  # If it has a seat, that is of a bind under way.
        seat_now = Seat(node, new.pod.promise)
        if old and self._seats.get(uid) == seat_now and _footprint(old) == _footprint(new):
            return False
        moved = self.unseat(uid)
        self.seat(uid, seat_now)
        return moved

    def seat(self, uid: str, where: Seat) -> None:
        self._seats[uid] = where
        self._seated[where.node][uid] = None
        self._bidders.pop(where.node, None)

    def unseat(self, uid: str) -> bool:
        if (where := self._seats.pop(uid, None)) is None:
            return False
        del self._seated[where.node][uid]
        if not self._seated[where.node]:
            del self._seated[where.node]
        self._bidders.pop(where.node, None)
        return True

    def is_waiting(self, uid: str) -> bool:
        return uid in self.tenants and self.tenants[uid].waits and uid not in self._seats

    def item(self, uid: str) -> Item:
        """Return a waiting pod, as it is to be auctioned."""
        tenant = self.tenants[uid]
        template = tenant.pod.template
        asked = self.around.with_volumes(template.workload, tenant.ref.namespace, template.claims)
        needs = replace(asked.needs, selector=asked.needs.selector + self._selector)
        pinned = wants_pins = needs_pinning(asked.request)
        if pinned and is_dedicated_unasked(tenant.pod):
            hosts = map(self.nodes.__getitem__, self._agents)
            pinned = any(not mismatch(node.name, node.traits, needs) for node in hosts)
        barred = [f"the annotation {key}" for key, _ in template.annotations if key in _BARRED]
        if excess := unbacked(asked, template.demand):  # Its agent would refuse it.
            barred.append(f"{OURS}cpu, since {excess}")
        needs = replace(needs, agent=pinned, unsupported=(*needs.unsupported, *barred))
        item = item_of(tenant, self.around, managed=pinned or not wants_pins)
        return replace(item, workload=replace(item.workload, needs=needs, gang=False))

    def bidder(self, name: str) -> Bidder:
        if name not in self._bidders:
            node = self.nodes[name]
            [bidder], _ = seat(
                [node], [self._running(uid, node) for uid in self._seated.get(name, ())]
            )
            if name in self._zones and (spare := self._zones[name].headroom) is not None:
                withheld = max(headroom(bidder.ledger) - spare, 0)
                bidder = replace(bidder, ledger=replace(bidder.ledger, withheld=withheld))
            self._bidders[name] = bidder
        return self._bidders[name]

    def _running(self, uid: str, node: Node) -> Running:
        tenant, promise = self.tenants[uid], self._seats[uid].promise
        pinned = node.traits.agent and promise is not None
        managed = pinned or (
            tenant.ours and not needs_pinning(tenant.pod.template.workload.request)
        )
        item = item_of(tenant, self.around, managed=managed)
        starting = tenant.pod.phase == "Pending"
        return Running(item, node.name, starting=starting, promise=promise if pinned else None)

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
        self._bidders.pop(name, None)
        self._agents.discard(name)
        if node is None:
            self.nodes.pop(name, None)
            return
        self.nodes[name] = node
        if node.traits.agent:
            self._agents.add(name)

    def _read(self, name: str) -> Node:
        written, zones = self._written[name], self._zones.get(name)
        node = read_node(name, zones.zones if zones else (), Notes(), written)
        counter = KUBELET_CPU, read_amounts(written["status"]["allocatable"]).get(CPU, 0)
        offer = replace(node.offer, resources=(*node.offer.resources, counter))
        return replace(node, offer=offer, traits=replace(node.traits, agent=bool(zones)))


def _footprint(tenant: Tenant) -> object:
    pod, template = tenant.pod, tenant.pod.template
    return template.workload, template.demand, template.labels, pod.terminating, pod.phase
