"""Run a daemon's loops together."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

Loop = Callable[[], Coroutine[None, None, None]]


class Loops:
    """A loop that fails ends them all, so that no daemon stays half alive."""

    def __init__(self) -> None:
        self.finished = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self, *loops: Loop) -> None:
        """Return once they have been told to finish, and have ended."""
        async with asyncio.TaskGroup() as group:
            self._tasks = [group.create_task(loop()) for loop in loops]
            await self.finished.wait()
            self.cancel()

    def finish(self) -> None:
        self.finished.set()

    async def stop(self) -> None:
        """Cancel them, and return once they have ended."""
        self.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def cancel(self) -> None:
        """Finish, and let no loop take another step."""
        self.finish()
        for task in self._tasks:
            task.cancel()


async def first_of(*waits: Coroutine[Any, Any, None]) -> None:
    """Wait for one of them, and for the others to have been cancelled."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(wait) for wait in waits]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
