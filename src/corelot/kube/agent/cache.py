"""The pods of this node as the API server has them, and their containers as the runtime has."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from corelot.formats.kubernetes.pods.pod import Pod
from corelot.kube.agent.container_resources import Container, ContainerResources, Namespaces
from corelot.model.selectors import Labels


class NodeCache:
    """Only the informer and the connection to the runtime write here."""

    def __init__(self, namespace_selector: Labels) -> None:
        self.namespaces = Namespaces({}, namespace_selector)
        self._pods: dict[str, Pod] = {}
        self._containers: dict[str, Container] = {}
        self.pods: Mapping[str, Pod] = self._pods
        """By uid."""
        self.containers: Mapping[str, Container] = self._containers
        self.has_listed_containers = False

    def by_pod(self) -> dict[str, list[Container]]:
        """Group the containers by the uid that their pod has in the API server."""
        mirrors = {pod.mirrors: uid for uid, pod in self.pods.items() if pod.mirrors}
        grouped = defaultdict(list)
        for each in self.containers.values():
            uid = each.pod if each.pod in self.pods else mirrors.get(each.pod, each.pod)
            grouped[uid].append(each)
        return dict(grouped)

    def set_pod(self, uid: str, pod: Pod | None) -> None:
        if pod:
            self._pods[uid] = pod
        else:
            del self._pods[uid]

    def replace_containers(self, containers: Iterable[Container]) -> None:
        self._containers.clear()
        self._containers.update((each.id, each) for each in containers)
        self.has_listed_containers = True

    def add_container(self, container: Container) -> None:
        self._containers[container.id] = container

    def update_container(self, key: str, resources: ContainerResources) -> None:
        if container := self._containers.get(key):
            container.resources = resources.over(container.resources)

    def remove_container(self, key: str) -> None:
        self._containers.pop(key, None)

    def remove_sandbox(self, sandbox: str) -> None:
        for key in [key for key, each in self._containers.items() if each.sandbox == sandbox]:
            del self._containers[key]
