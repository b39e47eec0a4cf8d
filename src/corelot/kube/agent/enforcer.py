"""The containers of a node: what they have, what they should have, and what is still to send."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

from corelot.agent.state.agent_state import State
from corelot.daemon.problems import Problems
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.host.enforcer import EnforceResult, Meter, ResourceSpec
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.files import NO_QUOTA
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.cgroups import PodCgroups
from corelot.kube.agent.container_resources import Container, ContainerResources, wanted_resources
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.errors import explain
from corelot.model.workload import Qos

_APPLIED_WITHIN_SECONDS, _LOOK_SECONDS = 3.0, 0.05
_TRIES_BEFORE_COMPLAINT = 3


class PodEnforcer:
    """Works out the updates that the runtime needs, and checks them against the cgroups."""

    def __init__(self, cgroups: PodCgroups, cache: NodeCache) -> None:
        self._cgroups, self._cache = cgroups, cache
        self.observing = ""
        """Why it changes nothing, if it does not."""
        self.warning_by_subject = Problems(log_subjects=False)
        """What is missing or passed over, by subject. Unlike a problem, it fails no probe."""
        self.due = asyncio.Event()
        """Set when there may be updates to take."""
        self._uids: dict[str, str] = {}
        self._by_pod: dict[str, list[Container]] = {}
        self._wanted: dict[str, ContainerResources] = {}
        self._dedicated: set[str] = set()
        self._drifted: set[str] = set()
        self._sent: dict[str, float] = {}
        self._tries: Counter[str] = Counter()

    @property
    def method(self) -> str:
        return "none" if self.observing else "nri"

    @property
    def root(self) -> str | None:
        return self._cgroups.top()

    @property
    def warnings(self) -> list[str]:
        observing = [f"only observing, because {self.observing}"] * bool(self.observing)
        return [*observing, *self.warning_by_subject.values()]

    def usable(self) -> tuple[CpuSet, NumaSet]:
        return self._cgroups.usable()

    def free_memory_and_total(self) -> tuple[int, int] | None:
        return self._cgroups.free_memory_and_total()

    def members(self, name: str) -> list[int]:
        return cgroup_files.members(list(self.cgroup_folders(name).values())[:1])

    def cgroup_folders(self, name: str) -> Mapping[str, str]:
        containers = self._containers_of(name)
        return self._cgroups.folders(containers[0].pod_cgroup) if containers else {}

    def meter(self, name: str) -> Meter | None:
        containers = self._containers_of(name)
        return self._cgroups.meter(containers[0].pod_cgroup) if containers else None

    def follow(self, state: State) -> None:
        """Work out what is wanted, after any change of the state, the pods or the containers."""
        self._uids = {name: each.pod for name, each in state.instances.items()}
        self._by_pod = self._cache.by_pod()
        self._wanted = (
            {} if self.observing else wanted_resources(state, self._cache.pods, self._by_pod)
        )
        allocations = () if self.observing else state.allocations.items()
        self._dedicated = {
            self._uids[n] for n, each in allocations if each.request.qos is Qos.DEDICATED
        }
        self._drifted &= self._wanted.keys()
        for gone in self._sent.keys() - self._wanted.keys():
            del self._sent[gone], self._tries[gone]
        if self.pending():
            self.due.set()

    def pending(self) -> dict[str, ContainerResources]:
        return {key: resources for key, resources in self._wanted.items() if self._is_pending(key)}

    def take_updates(self) -> dict[str, ContainerResources]:
        """Return what the caller must now tell the runtime. Quotas of pods are set at once."""
        updates, now = self.pending(), time.monotonic()
        for uid, containers in self._by_pod.items():
            if any(each.id in updates for each in containers):
                with suppress(OSError):  # `converge` tries again, and reports it.
                    self._limit_pod(uid)
        for key, resources in updates.items():
            self._cache.update_container(key, resources)
            self._sent[key] = now
        self._drifted.clear()
        return updates

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        """Read the cgroups back, and have whatever differs sent again."""
        outcome, long_ago = EnforceResult(), time.monotonic() - _APPLIED_WITHIN_SECONDS
        for name in wanted:
            for each in self._containers_of(name):
                fresh = self._sent.get(each.id, long_ago) > long_ago or self._is_pending(each.id)
                if drift := not fresh and self.check(each):
                    outcome.changed.add(name)
                if self._tries[each.id] >= _TRIES_BEFORE_COMPLAINT:
                    cause = drift or self._drift(each)
                    outcome.problems[name] = f"the runtime does not update {each.name}: {cause}"
            try:
                if self._uids.get(name) in self._dedicated and self._limit_pod(self._uids[name]):
                    outcome.changed.add(name)
            except OSError as error:
                outcome.problems[name] = explain(error)
        return outcome

    async def applied(self) -> None:
        """Wait until every cgroup has what is wanted."""
        while self.pending() or any(map(self._drift, self._cache.containers.values())):
            await asyncio.sleep(_LOOK_SECONDS)

    def check(self, container: Container) -> str:
        """Return how its cgroup differs from what is wanted, and have that repaired."""
        if drift := self._drift(container):
            self._drifted.add(container.id)
            self._tries[container.id] += 1
            self.due.set()
        else:
            del self._tries[container.id]
        return drift

    def _drift(self, container: Container) -> str:
        wanted = self._wanted.get(container.id)
        return self._cgroups.drift(container.cgroup, wanted) if wanted else ""

    def _is_pending(self, key: str) -> bool:
        if key not in self._wanted or key not in self._cache.containers:
            return False
        has = self._cache.containers[key].resources
        return key in self._drifted or self._wanted[key].over(has) != has

    def _limit_pod(self, uid: str) -> bool:
        containers, pod = self._by_pod.get(uid, []), self._cache.pods.get(uid)
        if containers and uid in self._dedicated:
            return self._cgroups.limit_pod(containers[0].pod_cgroup, 0)
        return pod is not None and restore_quota(self._cgroups, pod, containers)

    def _containers_of(self, name: str) -> list[Container]:
        return self._by_pod.get(self._uids.get(name, ""), [])


def restore_quota(cgroups: PodCgroups, pod: Pod, containers: Iterable[Container]) -> bool:
    """A pod's quota was lifted with those of its containers, and is put back before them."""
    lifted = [each for each in containers if each.resources.quota == NO_QUOTA]
    limit = pod.template.requests.cpu_limit if pod.ours else 0
    return bool(lifted and limit) and cgroups.limit_pod(lifted[0].pod_cgroup, limit)
