"""A client for the parts of the Container Runtime Interface that the agent uses.

The fields follow cri-api 0.32. It uses grpclib, since grpcio cannot dial a named pipe.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeVar

from grpclib.client import Channel, Stream
from grpclib.const import Cardinality, Status
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol
from msgspec import Struct

from corelot.daemon.protobuf import Codec
from corelot.formats.topology.windows_groups import group_masks
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError

M = TypeVar("M", bound=Struct)

CREATED, RUNNING, EXITED = 0, 1, 2
PIPES = "\\\\.\\pipe\\"

_CALL_SECONDS = 10.0


class Empty(Struct, frozen=True):
    """Also any message of which no field is needed."""


class Metadata(Struct, frozen=True):
    """A sandbox's."""

    uid: Annotated[str, 2] = ""
    namespace: Annotated[str, 3] = ""


class Sandbox(Struct, frozen=True):
    """A pod, as the runtime knows it."""

    id: Annotated[str, 1] = ""
    metadata: Annotated[Metadata, 2] = Metadata()
    annotations: Annotated[dict[str, str], 6] = {}


class Name(Struct, frozen=True):
    """A container's metadata."""

    name: Annotated[str, 1] = ""


class Container(Struct, frozen=True):
    """A container in any state."""

    id: Annotated[str, 1] = ""
    sandbox: Annotated[str, 2] = ""
    metadata: Annotated[Name, 3] = Name()
    state: Annotated[int, 6] = CREATED


class _Sandboxes(Struct, frozen=True):
    items: Annotated[list[Sandbox], 1] = []


class _Containers(Struct, frozen=True):
    items: Annotated[list[Container], 1] = []


class _GroupAffinity(Struct, frozen=True):
    mask: Annotated[int, 1] = 0
    group: Annotated[int, 2] = 0


class _WindowsResources(Struct, frozen=True):
    cpu_maximum: Annotated[int, 3] = 0
    affinity_cpus: Annotated[list[_GroupAffinity], 6] = []


class _Update(Struct, frozen=True):
    container: Annotated[str, 1] = ""
    windows: Annotated[_WindowsResources, 3] = _WindowsResources()


class _Messages(CodecBase):
    __content_subtype__ = "proto"
    _codec = Codec(
        [
            *(Empty, Metadata, Sandbox, Name, Container, _Sandboxes, _Containers),
            *(_GroupAffinity, _WindowsResources, _Update),
        ]
    )

    def encode(self, message: Any, message_type: Any) -> bytes:
        return self._codec.encode(message)

    def decode(self, data: bytes, message_type: Any) -> Any:
        return self._codec.decode(message_type, data)


class _PipeChannel(Channel):
    async def _create_connection(self) -> H2Protocol:
        loop: Any = asyncio.get_running_loop()  # Only that of Windows has the method.
        protocol = self._protocol_factory()
        await loop.create_pipe_connection(lambda: protocol, self._path)
        await asyncio.sleep(0)  # The protocol is told of the connection only in the next turn.
        return protocol


class RefusedError(CorelotError):
    """The runtime has answered a call with an error."""

    def __init__(self, error: GRPCError) -> None:
        super().__init__((error.message or error.status.name)[:300])
        self.status = error.status


class DisconnectedError(CorelotError):
    """The runtime cannot be reached at all."""


class CriClient:
    """A connection to a named pipe or a Unix socket. Calls raise `CorelotError`."""

    def __init__(self, address: str) -> None:
        kind = _PipeChannel if address.startswith(PIPES) else Channel
        self._address, self._channel = address, kind(path=address, codec=_Messages())

    def close(self) -> None:
        self._channel.close()

    async def live_containers(self) -> list[tuple[Sandbox, Container]]:
        """Return those that have not exited. Listed first, none can lack its sandbox."""
        containers = (await self._call("ListContainers", Empty(), _Containers)).items
        listed = (await self._call("ListPodSandbox", Empty(), _Sandboxes)).items
        sandboxes = {each.id: each for each in listed}
        live = (each for each in containers if each.state != EXITED and each.sandbox in sandboxes)
        return [(sandboxes[each.sandbox], each) for each in live]

    async def update(self, container: str, cpus: CpuSet, rate: int = 0) -> None:
        """`rate` is a cap in ten-thousandths of the machine, and 0 leaves that as it is."""
        affinity = [_GroupAffinity(mask, group) for group, mask in group_masks(cpus).items()]
        request = _Update(container, _WindowsResources(rate, affinity))
        await self._call("UpdateContainerResources", request, Empty)

    async def set_on_events(self, news: asyncio.Event) -> None:
        """Go on until the stream ends. Return at once if the runtime has no such stream."""
        try:
            async with self._stream("GetContainerEvents", Empty(), Empty, None) as stream:
                async for _ in stream:
                    news.set()
        except RefusedError as error:
            if error.status is Status.UNIMPLEMENTED:
                return
            raise
        raise CorelotError(f"{self._address}: the stream of events has ended")

    async def _call(self, method: str, request: Struct, reply: type[M]) -> M:
        async with self._stream(method, request, reply, _CALL_SECONDS) as stream:
            answer = await stream.recv_message()
        return reply() if answer is None else answer

    @asynccontextmanager
    async def _stream(
        self, method: str, request: Struct, reply: type[M], seconds: float | None
    ) -> AsyncIterator[Stream[Struct, M]]:
        path = f"/runtime.v1.RuntimeService/{method}"
        kind = Cardinality.UNARY_UNARY if seconds else Cardinality.UNARY_STREAM
        try:
            async with self._channel.request(path, kind, Struct, reply, timeout=seconds) as stream:
                await stream.send_message(request, end=True)
                yield stream
        except GRPCError as error:
            raise RefusedError(error) from None
        except TimeoutError:
            raise CorelotError(f"{self._address}: {method} got no answer in time") from None
        except (StreamTerminatedError, ProtocolError):
            raise DisconnectedError(f"{self._address}: the connection broke") from None
        except OSError as error:
            cause = f"cannot connect to {self._address}: {error.strerror}"
            raise DisconnectedError(cause) from None
