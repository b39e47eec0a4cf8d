"""Find who uses what a NodeResourceTopology shows as used, so that it counts once.

The object has sums for each NUMA node, and pods do not say where they are. So the pods that the
kubelet pins are laid into those sums, and a stand-in holds whatever they leave unexplained.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from corelot.auction.types import PendingInstance, RunningInstance
from corelot.formats.kubernetes.fields import REMEMBERED
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.resource_list import CPU, Amounts, hugepages_in
from corelot.model.cpuset import EMPTY, CpuSet, NumaSet
from corelot.model.node import Node
from corelot.model.quantity import MILLI
from corelot.model.workload import MEMORY, NumaPolicy, Qos, Request, Workload

_MOST_SECOND_TRIES = 200


class PodUsage(NamedTuple):
    """A running pod, and what the kubelet counts for it."""

    running: RunningInstance
    requests: PodRequests


class _UnattributedPod(NamedTuple):
    """What one pod would account for."""

    running: RunningInstance
    amounts: Amounts


def attribute_use(
    node: Node, in_use: Mapping[int, Amounts], pods: Sequence[PodUsage]
) -> list[RunningInstance]:
    """Return the pods, pinned where they explain some use, and then the stand-ins."""
    tracked = {name for amounts in in_use.values() for name in amounts}
    claims = [claim for pod in pods if (claim := _claim(pod, tracked)).amounts]
    claims.sort(key=lambda claim: [-claim.amounts.get(name, 0) for name in (CPU, MEMORY)])
    use = _Attribution(node, in_use)
    whole = [each for each in claims if _request(each).numa is NumaPolicy.EXCLUSIVE]
    pinned = {each.running: use.attribute(each, use.likeliest(each)) for each in whole}
    rest = [each for each in claims if each.running not in pinned]
    chosen = use.one_zone_each([each.amounts for each in rest])
    for position, claim in enumerate(rest):
        zones = [chosen[position]] if chosen else use.likeliest(claim)
        pinned[claim.running] = use.attribute(claim, zones)
    return [pinned.get(each.running, each.running) for each in pods] + use.stand_ins()


def _claim(pod: PodUsage, tracked: set[str]) -> _UnattributedPod:
    """Exporters count exclusive CPUs, and the memory of Guaranteed pods."""
    request = pod.running.item.workload.request
    bound = request.numa is not NumaPolicy.ANY
    amounts = {}
    if request.qos is Qos.DEDICATED or bound:
        millicores = 0 if request.qos is Qos.RECLAIMED else request.millicores
        amounts = {CPU: millicores, **request.numa_amounts}
    elif request.qos is Qos.SHARED and pod.requests.guaranteed:
        amounts = {CPU: pod.requests.pinned_millicores, **request.numa_amounts}
    return _UnattributedPod(
        pod.running, {k: size for k, size in amounts.items() if size and k in tracked}
    )


def _request(claim: _UnattributedPod) -> Request:
    return claim.running.item.workload.request


class _Attribution:
    """The use on each NUMA node that no pod explains yet, and the CPUs that no pod has yet."""

    def __init__(self, node: Node, in_use: Mapping[int, Amounts]) -> None:
        self._node = node.name
        self._left = {zone: dict(amounts) for zone, amounts in in_use.items()}
        reserved = node.node_config.reserved_cpus or EMPTY
        self._cpus = {each.id: each.cpus - reserved for each in node.topology.numa}

    def one_zone_each(self, claims: Sequence[Amounts]) -> list[int]:
        """Return a zone for each claim so that all fit, or nothing if a short search finds none."""
        left = {zone: dict(amounts) for zone, amounts in self._left.items()}
        chosen: list[int] = []
        untried: list[list[int]] = []
        second_tries = 0
        while len(chosen) < len(claims):
            if len(untried) == len(chosen):
                untried.append(_covering(left, claims[len(chosen)]))
            if untried[-1]:
                chosen.append(untried[-1].pop())
                _add(left[chosen[-1]], claims[len(chosen) - 1], -1)
            elif chosen and second_tries < _MOST_SECOND_TRIES:
                second_tries += 1
                untried.pop()
                _add(left[chosen[-1]], claims[len(chosen) - 1], 1)
                chosen.pop()
            else:
                return []
        return chosen

    def likeliest(self, claim: _UnattributedPod) -> list[int]:
        """Return one zone whose use covers a claim, or else those that explain any of it."""
        if covering := _covering(self._left, claim.amounts):
            return covering[-1:]
        zones, wanted = [], dict(claim.amounts)
        for zone in sorted(self._left, key=lambda z: _sizes(self._left[z], wanted), reverse=True):
            if any(part := _sizes(self._left[zone], wanted)):
                zones.append(zone)
                wanted = {k: size - n for (k, size), n in zip(wanted.items(), part, strict=True)}
        return zones

    def attribute(self, claim: _UnattributedPod, zones: Sequence[int]) -> RunningInstance:
        """Strike a claim from the use of some zones, and return its pod pinned there."""
        running, request = claim.running, _request(claim)
        if not zones:
            return running
        wanted, cpus = dict(claim.amounts), EMPTY
        for zone in zones:
            part = dict(zip(wanted, _sizes(self._left[zone], wanted), strict=True))
            _add(wanted, part, -1)
            _add(self._left[zone], part, -1)
            if request.numa is NumaPolicy.EXCLUSIVE:
                self._left[zone].clear()
                cpus |= self._take(zone, len(self._cpus[zone]))
            elif request.qos is Qos.DEDICATED:
                cpus |= self._take(zone, part.get(CPU, 0) // MILLI)
        nodes = NumaSet.of(zones)
        if request.qos is Qos.DEDICATED:  # The object may be older than the pod.
            for zone in (*zones, *self._cpus):
                spare = len(self._cpus[zone]) - self._left[zone].get(CPU, 0) // MILLI
                if more := self._take(zone, min(request.millicores // MILLI - len(cpus), spare)):
                    cpus, nodes = cpus | more, nodes | NumaSet.of([zone])
            if request.numa is NumaPolicy.ANY and set(claim.amounts) == {CPU}:
                return replace(running, cpus=cpus)
        # Only what is bound counts against a NUMA node.
        workload = replace(running.item.workload, request=_bound(request))
        return replace(
            running, item=replace(running.item, workload=workload), cpus=cpus, numa_nodes=nodes
        )

    def stand_ins(self) -> list[RunningInstance]:
        return [
            self._stand_in(zone, left) for zone, left in self._left.items() if any(left.values())
        ]

    def _stand_in(self, zone: int, left: Amounts) -> RunningInstance:
        millicores = left.get(CPU, 0)
        # Of all classes, only reclaimed work can hold memory without keeping a CPU.
        qos = Qos.SHARED if millicores % MILLI else Qos.DEDICATED if millicores else Qos.RECLAIMED
        request = Request(
            qos=qos,
            millicores=millicores,
            memory=left.get(MEMORY, 0),
            hugepages=hugepages_in(left),
            numa=NumaPolicy.BIND,
        )
        name = f"{self._node}:numa{zone}"
        cpus = self._take(zone, millicores // MILLI) if qos is Qos.DEDICATED else EMPTY
        item = PendingInstance(name, Workload(name=name, request=request), 0)
        return RunningInstance(item, self._node, cpus, NumaSet.of([zone]), movable=False)

    def _take(self, zone: int, count: int) -> CpuSet:
        taken = CpuSet.of(islice(self._cpus[zone], max(count, 0)))
        self._cpus[zone] -= taken
        return taken


@lru_cache(maxsize=REMEMBERED)
def _bound(request: Request) -> Request:
    return replace(request, numa=NumaPolicy.BIND) if request.numa is NumaPolicy.ANY else request


def _covering(left: Mapping[int, Amounts], claim: Amounts) -> list[int]:
    """Return the zones whose use could hold all of a claim, the tightest last."""
    sizes = {zone: [use.get(name, 0) for name in claim] for zone, use in left.items()}
    fitting = [z for z, has in sizes.items() if all(map(int.__ge__, has, claim.values()))]
    return sorted(fitting, key=lambda zone: (sizes[zone], zone), reverse=True)


def _sizes(use: Amounts, wanted: Amounts) -> list[int]:
    """Return how much of each wanted amount the use could be."""
    return [min(use.get(name, 0), amount) for name, amount in wanted.items()]


def _add(amounts: dict[str, int], more: Amounts, sign: int) -> None:
    for name, amount in more.items():
        amounts[name] = amounts.get(name, 0) + sign * amount
