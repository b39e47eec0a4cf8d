"""Update containers at a time of our own choosing.

The runtime lists its containers to each new plugin, and takes updates in the reply. On that path
it takes its locks in the safe order, so each delivery is a new connection.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from corelot.kube.agent.nri.messages import Empty, Event, Message, Subscription, Updates
from corelot.kube.agent.nri.ttrpc import Handlers, NriError, converse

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

    handshake = {"Configure": configure, "Synchronize": take_listing, "Shutdown": _ignore}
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


class UpdateConnection:
    """The second connection to the runtime, which only carries updates."""

    def __init__(self, socket: Path) -> None:
        self._socket = socket
        self._last: asyncio.Task[None] | None = None

    async def deliver(self, synchronize: Callable[[bytes], Updates]) -> None:
        """Nothing says when the runtime has read a reply, so a connection lasts until the next."""
        # No events at all would mean all of them.
        events, handlers = [Event.REMOVE_POD], {"StateChange": _ignore}
        talk = await join(self._socket, "51", events, synchronize, handlers)
        self.close()
        self._last = talk

    def close(self) -> None:
        last, self._last = self._last, None
        if last and not last.cancel():
            with suppress(NriError):
                last.result()


async def _ignore(_: bytes) -> Message:
    return Empty()
