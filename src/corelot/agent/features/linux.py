"""A Linux server around the agent: systemd's units, other processes, and other agents."""

import asyncio
from collections.abc import Mapping
from functools import partial

from corelot.agent.controller import Controller
from corelot.agent.features.base import HostFeatures, dedicated_entries, fence_keys
from corelot.agent.features.fence import FenceLoop
from corelot.agent.features.observed_placement import ObservedPlacement
from corelot.agent.loops.units import reconcile_units
from corelot.agent.store.state_store import ISOLATION, UNITS, Store
from corelot.formats.report.entries import Json
from corelot.host.enforcer import Enforcer, EnforceResult, ResourceSpec
from corelot.host.linux.cpu_claims import CpuClaimFiles
from corelot.host.linux.fence.host_fence import HostFence, Records
from corelot.host.linux.observer import Observer
from corelot.host.linux.owner_file import OwnerFile
from corelot.host.linux.systemd import manager as systemd
from corelot.host.linux.units.enforcer import UnitEnforcer
from corelot.host.linux.units.overrides import Originals, UnitOverrides
from corelot.host.linux.units.registry import UnitRegistry
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError

_FENCE_OWNER = "/run/corelot-isolate_host"


class _Fenced(UnitEnforcer):
    """Calls on the fence before a unit grows, and after the agent's cgroups have gone."""

    fence_loop: FenceLoop | None = None

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        if self.fence_loop and any(each.unit for each in wanted.values()):
            self.fence_loop.make_room()
        return super().converge(wanted)

    def close(self) -> None:
        super().close()
        if self.fence_loop:
            self.fence_loop.finish()


class LinuxFeatures(HostFeatures):
    """Holds what the agent changes outside its own cgroups."""

    units: UnitRegistry

    def __init__(self, name: str, home: str, store: Store, boot: str, *, observe: bool) -> None:
        originals = store.load_originals(UNITS, boot, Originals)
        overrides = UnitOverrides(originals or {}, partial(store.save_originals, UNITS, boot), home)
        records = store.load_originals(ISOLATION, boot, Records)
        self._host_fence = HostFence(records or {}, self._remember_masks)
        self._save_masks = partial(store.save_originals, ISOLATION, boot)
        self._fence_owner, self._name = OwnerFile(_FENCE_OWNER, home), name
        self.board, self.units = CpuClaimFiles(name), UnitRegistry(overrides, observe=observe)
        self._announce = systemd.announcer()
        self._fence_loop: FenceLoop | None = None

    def around(self, enforcer: Enforcer) -> Enforcer:
        return _Fenced(enforcer, self.units)

    def observer(self, name: str, on_shutdown: list[str]) -> Enforcer:
        return self.around(Observer(name, on_shutdown))

    def start(self, controller: Controller) -> None:
        self._controller, self._observed = controller, ObservedPlacement(controller)
        self._fence_loop = FenceLoop(
            controller, self._host_fence, self.units, self._fence_owner, self._name
        )
        if isinstance(controller.enforcer, _Fenced):
            controller.enforcer.fence_loop = self._fence_loop
        self._fence_loop.start()

    def ready(self) -> None:
        self._announce()

    async def run(self) -> None:
        if self._fence_loop:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self._fence_loop.run())
                loops.create_task(reconcile_units(self._controller, self.units))

    def add_to(self, placed: Json) -> None:
        self._observed.add_to(placed)
        if self._fence_loop:
            for name in dedicated_entries(placed):
                cpus = CpuSet.parse(placed[name]["cpus"])
                placed[name] |= fence_keys(self._fence_loop.why_unfenced(cpus))

    def restore(self) -> list[str]:
        # Units first: once out of their cpusets, their threads may show an inherited mask.
        warnings = [f"{w}; run `corelot down` again later" for w in self.units.restore_all_but({})]
        warnings += self._fence_loop.restore() if self._fence_loop else ()
        self.units.close()
        if not self._host_fence.records:  # The last agent may have died before it stored any.
            self._fence_owner.drop()
        return warnings

    def _remember_masks(self, records: Records) -> None:
        if not records:
            self._fence_owner.drop()
        elif not self._fence_owner.take():
            raise CorelotError(
                f"the agent of {self._fence_owner.holder} isolates the host, and only one can. "
                f"If its state is lost, remove {_FENCE_OWNER}"
            )
        self._save_masks(records)
