"""Admit each `corelot run`: at once, once reclaimed work has made way, or when there is room."""

from collections.abc import Callable, Collection

from corelot.agent.controller import Controller
from corelot.agent.state import attachment
from corelot.agent.state.attachment import NoRoomError
from corelot.agent.state.events import Event, Kind
from corelot.host.enforcer import ProcessId
from corelot.host.platform import platform
from corelot.model.errors import CorelotError
from corelot.model.refusal import Refusal
from corelot.model.workload import Workload


class RunAdmission:
    """Nothing here is stored, since a command that waits ends with its connection."""

    def __init__(self, controller: Controller, prepare: Callable[[], None]) -> None:
        """`prepare` is called before each try, and may raise."""
        self._controller, self._prepare = controller, prepare
        self._waiting: dict[str, tuple[Refusal, ProcessId]] = {}

    @property
    def waiting(self) -> dict[str, Refusal]:
        found = self._waiting.items()
        return {name: refusal for name, (refusal, caller) in found if platform.is_alive(caller)}

    def cancel(self, names: Collection[str]) -> None:
        """Their callers hear of it at the next change of state."""
        self._controller.record(
            Event(n, Kind.STOP, "it was stopped while it waited") for n in names
        )
        self._waiting = {name: each for name, each in self._waiting.items() if name not in names}

    async def admit(self, workload: Workload, process: ProcessId) -> None:
        """Attach a process, once the reclaimed work that is in its way has ended."""
        controller, name = self._controller, workload.instance_name(0)
        with controller.admitting():
            expecting = attachment.expect(controller.state, workload, process)
            if expecting is controller.state:
                controller.commit(attachment.attach(controller.state, workload, process))
                return
            controller.commit(expecting)
        try:
            await controller.until(lambda state: name not in state.awaiting)
            self._prepare()
            with controller.admitting():
                controller.commit(attachment.attach(controller.state, workload, process))
        finally:
            if name in controller.state.expected:
                controller.commit(attachment.no_longer_expected(controller.state, name))

    async def admit_in_turn(self, workload: Workload, process: ProcessId) -> None:
        """Those that wait are woken, and so get their try, in the order in which they came."""
        controller, name = self._controller, workload.instance_name(0)
        if name in self.waiting:
            raise CorelotError(f"another {workload.name} waits for room; use another --name")
        try:
            while platform.is_alive(process):
                try:
                    return await self.admit(workload, process)
                except NoRoomError as error:
                    attachment.check_fits_alone(controller.state, workload)
                    if name not in self._waiting:
                        controller.record([Event(name, Kind.QUEUE, f"it {error.refusal.message}")])
                    self._waiting[name] = error.refusal, process
                await controller.next_change()
                self._prepare()
                if name not in self._waiting:
                    break
            raise CorelotError("it was stopped while it waited for room")
        finally:
            self._waiting = {n: each for n, each in self._waiting.items() if each[1] != process}
