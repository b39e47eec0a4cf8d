"""Serve a daemon's metrics and health, on a TCP port if one is configured."""

import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from corelot.daemon.metrics import Metric, exposition
from corelot.model.errors import InputError

Address = tuple[str, int]


async def serve_at(
    address: Address, application: web.Application, key: str, tls: ssl.SSLContext | None = None
) -> web.AppRunner:
    """The host `::` stands for all addresses, of IPv4 too. `key` is what gave the address."""
    server, (host, port) = web.AppRunner(application, access_log=None), address
    await server.setup()
    try:
        await web.TCPSite(server, None if host == "::" else host, port, ssl_context=tls).start()
    except OSError as error:
        await server.cleanup()
        cause = f"cannot listen on {host}:{port} ({error.strerror})"
        raise InputError(f"{key}: {cause}; choose another address") from None
    return server


class Monitoring:
    """The routes `/metrics` and `/healthz`, and their listener."""

    def __init__(
        self, problems: Callable[[], list[str]], metrics: Callable[[], Iterable[Metric]], key: str
    ) -> None:
        """`key` is the setting or flag that gives the address."""
        self._problems, self._metrics, self._key = problems, metrics, key
        self._address: Address | None = None
        self._server: web.AppRunner | None = None
        self.routes = [web.get("/metrics", self._scrape), web.get("/healthz", self._health)]

    @asynccontextmanager
    async def serving(self, address: Address | None) -> AsyncIterator[None]:
        await self.listen(address)
        try:
            yield
        finally:
            await self.listen(None)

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
        """Without an address, stop listening."""
        if address == self._address:
            return
        if self._server:
            await self._server.cleanup()
        self._address, self._server = None, None
        if address is None:
            return
        application = web.Application()
        application.add_routes(self.routes)
        self._server = await serve_at(address, application, self._key)
        self._address = address

    async def _scrape(self, _: web.Request) -> web.Response:
        return web.Response(body=exposition(self._metrics()), content_type="text/plain")

    async def _health(self, _: web.Request) -> web.Response:
        problems = self._problems()
        return web.json_response(
            {"healthy": not problems, "problems": problems}, status=503 if problems else 200
        )
