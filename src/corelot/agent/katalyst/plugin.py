"""The agent as Katalyst's CPU plugin: it reports what runs, and takes an outside advisor's sizes.

Nothing in the agent waits for this. While no advice applies, the built-in advisor takes over.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

from corelot.agent.controller import BaseController
from corelot.agent.katalyst import checkpoint, rpc
from corelot.agent.katalyst.checkpoint import Containers, Identities, made_up_identities
from corelot.agent.katalyst.codec import decode
from corelot.agent.katalyst.constants import USUAL, Timing
from corelot.agent.katalyst.decode_advice import decode_advice
from corelot.agent.katalyst.listener import Listener, plugin_socket
from corelot.agent.katalyst.messages import (
    AdviceResponse,
    Checkpoint,
    Empty,
    RemovePodRequest,
)
from corelot.agent.katalyst.rpc import Context, RpcClient, UnimplementedError
from corelot.agent.loops.advice import AdviceLoop
from corelot.agent.state.agent_state import State
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import StaleAdviceError
from corelot.model.errors import CorelotError

log = logging.getLogger(__name__)

_SUBJECT = "the outside advisor"


class KatalystPlugin:
    """Asks an outside advisor for advice, as Katalyst's CPU plugin does."""

    def __init__(
        self,
        controller: BaseController,
        advice_loop: AdviceLoop,
        advisor: Path,
        timing: Timing = USUAL,
        identify: Callable[[State], Identities] = made_up_identities,
    ) -> None:
        self._controller, self._advice_loop = controller, advice_loop
        self._advisor, self._timing, self._identify = advisor, timing, identify
        routes = [rpc.GET_CHECKPOINT.served_by(self._checkpoint)]
        self._listener = Listener(plugin_socket(advisor), routes)
        self._stale_in_a_row = 0
        self._in_force = False

    async def __aenter__(self) -> Self:
        await self._listener.listen()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._listener.close()

    async def run(self) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            try:
                await self._converse()
            except CorelotError as error:
                self._report(str(error))
            except Exception as error:  # A fault here must not take the agent with it.
                log.exception("the conversation with the advisor failed")
                self._report(repr(error))
            failures = self._timing.failures_after(failures, lasted=time.monotonic() - began)
            await asyncio.sleep(self._timing.retry.after(failures))

    @property
    def _pods(self) -> Identities:
        return self._identify(self._controller.state)

    @property
    def _containers(self) -> Containers:
        return checkpoint.containers(self._controller.state, self._pods)

    async def _checkpoint(self, _: Empty, __: Context) -> Checkpoint:
        return checkpoint.checkpoint(self._controller.state, self._pods)

    async def _converse(self) -> None:
        self._stale_in_a_row = 0
        async with RpcClient(
            self._advisor, self._timing.deadline, [rpc.SUPPORTS_GET_ADVICE]
        ) as peer:
            with suppress(UnimplementedError):
                await self._keep_asking(peer)
            await self._push_and_watch(peer)

    async def _keep_asking(self, peer: RpcClient) -> NoReturn:
        while True:
            state, told = self._controller.state, self._containers
            reply = await peer.call(rpc.GET_ADVICE, checkpoint.advice_request(state, self._pods))
            self._take(reply, asked=state.node_state)
            # An advisor that is stale again, though nothing has changed, is not worth hurrying.
            if self._stale_in_a_row != 1:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timing.period):
                        await self._change_from(told)

    async def _push_and_watch(self, peer: RpcClient) -> None:
        await self._listener.listen()  # The advisor dials back, and may have swept the folder.
        pushed = await self._push(peer, {})
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._keep_pushing(peer, pushed))
                async for message in peer.watch(rpc.LIST_AND_WATCH, self._timing.silence):
                    self._take(message)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _keep_pushing(self, peer: RpcClient, pushed: Containers) -> NoReturn:
        while True:
            await self._change_from(pushed)
            pushed = await self._push(peer, pushed)

    async def _push(self, peer: RpcClient, pushed: Containers) -> Containers:
        """Send what differs from `pushed`, and return what the advisor then knows."""
        wanted = self._containers
        for uid, old in pushed.items():
            # An advisor need not expect a pod to change its class.
            levels = {each.qos_level for each in (*old.values(), *wanted.get(uid, {}).values())}
            if uid not in wanted or len(levels) > 1:
                await peer.call(rpc.REMOVE_POD, RemovePodRequest(uid))
        for uid, new in wanted.items():
            for container in new.values() if new != pushed.get(uid) else ():
                await peer.call(rpc.ADD_CONTAINER, container)
        return wanted

    async def _change_from(self, known: Containers) -> None:
        while self._containers == known:
            await self._controller.next_change()
            await asyncio.sleep(self._timing.gathering)

    def _take(self, message: bytes, asked: NodeState | None = None) -> None:
        try:
            response = decode(AdviceResponse, message)
            self._advice_loop.offer(
                decode_advice(response, self._controller.state.node_state, self._pods, asked)
            )
        except CorelotError as error:
            self._stale_in_a_row = (
                self._stale_in_a_row + 1 if isinstance(error, StaleAdviceError) else 0
            )
            if self._stale_in_a_row == 1:  # Work comes and goes, so once is no fault.
                log.info("dropped stale advice: %s", error)
            else:
                self._report(f"its advice was dropped: {error}")
            return
        if not self._in_force:
            log.info("taking advice from %s", self._advisor)
        self._stale_in_a_row, self._in_force = 0, True
        self._controller.problems.set(_SUBJECT, None)

    def _report(self, problem: str) -> None:
        self._in_force = False
        self._controller.problems.set(_SUBJECT, problem)
