"""Give the containers of a node what they should have.

A change goes into the cgroups at once. The runtime hears of it in the reply to its next event,
because each way to tell it sooner can freeze the node.
"""

import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from corelot.agent.state.agent_state import State
from corelot.formats.kubernetes.pods.pinning import kubelet_request
from corelot.host.enforcer import EnforceResult, Meter, ResourceSpec
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.files import NO_QUOTA
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import Container, ContainerResources, wanted_resources
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.linux.cgroups import PodCgroups
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.errors import explain
from corelot.model.workload import Qos

_APPLIED_WITHIN_SECONDS = 3.0


class CgroupPodEnforcer(PodEnforcer):
    """Writes the cgroups, reads them back, and keeps what the runtime has yet to be told."""

    interface = "nri"

    def __init__(self, cgroups: PodCgroups, cache: NodeCache) -> None:
        super().__init__(cache)
        self._cgroups = cgroups
        self._wanted: dict[str, ContainerResources] = {}
        self._dedicated: set[str] = set()
        self._idle: set[str] = set()
        self._untold: set[str] = set()
        self._sent: dict[str, float] = {}

    @property
    def root(self) -> str | None:
        return self._cgroups.top()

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
        super().follow(state)
        cache, before = self._cache, self._wanted
        if self.observing:
            self._wanted, self._dedicated, self._idle, self._untold = {}, set(), set(), set()
            return
        self._wanted = wanted_resources(state, cache.pods, self._by_pod, cache.namespaces)
        for key, each in self._wanted.items():
            if key in before and before[key].mems and not each.mems:  # It is no longer bound.
                self._wanted[key] = replace(each, mems=state.allocatable.any_memory)
        classes = {self._uids[name]: each.request.qos for name, each in state.allocations.items()}
        self._dedicated = {uid for uid, qos in classes.items() if qos is Qos.DEDICATED}
        self._untold &= self._wanted.keys()
        self._sent = {key: when for key, when in self._sent.items() if key in self._wanted}
        self._follow_idle({uid for uid, qos in classes.items() if qos is Qos.RECLAIMED})
        owners = {each.id: uid for uid, listed in self._by_pod.items() for each in listed}
        for key, resources in self._wanted.items():
            container = cache.containers[key]
            if resources.over(container.resources) != container.resources:
                with suppress(OSError):  # `converge` tries again, and reports it.
                    self._limit_pod(owners[key])
                    self._cgroups.write(container.cgroup, resources)
                cache.update_container(key, resources)
                self._untold.add(key)

    def is_confirmed(self, name: str) -> bool:
        """A container has its CPUs from its creation on."""
        return True

    def take_updates(self) -> dict[str, ContainerResources]:
        """Return what the caller must now tell the runtime, which else would put back its own."""
        containers = self._cache.containers
        due = [key for key in self._wanted if key in self._untold and key in containers]
        self._untold.clear()
        self._sent |= dict.fromkeys(due, time.monotonic())
        # A weight or a quota that was put back is wanted no more, but may still be news.
        return {key: replace(containers[key].resources, mems=self._wanted[key].mems) for key in due}

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        """Read the cgroups back, and repair whatever differs."""
        outcome, long_ago = EnforceResult(), time.monotonic() - _APPLIED_WITHIN_SECONDS
        for name in wanted:
            uid = self._uids.get(name, "")
            try:
                for each in self._containers_of(name):
                    if self.repair(each) and self._sent.get(each.id, long_ago) <= long_ago:
                        outcome.changed.add(name)
                if uid in self._dedicated and self._limit_pod(uid):
                    outcome.changed.add(name)
                if uid in self._idle and (path := self._by_pod[uid][0].pod_cgroup):
                    self._cgroups.make_idle(path)
            except OSError as error:
                outcome.problems[name] = explain(error)
        return outcome

    def repair(self, container: Container) -> bool:
        """Tell whether its cgroup differed from what is wanted."""
        wanted = self._wanted.get(container.id)
        if not wanted or not self._cgroups.drift(container.cgroup, wanted):
            return False
        self._untold.add(container.id)
        self._cgroups.write(container.cgroup, wanted)
        return True

    def _follow_idle(self, reclaimed: set[str]) -> None:
        """An idle cgroup refuses the weight that the kubelet writes during a resize."""
        pods, before = self._cache.pods, self._idle
        self._idle = {
            u for u in reclaimed & self._by_pod.keys() if not (u in pods and pods[u].resizing)
        }
        for uid in (before ^ self._idle) & self._by_pod.keys():
            path = self._by_pod[uid][0].pod_cgroup
            with suppress(OSError):
                if path and uid in self._idle:
                    self._cgroups.make_idle(path)
                elif path and uid in pods:
                    self._cgroups.end_idle(
                        path, kubelet_request(pods[uid].template.requests).millicores
                    )

    def _limit_pod(self, uid: str) -> bool:
        containers, pod = self._by_pod.get(uid, []), self._cache.pods.get(uid)
        if containers and uid in self._dedicated:
            return self._cgroups.limit_pod(containers[0].pod_cgroup, 0)
        # A pod's quota was lifted with those of its containers, and is put back before them.
        lifted = [each for each in containers if each.resources.quota == NO_QUOTA]
        limit = pod.template.requests.cpu_limit if pod else 0
        return bool(lifted and limit) and self._cgroups.limit_pod(lifted[0].pod_cgroup, limit)
