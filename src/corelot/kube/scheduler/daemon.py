"""Run the scheduler whenever this process holds the Lease, until a signal."""

import asyncio
import logging
import secrets
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web

from corelot.daemon.metrics import Metric
from corelot.daemon.monitoring import Address, Monitoring
from corelot.kube.client.api import Api, connect
from corelot.kube.client.lease import Lease
from corelot.kube.manifests.scheduler import NAME
from corelot.kube.scheduler.scheduler import Scheduler, SchedulerOptions
from corelot.kube.scheduler.takeover import void_earlier_binds
from corelot.model.version import __version__

log = logging.getLogger(__name__)


async def serve(
    kubeconfig: Path | None,
    options: SchedulerOptions,
    namespace: str,
    lease_seconds: float,
    address: Address | None,
) -> None:
    async with connect(kubeconfig) as api:
        daemon = _Daemon(api, options, namespace, lease_seconds)
        monitoring = Monitoring(daemon.problems, daemon.metrics, "--metrics")
        monitoring.routes.append(web.get("/livez", daemon.alive))
        async with monitoring.serving(address):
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

    def problems(self) -> list[str]:
        return [
            *filter(None, [self._lease.problem]),
            *(self.scheduler.problems if self.scheduler else ()),
        ]

    def metrics(self) -> Iterator[Metric]:
        """The counters start anew each time that it becomes the leader."""
        yield Metric("scheduler_leading", "1 while it leads.", bool(self.scheduler))
        yield from self.scheduler.metrics() if self.scheduler else ()

    async def alive(self, _: web.Request) -> web.Response:
        """A restart would not bring the API server back, so that is no reason to fail this."""
        return web.json_response({"leading": self.scheduler is not None})

    async def run(self) -> None:
        ended = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, ended.set)
        async with asyncio.TaskGroup() as group:
            leading = group.create_task(self._keep_leading())
            await ended.wait()
            is_quiet = self.scheduler is not None and await self.scheduler.close()
            leading.cancel()
        if is_quiet:
            await self._lease.release()

    async def _keep_leading(self) -> None:
        while True:
            await self._lease.acquire()
            log.info("leading as %s", self._identity)
            self.scheduler = Scheduler(
                self._api, self._options, self._identity, self._lease.is_held
            )
            async with asyncio.TaskGroup() as group:
                work = group.create_task(self._lead(self.scheduler))
                await self._lease.keep()
                work.cancel()
            self.scheduler = None
            log.warning("no longer leading")

    async def _lead(self, scheduler: Scheduler) -> None:
        if self._lease.was_taken_over:
            await void_earlier_binds(self._api)
        await scheduler.run()
