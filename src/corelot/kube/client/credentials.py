"""Where the API server is, and how to prove who we are.

kubernetes-asyncio takes 40 MB to import, on every node. So it is loaded only for what takes its
code: exec plugins, auth providers, and several files in KUBECONFIG.
"""

import base64
import os
import ssl
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from corelot.formats.kubernetes.fields import optional, required
from corelot.formats.text import fields
from corelot.formats.text.documents import read_documents
from corelot.formats.text.fields import FieldError, Value
from corelot.model.errors import InputError, requires_extra

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_REREAD_SECONDS = 60.0
_PEMS = ("certificate-authority", "client-certificate", "client-key")
_NEED_A_PROGRAM = {"exec", "auth-provider", "username"}

_Header = Callable[[], Awaitable[str]]


class Credentials(NamedTuple):
    server: str
    tls: ssl.SSLContext
    authorization: _Header
    """Gives the header's value as it is now; nothing if a certificate is all."""
    proxy: str | None = None
    server_name: str | None = None


async def load_credentials(kubeconfig: Path | None) -> Credentials:
    """Without a file, use the pod's service account, or else look where kubectl does."""
    host, listed = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBECONFIG")
    source = str(kubeconfig or (_ACCOUNT if host else listed or Path.home() / ".kube/config"))
    try:
        if host and not kubeconfig:
            found = _of_the_pod(host, os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
        else:
            plain = _of_a_file(source) if kubeconfig or os.pathsep not in source else None
            found = plain or await _through_the_library(source)
        await found.authorization()
    except (OSError, ValueError) as error:
        cause = (
            f"{error.filename or source}: {error.strerror}"
            if isinstance(error, OSError)
            else f"{source}: {error}"
        )
        raise InputError(f"{cause}; name working credentials with --kubeconfig") from None
    return found


def _of_the_pod(host: str, port: str) -> Credentials:
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    tls = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    return Credentials(server, tls, _cached(_bearer_in(_ACCOUNT / "token")))


def _of_a_file(file: str) -> Credentials | None:
    if not (documents := read_documents(file)):
        raise InputError(f"{file}: it is empty; name a kubeconfig")
    folder = documents[0].folder
    cluster, user = documents[0].read(_current)
    if _NEED_A_PROGRAM & user.keys():
        return None
    stated = {**cluster, **user}

    def pem(key: str) -> bytes:
        if f"{key}-data" in stated:
            return base64.b64decode(stated[f"{key}-data"])
        return Path(folder, stated[key]).read_bytes() if key in stated else b""

    async def token() -> str:
        return f"Bearer {user['token']}" if "token" in user else ""

    return Credentials(
        cluster["server"].rstrip("/"),
        _tls(
            *map(pem, _PEMS),
            verify=not fields.boolean(cluster.get("insecure-skip-tls-verify", False)),
        ),
        _cached(_bearer_in(folder / user["tokenFile"])) if "tokenFile" in user else token,
        cluster.get("proxy-url"),
        cluster.get("tls-server-name"),
    )


def _current(config: Value) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return the cluster and the user of the current context."""

    def entry(kind: str, name: str) -> dict[str, Any]:
        for each in optional(config, f"{kind}s", fields.list_of(fields.mapping), ()):
            if each.get("name") == name:
                stated = fields.under(f"{kind}s", fields.mapping, each.get(kind) or {})
                return {key: value for key, value in stated.items() if value not in (None, "")}
        raise FieldError(f"none is called {name!r}; correct the current context", f"{kind}s")

    context = entry("context", required(config, "current-context", fields.text, "NAME"))
    cluster = entry("cluster", context.get("cluster", ""))
    required(cluster, "server", fields.word, "https://HOST:6443")
    return cluster, entry("user", context["user"]) if "user" in context else {}


async def _through_the_library(source: str) -> Credentials:
    with requires_extra("kube"):
        from kubernetes_asyncio import client, config

    async def load() -> Any:
        settings = client.Configuration()
        try:
            await config.load_kube_config(source, None, settings, persist_config=False)
        except Exception as error:  # It lets YAML's, the system's and its own through.
            raise ValueError(" ".join(str(error).split()).rstrip(".")) from error
        return settings

    async def header() -> str:
        return str((await load()).api_key.get("BearerToken", ""))

    first = await load()
    pems = (
        Path(file).read_bytes() if file else b""
        for file in (first.ssl_ca_cert, first.cert_file, first.key_file)
    )
    renewed = _cached(header, first.api_key.get("BearerToken", ""))
    return Credentials(
        first.host,
        _tls(*pems, verify=first.verify_ssl),
        renewed,
        first.proxy,
        first.tls_server_name,
    )


def _tls(
    authority: bytes = b"", certificate: bytes = b"", key: bytes = b"", *, verify: bool
) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authority.decode() or None)
    # Since Python 3.13 it would refuse the authorities of older clusters, which kubectl takes.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        with tempfile.NamedTemporaryFile() as both:  # ssl reads a key only from a file.
            both.write(certificate + b"\n" + key)
            both.flush()
            context.load_cert_chain(both.name)
    return context


def _bearer_in(file: Path) -> _Header:
    async def read() -> str:
        return f"Bearer {file.read_text().strip()}"

    return read


def _cached(fetch: _Header, first: str | None = None) -> _Header:
    """Tokens are rotated. If the new one cannot be had, the old may still do."""
    header, fetched = first, time.monotonic()

    async def current() -> str:
        nonlocal header, fetched
        if header is None:
            header = await fetch()
        elif time.monotonic() - fetched > _REREAD_SECONDS:
            fetched = time.monotonic()
            with suppress(OSError, ValueError):
                header = await fetch()
        return header

    return current
