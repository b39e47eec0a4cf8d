"""Answer kube-scheduler's calls: filter, prioritize, preempt and bind.

If a bind is refused, kube-scheduler binds the pod by itself, as it does while the extender is down.
So the filter passes only nodes on which the bind will still succeed.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from corelot.allocate.scheduler_assignment import assignment_of
from corelot.daemon.metrics import Metric
from corelot.formats.kubernetes.index import Kind
from corelot.formats.kubernetes.pods.pinning import wants_pinning
from corelot.formats.kubernetes.pods.pod import Pod, PodRef
from corelot.kube.client.api import Api, ApiError
from corelot.kube.client.pods import touch
from corelot.kube.extender.fit import (
    NO_OBJECTION,
    Answer,
    NodeFit,
    PendingBind,
    is_required,
    priority_of,
    request_of,
)
from corelot.kube.scheduler.binder import Binder
from corelot.kube.scheduler.cache import AssumedBinding, Cache
from corelot.kube.scheduler.cluster_watch import ClusterWatch

_BIND_EXPECTED_SECONDS = 0.5  # kube-scheduler filters the next pod while it binds the last.
_ADMITTED_SECONDS, _ADMITTED_WITH_VOLUME_SECONDS = 60.0, 660.0  # It waits 600 s for a volume.
_SWEEP_SECONDS, _MOST_CHECKED, _MOST_RETRIED = 1.0, 200, 20
_LEAST_SAMPLE, _MOST_REPEATED_SAMPLES = 100, 20
_RETRY = "scheduler.corelot/retry"
_OUT_OF_DATE = Answer(
    refusal="agent: corelot's extender has no current view of the cluster", is_final=True
)


class _Admitted(NamedTuple):
    pod: Pod
    nodes: frozenset[str]
    until: float


class _Offered(NamedTuple):
    nodes: frozenset[str] = frozenset()
    repeats: int = 0
    """How many samples in a row had no new node."""


class Extender:
    """It remembers what each filter passed, and binds nothing else."""

    def __init__(self, api: Api) -> None:
        self._api, self.cache = api, Cache({})
        self.watch = ClusterWatch(
            api, self.cache, (Kind.NAMESPACE, Kind.CLAIM), self._on_pod, lambda: None
        )
        self._fit, self._binder = NodeFit(self.cache), Binder(api, self.cache)
        self._admitted: dict[str, _Admitted] = {}
        self._expected: dict[str, float] = {}
        """The pods whose bind should come any moment, and until when."""
        self._delayed: set[str] = set()
        """The pods to pin whose bind waits for something, such as a volume or a device."""
        self._refused: dict[str, Sequence[str]] = {}
        """The pods that passed on no node, with the nodes that they may be offered."""
        self._offered: dict[str, _Offered] = {}
        self._bind_came = asyncio.Event()
        self._filtered: Counter[str] = Counter()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.watch.run())
            group.create_task(self._binder.run())
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                for uid in [
                    u for u, each in self._admitted.items() if each.until < time.monotonic()
                ]:
                    self._drop(uid)
                await self._retry_refused()

    def metrics(self) -> Iterator[Metric]:
        binds = {outcome: self._binder.outcomes[outcome] for outcome in ("bound", "failed")}
        filtered = {outcome: self._filtered[outcome] for outcome in ("fits", "refused")}
        yield Metric("extender_nodes", "Nodes known.", len(self.cache.nodes))
        yield Metric("extender_filters_total", "Pods filtered.", filtered, ("outcome",))
        yield Metric("extender_binds_total", "Binds.", binds, ("outcome",))

    async def filter(self, pod: Pod, nodes: Sequence[str]) -> dict[str, Answer]:
        """Return the nodes that refuse the pod."""
        offered = self._offered.get(pod.uid, _Offered())
        self._drop(pod.uid)
        if wants_pinning(request_of(pod)):
            await self._until_expected_binds()
        answers = zip(nodes, self._answers(pod, nodes), strict=True)
        refusing = {node: each for node, each in answers if each.refusal}
        passed = frozenset(nodes).difference(refusing)
        self._filtered["fits" if passed else "refused"] += 1
        if passed:
            now, is_slow = time.monotonic(), bool(self._selected_nodes(pod))
            seconds = _ADMITTED_WITH_VOLUME_SECONDS if is_slow else _ADMITTED_SECONDS
            self._admitted[pod.uid] = _Admitted(pod, passed, now + seconds)
            if not is_slow:
                self._expected[pod.uid] = now + _BIND_EXPECTED_SECONDS
            elif wants_pinning(request_of(pod)):
                self._delayed.add(pod.uid)
        else:
            # On a large cluster it offers a sample. Other pods take their turns too, so this one
            # can see the same nodes again before it has seen all.
            repeats = offered.repeats + 1 if offered.nodes.issuperset(nodes) else 0
            self._offered[pod.uid] = _Offered(offered.nodes.union(nodes), repeats)
            may_be_more = len(nodes) >= _LEAST_SAMPLE and repeats < _MOST_REPEATED_SAMPLES
            self._refused[pod.uid] = [*(self.cache.nodes if may_be_more else nodes)]
        return refusing

    def prioritize(self, pod: Pod, nodes: Sequence[str]) -> dict[str, int]:
        """Prefer few NUMA nodes. Only differences count, so the worst nodes are left out."""
        if not wants_pinning(request_of(pod)):
            return {}
        scores = [0 if each.refusal else each.score for each in self._answers(pod, nodes)]
        least = min(scores, default=0)
        return {node: n - least for node, n in zip(nodes, scores, strict=True) if n > least}

    def preempt(self, pod: Pod, victims: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """Keep the nodes on which the pod would fit, with any more victims that this takes."""
        if not self.watch.is_current:
            return {} if is_required(pod) else {node: list(uids) for node, uids in victims.items()}
        with self._without_nominations(pod):
            more = {
                n: self._fit.more_victims(pod, n, uids, self.watch.budgets)
                for n, uids in victims.items()
            }
        return {node: [*victims[node], *uids] for node, uids in more.items() if uids is not None}

    async def bind(self, ref: PodRef, node: str) -> str:
        """Return why the pod was not bound."""
        admitted = self._admitted.get(ref.uid)
        if not admitted or admitted.pod.ref != ref or node not in admitted.nodes:
            return f"corelot has not just admitted {ref.namespace}/{ref.name} on {node}"
        try:
            pod = await self._find(ref)
            if pod is None or pod.template.node or ref.uid not in self._admitted:
                return f"{ref.namespace}/{ref.name} is gone, or has a node already"
            answer = self._last_answer(pod, node)
            if answer.refusal:
                return answer.refusal
            done = asyncio.get_running_loop().create_future()
            assigned = assignment_of(answer.allocation) if answer.allocation else None
            self._binder.bind(ref.uid, AssumedBinding(node, assigned), done.set_result)
        finally:
            self._drop(ref.uid)
        return str(await asyncio.shield(done))

    async def _retry_refused(self) -> None:
        """kube-scheduler watches no agent, but it tries a pod again when that changes."""
        due: list[PodRef] = []
        for uid in list(islice(self._refused, _MOST_CHECKED)):
            nodes, pod = self._refused.pop(uid), self.cache.pods.get(uid)
            if (
                pod
                and len(due) < _MOST_RETRIED
                and not all(e.refusal for e in self._answers(pod, nodes))
            ):
                due.append(pod.ref)
            elif pod or not self.watch.is_current:
                self._refused[uid] = nodes
        for ref in due:
            with suppress(ApiError):  # It also tries by itself, within five minutes.
                await touch(self._api, ref, _RETRY)

    def _last_answer(self, pod: Pod, node: str) -> Answer:
        """Pods with pending binds had to leave it room, though it leaves them theirs if it can."""
        if not (wants_pinning(request_of(pod)) or pod.template.annotations):
            return NO_OBJECTION
        [answer] = self._answers(pod, [node])
        return self._answers(pod, [node], with_pending=False)[0] if answer.refusal else answer

    def _answers(
        self, pod: Pod, nodes: Sequence[str], *, with_pending: bool = True
    ) -> list[Answer]:
        if not self.watch.is_current:
            return [_OUT_OF_DATE if is_required(pod) else NO_OBJECTION] * len(nodes)
        others = sorted(self._delayed - {pod.uid}) if with_pending else []
        with self._without_nominations(pod):
            return self._fit.answers(pod, nodes, [*map(self._pending_bind, others)])

    @contextmanager
    def _without_nominations(self, pod: Pod) -> Iterator[None]:
        """The room that is kept for a pod is open to itself, and to those of higher priority."""
        nominees = map(self.cache.pods.__getitem__, self.cache.nominees)
        passed = [e for e in nominees if e.uid == pod.uid or priority_of(e) < priority_of(pod)]
        for each in passed:
            self.cache.forget(each.uid)
        try:
            yield
        finally:
            for each in passed:
                self.cache.take_pod(each.uid, each)

    def _pending_bind(self, uid: str) -> PendingBind:
        pod, nodes, _ = self._admitted[uid]
        return PendingBind(
            uid, request_of(pod), nodes & frozenset(self._selected_nodes(pod)) or nodes
        )

    def _selected_nodes(self, pod: Pod) -> list[str]:
        return self.cache.volume_index.selected_nodes(pod.key.namespace, pod.template.claims)

    async def _until_expected_binds(self) -> None:
        while (left := max(self._expected.values(), default=0) - time.monotonic()) > 0:
            self._bind_came.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._bind_came.wait()
        late, self._expected = self._expected.keys() & self.cache.pods.keys(), {}
        self._delayed |= {u for u in late if wants_pinning(request_of(self._admitted[u].pod))}

    async def _find(self, ref: PodRef) -> Pod | None:
        """What a caller says of a pod does not count for its bind."""
        if ref.uid not in self.cache.pods:
            with suppress(ApiError):
                self.watch.pods.add(await self._api.get(ref.path))
        found = self.cache.pods.get(ref.uid)
        return found if found and found.ref == ref else None

    def _on_pod(self, uid: str, pod: Pod | None, _: bool) -> None:
        if pod is None or pod.template.node:
            self._drop(uid)

    def _drop(self, uid: str) -> None:
        self._admitted.pop(uid, None)
        self._refused.pop(uid, None)
        self._offered.pop(uid, None)
        self._delayed.discard(uid)
        if self._expected.pop(uid, None):
            self._bind_came.set()
