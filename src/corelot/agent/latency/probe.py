"""The latency of small requests that the agent sends itself, over HTTP, TCP or Redis's protocol.

The agent's own loop may be busy when an answer comes. So the time of the answer is the kernel's
timestamp of its arrival, which takes a bare socket.
"""

import asyncio
import math
import random
import re
import socket
import struct
import time
from contextlib import closing, suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

from corelot.agent.latency.source import TIMEOUT_SECONDS, LatencySource, next_multiple
from corelot.model.errors import CorelotError
from corelot.model.quantity import KIB
from corelot.model.workload import PROBE_PORTS, LatencyTarget

# Between probes. None of these falls in step with a throttle's period.
_CALM_SECONDS, _ALERT_SECONDS, _URGENT_SECONDS = 0.958, 0.2395, 0.02
_FAILURES_UNTIL_DOWN = 3
_SO_TIMESTAMPNS, _TIMESPEC = 35, struct.Struct("ll")
_MOST_BYTES = 4 * KIB  # Only the beginning of an answer is read.
_BUCKETS_PER_DOUBLING = 16
_HTTP_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})")


class ProbeSource(LatencySource):
    """Times each request from when it is sent until the first byte of its answer arrives."""

    KIND = "probe"

    def __init__(self, target: LatencyTarget) -> None:
        super().__init__(target)
        self._url = urlsplit(target.probe)
        self._request = _request_for(self._url)
        self._address: tuple[socket.AddressFamily, tuple[Any, ...]] | None = None
        self._mean = 0.0
        """Of the recent answers' times."""

    @property
    def urgent_request_factor(self) -> float:
        return 1.0 if self.is_urgent else max(self._interval / (_URGENT_SECONDS + self._mean), 1.0)

    @property
    def _interval(self) -> float:
        return _CALM_SECONDS if self.is_calm else _ALERT_SECONDS

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    seconds = await self._probe()
                self._add({self._edge_of(seconds): 1})
                self._mean += (seconds - self._mean) / 4
                failures, self.problem = 0, ""
            except (OSError, CorelotError) as error:
                failures, self._address = failures + 1, None
                cause = getattr(error, "strerror", None) or str(error)
                if isinstance(error, TimeoutError):
                    self._add({math.inf: 1})
                    cause = f"it does not answer in {TIMEOUT_SECONDS:g} s"
                if failures >= _FAILURES_UNTIL_DOWN:
                    self.problem = f"{self.target.probe}: {cause}"
            if self.is_urgent and not failures:
                await asyncio.sleep(random.uniform(0.5, 1.5) * _URGENT_SECONDS)
            else:
                await next_multiple(self._interval)

    async def refresh(self) -> None:
        """Each answer is counted as it comes."""

    async def _probe(self) -> float:
        with await self._connect() as connection:
            connection.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            sent = time.time()
            if self._request:
                connection.send(self._request)
            else:  # The kernel completes a handshake by itself, but cannot greet or close.
                connection.shutdown(socket.SHUT_WR)
            answer, controls, _, _ = await _receive(connection)
        _check(self._url, answer)
        stamps = [_TIMESPEC.unpack(data) for _, kind, data in controls if kind == _SO_TIMESTAMPNS]
        return (stamps[0][0] + stamps[0][1] / 1e9 if stamps else time.time()) - sent

    async def _connect(self) -> socket.socket:
        loop, url = asyncio.get_running_loop(), self._url
        if self._address:
            candidates = [self._address]
        else:
            port = url.port or PROBE_PORTS[url.scheme]
            found = await loop.getaddrinfo(url.hostname, port, type=socket.SOCK_STREAM)
            candidates = [(family, address) for family, _, _, _, address in found]
        for self._address in candidates:
            connection = socket.socket(self._address[0], socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                # A local handshake ends within this call, and then the next need not wait.
                connection.connect_ex(self._address[1])
                await loop.sock_connect(connection, self._address[1])
                return connection
            except BaseException as error:
                connection.close()
                if self._address == candidates[-1] or not isinstance(error, OSError):
                    raise
        raise CorelotError("its name has no address")

    def _edge_of(self, seconds: float) -> float:
        """The buckets are about 4% wide, and one ends at the target."""
        doublings = math.log2(max(seconds, 1e-6) / self.target.seconds)
        steps = math.ceil(doublings * _BUCKETS_PER_DOUBLING)
        return self.target.seconds * math.exp2(steps / _BUCKETS_PER_DOUBLING)


async def probe_once(address: str) -> str:
    """Return why it gives no good answer, or nothing if it does. TCP need only connect."""
    url = urlsplit(address)
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            port = url.port or PROBE_PORTS[url.scheme]
            reader, writer = await asyncio.open_connection(url.hostname, port)
            with closing(writer):
                if request := _request_for(url):
                    writer.write(request)
                    _check(url, await reader.read(_MOST_BYTES))
    except TimeoutError:
        return f"it does not answer in {TIMEOUT_SECONDS:g} s"
    except ConnectionRefusedError:
        return "the connection is refused"
    except (OSError, CorelotError) as error:
        return getattr(error, "strerror", None) or str(error)
    return ""


def _request_for(url: SplitResult) -> bytes:
    path = (url.path or "/") + f"?{url.query}" * bool(url.query)
    get = f"GET {path} HTTP/1.1\r\nHost: {url.netloc}\r\nUser-Agent: corelot\r\n"
    requests = {"http": f"{get}Connection: close\r\n\r\n", "redis": "PING\r\n", "tcp": ""}
    return requests[url.scheme].encode()


def _check(url: SplitResult, answer: bytes) -> None:
    if url.scheme == "http":
        if not (status := _HTTP_STATUS.match(answer)):
            raise CorelotError("its answer is not HTTP")
        if int(status[1]) >= 400:
            raise CorelotError(f"it answers with status {int(status[1])}")
    elif url.scheme == "redis" and not answer.startswith((b"+PONG", b"-NOAUTH")):
        raise CorelotError(f"it answers PING with {answer[:40].decode(errors='replace')!r}")


async def _receive(
    connection: socket.socket,
) -> tuple[bytes, list[tuple[int, int, bytes]], int, Any]:
    sizes = _MOST_BYTES, socket.CMSG_SPACE(_TIMESPEC.size)
    await asyncio.sleep(0)  # Once the other probes are sent, the answer is often there.
    with suppress(BlockingIOError):
        return connection.recvmsg(*sizes)
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection.fileno())
    return connection.recvmsg(*sizes)
