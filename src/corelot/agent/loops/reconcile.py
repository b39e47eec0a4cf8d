"""The agent's rounds: follow the machine, repair drift, keep the logs in bounds."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable

from corelot.agent.controller import BaseController
from corelot.agent.home import Home
from corelot.agent.process import logs

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
# Checking a few in turn keeps the idle cost the same however many there are.
CHECKS_PER_TICK = 10


class Reconciler:
    """The loop that runs each second, whether or not anything has changed."""

    def __init__(self, controller: BaseController, home: Home) -> None:
        self._controller, self._home = controller, home
        self._turns: deque[str] = deque()
        self.before_each: list[Callable[[], Awaitable[None]]] = []
        self.last_tick = self._pruned = time.monotonic()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for step in self.before_each:
                await step()
            self._controller.repair_store()
            with self._controller.problems.recording("the machine"):
                self._controller.follow_machine()
            names = self._next_turn()
            # Frozen on cgroup v1, a process that was killed dies only when someone looks.
            paused = (name for name, each in self._controller.wanted.items() if each.paused)
            self._controller.repair({*names, *paused, *self._controller.problems})
            await self._rotate_logs(names)
            if time.monotonic() - self._pruned >= logs.PRUNE_SECONDS:
                await self._prune_logs()
            self.last_tick = time.monotonic()

    def _next_turn(self) -> list[str]:
        if not self._turns:
            self._turns.extend(self._controller.wanted)
        return [self._turns.popleft() for _ in range(min(CHECKS_PER_TICK, len(self._turns)))]

    async def _rotate_logs(self, names: list[str]) -> None:
        problem = None
        for path in (self._home.agent_log, *map(self._home.log_of, names)):
            try:
                if logs.is_due(path):
                    await asyncio.to_thread(logs.rotate, path)
            except OSError as error:
                problem = f"cannot rotate {path}: {error.strerror}"
        self._controller.problems.set("the logs", problem)

    async def _prune_logs(self) -> None:
        controller, self._pruned = self._controller, time.monotonic()
        with controller.problems.recording("old logs"):
            known = controller.state.instances
            for path in await asyncio.to_thread(logs.surplus, self._home.logs, known):
                if logs.instance_of(path) not in controller.state.instances:  # It may be back.
                    path.unlink(missing_ok=True)
                    log.info("deleted %s, to keep old logs within their bounds", path)
