"""The parts of a node agent that depend on the operating system."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature
from corelot.agent.home import Home
from corelot.agent.store.state_store import Store
from corelot.daemon.problems import Problems
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.host.platform import Machine
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import Namespaces
from corelot.kube.agent.enforcer import PodEnforcer
from corelot.kube.agent.pod_controller import PodController
from corelot.kube.agent.runtime import RuntimeConnection

Features = Sequence[HostFeature[BaseController]]
ListPods = Callable[[], Awaitable[tuple[list[Pod], Namespaces]]]


class NodeHost(Protocol):
    """A Kubernetes node's machine and container runtime."""

    cache: NodeCache

    @property
    def enforcer(self) -> PodEnforcer: ...

    @property
    def machine(self) -> Machine: ...

    def features(self, home: Home, store: Store, *, observe: bool) -> Features:
        """Return them with no pause or cap of an earlier agent left in force."""

    def runtime(self, pods: PodController, problems: Problems) -> RuntimeConnection: ...

    async def unpin(self, list_pods: ListPods, unpinned: list[str]) -> None:
        """Give each container back what the kubelet gave it, and add its id to `unpinned`."""
