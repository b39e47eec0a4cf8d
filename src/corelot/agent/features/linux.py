"""The features of an agent on Linux."""

import os
from collections.abc import Mapping

from corelot.agent.features.adoption import AdoptionFeature
from corelot.agent.features.fence import FenceFeature
from corelot.agent.features.host import Host
from corelot.agent.features.interference import latency_features
from corelot.agent.features.memory_protection import MemoryProtectionFeature
from corelot.agent.features.observed_placement import ObservedPlacement
from corelot.agent.features.power import PowerFeature
from corelot.agent.features.units import UnitsFeature
from corelot.agent.home import Home
from corelot.agent.store.state_store import Store
from corelot.daemon.logging import log_to_journal
from corelot.host.enforcer import Enforcer, EnforceResult, ResourceSpec
from corelot.host.linux.adoption.container_cgroups import ContainerCgroups
from corelot.host.linux.cpu_claims import CpuClaimFiles
from corelot.host.linux.systemd import manager as systemd
from corelot.host.linux.units.enforcer import UnitEnforcer
from corelot.host.linux.units.registry import UnitRegistry


class LinuxHost(Host):
    """A host with systemd's units, other processes to fence off, and other agents."""

    units: UnitRegistry

    def __init__(self, home: Home, store: Store, boot: str, *, observe: bool) -> None:
        if service := systemd.logging_service():  # The agent is about to leave its cgroup.
            log_to_journal(service, of_user=os.geteuid() != 0)
        units = UnitsFeature(home, store, boot, observe=observe)
        self.claims, self.units = CpuClaimFiles(home.name), units.registry
        self._fence = FenceFeature(home, store, boot, self.units)
        power = PowerFeature(store, boot, observe=observe)
        # Units before the fence: out of their cpusets, their threads may show an inherited mask.
        self._adoption = AdoptionFeature(store, boot, self.units, observe=observe)
        self.features = [self._adoption.domains, self._adoption, units, self._fence, power]
        self.features += [
            ObservedPlacement(),
            MemoryProtectionFeature(),
            *latency_features(home, store, boot, observe=observe),
        ]
        self._notify = systemd.announcer()

    def extend(self, enforcer: Enforcer) -> Enforcer:
        return _FencedEnforcer(enforcer, self.units, self._adoption.containers, self._fence)

    def notify_ready(self) -> None:
        self._notify()


class _FencedEnforcer(UnitEnforcer):
    """Calls on the fence before a unit grows, and after the agent's cgroups have gone."""

    def __init__(
        self,
        processes: Enforcer,
        units: UnitRegistry,
        containers: ContainerCgroups,
        fence: FenceFeature,
    ) -> None:
        super().__init__(processes, units, containers)
        self._fence = fence

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        if any(each.unit or each.container for each in wanted.values()):
            self._fence.widen_slices()
        return super().converge(wanted)

    def close(self) -> None:
        super().close()
        self._fence.return_offline_cpus()
