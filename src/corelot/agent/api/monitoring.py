"""Metrics and health: always on the agent's socket, and on a port if one is configured."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from corelot.agent.api.status import StatusService
from corelot.daemon.http import Address, listen_at
from corelot.model.errors import InputError


class Monitoring:
    def __init__(self, service: StatusService) -> None:
        self._service = service
        self._address: Address | None = None
        self._server: web.AppRunner | None = None
        self.routes = [web.get("/metrics", self._metrics), web.get("/healthz", self._health)]

    @asynccontextmanager
    async def moving_to(self, address: Address | None) -> AsyncIterator[None]:
        """Listen at another address, and go back to the old one if that or the block fails."""
        before = self._address
        try:
            await self.listen(address)
            yield
        except BaseException:
            with suppress(InputError):
                await self.listen(before)
            raise

    async def listen(self, address: Address | None) -> None:
        if address == self._address:
            return
        if self._server:
            await self._server.cleanup()
        self._address, self._server = None, None
        if address is None:
            return
        server = await listen_at(address, self.routes, "agent.metrics")
        self._address, self._server = address, server

    async def _metrics(self, _: web.Request) -> web.Response:
        from corelot.agent.api.metrics import (
            exposition,  # An agent that nobody scrapes stays smaller.
        )

        return web.Response(body=exposition(self._service), content_type="text/plain")

    async def _health(self, _: web.Request) -> web.Response:
        problems = self._service.problems()
        return web.json_response(
            {"healthy": not problems, "problems": problems}, status=503 if problems else 200
        )
