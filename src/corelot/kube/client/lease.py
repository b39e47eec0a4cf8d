"""Leader election by a Lease. Only the local clock is trusted, and only for durations."""

import asyncio
import logging
import math
import time
from contextlib import suppress

from corelot.kube.client.api import CONFLICT, Api, ApiError, Object, now

log = logging.getLogger(__name__)

# Of the lease's duration. The usual 15 s make these 10 s and 2 s.
_RENEW_DEADLINE, _RETRY = 2 / 3, 2 / 15


class Lease:
    """One candidate's view of the Lease."""

    def __init__(self, api: Api, namespace: str, name: str, identity: str, seconds: float) -> None:
        self._api, self._name, self._identity, self._seconds = api, name, identity, seconds
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._seen: tuple[object, float] = None, 0.0
        """The last record of another holder, and since when it has been the same."""
        self._held_until = 0.0
        self.problem = ""
        self.was_taken_over = False
        """Whoever held it before this term did not give it up, and may still be writing."""

    def is_held(self) -> bool:
        return time.monotonic() < self._held_until

    async def acquire(self) -> None:
        while not await self._try():
            await asyncio.sleep(self._seconds * _RETRY)

    async def keep(self) -> None:
        """Return once it can no longer be counted on."""
        while self.is_held():
            await asyncio.sleep(min(self._seconds * _RETRY, self._held_until - time.monotonic()))
            if self.is_held():
                await self._try()

    async def release(self) -> None:
        """Spare the next leader the wait."""
        self._held_until = 0.0
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(self._seconds * _RETRY):
                found = await self._api.get(path := f"{self._leases}/{self._name}")
                if found["spec"].get("holderIdentity") == self._identity:
                    await self._api.call("PUT", path, self._record(found, holder=""))

    async def _try(self) -> bool:
        began, was_held, problem = time.monotonic(), self.is_held(), ""
        try:
            async with asyncio.timeout(
                self._held_until - began if was_held else self._seconds * _RENEW_DEADLINE
            ):
                won = await self._claim()
            self._held_until = began + self._seconds * _RENEW_DEADLINE if won else 0.0
        except ApiError as error:
            problem = "" if error.status == CONFLICT else str(error)
        except TimeoutError:
            problem = f"no answer about the Lease from {self._api.server}"
        if problem and problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
        return self.is_held()

    async def _claim(self) -> bool:
        path = f"{self._leases}/{self._name}"
        if (found := await self._api.find(path)) is None:
            await self._api.call("POST", self._leases, self._record({}, self._identity))
            return True
        spec = found.get("spec", {})
        if spec.get("holderIdentity", "") not in ("", self._identity):
            if spec != self._seen[0]:
                self._seen = spec, time.monotonic()
            if time.monotonic() - self._seen[1] < int(spec.get("leaseDurationSeconds", 0)):
                return False
        if not self.is_held():
            self.was_taken_over = bool(spec.get("holderIdentity"))
        await self._api.call("PUT", path, self._record(found, self._identity))
        return True

    def _record(self, found: Object, holder: str) -> Object:
        old, metadata = found.get("spec", {}), found.get("metadata", {})
        same = old.get("holderIdentity") == holder
        kept = {
            key: metadata[key]
            for key in ("resourceVersion", "labels", "annotations")
            if key in metadata
        }
        return {
            "metadata": {"name": self._name, **kept},
            "spec": {
                "holderIdentity": holder,
                "leaseDurationSeconds": math.ceil(self._seconds),
                "acquireTime": old.get("acquireTime") if same else now(),
                "renewTime": now(),
                "leaseTransitions": int(old.get("leaseTransitions", 0))
                + bool(old and holder and not same),
            },
        }
