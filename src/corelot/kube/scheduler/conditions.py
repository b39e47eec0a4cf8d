"""Tell the owners of waiting pods why they wait: a condition, and an Event."""

import asyncio
import time
from contextlib import suppress

from corelot.kube.client.api import STRATEGIC, Api, ApiError, now
from corelot.kube.client.events import Event, Events
from corelot.kube.scheduler.cache import Cache
from corelot.model.refusal import Reason, Refusal

_WRITES_AT_ONCE = 8
_SWEEP_SECONDS = 0.2
# The numbers in a message change with every pod that comes or goes.
_SECONDS_BETWEEN_UPDATES, _SECONDS_BEFORE_RETRY = 10.0, 1.0


class ConditionWriter:
    """Writes PodScheduled=False, at most once in a while for each pod."""

    def __init__(self, api: Api, cache: Cache, events: Events) -> None:
        self._api, self._cache, self._events = api, cache, events
        self._untold: dict[str, Refusal] = {}
        self._quiet_until: dict[str, float] = {}
        self.reasons: dict[str, Reason] = {}
        """That of the last refusal of each pod."""

    def refuse(self, uid: str, refusal: Refusal) -> None:
        self._untold[uid], self.reasons[uid] = refusal, refusal.reason

    def forget(self, uid: str) -> None:
        self._untold.pop(uid, None)
        self._quiet_until.pop(uid, None)
        self.reasons.pop(uid, None)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            due = iter([u for u in self._untold if self._quiet_until.get(u, 0) <= time.monotonic()])

            async def work_off() -> None:
                for uid in due:  # noqa: B023 - the writers share it, and end within the sweep
                    await self._tell(uid)

            await asyncio.gather(*(work_off() for _ in range(_WRITES_AT_ONCE)))

    async def _tell(self, uid: str) -> None:
        refusal = self._untold.pop(uid, None)
        if refusal is None or not self._cache.is_waiting(uid):
            return
        pod, message = self._cache.pods[uid], f"{refusal.reason}: {refusal.message}"
        if message == pod.unschedulable:
            return
        condition = {
            "type": "PodScheduled",
            "status": "False",
            "reason": "Unschedulable",
            "message": message,
        }
        if not pod.unschedulable:
            condition["lastTransitionTime"] = now()
        # Without the version, a late patch would mark a bound pod as unschedulable.
        patch = {
            "metadata": {"resourceVersion": pod.version},
            "status": {"conditions": [condition]},
        }
        pause = _SECONDS_BEFORE_RETRY
        with suppress(ApiError):
            await self._api.call("PATCH", f"{pod.ref.path}/status", patch, kind=STRATEGIC)
            self._events.emit(
                Event(pod.ref, "FailedScheduling", "Scheduling", message, warning=True)
            )
            pause = _SECONDS_BETWEEN_UPDATES
        if self._cache.is_waiting(uid):
            self._quiet_until[uid] = time.monotonic() + pause
            if pause == _SECONDS_BEFORE_RETRY:
                self._untold.setdefault(uid, refusal)
