"""Our advisor as Katalyst's CPUAdvisor service, for a plugin in another process."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import grpc

from corelot.agent.katalyst import rpc
from corelot.agent.katalyst.advisor_session import AdvisorSession
from corelot.agent.katalyst.codec import decode
from corelot.agent.katalyst.constants import USUAL, Timing, shown
from corelot.agent.katalyst.listener import Listener, plugin_socket
from corelot.agent.katalyst.messages import (
    AdviceRequest,
    AdviceResponse,
    Checkpoint,
    ContainerAllocation,
    ContainerAllocations,
    ContainerMetadata,
    Empty,
    RemovePodRequest,
)
from corelot.agent.katalyst.rpc import Context, RpcClient
from corelot.daemon.logging import log_to_standard_error
from corelot.daemon.problems import Problems
from corelot.model.errors import CorelotError, InputError

log = logging.getLogger(__name__)


def serve(service: "AdvisorService", ready: Callable[[], None]) -> None:
    """Run until a signal."""

    async def until_signal() -> None:
        async with service:
            work = asyncio.create_task(service.run())
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, work.cancel)
            ready()
            with suppress(asyncio.CancelledError):
                await work
        # gRPC is still ending its calls, and prints a traceback for each that asyncio cancels.
        if ending := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(ending, timeout=USUAL.deadline)

    log_to_standard_error()
    asyncio.run(until_signal())


class AdvisorService:
    """The gRPC server of `corelot advisor`."""

    def __init__(
        self,
        socket: Path,
        session: AdvisorSession,
        *,
        get_advice: bool = True,
        timing: Timing = USUAL,
    ) -> None:
        self._socket, self._plugin = socket, plugin_socket(socket)
        self._session, self._timing = session, timing
        routes = [
            rpc.ADD_CONTAINER.served_by(self._add_container),
            rpc.REMOVE_POD.served_by(self._remove_pod),
            rpc.LIST_AND_WATCH.streamed_by(self._list_and_watch),
            *([rpc.GET_ADVICE.served_by(self._get_advice)] if get_advice else []),
        ]
        self._listener = Listener(socket, routes)
        self._described: dict[tuple[str, str], ContainerMetadata] = {}
        self._changed = asyncio.Event()
        self._streaming = False
        self._problems = Problems(log_subjects=False)

    async def __aenter__(self) -> Self:
        await self._listener.listen()
        log.info("advising at %s", self._socket)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._listener.close()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._timing.sample)
            self._session.take_sample()
            try:
                await self._listener.listen()
                self._problems.set("socket", None)
            except CorelotError as error:
                self._problems.set("socket", str(error))

    async def _get_advice(self, request: AdviceRequest, _: Context) -> AdviceResponse:
        if not self._streaming:
            self._described.clear()  # The request says it all, and no checkpoint would prune this.
        try:
            for name, gate in request.wanted_gates.items():
                if gate.mandatory:
                    raise InputError(f"corelot lacks the mandatory feature gate {shown(name)}")
            response = await self._session.advise(request)
        except CorelotError as error:
            self._problems.set("plugin", str(error))
            raise
        self._problems.set("plugin", None)
        return response

    async def _add_container(self, container: ContainerMetadata, _: Context) -> Empty:
        if not container.pod_uid or not container.container_name:
            raise InputError("a container needs a pod UID and a name")
        self._described[container.pod_uid, container.container_name] = container
        self._changed.set()
        return Empty()

    async def _remove_pod(self, request: RemovePodRequest, _: Context) -> Empty:
        self._described = {k: v for k, v in self._described.items() if k[0] != request.pod_uid}
        self._changed.set()
        return Empty()

    async def _list_and_watch(self, context: Context) -> None:
        if self._streaming:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, "another plugin has the stream")
        self._streaming = True
        try:
            while True:
                self._changed.clear()
                try:
                    await context.write(await self._session.advise(await self._fetch_state()))
                    self._problems.set("plugin", None)
                except CorelotError as error:
                    self._problems.set("plugin", str(error))
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timing.period):
                        await self._changed.wait()
        finally:
            self._streaming = False

    async def _fetch_state(self) -> AdviceRequest:
        """Join the plugin's checkpoint with what AddContainer told, and forget what has gone."""
        # One that is added during the call may be missing from its answer.
        known = dict(self._described)
        async with RpcClient(self._plugin, self._timing.deadline) as peer:
            groups = decode(Checkpoint, await peer.call(rpc.GET_CHECKPOINT, Empty())).entries
        for (uid, name), container in known.items():
            gone = uid not in groups or name not in groups[uid].entries
            if gone and self._described.get((uid, name)) is container:
                del self._described[uid, name]
        request = AdviceRequest()
        for key, group in groups.items():
            request.entries[key] = joined = ContainerAllocations()
            for part, allocation in group.entries.items():
                metadata = self._described.get((key, part), ContainerMetadata())
                joined.entries[part] = ContainerAllocation(metadata, allocation)
        return request
