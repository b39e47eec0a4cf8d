"""Stay connected to the container runtime, whatever its interface."""

import asyncio
import time
from abc import ABC, abstractmethod

from corelot.daemon.problems import Problems
from corelot.model.backoff import Backoff
from corelot.model.errors import CorelotError

RETRIES = Backoff(0.1, 1.0)

_SUBJECT = "the container runtime"
_RESTART_SECONDS = 30.0


class RuntimeConnection(ABC):
    """Follows the runtime's containers, and tells it what they should have."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._is_connected, self._lost = False, float("-inf")
        self.tried = asyncio.Event()
        """Set once the first attempt to connect has had an outcome."""

    @property
    def can_pin(self) -> bool:
        """A runtime that merely restarts still counts."""
        return self._is_connected or time.monotonic() - self._lost < _RESTART_SECONDS

    async def run(self) -> None:
        retries = RETRIES.delays()
        while True:
            try:
                await self._serve()
            except CorelotError as error:
                self._has_failed(str(error))
            if self._is_connected:
                self._is_connected, self._lost, retries = False, time.monotonic(), RETRIES.delays()
            await asyncio.sleep(next(retries))

    @abstractmethod
    async def _serve(self) -> None:
        """Connect, call `_has_connected`, and raise `CorelotError` when the connection ends."""

    def _has_connected(self) -> None:
        self._problems.set(_SUBJECT, None)
        self._is_connected = True
        self.tried.set()

    def _has_failed(self, cause: str) -> None:
        self._problems.set(_SUBJECT, cause)
        self.tried.set()
