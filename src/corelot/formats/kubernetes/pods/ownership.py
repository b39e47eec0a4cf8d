"""Which controller answers for which pod, when the files may hold only part of the chain."""

from collections.abc import Iterable, Iterator

from corelot.formats.kubernetes.index import Key, Kind
from corelot.formats.kubernetes.pods.controllers import PodOwner
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.model.selectors import Labels, SelectorIndex

_TEMPLATE_HASH = "pod-template-hash"


class Ownership:
    """Finds a pod's controller by owner reference, by name or by selector."""

    def __init__(self, controllers: Iterable[PodOwner]) -> None:
        self._controllers = {each.key: each for each in controllers}
        self._by_namespace: dict[str, SelectorIndex[Key]] = {}
        for key, controller in self._controllers.items():
            if controller.selector:
                index = self._by_namespace.setdefault(key.namespace, SelectorIndex())
                index.add(controller.selector, key)
        self._deployments = {
            key: deployment
            for key, controller in self._controllers.items()
            if key.kind == Kind.REPLICA_SET and (deployment := self._deployment_over(controller))
        }

    def top(self, key: Key) -> Key:
        """Return the Deployment over a ReplicaSet, in the files or not; else the key itself."""
        return self._deployments.get(key, key)

    def in_charge(self, key: Key) -> PodOwner | None:
        """Return the controller whose count of replicas holds for the pods of this one."""
        return self._controllers.get(self.top(key)) or self._controllers.get(key)

    def owner_of(self, pod: Pod) -> Key | None:
        owner, labels = pod.owner, pod.template.labels
        if owner is None:
            return self._adopter(pod)
        if owner.kind != Kind.REPLICA_SET or owner in self._controllers:
            return owner
        # A Deployment names each of its ReplicaSets after itself and the template's hash.
        if _TEMPLATE_HASH in labels and owner.name.endswith(suffix := f"-{labels[_TEMPLATE_HASH]}"):
            return Key(Kind.DEPLOYMENT, owner.namespace, owner.name.removesuffix(suffix))
        selecting = list(self._deployments_selecting(owner.namespace, labels))
        namesakes = [each for each in selecting if owner.name.rpartition("-")[0] == each.name]
        return next(iter(namesakes + selecting), owner)

    def _adopter(self, pod: Pod) -> Key | None:
        labels = pod.template.labels
        for key in self._selecting(pod.key.namespace, labels):
            if key.kind == Kind.STATEFUL_SET and pod.key.name.rpartition("-")[0] != key.name:
                continue
            # The ReplicaSets of a Deployment select by the hash as well.
            if key.kind != Kind.DEPLOYMENT or _TEMPLATE_HASH in labels:
                return key
        return None

    def _deployment_over(self, replica_set: PodOwner) -> Key | None:
        if owner := replica_set.owner:
            return owner if owner.kind == Kind.DEPLOYMENT else None
        return next(
            self._deployments_selecting(replica_set.key.namespace, replica_set.labels), None
        )

    def _deployments_selecting(self, namespace: str, labels: Labels) -> Iterator[Key]:
        return (key for key in self._selecting(namespace, labels) if key.kind == Kind.DEPLOYMENT)

    def _selecting(self, namespace: str, labels: Labels) -> Iterable[Key]:
        index = self._by_namespace.get(namespace)
        return index.selecting(labels) if index else ()
