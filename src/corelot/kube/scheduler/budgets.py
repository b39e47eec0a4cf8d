"""PodDisruptionBudgets, and which pods they let go. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from corelot.formats.kubernetes.fields import read_selector
from corelot.formats.kubernetes.pods.pod import Pod
from corelot.formats.text import fields
from corelot.formats.text.fields import optional
from corelot.kube.client.api import Object
from corelot.model.errors import InputError
from corelot.model.selectors import Selector, selects


class _Budget(NamedTuple):
    selector: Selector
    allowed: int


class Budgets:
    """The budgets of each namespace."""

    def __init__(self) -> None:
        self._by_namespace: defaultdict[str, dict[str, _Budget]] = defaultdict(dict)
        self._namespaces: dict[str, str] = {}

    def take(self, uid: str, value: Object | None) -> None:
        if uid in self._namespaces:
            del self._by_namespace[self._namespaces.pop(uid)][uid]
        try:
            selector = optional(value or {}, "spec.selector", read_selector, None)
        except InputError:
            return  # The API server still refuses an eviction that it forbids.
        if value and selector is not None:
            allowed = optional(value, "status.disruptionsAllowed", fields.integer, 0)
            self._namespaces[uid] = namespace = value["metadata"]["namespace"]
            self._by_namespace[namespace][uid] = _Budget(selector, allowed)

    def evictable(self, pods: Iterable[Pod]) -> list[Pod]:
        """Return those that may all go, taken in order. One that is terminating costs nothing."""
        found, spent = [], Counter[str]()
        for pod in pods:
            own = {} if pod.terminating else self._by_namespace.get(pod.key.namespace, {})
            covering = [uid for uid, e in own.items() if selects(e.selector, pod.template.labels)]
            if all(spent[uid] < own[uid].allowed for uid in covering):
                found.append(pod)
                spent.update(covering)
        return found
