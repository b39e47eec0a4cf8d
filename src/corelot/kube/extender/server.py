"""The extender's HTTP routes, in the JSON of kube-scheduler's extender API."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec import Raw, Struct

from corelot.daemon.loops import Loops
from corelot.daemon.monitoring import Address, Monitoring, serve_at
from corelot.formats.kubernetes.pods.pod import Pod, PodRef, read_served_pod
from corelot.host.platform import platform
from corelot.kube.client.api import connect, decode
from corelot.kube.extender.extender import Extender
from corelot.model.errors import CorelotError, InputError
from corelot.model.quantity import MIB
from corelot.model.version import __version__

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_BYTES, _NULL = 16 * MIB, Raw(b"null")
_FIRST_LIST_SECONDS, _CLOSING_SECONDS = 10.0, 5.0


class _Metadata(Struct, rename="camel"):
    name: str
    namespace: str = "default"
    uid: str = ""
    resource_version: str = ""


class _PodHeader(Struct):
    metadata: _Metadata


class _Victim(Struct, rename="upper"):
    uid: str


class _Victims(Struct, rename={"pods": "Pods", "violations": "NumPDBViolations"}):
    pods: list[_Victim] | None = None
    violations: int = 0


class _Arguments:
    """As in Go, the case of their names does not matter."""

    def __init__(self, body: bytes) -> None:
        given = msgspec.json.decode(body, type=dict[str, Raw])
        self._given = {name.lower(): raw for name, raw in given.items() if raw != _NULL}

    def get(self, name: str, kind: type[T]) -> T:
        return msgspec.json.decode(self._raw(name), type=kind)

    def pod(self, extender: Extender) -> Pod:
        """The watch has mostly brought the same version, which spares reading it."""
        metadata = self.get("Pod", _PodHeader).metadata
        known = extender.cache.pods.get(metadata.uid)
        if known and known.version == metadata.resource_version:
            return known
        value = decode(bytes(self._raw("Pod")))
        value["metadata"]["namespace"] = metadata.namespace
        return read_served_pod(value)

    def _raw(self, name: str) -> Raw:
        if (raw := self._given.get(name.lower())) is None:
            hint = "; set nodeCacheCapable: true" * name.startswith("NodeName")
            raise InputError(f"the request has no {name}{hint}")
        return raw


async def _filter(extender: Extender, given: _Arguments) -> object:
    nodes = given.get("NodeNames", list[str])
    refusing = await extender.filter(given.pod(extender), nodes)
    return {
        "NodeNames": [*filterfalse(refusing.__contains__, nodes)],
        "FailedNodes": {n: each.refusal for n, each in refusing.items() if not each.is_final},
        "FailedAndUnresolvableNodes": {n: e.refusal for n, e in refusing.items() if e.is_final},
        "Error": "",
    }


async def _prioritize(extender: Extender, given: _Arguments) -> object:
    nodes = given.get("NodeNames", list[str])
    scores = extender.prioritize(given.pod(extender), nodes)
    return [{"Host": node, "Score": score} for node, score in scores.items()]


async def _preempt(extender: Extender, given: _Arguments) -> object:
    theirs = given.get("NodeNameToMetaVictims", dict[str, _Victims])
    uids = {node: [pod.uid for pod in each.pods or ()] for node, each in theirs.items()}
    ours = extender.preempt(given.pod(extender), uids)
    victims = {n: _Victims([*map(_Victim, each)], theirs[n].violations) for n, each in ours.items()}
    return {"NodeNameToMetaVictims": victims}


async def _bind(extender: Extender, given: _Arguments) -> object:
    ref = PodRef(*(given.get(name, str) for name in ("PodNamespace", "PodName", "PodUID")))
    if why_not := await extender.bind(ref, node := given.get("Node", str)):
        log.warning("%s/%s was not bound to %s: %s", ref.namespace, ref.name, node, why_not)
    return {"Error": why_not}


async def _handle(
    verb: Callable[[Extender, _Arguments], Awaitable[object]],
    extender: Extender,
    request: web.Request,
) -> web.Response:
    try:
        reply, status = await verb(extender, _Arguments(await request.read())), 200
    except (msgspec.MsgspecError, CorelotError, RecursionError) as error:
        log.warning("%s: %s", request.path, error)
        reply, status = {"Error": str(error)}, 400
    return web.Response(
        body=msgspec.json.encode(reply), status=status, content_type="application/json"
    )


def client_tls(certificate: Path, key: Path, client_authority: Path) -> ssl.SSLContext:
    """Return a context that takes only clients with a certificate from this authority."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    for flags, load in (
        ("--tls-cert and --tls-key", partial(context.load_cert_chain, certificate, key)),
        ("--client-ca", partial(context.load_verify_locations, client_authority)),
    ):
        try:
            load()
        except OSError as error:
            raise InputError(f"{flags}: {error.strerror}; name files in PEM") from None
    return context


async def serve(
    kubeconfig: Path | None, address: Address, tls: ssl.SSLContext | None, metrics: Address | None
) -> None:
    """Run until a signal."""
    async with connect(kubeconfig) as api:
        extender, ended = Extender(api), asyncio.Event()
        platform.on_ending_signal(ended.set)

        def problems() -> list[str]:
            watch = extender.watch
            return watch.problems or ["it has not listed the cluster yet"] * (not watch.is_current)

        monitoring = Monitoring(problems, extender.metrics, "--metrics")
        verbs = {"filter": _filter, "prioritize": _prioritize, "preempt": _preempt, "bind": _bind}
        application = web.Application(client_max_size=_MOST_BYTES)
        application.add_routes(monitoring.routes)
        application.add_routes(
            web.post(f"/{n}", partial(_handle, verb, extender)) for n, verb in verbs.items()
        )
        async with monitoring.serving(metrics):
            loops = Loops()

            async def listen() -> None:
                with suppress(TimeoutError):  # Without the API server, it still reports that.
                    await asyncio.wait_for(extender.watch.until_synced(), _FIRST_LIST_SECONDS)
                server = await serve_at(address, application, "--listen", tls)
                log.info("corelot %s extends kube-scheduler at %s:%d", __version__, *address)
                await ended.wait()
                with suppress(TimeoutError):
                    await asyncio.wait_for(server.cleanup(), _CLOSING_SECONDS)
                loops.finish()

            try:
                await loops.run(extender.run, listen)
            except* InputError as errors:
                raise errors.exceptions[0] from None
