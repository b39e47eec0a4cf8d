"""Keep the memory that services request out of the reach of reclaimed work."""

from corelot.agent.controller import Controller
from corelot.agent.features.base import HostFeature


class MemoryProtectionFeature(HostFeature[Controller]):
    """The limit on batch follows its use, so it must not last without an agent."""

    def start(self, controller: Controller) -> None:
        self._controller = controller
        self._protect(limit_batch=False)

    async def run(self) -> None:
        try:
            while True:
                await self._controller.next_sample()
                self._protect(limit_batch=bool(self._controller.state.reclaimed))
        finally:
            self._protect(limit_batch=False)

    def _protect(self, *, limit_batch: bool) -> None:
        controller = self._controller
        memory = sum(each.protected_memory for each in controller.wanted.values())
        with controller.problems.recording("memory protection"):
            controller.enforcer.protect(memory, limit_batch=limit_batch)
