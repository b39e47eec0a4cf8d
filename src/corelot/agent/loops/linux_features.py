"""A Linux server around the agent: systemd's units, other processes, and other agents."""

import asyncio
from collections.abc import Mapping
from functools import partial

from corelot.agent.api.observed_placement import Sightings
from corelot.agent.controller import Core
from corelot.agent.loops.features import Surroundings, dedicated_entries, fence_keys
from corelot.agent.loops.fence import Isolating
from corelot.agent.loops.units import look_after_units
from corelot.agent.store.state_store import ISOLATION, UNITS, Store
from corelot.formats.report.entries import Json
from corelot.host.enforcer import Confinement, Enforcer, Outcome
from corelot.host.linux.cpu_claims import ClaimBoard
from corelot.host.linux.fence.host_fence import Isolation, Records
from corelot.host.linux.observer import Observer
from corelot.host.linux.owner_file import Mark
from corelot.host.linux.systemd import manager as systemd
from corelot.host.linux.units.enforcer import WithUnits
from corelot.host.linux.units.overrides import Originals, UnitHolds
from corelot.host.linux.units.registry import Units
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError

_ISOLATOR = "/run/corelot-isolate_host"


class _Fenced(WithUnits):
    """Calls on the fence before a unit grows, and after the agent's cgroups have gone."""

    isolating: Isolating | None = None

    def converge(self, wanted: Mapping[str, Confinement]) -> Outcome:
        if self.isolating and any(each.unit for each in wanted.values()):
            self.isolating.make_room()
        return super().converge(wanted)

    def close(self) -> None:
        super().close()
        if self.isolating:
            self.isolating.finish()


class LinuxSurroundings(Surroundings):
    """Holds what the agent changes outside its own cgroups."""

    units: Units

    def __init__(self, name: str, home: str, store: Store, boot: str, *, observe: bool) -> None:
        originals = store.load_originals(UNITS, boot, Originals)
        holds = UnitHolds(originals or {}, partial(store.save_originals, UNITS, boot), home)
        records = store.load_originals(ISOLATION, boot, Records)
        self._isolation = Isolation(records or {}, self._remember_masks)
        self._save_masks = partial(store.save_originals, ISOLATION, boot)
        self._isolator, self._name = Mark(_ISOLATOR, home), name
        self.board, self.units = ClaimBoard(name), Units(holds, observe=observe)
        self._announce = systemd.announcer()
        self._isolating: Isolating | None = None

    def around(self, enforcer: Enforcer) -> Enforcer:
        return _Fenced(enforcer, self.units)

    def observer(self, name: str, on_shutdown: list[str]) -> Enforcer:
        return self.around(Observer(name, on_shutdown))

    def start(self, core: Core) -> None:
        self._core, self._sightings = core, Sightings(core)
        self._isolating = Isolating(core, self._isolation, self.units, self._isolator, self._name)
        if isinstance(core.enforcer, _Fenced):
            core.enforcer.isolating = self._isolating
        self._isolating.start()

    def ready(self) -> None:
        self._announce()

    async def run(self) -> None:
        if self._isolating:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self._isolating.run())
                loops.create_task(look_after_units(self._core, self.units))

    def add_to(self, placed: Json) -> None:
        self._sightings.add_to(placed)
        if self._isolating:
            for name in dedicated_entries(placed):
                cpus = CpuSet.parse(placed[name]["cpus"])
                placed[name] |= fence_keys(self._isolating.why_unfenced(cpus))

    def restore(self) -> list[str]:
        # Units first: once out of their cpusets, their threads may show an inherited mask.
        warnings = [f"{w}; run `corelot down` again later" for w in self.units.restore_all_but({})]
        warnings += self._isolating.restore() if self._isolating else ()
        self.units.close()
        if not self._isolation.records:  # The last agent may have died before it stored any.
            self._isolator.drop()
        return warnings

    def _remember_masks(self, records: Records) -> None:
        if not records:
            self._isolator.drop()
        elif not self._isolator.take():
            raise CorelotError(
                f"the agent of {self._isolator.holder} isolates the host, and only one can. "
                f"If its state is lost, remove {_ISOLATOR}"
            )
        self._save_masks(records)
