"""Stand for leader, serve a term, and stand again, until a signal."""

import asyncio
import logging
import secrets
import signal
import socket
from contextlib import AsyncExitStack
from pathlib import Path

from aiohttp import web

from corelot.daemon.http import Address, listen_at
from corelot.kube.client.api import Api, connect
from corelot.kube.client.lease import Lease
from corelot.kube.manifests.scheduler import NAME
from corelot.kube.scheduler.scheduler import Scheduler, SchedulerOptions
from corelot.model.version import __version__

log = logging.getLogger(__name__)


async def serve(
    kubeconfig: Path | None,
    options: SchedulerOptions,
    namespace: str,
    lease_seconds: float,
    address: Address | None,
) -> None:
    async with AsyncExitStack() as stack:
        api = await stack.enter_async_context(connect(kubeconfig))
        daemon = _Daemon(api, options, namespace, lease_seconds)
        if address:
            await _listen(daemon, address, stack)
        log.info("corelot %s stands for leader at %s", __version__, api.server)
        await daemon.run()


class _Daemon:
    def __init__(
        self, api: Api, options: SchedulerOptions, namespace: str, lease_seconds: float
    ) -> None:
        self._api, self._options = api, options
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._lease = Lease(api, namespace, NAME, self._identity, lease_seconds)
        self.scheduler: Scheduler | None = None

    @property
    def problems(self) -> list[str]:
        return [
            *filter(None, [self._lease.problem]),
            *(self.scheduler.problems if self.scheduler else ()),
        ]

    async def run(self) -> None:
        ended = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, ended.set)
        async with asyncio.TaskGroup() as group:
            terms = group.create_task(self._serve_terms())
            await ended.wait()
            is_quiet = self.scheduler is not None and await self.scheduler.close()
            terms.cancel()
        if is_quiet:
            await self._lease.release()

    async def _serve_terms(self) -> None:
        while True:
            await self._lease.acquire()
            log.info("leading as %s", self._identity)
            self.scheduler = Scheduler(
                self._api, self._options, self._identity, self._lease.is_held
            )
            async with asyncio.TaskGroup() as group:
                work = group.create_task(self.scheduler.run())
                await self._lease.keep()
                work.cancel()
            self.scheduler = None
            log.warning("no longer leading")


async def _listen(daemon: _Daemon, address: Address, stack: AsyncExitStack) -> None:
    async def alive(_: web.Request) -> web.Response:
        """A restart would not bring the API server back, so that is no reason to fail this."""
        return web.json_response({"leading": daemon.scheduler is not None})

    async def health(_: web.Request) -> web.Response:
        problems = daemon.problems
        return web.json_response(
            {"healthy": not problems, "problems": problems}, status=503 if problems else 200
        )

    async def metrics(_: web.Request) -> web.Response:
        from corelot.kube.scheduler.metrics import exposition

        return web.Response(body=exposition(daemon.scheduler), content_type="text/plain")

    routes = {"/livez": alive, "/healthz": health, "/metrics": metrics}
    server = await listen_at(address, [web.get(*route) for route in routes.items()], "--metrics")
    stack.push_async_callback(server.cleanup)
