"""A Windows node as a `NodeHost`."""

from contextlib import closing, suppress

from corelot.agent.home import Home
from corelot.agent.store.state_store import Store
from corelot.daemon.problems import Problems
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.host.windows.job.process_tree import set_idle
from corelot.host.windows.machine import LiveMachine
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import Container, ContainerResources, as_kubelet_set
from corelot.kube.agent.host import Features, ListPods
from corelot.kube.agent.options import NodeAgentOptions
from corelot.kube.agent.pod_controller import PodController
from corelot.kube.agent.windows import container_jobs, cri
from corelot.kube.agent.windows.connection import (
    CriConnection,
    container_of,
    differs,
    update_and_check,
)
from corelot.kube.agent.windows.container_jobs import NoJobError
from corelot.kube.agent.windows.enforcer import JobPodEnforcer
from corelot.model.errors import CorelotError
from corelot.model.workload import Qos


class WindowsNode:
    """It has a Job Object for each container, and a runtime with CRI."""

    def __init__(self, options: NodeAgentOptions) -> None:
        self._address = options.cri_pipe
        self.cache, self.machine = NodeCache(options.namespace_selector), LiveMachine()
        self.enforcer = JobPodEnforcer(self.cache, self.machine)

    def features(self, home: Home, store: Store, *, observe: bool) -> Features:
        return []

    def runtime(self, pods: PodController, problems: Problems) -> CriConnection:
        return CriConnection(self.cache, pods, self.enforcer, problems, self._address)

    async def unpin(self, list_pods: ListPods, unpinned: list[str]) -> None:
        pods, namespaces = await list_pods()
        by_uid, left = {pod.mirrors or pod.uid: pod for pod in pods}, []
        with closing(cri.CriClient(self._address)) as client:
            for sandbox, listed in await client.live_containers():
                if namespaces.leaves_alone(each := container_of(sandbox, listed)):
                    continue
                try:
                    if listed.state == cri.CREATED:
                        with suppress(cri.RefusedError):  # Then it took no pin either.
                            await client.update(each.id, self.enforcer.usable()[0])
                    elif await self._unpin(client, each, by_uid.get(each.pod)):
                        unpinned.append(each.id)
                except NoJobError:
                    pass
                except CorelotError as error:
                    left.append(f"the container {each.id[:12]} is still pinned: {error}")
        if left:
            raise CorelotError(left[0])

    async def _unpin(self, client: cri.CriClient, container: Container, pod: Pod | None) -> bool:
        """An empty affinity would change nothing, so it is given all CPUs."""
        everywhere = self.enforcer.usable()[0]
        container.resources = container_jobs.read(container.id, everywhere)
        if pod and pod.template.workload.request.qos is Qos.RECLAIMED:
            for _, job in container_jobs.opened([container.id]):
                set_idle(job, False)
        wanted = ContainerResources(everywhere, quota=as_kubelet_set(container, pod).quota)
        if is_due := differs(container.resources, wanted):
            await update_and_check(client, container.id, wanted, everywhere)
        return is_due
