"""Keep the machine's clocks and idle states as the agent's state wants them."""

import asyncio
import logging
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature
from corelot.agent.state.agent_state import State
from corelot.agent.state.power import at_time
from corelot.agent.store.state_store import Store
from corelot.allocate.power.plan import NO_PLAN, PowerPlan
from corelot.daemon.metrics import Metric
from corelot.daemon.problems import Problems
from corelot.formats.report.entries import Json
from corelot.formats.report.power import warnings_of
from corelot.host.linux.power.applier import PowerApplier
from corelot.host.linux.power.energy import EnergyMeter
from corelot.host.linux.power.files import CPUS, MAX, MIN, PowerFiles, Settings
from corelot.host.linux.power.readings import actual_settings, actual_uncore
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError, explain
from corelot.model.power import title
from corelot.model.selectors import Labels
from corelot.model.topology import Die, Topology

log = logging.getLogger(__name__)

_SUBJECT = "the power settings"
_ROUND_SECONDS = 1.0
# Fine readings of energy or speed tell what other programs compute (CVE-2020-8694, Hertzbleed).
_READING_SECONDS, _JOULES_STEP, _HZ_STEP = 30.0, 100, 100_000_000
_MICROJOULES, _HZ_PER_KHZ = 1_000_000, 1000
_REMEMBERED_WARNINGS = 256
_DETAILS = re.compile(r"(CPU|held at) [0-9,-]+| \(in .*")


class PowerFeature(HostFeature[BaseController]):
    """The settings of cpufreq, cpuidle and the uncore, and readings of speed and energy."""

    def __init__(
        self,
        store: Store,
        boot: str,
        root: str = CPUS,
        *,
        observe: bool = False,
        pod_labels: Callable[[], Mapping[str, Labels]] = dict,
    ) -> None:
        self._pod_labels = pod_labels
        self._applier = PowerApplier(PowerFiles(root), store.undo_journal("power", boot, Settings))
        self._observe, self._energy, self._problems = observe, EnergyMeter(), Problems()
        self._controller: BaseController | None = None
        self._readings: list[Metric] = []
        self._applied: tuple[PowerPlan, Topology] | None = None
        self._logged: deque[str] = deque(maxlen=_REMEMBERED_WARNINGS)
        self._in_use, self._is_scraped = asyncio.Event(), asyncio.Event()

    def start(self, controller: BaseController) -> None:
        self._controller, self._problems = controller, controller.problems
        controller.listeners.append(self._on_commit)
        self._follow(controller.state)

    async def run(self) -> None:
        if controller := self._controller:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self._keep_repairing(controller))
                loops.create_task(self._keep_reading(controller))

    def add_to_status(self, document: Json, state: State) -> None:
        if clamps := self._applier.clamps():
            document["nodes"][state.node].setdefault("power_warnings", []).extend(clamps)

    def documents(self) -> Mapping[str, Callable[[State], Json]]:
        def power(state: State) -> Json:
            warnings = [*self._applier.failures(), *self._applier.clamps()]
            return power_document(state, warnings, self._applier.files.root)

        return {"power": power}

    def metrics(self, state: State) -> Iterator[Metric]:
        if not self._is_scraped.is_set():  # Only a timer takes later ones, so no caller times them.
            self._is_scraped.set()
            self._take_readings(state)
        yield from self._readings
        for file, name, end in ((MIN, "min", "lower"), (MAX, "max", "upper")):
            text, limits = f"The {end} limit that is in effect.", self._hertz(state, file)
            yield Metric(f"cpu_frequency_{name}_hertz", text, limits, ("cpu",))
        parts = {(p.pool, p.profile): len(p.cpus) for p in state.power.parts if p.profile}
        text = "CPUs of each pool that have each power profile."
        yield Metric("power_profile_cpus", text, parts, ("pool", "profile"))
        yield Metric("power_writes_total", "Writes of power settings.", self._applier.writes)

    def restore(self) -> list[str]:
        if self._controller:
            with suppress(ValueError):
                self._controller.listeners.remove(self._on_commit)
        self._attempt(self._applier.restore)
        if not (left := sorted(self._applier.journal)):
            return []
        cause = self._problems.get(_SUBJECT, "its CPUs are offline")
        more = f" and {len(left) - 1} more" * (len(left) > 1)
        return [f"{left[0]}{more} cannot be restored ({cause})"]

    def _on_commit(self, _: State, new: State) -> None:
        self._follow(new)

    def _follow(self, state: State) -> None:
        if self._controller and state.allocatable.node_config.schedule:
            self._in_use.set()
            if sys.platform != "win32":
                time.tzset()  # The machine's zone may have been changed.
            state = self._controller.state = at_time(
                self._controller.state, time.time(), self._pod_labels()
            )
        if self._observe:
            return
        plan, topology = state.power, state.topology
        if plan is NO_PLAN and not self._applier.journal and not self._in_use.is_set():
            return
        self._in_use.set()
        if self._applied and self._applied[0] == plan and self._applied[1] is topology:
            return
        if not self._applied or self._applied[1] is not topology:
            self._applier.start_over()
        is_applied = self._attempt(lambda: self._applier.apply(plan))
        self._applied = (plan, topology) if is_applied else None
        self._log_once(warnings_of(plan))

    async def _keep_repairing(self, controller: BaseController) -> None:
        """An agent that has never had a profile is not even woken for this."""

        def repair() -> None:
            if repaired := self._applier.check():
                log.info("%s: repaired %d", _SUBJECT, repaired)
                controller.repairs += 1

        await self._in_use.wait()
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            # It looks at the clock each time, since that may be set, or jump after a suspend.
            if controller.state.period or not self._applied:
                self._follow(controller.state)
            if self._applied:
                self._attempt(repair)

    async def _keep_reading(self, controller: BaseController) -> None:
        """Once someone has asked for readings, take them often enough to see every wrap."""
        await self._is_scraped.wait()
        while True:
            await asyncio.sleep(_READING_SECONDS)
            self._attempt(lambda: self._take_readings(controller.state))

    def _take_readings(self, state: State) -> None:
        self._energy.sample()
        joules = {
            (key, zone.name): zone.microjoules // (_JOULES_STEP * _MICROJOULES) * _JOULES_STEP
            for key, zone in self._energy.zones.items()
        }
        exact = self._hertz(state, "scaling_cur_freq")
        speeds = {cpu: round(hertz / _HZ_STEP) * _HZ_STEP for cpu, hertz in exact.items()}
        speed = "Each CPU's clock speed, read every 30 s, to 100 MHz."
        energy = (
            "Energy that each RAPL zone used since the first scrape, read every 30 s, to 100 J."
        )
        self._readings = [
            Metric("cpu_frequency_hertz", speed, speeds, ("cpu",)),
            Metric("energy_joules_total", energy, joules, ("zone", "name")),
        ]

    def _hertz(self, state: State, file: str) -> dict[int, int]:
        files, controls = self._applier.files, state.topology.controls
        return {
            cpu: khz * _HZ_PER_KHZ
            for cpu in CpuSet.union(scaling.cpus for scaling in controls.scalings)
            if (khz := files.number(files.policy_of(cpu), file))
        }

    def _attempt(self, step: Callable[[], object]) -> bool:
        try:
            step()
        except (OSError, CorelotError) as error:
            self._problems.set(_SUBJECT, explain(error))
            return False
        self._problems.set(_SUBJECT, "; ".join(self._applier.failures()))
        self._log_once(self._applier.clamps())
        return True

    def _log_once(self, warnings: list[str]) -> None:
        """Pools go back and forth, and heat moves a clamp. Neither is news each time."""
        for warning in warnings:
            if (gist := _DETAILS.sub("", warning)) not in self._logged:
                self._logged.append(gist)
                log.warning("%s", warning)


def power_document(state: State, warnings: Iterable[str] = (), root: str = CPUS) -> Json:
    """Return what `corelot power --json` shows: the plan, beside what sysfs holds."""
    from corelot.formats.report.power_document import node_document

    node = node_document(state.node, state.node_state, state.unsuppressed_pools, state.period)
    files = PowerFiles(root)
    for entry in node["pools"]:
        entry["actual"] = actual_settings(files, CpuSet.parse(entry["cpus"]))
    for entry in node["uncore"]:
        entry["actual"] = actual_uncore(files, Die(entry["package"], entry["die"]))
    node["warnings"] += warnings
    return {"nodes": {state.node: node}, "objects": [*map(title, state.settings.power_objects)]}
