"""Register with the runtime, which then lists its containers and takes updates in the reply."""

import asyncio
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from corelot.formats.kubernetes.pods.pod import Pod
from corelot.formats.kubernetes.scheduler_contract import seconds_since
from corelot.kube.agent.linux.nri.messages import Empty, Event, Message, Subscription, Updates
from corelot.kube.agent.linux.nri.ttrpc import Handlers, NriError, converse

TOLERATED_WAIT_SECONDS = 5.0
_HANDSHAKE_SECONDS = 60


async def join(
    socket: Path,
    index: str,
    events: list[Event],
    synchronize: Callable[[bytes], Updates],
    handlers: Handlers,
) -> asyncio.Task[None]:
    """Return the conversation once it has answered the last part of Synchronize."""
    synchronized = asyncio.get_running_loop().create_future()

    async def configure(_: bytes) -> Message:
        return Subscription(sum(1 << (event - 1) for event in events))

    async def take_listing(payload: bytes) -> Message:
        if not (reply := synchronize(payload)).more and not synchronized.done():
            synchronized.set_result(None)
        return reply

    handshake = {"Configure": configure, "Synchronize": take_listing, "Shutdown": ignore}
    talk = asyncio.create_task(converse(socket, index, {**handshake, **handlers}))
    try:
        either = [talk, synchronized]
        await asyncio.wait(either, timeout=_HANDSHAKE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if talk.done():
            talk.result()
        if not synchronized.done():
            raise NriError(f"{socket}: the runtime has not listed its containers")
    except BaseException:
        talk.cancel()
        raise
    return talk


def slow_to_stop(pods: Iterable[Pod], seconds: float) -> list[Pod]:
    """Return the pods that may take longer than this to stop.

    containerd has a new plugin wait for every container that is stopping, and meanwhile starts
    and stops no other.
    """
    then = time.time() + seconds
    stopping = (pod for pod in pods if pod.killed_at and pod.phase == "Running")
    return [pod for pod in stopping if not seconds_since(pod.killed_at, then)]


async def ignore(_: bytes) -> Message:
    return Empty()
