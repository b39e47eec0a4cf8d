"""Requests to the API server."""

import asyncio
import json
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec

from corelot.kube.client.credentials import Credentials, load_credentials
from corelot.model.errors import CorelotError
from corelot.model.version import __version__

Object = dict[str, Any]
"""As in our files, numbers arrive as the text that was written."""

JSON = "application/json"
MERGE, STRATEGIC = "application/merge-patch+json", "application/strategic-merge-patch+json"
UNAUTHORIZED, FORBIDDEN, NOT_FOUND, CONFLICT, GONE = 401, 403, 404, 409, 410

_DEADLINE = aiohttp.ClientTimeout(total=30)
_MOST_TRIES, _LONGEST_RETRY_AFTER = 5, 30
# Seconds until the first probe of an idle connection and between probes, and their number.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_decoder = json.JSONDecoder(parse_int=str, parse_float=str)


class ApiError(CorelotError):
    """A request has failed, or had no answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        """With a status of 0 there was no answer, and the request may have been carried out."""
        super().__init__(message)
        self.status = status

    @property
    def is_final(self) -> bool:
        """Whether the server has certainly not done it."""
        return 400 <= self.status < 500


class Api:
    """A client of one API server."""

    def __init__(self, credentials: Credentials, session: aiohttp.ClientSession) -> None:
        self._credentials, self._session = credentials, session
        self._streams: set[aiohttp.ClientResponse] = set()
        self.server = credentials.server

    async def get(self, path: str, **query: str) -> Object:
        return await self.call("GET", path, query=query)

    async def find(self, path: str) -> Object | None:
        try:
            return await self.get(path)
        except ApiError as error:
            if error.status != NOT_FOUND:
                raise
        return None

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        kind: str = JSON,
        query: Mapping[str, str] = {},
    ) -> Object:
        async with self._request(method, path, body, kind, query, _DEADLINE) as reply:
            return decode(await reply.read())

    async def create(self, path: str, body: object) -> None:
        """For the two writes that each pod takes: no strict parsing there, and no decoding here."""
        async with self._request(
            "POST", f"{path}?fieldValidation=Ignore", body, JSON, {}, _DEADLINE
        ) as reply:
            await reply.read()

    async def lines(
        self, path: str, query: Mapping[str, str], seconds: float, connected: Callable[[], None]
    ) -> AsyncGenerator[bytes, None]:
        """Yield the lines of a stream, of any length. Only the newline byte ends one."""
        deadline, pending = aiohttp.ClientTimeout(total=seconds, connect=30), b""
        async with self._request("GET", path, None, JSON, query, deadline) as reply:
            connected()
            self._streams.add(reply)
            try:
                async for chunk in reply.content.iter_any():
                    *whole, pending = (pending + chunk).split(b"\n")
                    for line in filter(None, whole):
                        yield line
            except TimeoutError:
                for stream in self._streams:  # What dropped this one has dropped longer ones too.
                    stream.close()
                raise
            finally:
                self._streams.discard(reply)

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        body: object,
        kind: str,
        query: Mapping[str, str],
        deadline: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials, what = self._credentials, f"{method} {path}"
        headers = {"Accept": JSON, "Content-Type": kind, "User-Agent": f"corelot/{__version__}"}
        try:
            for tries in range(1, _MOST_TRIES + 1):
                if authorization := await credentials.authorization():
                    headers["Authorization"] = authorization
                async with self._session.request(
                    method,
                    self.server + path,
                    params=query,
                    data=None if body is None else msgspec.json.encode(body),
                    headers=headers,
                    timeout=deadline,
                    server_hostname=credentials.server_name,
                ) as reply:
                    if reply.ok:
                        yield reply
                        return
                    pause = reply.headers.get("Retry-After", "")
                    if not pause.isdecimal() or tries == _MOST_TRIES:
                        raise ApiError(f"{what}: {await _complaint(reply)}", reply.status)
                await asyncio.sleep(min(int(pause), _LONGEST_RETRY_AFTER))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(f"{what}: {str(error) or f'no answer from {self.server}'}") from None


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Api]:
    credentials = await load_credentials(kubeconfig)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=credentials.tls, socket_factory=_probing_socket),
        cookie_jar=aiohttp.DummyCookieJar(),
        # Left to aiohttp, the environment is searched in a thread for every request.
        proxy=credentials.proxy or proxy_for(credentials.server),
    ) as session:
        yield Api(credentials, session)


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A watch sends nothing, so only probes can find that its connection was dropped."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        with suppress(AttributeError, OSError):  # Not every system has each.
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def proxy_for(server: str) -> str | None:
    """As for kubectl, NO_PROXY may list ranges of addresses."""
    url, proxies = urlsplit(server), getproxies()
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(url.hostname or "") in ip_network(entry.strip(), strict=False):
                return None
    return None if proxy_bypass(url.netloc) else proxies.get(url.scheme)


def decode(text: bytes) -> Object:
    with suppress(ValueError):
        if isinstance(found := _decoder.decode(text.decode(errors="replace")), dict):
            return found
    raise ApiError(f"the server sent {text[:60]!r}, which is no JSON object")


def now() -> str:
    """Leases and Events take exactly six fractional digits."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


async def _complaint(reply: aiohttp.ClientResponse) -> str:
    with suppress(ApiError, KeyError):
        return str(decode(await reply.read())["message"])
    return f"{reply.status} {reply.reason}"
