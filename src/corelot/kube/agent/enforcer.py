"""What the enforcers of all operating systems have in common."""

from abc import abstractmethod

from corelot.agent.state.agent_state import State
from corelot.daemon.problems import Problems
from corelot.host.enforcer import BaseEnforcer
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import Container


class PodEnforcer(BaseEnforcer):
    """Gives the containers of a node what they should have."""

    interface: str
    """The runtime's interface that it uses."""

    def __init__(self, cache: NodeCache) -> None:
        self._cache = cache
        self.observing = ""
        """Why it changes nothing, if it does not."""
        self.warning_by_subject = Problems(log_subjects=False)
        """What is missing or passed over, by subject. Unlike a problem, it fails no probe."""
        self._uids: dict[str, str] = {}
        self._by_pod: dict[str, list[Container]] = {}

    @property
    def method(self) -> str:
        return "none" if self.observing else self.interface

    @property
    def warnings(self) -> list[str]:
        observing = [f"only observing, because {self.observing}"] * bool(self.observing)
        return [*observing, *self.warning_by_subject.values()]

    def follow(self, state: State) -> None:
        """Apply what is wanted, after any change of the state, the pods or the containers."""
        self._uids = {name: each.pod for name, each in state.instances.items()}
        self._by_pod = self._cache.by_pod()

    @abstractmethod
    def is_confirmed(self, name: str) -> bool:
        """Tell whether the containers of an instance are known to have what they should."""

    def _containers_of(self, name: str) -> list[Container]:
        return self._by_pod.get(self._uids.get(name, ""), [])
