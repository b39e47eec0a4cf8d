"""Do for all of systemd's units what no change of state asks for, and restore them in the end."""

import asyncio

from corelot.agent.controller import Controller
from corelot.agent.features.base import HostFeature
from corelot.agent.home import Home
from corelot.agent.store.state_store import Store
from corelot.host.linux.units.overrides import OriginalUnit, UnitOverrides
from corelot.host.linux.units.registry import UnitRegistry
from corelot.model.backoff import Backoff

_RECONCILE_SECONDS, _RETRY = 0.5, Backoff(1.0, 60.0)


class UnitsFeature(HostFeature[Controller]):
    """The runtime properties that corelot sets on units."""

    def __init__(self, home: Home, store: Store, boot: str, *, observe: bool) -> None:
        overrides = UnitOverrides(store.undo_journal("units", boot, OriginalUnit), str(home.path))
        self.registry = UnitRegistry(overrides, observe=observe)

    def start(self, controller: Controller) -> None:
        self._controller = controller

    async def run(self) -> None:
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self._reconcile())
            loops.create_task(self._retry_restoring())

    def restore(self) -> list[str]:
        return self.registry.restore_all_but({})

    def close(self) -> None:
        self.registry.close()

    async def _reconcile(self) -> None:
        controller = self._controller
        try:
            while True:
                failures = self.registry.reconcile()
                controller.problems.set("units that run", "; ".join(failures))
                if failures or controller.state.units:
                    await asyncio.sleep(_RECONCILE_SECONDS)
                else:
                    await controller.next_change()
        finally:
            self.registry.stop_reconciling()

    async def _retry_restoring(self) -> None:
        """Keep trying for units that were let go while systemd did not answer."""
        controller, failures = self._controller, 0
        while True:
            left = self.registry.restore_all_but(controller.state.units)
            controller.problems.set("units", "; ".join(left))
            failures = failures + 1 if left else 0
            await (asyncio.sleep(_RETRY.after(failures)) if left else controller.next_change())
