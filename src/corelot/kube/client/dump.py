"""A live cluster as the documents that a dump of it would be. Nothing is written."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

from corelot.formats.kubernetes.index import Kind, path_of, version_of
from corelot.formats.kubernetes.scheduler_contract import (
    AGENT,
    HEARTBEAT,
    SILENT_SECONDS,
    STOPPED,
    seconds_since,
)
from corelot.formats.text.documents import Document
from corelot.kube.client.api import FORBIDDEN, NOT_FOUND, Api, ApiError, Object, connect
from corelot.kube.client.informer import list_all

_ESSENTIAL = Kind.NODE, Kind.POD
_OUTPUT_OF_OTHERS = {Kind.POWER_NODE, Kind.POWER_POD, Kind.TIME_OF_DAY_CRON_JOB}

FOR_STATUS = *_ESSENTIAL, Kind.TOPOLOGY, Kind.REPLICA_SET, Kind.NAMESPACE
FOR_PLAN = tuple(kind for kind in Kind if kind not in _OUTPUT_OF_OTHERS)


def read_cluster(
    kubeconfig: Path | None, kinds: Sequence[Kind]
) -> tuple[list[Document], list[str]]:
    """Also return a note on the kinds that may not be read."""

    async def read() -> list[list[Document] | None]:
        async with connect(kubeconfig) as api:
            return [await _read_kind(api, kind) for kind in kinds]

    found = asyncio.run(read())
    barred = ", ".join(
        kind for kind, documents in zip(kinds, found, strict=True) if documents is None
    )
    notes = [f"left out, since you may not list them: {barred}"] * bool(barred)
    return [document for documents in found for document in documents or ()], notes


async def _read_kind(api: Api, kind: Kind) -> list[Document] | None:
    try:
        return [
            _document(kind, each)
            async for page in list_all(api, path_of(kind))
            for each in page.get("items") or ()
        ]
    except ApiError as error:
        if kind in _ESSENTIAL or error.status not in (NOT_FOUND, FORBIDDEN):
            raise
        return [] if error.status == NOT_FOUND else None


def _document(kind: Kind, found: Object) -> Document:
    metadata = found["metadata"]
    metadata.pop("managedFields", None)
    key = "/".join(filter(None, [metadata.get("namespace"), metadata["name"]]))
    if kind is Kind.TOPOLOGY:
        _mark_silent_agent(found.get("attributes") or [])
    value = {**found, "apiVersion": version_of(kind), "kind": kind.value}
    return Document(value, f"{kind} {key}", Path(), lambda _: None)


def _mark_silent_agent(attributes: list[Object]) -> None:
    by_name = {each.get("name"): each for each in attributes}
    beat = by_name.get(HEARTBEAT, {}).get("value")
    if beat and AGENT in by_name and seconds_since(beat, time.time()) > SILENT_SECONDS:
        by_name[AGENT]["value"] = STOPPED
