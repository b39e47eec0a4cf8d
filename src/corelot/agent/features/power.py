"""Keep the machine's clocks and idle states as the agent's state wants them."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from corelot.agent.controller import BaseController
from corelot.agent.state.agent_state import State
from corelot.agent.store.state_store import Store, StoredPower
from corelot.allocate.power.plan import NO_PLAN, PowerPlan
from corelot.formats.report.power import warnings_of
from corelot.host.linux.power.applier import Originals, PowerApplier
from corelot.host.linux.power.energy import EnergyMeter
from corelot.host.linux.power.files import PowerFiles
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError, explain
from corelot.model.topology import Topology

log = logging.getLogger(__name__)

_SUBJECT = "the power settings"
_ROUND_SECONDS = 1.0
# Fine readings of energy or speed tell what other programs compute (CVE-2020-8694, Hertzbleed).
_READING_SECONDS, _JOULES_STEP, _KHZ_STEP = 30.0, 100, 100_000
_MICROJOULES = 1_000_000
_REMEMBERED_WARNINGS = 256
_DETAILS = re.compile(r"(CPU|held at) [0-9,-]+| \(in .*")


class PowerReadings(NamedTuple):
    """Energy and clock speeds, coarse enough for anyone to see."""

    joules: Mapping[tuple[str, str], int]
    """By the id and name of each RAPL zone, since the first reading."""
    khz: Mapping[int, int]


class PowerReconciler:
    def __init__(
        self,
        controller: BaseController,
        store: Store,
        stored: StoredPower,
        files: PowerFiles | None = None,
    ) -> None:
        self._controller, self._store = controller, store
        if stored.originals and stored.boot != controller.state.boot:  # A reboot has restored them.
            store.save_power(stored := StoredPower())
        self.applier = PowerApplier(files or PowerFiles(), stored.originals, self._remember)
        self._energy = EnergyMeter()
        self._readings: PowerReadings | None = None
        self._applied: tuple[PowerPlan, Topology] | None = None
        self._said: deque[str] = deque(maxlen=_REMEMBERED_WARNINGS)
        self._in_use, self._metered = asyncio.Event(), asyncio.Event()

    def start(self) -> None:
        """Apply the state, and each later one. Until then nothing is written."""
        self._controller.listeners.append(self._on_commit)
        self.follow(self._controller.state)

    def stop(self) -> None:
        with suppress(ValueError):
            self._controller.listeners.remove(self._on_commit)

    def follow(self, state: State) -> None:
        """Apply a state that has been stored."""
        plan, topology = state.power, state.node_state.allocatable.topology
        if plan is NO_PLAN and not self.applier.originals and not self._in_use.is_set():
            return
        self._in_use.set()
        if self._applied and self._applied[0] == plan and self._applied[1] is topology:
            return
        if not self._applied or self._applied[1] is not topology:
            self.applier.start_over()
        self._applied = (
            (plan, topology) if self._attempt(lambda: self.applier.apply(plan)) else None
        )
        self._say(warnings_of(plan))

    async def run(self) -> None:
        """Repair drift. An agent that has never had a profile is not even woken for this."""
        await self._in_use.wait()
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            if self._applied:
                self._attempt(self._repair)
            else:
                self.follow(self._controller.state)

    def readings(self) -> PowerReadings:
        """Return the last ones. Only a timer takes new ones, so no caller chooses the moment."""
        self._metered.set()
        return self._readings or self._take_readings()

    async def meter(self) -> None:
        """Once someone has asked for readings, take them often enough to see every wrap."""
        await self._metered.wait()
        while True:
            await asyncio.sleep(_READING_SECONDS)
            self._attempt(self._take_readings)

    def restore(self) -> list[str]:
        """Return a warning if some settings cannot be put back now. Those stay stored."""
        self.stop()
        self._attempt(self.applier.restore)
        if not (left := sorted(self.applier.originals)):
            return []
        cause = self._controller.problems.get(_SUBJECT, "its CPUs are offline")
        more = f" and {len(left) - 1} more" * (len(left) > 1)
        warning = f"{left[0]}{more} cannot be restored ({cause}); run `corelot down` again later"
        log.warning("%s", warning)
        return [warning]

    def _take_readings(self) -> PowerReadings:
        self._energy.sample()
        joules = {
            (key, zone.name): zone.microjoules // (_JOULES_STEP * _MICROJOULES) * _JOULES_STEP
            for key, zone in self._energy.zones.items()
        }
        files, topology = self.applier.files, self._controller.state.node_state.allocatable.topology
        khz = {
            cpu: round(speed / _KHZ_STEP) * _KHZ_STEP
            for cpu in CpuSet.union(scaling.cpus for scaling in topology.controls.scalings)
            if (speed := files.number(files.policy_of(cpu), "scaling_cur_freq"))
        }
        self._readings = PowerReadings(joules, khz)
        return self._readings

    def _on_commit(self, _: State, new: State) -> None:
        self.follow(new)

    def _repair(self) -> None:
        if repaired := self.applier.check():
            log.info("%s: repaired %d", _SUBJECT, repaired)
            self._controller.repairs += 1

    def _attempt(self, step: Callable[[], object]) -> bool:
        try:
            step()
        except (OSError, CorelotError) as error:
            self._controller.note(_SUBJECT, explain(error))
            return False
        self._controller.note(_SUBJECT, "; ".join(self.applier.failures()) or None)
        self._say(self.applier.clamps())
        return True

    def _say(self, warnings: list[str]) -> None:
        """Pools go back and forth, and heat moves a clamp. Neither is news each time."""
        for warning in warnings:
            if (gist := _DETAILS.sub("", warning)) not in self._said:
                self._said.append(gist)
                log.warning("%s", warning)

    def _remember(self, originals: Originals) -> None:
        self._store.save_power(StoredPower(self._controller.state.boot, originals))
