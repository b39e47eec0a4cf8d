"""One enforcer for the agent's own processes, systemd's units and containers."""

from collections.abc import Mapping
from contextlib import suppress

from corelot.host.enforcer import Enforcer, EnforceResult, Meter, ProcessId, ResourceSpec
from corelot.host.linux.adoption.container_cgroups import ContainerCgroups
from corelot.host.linux.units.registry import UnitRegistry
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.errors import CorelotError


class UnitEnforcer:
    """Passes each call to the units, the containers, or the enforcer that it wraps."""

    def __init__(
        self, processes: Enforcer, units: UnitRegistry, containers: ContainerCgroups
    ) -> None:
        self._processes, self._units, self._containers = processes, units, containers
        self.method, self.root = processes.method, processes.root
        self.warnings = processes.warnings

    def usable(self) -> tuple[CpuSet, NumaSet]:
        return self._processes.usable()

    def converge(self, wanted: Mapping[str, ResourceSpec]) -> EnforceResult:
        units = {name: each for name, each in wanted.items() if each.unit}
        shrunk = self._units.shrink(units)
        containers = {name: each for name, each in wanted.items() if each.container}
        rest = {n: each for n, each in wanted.items() if n not in units and n not in containers}
        outcome = self._processes.converge(rest) | self._containers.converge(containers)
        return shrunk | outcome | self._units.grow(units)

    def meter(self, name: str) -> Meter | None:
        return self._in_charge_of(name).meter(name)

    def free_memory_and_total(self) -> tuple[int, int] | None:
        return self._processes.free_memory_and_total()

    def adopt(self, name: str, wanted: ResourceSpec) -> None:
        if wanted.unit:
            with suppress(OSError, CorelotError):  # `converge` tries again, and reports it.
                self._units.follow(name, wanted.unit)
        elif not wanted.container:
            self._processes.adopt(name, wanted)

    async def enter(self, name: str, wanted: ResourceSpec) -> list[str]:
        return await self._processes.enter(name, wanted)

    def members(self, name: str) -> list[int]:
        return self._in_charge_of(name).members(name)

    def protect(self, memory: int, *, limit_batch: bool) -> None:
        self._processes.protect(memory, limit_batch=limit_batch)

    def cgroup_folders(self, name: str) -> Mapping[str, str]:
        return self._in_charge_of(name).cgroup_folders(name)

    def oom_kills(self, name: str) -> int:
        return 0 if name in self._units else self._processes.oom_kills(name)

    def unknown(self) -> dict[str, ProcessId]:
        return self._processes.unknown()

    def kill(self, name: str) -> None:
        self._processes.kill(name)

    def release(self, name: str) -> None:
        self._in_charge_of(name).release(name)

    def close(self) -> None:
        self._processes.close()

    def _in_charge_of(self, name: str) -> Enforcer | UnitRegistry | ContainerCgroups:
        if name in self._containers:
            return self._containers
        return self._units if name in self._units else self._processes
