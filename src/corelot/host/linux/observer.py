"""An enforcer that follows processes, and changes nothing about them."""

from collections.abc import Mapping, Sequence

from corelot.host.enforcer import AGENT, EnforceResult, ResourceSpec
from corelot.host.linux import choose_enforcer
from corelot.host.linux.affinity.enforcer import AffinityEnforcer


class Observer(AffinityEnforcer):
    """An enforcer that measures, and changes nothing."""

    method = "observe"

    def __init__(self, name: str, on_shutdown: Sequence[str]) -> None:
        super().__init__("it observes")
        self.warnings = []
        self._name, self._on_shutdown, self._has_commands = name, on_shutdown, False

    def adopt(self, name: str, wanted: ResourceSpec) -> None:
        self._stop_at_shutdown()
        super().adopt(name, wanted)

    async def enter(self, name: str, wanted: ResourceSpec) -> list[str]:
        if name == AGENT:
            return []
        self._stop_at_shutdown()
        self._trees.track(name, wanted.process, has_descendants=False)
        self._given[name] = wanted.cpus
        return [f"the agent only observes, so this is not confined to CPUs {wanted.cpus}"]

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        self._trees.refresh()
        return EnforceResult()

    def close(self) -> None:
        choose_enforcer.cancel_shutdown(self._name)

    def _stop_at_shutdown(self) -> None:
        """One that only watches units has nothing to stop, and makes no unit for that."""
        if not self._has_commands:
            self._has_commands = True
            self.warnings += choose_enforcer.stop_at_shutdown(self._name, self._on_shutdown)
