"""Decide what the jobs of containers should have, and compare that with what they have."""

import asyncio
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from corelot.agent.state.agent_state import State
from corelot.formats.kubernetes.pods.pinning import wants_pinning
from corelot.host.enforcer import EnforceResult, Meter, ResourceSpec
from corelot.host.linux.cgroup.files import LEAST_QUOTA
from corelot.host.windows import machine
from corelot.host.windows.job.job_object import Job
from corelot.host.windows.job.process_tree import JobsMeter
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import ContainerResources, wanted_resources
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.windows import container_jobs
from corelot.model.cpuset import CpuSet, NumaSet


class JobPodEnforcer(PodEnforcer):
    """Only the runtime changes a job, so `CriConnection` carries out what is `wanted` here."""

    interface = "cri"

    def __init__(self, cache: NodeCache, live: machine.LiveMachine) -> None:
        super().__init__(cache)
        self._machine = live
        self.wanted: dict[str, ContainerResources] = {}
        """CPUs and a quota by container, with those that make way first."""
        self.idle: set[str] = set()
        self.confirmed: dict[str, CpuSet] = {}
        """The CPUs that were read back from the jobs."""
        self.failures: dict[str, str] = {}
        self.due = asyncio.Event()
        self._to_pin: Collection[str] = ()

    @property
    def root(self) -> None:
        return None

    def usable(self) -> tuple[CpuSet, NumaSet]:
        whole = self._machine.whole()
        return whole.cpus, NumaSet.of(node.id for node in whole.numa)

    def free_memory_and_total(self) -> tuple[int, int]:
        return machine.free_memory_and_total()

    def members(self, name: str) -> list[int]:
        return [pid for _, job in self._jobs_of(name) for pid in job.pids()]

    def cgroup_folders(self, name: str) -> Mapping[str, str]:
        return {}

    def meter(self, name: str) -> Meter | None:
        return JobsMeter(lambda: self._jobs_of(name)) if self._containers_of(name) else None

    def follow(self, state: State) -> None:
        super().follow(state)
        cache, before = self._cache, (self.wanted, self.idle)
        self.wanted, self.idle, self._to_pin = {}, set(), ()
        if self.observing:
            return
        self._to_pin = {n for n, each in state.allocations.items() if wants_pinning(each.request)}
        for key, each in wanted_resources(
            state, cache.pods, self._by_pod, cache.namespaces
        ).items():
            self.wanted[key] = ContainerResources(each.cpus, quota=each.quota)
        for name, spec in state.resource_specs().items():
            for key in (each.id for each in self._containers_of(name) if spec.idle):
                self.idle.add(key)
                if spec.paused:  # Suspended, it would fail its probes.
                    self.wanted[key] = replace(self.wanted[key], quota=LEAST_QUOTA)
        if (self.wanted, self.idle) != before:
            self.due.set()

    def is_confirmed(self, name: str) -> bool:
        keys = [each.id for each in self._containers_of(name) if each.id in self.wanted]
        return bool(keys) and all(self.confirmed.get(k) == self.wanted[k].cpus for k in keys)

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        """A pod that asked for nothing has no problem if it cannot be moved."""
        outcome = EnforceResult()
        for name in (name for name in wanted if name in self._to_pin):
            for each in self._containers_of(name):
                if cause := self.failures.get(each.id):
                    outcome.problems.setdefault(name, f"the container {each.name}: {cause}")
        return outcome

    def _jobs_of(self, name: str) -> Iterator[tuple[str, Job]]:
        return container_jobs.opened([each.id for each in self._containers_of(name)])
