"""Whether a pod that kube-scheduler would put on a node can be pinned there. No I/O."""

from collections.abc import Collection, Sequence
from itertools import filterfalse
from typing import NamedTuple

from msgspec.structs import replace

from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.preemption import admitting, choose_victims
from corelot.allocate.scheduler_assignment import assignment_of
from corelot.auction.node_filters import NO_AGENT
from corelot.auction.node_fit import fit
from corelot.formats.kubernetes.index import Kind
from corelot.formats.kubernetes.pods.pinning import (
    kubelet_request,
    needs_pinning,
    wants_pinning,
    within_requests,
)
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.kube.scheduler.budgets import Budgets
from corelot.kube.scheduler.cache import Cache
from corelot.model.refusal import Reason, Refusal
from corelot.model.workload import NumaPolicy, Qos, Request

_REMEMBERED_KINDS = 64
_BEST, _UNPINNED, _PER_NUMA_NODE = 10, 8, 3  # Scores.


class Answer(NamedTuple):
    """What one node says to a pod."""

    allocation: Allocation | None = None
    """None if the pod is not to be pinned there."""
    refusal: str = ""
    is_final: bool = False
    """No preemption could help."""
    score: int = _UNPINNED


class PendingBind(NamedTuple):
    """A pod that kube-scheduler has chosen a node for, and has yet to say which."""

    uid: str
    request: Request
    nodes: frozenset[str]


NO_OBJECTION = Answer()


def request_of(pod: Pod) -> Request:
    """kube-scheduler counts disk and devices. Of a plain pod, only the room in `share` is ours."""
    request = within_requests(pod.template.workload).request
    if pod.opts_out or not wants_pinning(request):
        is_daemon = pod.owner and pod.owner.kind == Kind.DAEMON_SET  # It has no other node.
        return Request(
            millicores=0 if is_daemon else kubelet_request(pod.template.requests).millicores
        )
    return replace(request, disk=0, resources=())


def is_required(pod: Pod) -> bool:
    """Tell whether a pod can only go to a node that pins it."""
    return needs_pinning(pod.template) and not pod.opts_out


def priority_of(pod: Pod) -> int:
    """An annotation must not get past the PriorityClass."""
    return pod.template.priority or 0


class NodeFit:
    """It remembers each node's answer to the recent kinds of pod, until that node changes."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._answers: dict[object, dict[str, Answer]] = {}
        cache.listeners.append(self._forget)

    def answers(
        self, pod: Pod, nodes: Sequence[str], pending: Sequence[PendingBind] = ()
    ) -> list[Answer]:
        """The pod of each pending bind counts as if it were on all of its nodes."""
        if objection := self._cache.objection(pod):
            return [_refused(Refusal(Reason.UNSUPPORTED, lambda: objection), is_final=True)] * len(
                nodes
            )
        request = request_of(pod)
        kind = request, is_required(pod), pod.key.namespace * wants_pinning(request), tuple(pending)
        known = self._answers[kind] = self._answers.pop(kind, {})
        if len(self._answers) > _REMEMBERED_KINDS:
            del self._answers[next(iter(self._answers))]
        for node in filterfalse(known.__contains__, nodes):
            known[node] = self._answer(pod, request, node, pending)
        return [*map(known.__getitem__, nodes)]

    def more_victims(
        self, pod: Pod, node: str, victims: Collection[str], budgets: Budgets
    ) -> Sequence[str] | None:
        """Return who else must go from a node for the pod to fit, or None if nothing would do."""
        [answer], request = self.answers(pod, [node]), request_of(pod)
        if not answer.refusal or answer.is_final:
            return None if answer.is_final else ()
        there = sorted(self._cache.pods_on(node), key=priority_of)
        going = [each for each in there if each.uid in victims or each.terminating]
        state = self._state(node, request)
        state = state.without_all(each.uid for each in going if each.uid in state.allocations)
        if isinstance(fit(state, request), Allocation):
            return ()
        lower = [
            e for e in there if e.uid in state.allocations and priority_of(e) < priority_of(pod)
        ]
        allowed = (each for each in budgets.evictable([*going, *lower]) if each in lower)
        evictable = {
            each.uid: replace(each.template.workload, gang=False, priority=priority_of(each))
            for each in allowed
        }
        return choose_victims(state, evictable, admitting({pod.uid: request})) or None

    def _answer(
        self, pod: Pod, request: Request, node: str, pending: Sequence[PendingBind]
    ) -> Answer:
        cache = self._cache
        has_agent = node in cache.nodes and cache.nodes[node].attributes.agent
        if not (has_agent and cache.is_pinned_on(node, pod)) and is_required(pod):
            return _refused(Refusal(Reason.AGENT, lambda: NO_AGENT), is_final=True)
        if not has_agent or request == Request():
            return NO_OBJECTION
        if not cache.is_pinned_on(node, pod) and wants_pinning(request):
            return NO_OBJECTION
        state = self._state(node, request)
        found = fit(state, request)
        if isinstance(found, Allocation) and (others := [r for r in pending if node in r.nodes]):
            for other in others:
                if isinstance(theirs := fit(state, other.request), Allocation):
                    state = state.with_allocation(other.uid, theirs)
            if isinstance(found := fit(state, request), Refusal):
                return Answer(
                    refusal=f"{found.reason}: its room may go to a pod whose bind is under way"
                )
        if isinstance(found, Refusal):
            return _refused(found, is_final=False)
        return Answer(found, score=_score(found)) if wants_pinning(request) else NO_OBJECTION

    def _state(self, node: str, request: Request) -> NodeState:
        """What reclaimed pods only state in annotations keeps out no other class."""
        state = self._cache.node_info(node).node_state
        if request.qos is Qos.RECLAIMED:
            return state
        return state.without_all(
            uid
            for uid, each in state.allocations.items()
            if each.request.qos is Qos.RECLAIMED and _yields(self._cache.pods[uid])
        )

    def _forget(self, node: str) -> None:
        for known in self._answers.values():
            known.pop(node, None)


def _score(allocation: Allocation) -> int:
    spanned = len(assignment_of(allocation)) or 1
    return max(_BEST - _PER_NUMA_NODE * (spanned - 1), 1)


def _yields(reclaimed: Pod) -> bool:
    """Only what it requests of one NUMA node is ours to count."""
    asked, own = reclaimed.template.workload.request, kubelet_request(reclaimed.template.requests)
    is_requested = asked.memory <= own.memory and asked.hugepages == own.hugepages
    return asked.numa is NumaPolicy.ANY or not is_requested


def _refused(refusal: Refusal, *, is_final: bool) -> Answer:
    return Answer(refusal=f"{refusal.reason}: {refusal.message}", is_final=is_final)
