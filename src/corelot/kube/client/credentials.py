"""Where the API server is, and how to prove who we are.

kubernetes-asyncio takes 40 MB to import, on every node. So it is loaded only for what takes its
code: exec plugins, auth providers and passwords. It is given the one user, and reads no file.
"""

import base64
import os
import ssl
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from corelot.formats.kubernetes.fields import required
from corelot.formats.text import fields
from corelot.formats.text.documents import Document, read_documents
from corelot.formats.text.fields import Value, optional
from corelot.model.errors import InputError, requires_extra

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_REREAD_SECONDS = 60.0
_PEMS = ("certificate-authority", "client-certificate", "client-key")
_CURRENT = "current-context"
_NEED_A_PROGRAM = {"exec", "auth-provider", "username"}

_Header = Callable[[], Awaitable[str]]
_Entry = dict[str, Any]


class Credentials(NamedTuple):
    """All that a connection to the API server takes."""

    server: str
    tls: ssl.SSLContext
    authorization: _Header
    """Gives the header's value as it is now; nothing if a certificate is all."""
    proxy: str | None = None
    server_name: str | None = None


async def load_credentials(kubeconfig: Path | None) -> Credentials:
    """Without a file, use $KUBECONFIG, or else the pod's service account, or else kubectl's."""
    listed = os.environ.get("KUBECONFIG")
    host = None if listed else os.environ.get("KUBERNETES_SERVICE_HOST")
    source = str(kubeconfig or (_ACCOUNT if host else listed or Path.home() / ".kube/config"))
    try:
        if host and not kubeconfig:
            found = _of_the_pod(host, os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
        else:
            listed_files = [] if kubeconfig else [*filter(os.path.exists, source.split(os.pathsep))]
            found = await _of_files(listed_files or [source])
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


async def _of_files(files: list[str]) -> Credentials:
    documents = [each for file in files for each in read_documents(file)[:1]]
    if not documents:
        raise InputError(f"{files[0]}: it is empty; name a kubeconfig")
    cluster, user = _current(documents)
    authorization = _token_of(user)
    if "tokenFile" in user:  # It outranks a password, and the library would not find it.
        user.pop("username", None)
    if _NEED_A_PROGRAM & user.keys():
        authorization, user = await _through_the_library(cluster["server"], user)
    stated = {**cluster, **user}

    def pem(key: str) -> bytes:
        if f"{key}-data" in stated:
            return base64.b64decode(stated[f"{key}-data"])
        return Path(stated[key]).read_bytes() if key in stated else b""

    verify = not fields.boolean(cluster.get("insecure-skip-tls-verify", False))
    return Credentials(
        cluster["server"].rstrip("/"),
        _tls(*map(pem, _PEMS), verify=verify),
        authorization,
        cluster.get("proxy-url"),
        cluster.get("tls-server-name"),
    )


def _current(documents: list[Document]) -> tuple[_Entry, _Entry]:
    """Return the cluster and the user of the current context. Of several files, the first wins."""

    def entry(kind: str, name: str) -> _Entry:
        for document in documents:
            if (stated := document.read(partial(_named, kind, name))) is not None:
                files = (*_PEMS, "tokenFile")
                return {k: document.folder / v if k in files else v for k, v in stated.items()}
        cause = f"none is called {name!r}; correct the current context"
        raise documents[0].error(cause, f"{kind}s")

    chosen = next((d for d in documents if d.read(fields.mapping).get(_CURRENT)), documents[0])
    context = entry("context", chosen.read(lambda v: required(v, _CURRENT, fields.text, "NAME")))
    cluster = entry("cluster", context.get("cluster", ""))
    chosen.check(lambda: required(cluster, "server", fields.word, "https://HOST:6443"))
    return cluster, entry("user", context["user"]) if "user" in context else {}


def _named(kind: str, name: str, config: Value) -> _Entry | None:
    for each in optional(config, f"{kind}s", fields.list_of(fields.mapping), ()):
        if each.get("name") == name:
            stated = fields.under(f"{kind}s", fields.mapping, each.get(kind) or {})
            return {key: value for key, value in stated.items() if value not in (None, "")}
    return None


def _token_of(user: _Entry) -> _Header:
    async def token() -> str:
        return f"Bearer {user['token']}" if "token" in user else ""

    return _cached(_bearer_in(user["tokenFile"])) if "tokenFile" in user else token


async def _through_the_library(server: str, user: _Entry) -> tuple[_Header, _Entry]:
    """Return the header, and the user with any certificate that its plugin has made."""
    with requires_extra("kube"):
        from kubernetes_asyncio import client, config
    secrets = {key: user[key] for key in (*_NEED_A_PROGRAM, "password", "token") if key in user}
    entries = {"cluster": {"server": server}, "user": secrets}
    entries["context"] = dict.fromkeys(entries, "only")
    document = {f"{kind}s": [{"name": "only", kind: entry}] for kind, entry in entries.items()}

    async def load() -> Any:
        settings = client.Configuration()
        try:
            await config.load_kube_config_from_dict(document, "only", settings)
        except Exception as error:  # It lets the system's and its own through.
            raise ValueError(" ".join(str(error).split()).rstrip(".")) from error
        return settings

    async def header() -> str:
        return str((await load()).api_key.get("BearerToken", ""))

    first = await load()
    if first.cert_file:
        user = {"client-certificate": first.cert_file, "client-key": first.key_file}
    return _cached(header, first.api_key.get("BearerToken", "")), user


def _tls(
    authority: bytes = b"", certificate: bytes = b"", key: bytes = b"", *, verify: bool
) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authority.decode() or None)
    # Since Python 3.13 it would refuse the authorities of older clusters, which kubectl takes.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        with tempfile.TemporaryDirectory() as folder:  # ssl reads a key only from a file.
            (both := Path(folder, "client.pem")).write_bytes(certificate + b"\n" + key)
            context.load_cert_chain(both)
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
