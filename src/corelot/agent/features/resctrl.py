"""Keep reclaimed work in a part of the caches that it shares with services."""

import asyncio
import logging
import time
from collections.abc import Mapping

from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature
from corelot.agent.state.agent_state import State
from corelot.formats.report.entries import Json
from corelot.host.linux import procfs
from corelot.host.linux.resctrl import BANDWIDTH, Resctrl, Schemata
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError, explain

log = logging.getLogger(__name__)

_ROUND_SECONDS = 2.0  # New threads inherit their group, so only new jobs wait for this.


class ResctrlFeature(HostFeature[BaseController]):
    """It has one group for all batch work, and one for the jobs whose bandwidth is throttled.

    They are named after the home, and removing them undoes everything, so it needs no journal.
    """

    def __init__(self, name: str, resctrl: Resctrl) -> None:
        self._resctrl = resctrl
        self._batch, self._throttled = f"corelot-{name}", f"corelot-{name}-throttled"
        self._shares: Mapping[str, float] = {}
        self._counted: tuple[float, Mapping[int, int]] = 0.0, {}
        self._used: Mapping[int, float] = {}
        """The most bytes a second that batch work has lately moved through each cache."""
        self._failure = ""
        self.least_share: float | None = None
        """Of its bandwidth, the least that a job can be throttled to. None if it cannot be."""

    def start(self, controller: BaseController) -> None:
        self._controller = controller
        self.restore()  # The last agent may have died with a throttle in force.

    def throttle(self, shares: Mapping[str, float]) -> None:
        """These jobs all get the least of their shares, since groups are few."""
        self._shares = shares

    async def run(self) -> None:
        try:
            while True:
                await self._controller.until(lambda state: bool(state.reclaimed))
                await asyncio.sleep(_ROUND_SECONDS)
                if self._resctrl.is_usable:
                    self.converge()
        finally:
            for warning in self.restore():
                log.warning("%s", warning)

    def converge(self) -> None:
        """A failure leaves the other ways to throttle, so it makes the agent no less healthy."""
        try:
            self._apply()
            self._failure, self.least_share = "", self._resctrl.least_bandwidth_share()
        except (OSError, CorelotError) as error:
            if explain(error) != self._failure:
                log.warning("cannot partition the cache: %s", explain(error))
            self._failure, self.least_share = explain(error), None

    def add_to_status(self, document: Json, state: State) -> None:
        if self._failure:
            document["agent"]["warnings"].append(f"cannot partition the cache: {self._failure}")

    def restore(self) -> list[str]:
        groups = self._batch, self._throttled
        try:
            if any(map(self._resctrl.has_group, groups)):
                self._resctrl.apply(dict.fromkeys(groups))
        except (OSError, CorelotError) as error:
            return [f"a resctrl group cannot be removed ({explain(error)})"]
        return []

    def _apply(self) -> None:
        state, resctrl = self._controller.state, self._resctrl
        batch = set(state.reclaimed)
        services = CpuSet.union(map(state.cpus_of, state.allocations.keys() - batch))
        schemata = resctrl.for_batch(resctrl.cache_ids(services))
        throttled = batch & self._shares.keys()
        groups: dict[str, tuple[Schemata, list[int]] | None] = {
            self._batch: (schemata, self._threads(batch - throttled)),
            self._throttled: None,
        }
        if throttled:
            limits = resctrl.bandwidth(min(self._shares.values()), self._used)
            groups[self._throttled] = schemata | {BANDWIDTH: limits}, self._threads(throttled)
        elif not batch or not services:
            groups[self._batch] = None
        resctrl.apply(groups)
        (since, before), now = self._counted, time.monotonic()
        self._counted = now, (moved := resctrl.bytes_moved(self._batch))
        for cache in () if throttled else moved.keys() & before.keys():
            rate = (moved[cache] - before[cache]) / (now - since)
            # A trial holds the job back just before this figure is needed.
            self._used = {**self._used, cache: max(rate, self._used.get(cache, 0) * 0.95)}

    def _threads(self, names: set[str]) -> list[int]:
        pids = (pid for name in names for pid in self._controller.enforcer.members(name))
        return [thread for pid in pids for thread in procfs.threads(pid)]
