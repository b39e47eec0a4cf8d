"""Follow one kind of object: list it, then watch, and list again whenever the server forgets."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress

from corelot.kube.client.api import GONE, NOT_FOUND, Api, ApiError, Object, decode
from corelot.model.backoff import Backoff

log = logging.getLogger(__name__)

_PAGE = 500
# A proxy can drop a watch and still answer the kernel's probes. Then only its end is missed.
SHORT_WATCH, LONG_WATCH, _SLACK_SECONDS = (20, 30), (300, 600), 10
_RETRIES, _WHILE_ABSENT = Backoff(0.2, 5.0), Backoff(0.5, 300.0)
_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


async def list_all(api: Api, path: str, **selectors: str) -> AsyncIterator[Object]:
    """Yield the pages of a list. Their items have no `kind` or `apiVersion`."""
    query = {"limit": str(_PAGE), **selectors}
    while True:
        yield (page := await api.get(path, **query))
        if not (token := page["metadata"].get("continue")):
            return
        query["continue"] = token


async def until_defined(api: Api, path: str) -> None:
    """Wait until the CRD for a collection exists. Return at once if that cannot be watched."""
    name = f"{path.rpartition('/')[2]}.{path.split('/')[2]}"
    with suppress(ApiError):
        while True:
            seconds = random.randint(*LONG_WATCH)
            query = {
                "watch": "true",
                "fieldSelector": f"metadata.name={name}",
                "timeoutSeconds": str(seconds),
            }
            async with aclosing(
                api.lines(_DEFINITIONS, query, seconds + _SLACK_SECONDS, lambda: None)
            ) as lines:
                if await anext(lines, None):
                    return
            await asyncio.sleep(_RETRIES.longest)


class Informer:
    """Tells of each object by its uid, and with None of one that is gone, even during a gap."""

    def __init__(
        self,
        api: Api,
        path: str,
        changed: Callable[[str, Object | None], None],
        *,
        optional: bool = False,
        watch_seconds: tuple[int, int] = SHORT_WATCH,
        **selectors: str,
    ) -> None:
        """An `optional` kind has no objects for as long as its CRD is not installed."""
        self._api, self._path, self._changed = api, path, changed
        self._optional, self._selectors = optional, selectors
        self._watch_seconds = watch_seconds
        self._versions: dict[str, str] = {}
        self._version = ""
        self.synced = asyncio.Event()
        """Set once the first list is through."""
        self.problem = ""
        """Why it is out of date, while it is."""

    async def run(self) -> None:
        retries, while_absent = _RETRIES.delays(), _WHILE_ABSENT.delays()
        while True:
            try:
                if not self._version:
                    await self._list()
                await self._watch()
                retries, while_absent = _RETRIES.delays(), _WHILE_ABSENT.delays()
                await asyncio.sleep(_RETRIES.first)  # A server may end each stream at once.
            except ApiError as error:
                if error.status == NOT_FOUND and self._optional:
                    self._version = self.problem = ""
                    self._keep_only(set())
                    await until_defined(self._api, self._path)
                    await asyncio.sleep(next(while_absent))
                else:
                    self._record(error)
                    await asyncio.sleep(next(retries))

    def add(self, found: Object) -> None:
        """Take an object that was fetched because the watch has not brought it yet."""
        if found["metadata"]["uid"] not in self._versions:
            self._take(found)

    def _record(self, error: ApiError) -> None:
        # A server that was restored from a backup does not know our version either.
        if error.status == GONE or "Too large resource version" in str(error):
            self._version = ""
        if self.problem != str(error):
            log.warning("%s", error)
        self.problem = str(error)

    async def _list(self) -> None:
        seen = set()
        async for page in list_all(self._api, self._path, **self._selectors):
            for each in page.get("items") or ():
                seen.add(self._take(each))
        self._version, self.problem = page["metadata"]["resourceVersion"], ""
        self._keep_only(seen)

    async def _watch(self) -> None:
        seconds = random.randint(*self._watch_seconds)
        query = {
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
            **self._selectors,
        }
        lines = self._api.lines(self._path, query, seconds + _SLACK_SECONDS, self._connected)
        async with aclosing(lines):
            async for line in lines:
                event = decode(line)
                kind, found = event["type"], event["object"]
                if kind == "ERROR":  # It comes with HTTP 200.
                    raise ApiError(
                        f"watch {self._path}: {found.get('message')}", int(found["code"])
                    )
                if kind == "DELETED":
                    self._drop(found["metadata"]["uid"])
                elif kind != "BOOKMARK":
                    self._take(found)
                self._version = found["metadata"]["resourceVersion"]

    def _connected(self) -> None:
        self.problem = ""

    def _take(self, found: Object) -> str:
        uid: str = found["metadata"]["uid"]
        if self._versions.get(uid) != (version := found["metadata"]["resourceVersion"]):
            self._versions[uid] = version
            self._changed(uid, found)
        return uid

    def _drop(self, uid: str) -> None:
        if self._versions.pop(uid, None):
            self._changed(uid, None)

    def _keep_only(self, uids: set[str]) -> None:
        for uid in self._versions.keys() - uids:
            self._drop(uid)
        self.synced.set()
