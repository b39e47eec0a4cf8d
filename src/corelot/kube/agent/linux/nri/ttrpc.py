"""One connection to the runtime: ttrpc on two channels of a socket.

A plugin registers, and from then on only answers. There is no way to make another call, because
an unsolicited UpdateContainers that meets a pod's event deadlocks containerd.
"""

import asyncio
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, closing
from pathlib import Path

from corelot.formats.kubernetes.scheduler_contract import PLUGIN_NAME
from corelot.kube.agent.linux.nri.messages import (
    Answer,
    Call,
    Message,
    Registration,
    Status,
    decode,
    encode,
)
from corelot.model.errors import CorelotError
from corelot.model.quantity import MIB, format_bytes

Handlers = Mapping[str, Callable[[bytes], Awaitable[Message]]]

SERVED, CALLED = 1, 2  # The channels on which the runtime calls us, and we call it.
REQUEST, RESPONSE = 1, 2

MAX_MESSAGE_BYTES = 256 * MIB  # containerd 1.7 does not keep to ttrpc's 4 MiB.

_FRAME, _HEADER = struct.Struct(">II"), struct.Struct(">IIBB")
_FIRST_FRAME = 4096  # A longer one is never answered.
_FAILED_PRECONDITION, _UNIMPLEMENTED = 9, 12


class NriError(CorelotError):
    """The connection to the runtime has failed."""


async def converse(socket: Path, index: str, handlers: Handlers) -> None:
    """Register and answer, until `NriError`. A handler refuses by raising `CorelotError`."""
    try:
        reader, writer = await asyncio.open_unix_connection(socket)
        with closing(writer):
            hello = encode(Registration(PLUGIN_NAME, index))
            call = Call("nri.pkg.api.v1alpha1.Runtime", "RegisterPlugin", hello)
            writer.write(framed(CALLED, 1, REQUEST, call))
            async with aclosing(messages(reader)) as arriving:
                async for channel, stream, body in arriving:
                    if channel == SERVED:
                        answer = await _answer(handlers, decode(Call, body))
                        writer.write(framed(SERVED, stream, RESPONSE, answer))
                        await writer.drain()
                    elif (status := decode(Answer, body).status).code:
                        raise NriError(f"the runtime refused the plugin: {status.text}")
    except asyncio.IncompleteReadError:
        raise NriError(f"{socket}: the runtime closed the connection") from None
    except FileNotFoundError:
        raise NriError(f"there is no {socket}; turn NRI on in the container runtime") from None
    except (OSError, CorelotError) as error:
        raise NriError(f"{socket}: {getattr(error, 'strerror', None) or error}") from None


def framed(channel: int, stream: int, kind: int, message: Message) -> bytes:
    body = encode(message)
    data = _HEADER.pack(len(body), stream, kind, 0) + body
    parts = filter(None, (data[:_FIRST_FRAME], data[_FIRST_FRAME:]))
    return b"".join(_FRAME.pack(channel, len(part)) + part for part in parts)


async def messages(reader: asyncio.StreamReader) -> AsyncGenerator[tuple[int, int, bytes], None]:
    """Yield the channel, stream and body of each. A channel is a stream of bytes, cut anywhere."""
    pending = {SERVED: bytearray(), CALLED: bytearray()}
    while True:
        channel, size = _FRAME.unpack(await reader.readexactly(_FRAME.size))
        if channel not in pending:
            raise NriError("what answers there does not speak NRI")
        _check_size(size)
        data = pending[channel]
        data += await reader.readexactly(size)
        while len(data) >= _HEADER.size:
            size, stream, _, _ = _HEADER.unpack_from(data)
            _check_size(size)
            if len(data) < (end := _HEADER.size + size):
                break
            body = bytes(data[_HEADER.size : end])
            del data[:end]
            yield channel, stream, body


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        most = format_bytes(MAX_MESSAGE_BYTES)
        raise NriError(f"the runtime announces a message of {size:,} bytes; the most is {most}")


async def _answer(handlers: Handlers, call: Call) -> Answer:
    if call.method not in handlers:  # On this code, a newer runtime falls back to StateChange.
        return Answer(Status(_UNIMPLEMENTED, f"corelot does not implement {call.method}"))
    try:
        return Answer(payload=encode(await handlers[call.method](call.payload)))
    except CorelotError as error:
        return Answer(Status(_FAILED_PRECONDITION, f"corelot: {error}"))
