"""The methods of the two services, and how to call them."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar
from urllib.parse import quote

import grpc

from corelot.agent.katalyst.codec import decode, encode
from corelot.agent.katalyst.messages import (
    AdviceRequest,
    AdviceResponse,
    Checkpoint,
    ContainerMetadata,
    Empty,
    Message,
    RemovePodRequest,
)
from corelot.model.errors import CorelotError

Q = TypeVar("Q", bound=Message)
R = TypeVar("R", bound=Message)
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

SUPPORTS_GET_ADVICE = ("supports_get_advice", "true")

_CHANNEL_OPTIONS = (
    ("grpc.default_authority", "localhost"),  # By default it is the path, which is no host name.
    ("grpc.use_local_subchannel_pool", 1),  # Or a new channel would inherit gRPC's own back-off.
)
_PLAIN_CAUSES = {
    grpc.StatusCode.UNAVAILABLE: "nothing listens there, or the connection broke",
    grpc.StatusCode.DEADLINE_EXCEEDED: "no answer came in time",
}


class CallError(CorelotError):
    """A call has failed."""


class UnimplementedError(CallError):
    """The peer does not have the method."""


@dataclass(frozen=True)
class Method(Generic[Q, R]):
    """One method of the protocol, with the types of its messages."""

    service: str
    name: str
    request: type[Q]
    reply: type[R]

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"

    def served_by(self, answer: Callable[[Q, Context], Awaitable[R]]) -> grpc.GenericRpcHandler:
        async def handle(data: bytes, context: Context) -> bytes:
            try:
                return encode(await answer(decode(self.request, data), context))
            except CorelotError as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

        return self._route(grpc.unary_unary_rpc_method_handler(handle))

    def streamed_by(self, send: Callable[[Context], Awaitable[None]]) -> grpc.GenericRpcHandler:
        """`send` writes its messages to the context. The request, which is empty, is not read."""

        async def handle(_: bytes, context: Context) -> None:
            await send(context)

        handler: Any = grpc.unary_stream_rpc_method_handler(handle, response_serializer=encode)
        return self._route(handler)

    def _route(self, handler: "grpc.RpcMethodHandler[Any, Any]") -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(self.service, {self.name: handler})


_ADVISOR, _PLUGIN = "cpuadvisor.CPUAdvisor", "cpuadvisor.CPUPlugin"
ADD_CONTAINER = Method(_ADVISOR, "AddContainer", ContainerMetadata, Empty)
REMOVE_POD = Method(_ADVISOR, "RemovePod", RemovePodRequest, Empty)
LIST_AND_WATCH = Method(_ADVISOR, "ListAndWatch", Empty, AdviceResponse)
GET_ADVICE = Method(_ADVISOR, "GetAdvice", AdviceRequest, AdviceResponse)
GET_CHECKPOINT = Method(_PLUGIN, "GetCheckpoint", Empty, Checkpoint)


class RpcClient:
    """One connection to the other side. Replies stay bytes, so a bad one ends no stream."""

    def __init__(
        self, socket: Path, deadline: float, metadata: Sequence[tuple[str, str]] = ()
    ) -> None:
        self._socket, self._deadline, self._metadata = socket, deadline, tuple(metadata)
        address = f"unix:{quote(os.fsencode(socket))}"
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)

    async def __aenter__(self) -> "RpcClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close(None)

    async def call(self, method: Method[Q, R], request: Q) -> bytes:
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        send = self._channel.unary_unary(method.path)
        try:
            return await send(encode(request), timeout=self._deadline, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise self._failure(method, error) from None

    async def watch(self, method: Method[Empty, R], silence: float) -> AsyncIterator[bytes]:
        """Yield the messages of a stream. However that ends, it is a failure."""
        send: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        send = self._channel.unary_stream(method.path)
        messages = aiter(send(encode(Empty())))
        try:
            while True:
                async with asyncio.timeout(silence):
                    message = await anext(messages)
                yield message
        except grpc.aio.AioRpcError as error:
            raise self._failure(method, error) from None
        except StopAsyncIteration:
            raise CallError(f"{self._place(method)}: the stream ended") from None
        except TimeoutError:
            raise CallError(f"{self._place(method)}: nothing came for {silence:g} s") from None

    def _failure(self, method: Method[Q, R], error: grpc.aio.AioRpcError) -> CallError:
        code, details = error.code(), (error.details() or "")[:200]
        cause = _PLAIN_CAUSES.get(code) or f"{code.name}, {details!r}"
        kind = UnimplementedError if code is grpc.StatusCode.UNIMPLEMENTED else CallError
        return kind(f"{self._place(method)}: {cause}")

    def _place(self, method: Method[Q, R]) -> str:
        return f"{method.name} at {self._socket}"
