"""Follow the runtime's containers through CRI, have it pin them, and check that it did."""

import asyncio
import time
from collections.abc import Collection
from contextlib import closing, suppress

from corelot.daemon.problems import Problems
from corelot.formats.kubernetes.scheduler_contract import OPT_OUT
from corelot.host.linux.cgroup.files import LEAST_QUOTA, NO_QUOTA
from corelot.host.shrink_first import shrink_first
from corelot.host.windows.job.process_tree import set_idle
from corelot.host.windows.win32 import Win32Error
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import Container, ContainerResources, from_spec
from corelot.kube.agent.pod_controller import PodController
from corelot.kube.agent.runtime import RuntimeConnection
from corelot.kube.agent.windows import container_jobs, cri
from corelot.kube.agent.windows.container_jobs import NoJobError
from corelot.kube.agent.windows.enforcer import JobPodEnforcer
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError

_CHECK_SECONDS, _RETRY_SECONDS, _LAST_UPDATES_SECONDS = 2.0, 30.0, 3.0
_DROPS = "the container runtime accepts CPU affinity and drops it; upgrade containerd"


class DroppedError(CorelotError):
    """The runtime has accepted an update, and the job does not show it."""


def container_of(sandbox: cri.Sandbox, listed: cri.Container) -> Container:
    return Container(
        id=listed.id,
        name=listed.metadata.name,
        sandbox=sandbox.id,
        pod=sandbox.metadata.uid,
        cgroup="",
        pod_cgroup="",
        resources=ContainerResources(),
        opts_out=sandbox.annotations.get(OPT_OUT) == "true",
        namespace=sandbox.metadata.namespace,
    )


async def update_and_check(
    client: cri.CriClient, key: str, wanted: ContainerResources, everywhere: CpuSet
) -> ContainerResources:
    """Return what the job of a running container has afterwards, or raise `CorelotError`.

    Its cap is lifted only once its pin is seen to hold.
    """
    rate, lifts = container_jobs.rate_of(wanted.quota), wanted.quota == NO_QUOTA
    await client.update(key, wanted.cpus, 0 if lifts else rate)
    if (found := container_jobs.read(key, everywhere)).cpus != wanted.cpus:
        cause = f"the runtime accepted CPU {wanted.cpus}, but its Job Object has {found.cpus}"
        raise DroppedError(cause)
    if not (lifts and differs(found, wanted)):
        return found
    await client.update(key, wanted.cpus, rate)
    return container_jobs.read(key, everywhere)


def differs(actual: ContainerResources, wanted: ContainerResources) -> bool:
    rates = {container_jobs.rate_of(each.quota or actual.quota) for each in (actual, wanted)}
    return actual.cpus != wanted.cpus or len(rates) > 1


class CriConnection(RuntimeConnection):
    """An event only makes it list the containers again, so a lost one does no harm."""

    def __init__(
        self,
        cache: NodeCache,
        pod_controller: PodController,
        enforcer: JobPodEnforcer,
        problems: Problems,
        address: str,
    ) -> None:
        super().__init__(problems)
        self._cache, self._pod_controller = cache, pod_controller
        self._enforcer, self._address = enforcer, address
        self._running: set[str] = set()
        self._lowered: set[str] = set()
        self._has_pinned = False
        self._attempts: dict[str, tuple[ContainerResources, float]] = {}
        """What was last asked for each container that does not show it yet, and when."""

    @property
    def can_pin(self) -> bool:
        return super().can_pin and _DROPS not in self._enforcer.warning_by_subject

    async def _serve(self) -> None:
        self._attempts, self._has_pinned = {}, False  # The runtime may be of another version.
        self._enforcer.warning_by_subject.set(_DROPS, None)
        with closing(cri.CriClient(self._address)) as client:
            events = asyncio.create_task(client.set_on_events(self._enforcer.due))
            events.add_done_callback(lambda _: self._enforcer.due.set())
            try:
                while not (events.done() and (error := events.exception())):
                    await self._round(client)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_CHECK_SECONDS):
                            await self._enforcer.due.wait()
                raise error
            except asyncio.CancelledError:
                await self._end_pauses(client)
                raise
            finally:
                events.cancel()
                await asyncio.gather(events, return_exceptions=True)

    async def _round(self, client: cri.CriClient) -> None:
        enforcer = self._enforcer
        enforcer.due.clear()
        self._take(await client.live_containers())
        self._pod_controller.sync()
        wanted = dict(enforcer.wanted)
        first = shrink_first(enforcer.confirmed, {key: each.cpus for key, each in wanted.items()})
        for key, cpus in first.items():
            if cpus != wanted[key].cpus:
                await self._give(client, key, ContainerResources(cpus))
        for key in dict.fromkeys([*first, *wanted]):
            await self._give(client, key, wanted[key])
        self._follow_idle(enforcer.idle)
        self._has_connected()
        self._pod_controller.tell_outcome()

    def _take(self, listed: list[tuple[cri.Sandbox, cri.Container]]) -> None:
        enforcer, known = self._enforcer, self._cache.containers
        containers = [container_of(*each) for each in listed]
        self._running = {each.id for _, each in listed if each.state == cri.RUNNING}
        failures, everywhere = enforcer.failures, enforcer.usable()[0]
        enforcer.confirmed, enforcer.failures = {}, {}
        for each in containers:
            if each.id not in self._running:
                each.resources = known[each.id].resources if each.id in known else each.resources
                continue
            try:
                each.resources = container_jobs.read(each.id, everywhere)
            except CorelotError as error:
                # The job of a container that has just ended goes before the runtime says so.
                # So a failure has its message only from the second time on.
                enforcer.failures[each.id] = str(error) * (each.id in failures)
            else:
                enforcer.confirmed[each.id] = each.resources.cpus
                enforcer.failures |= {each.id: failures[each.id]} if failures.get(each.id) else {}
        self._cache.replace_containers(containers)
        self._attempts = {key: each for key, each in self._attempts.items() if key in known}

    async def _give(self, client: cri.CriClient, key: str, wanted: ContainerResources) -> None:
        enforcer, container = self._enforcer, self._cache.containers[key]
        if key in self._running and key not in enforcer.confirmed:
            return  # It has no job that could show the result.
        if not differs(container.resources, wanted):
            enforcer.failures.pop(key, None)
            return
        asked, when = self._attempts.get(key, (None, 0.0))
        if asked == wanted and time.monotonic() - when < _RETRY_SECONDS:
            return
        try:
            if key in self._running:
                await self._pin(client, container, wanted)
            else:  # The runtime stores it, and the container starts with it.
                with suppress(cri.RefusedError):
                    await client.update(key, wanted.cpus)
                container.resources = wanted
        except NoJobError:
            pass  # It has just ended.
        except cri.DisconnectedError:
            raise
        except CorelotError as error:
            self._attempts[key] = wanted, time.monotonic()
            refused = "the runtime refused the update: " * isinstance(error, cri.RefusedError)
            enforcer.failures[key] = f"{refused}{error}"
            if isinstance(error, DroppedError) and not self._has_pinned:
                enforcer.warning_by_subject.set(_DROPS, _DROPS)

    async def _pin(
        self, client: cri.CriClient, container: Container, wanted: ContainerResources
    ) -> None:
        enforcer, key = self._enforcer, container.id
        moves = container.resources.cpus != wanted.cpus
        container.resources = await update_and_check(client, key, wanted, enforcer.usable()[0])
        enforcer.confirmed[key] = wanted.cpus
        enforcer.failures.pop(key, None)
        self._attempts.pop(key, None)
        if moves:
            self._has_pinned = True
            enforcer.warning_by_subject.set(_DROPS, None)

    def _follow_idle(self, idle: Collection[str]) -> None:
        """CRI has no priority class, and its weight would replace a container's cap."""
        for key, job in container_jobs.opened({*idle, *self._lowered}):
            with suppress(Win32Error):  # It has just ended.
                set_idle(job, key in idle)
        self._lowered = set(idle)

    async def _end_pauses(self, client: cri.CriClient) -> None:
        """Nobody would end them while the agent is away."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_UPDATES_SECONDS):
                for uid, containers in self._cache.by_pod().items():
                    for each in containers:
                        if each.resources.quota == LEAST_QUOTA and each.id in self._lowered:
                            own = from_spec(each, self._cache.pods.get(uid)).quota
                            with suppress(CorelotError):
                                await client.update(each.id, EMPTY, container_jobs.rate_of(own))
