"""One systemd unit, as its manager tells of it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cpu_lists import CGROUPS
from corelot.host.linux.systemd.bus import Manager, runtime_folder
from corelot.host.linux.systemd.manager import INFINITY
from corelot.host.linux.units import properties as unit_properties
from corelot.host.linux.units.properties import Properties
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError, InputError

_TOP = "-.slice"
# systemd fails a start at which these name nothing inside the cpuset.
_OWN_PINS = {"CPUAffinity": "cpus", "NUMAMask": "numa_nodes"}
_DEFAULT_WEIGHT, _DEFAULT_SHARES = 100, 1024


class Unit:
    """Each attribute is asked of systemd when it is read."""

    def __init__(self, manager: Manager, name: str) -> None:
        self._manager = manager
        self._path = manager.call("LoadUnit", "s", name)
        self.name: str = self._general("Id")
        """What an alias stands for."""
        self.section = self.name.rpartition(".")[2].capitalize()

    @property
    def exists(self) -> bool:
        return bool(self._general("LoadState") == "loaded")

    @property
    def cgroup(self) -> str:
        """Its folder, or nothing while it does not run."""
        path = self._own("ControlGroup")
        return f"{CGROUPS}{path}" if path else ""

    @property
    def main_pid(self) -> int:
        return int(self._own("MainPID")) if self.section == "Service" else 0

    @property
    def parts(self) -> list[str]:
        """The units that start and stop with it."""
        return sorted(self._general("ConsistsOf"))

    @property
    def slices(self) -> list[str]:
        """Those that it lies in, from the innermost."""
        above = self._own("Slice")
        return [] if above in ("", _TOP) else [above, *Unit(self._manager, above).slices]

    @property
    def drop_ins(self) -> str:
        """The folder in which systemd keeps its runtime properties."""
        control = "user.control" if self._manager.of_user else "system.control"
        kind = "transient" if self._general("Transient") else control
        return f"{runtime_folder()}/systemd/{kind}/{self.name}.d"

    @property
    def cpus(self) -> CpuSet:
        """Those of its cpuset, if it has one."""
        folder = self.cgroup
        return CpuSet.parse(folder and pseudofs.read_or_empty(f"{folder}/cpuset.cpus.effective"))

    @property
    def default_weight(self) -> int:
        """The one that it has without `CPUWeight=`. systemd converts the older `CPUShares=`."""
        with suppress(CorelotError):  # Later versions drop that setting.
            if (shares := self._own("CPUShares")) != INFINITY:
                return min(max(int(shares) * _DEFAULT_WEIGHT // _DEFAULT_SHARES, 1), 10_000)
        return _DEFAULT_WEIGHT

    def members(self) -> list[int]:
        return cgroup_files.members(filter(None, [self.cgroup]))

    def check(self) -> None:
        """Raise `InputError` unless corelot can take charge of its CPUs."""
        if not self.exists:
            whose = "your own systemd" if os.geteuid() else "systemd"
            advice = "use sudo for the system's" if os.geteuid() else "see `systemctl list-units`"
            raise InputError(f"{whose} has no unit {self.name} that it can load; {advice}")
        for service in self._services():
            for setting, key in _OWN_PINS.items():
                if any(service._own(setting)):
                    raise InputError(
                        f"{service.name} sets {setting}=, and would not start on other CPUs; "
                        f"remove that from the unit, and set `{key}` here if it matters"
                    )

    def read(self, names: Iterable[str]) -> Properties:
        return {name: unit_properties.from_bus(self._own(name)) for name in names}

    def write(self, properties: Properties) -> None:
        """They last through reloads and the unit's restarts, until the machine's."""
        listed = unit_properties.to_bus(properties)
        self._manager.call("SetUnitProperties", "sba(sv)", self.name, True, listed)

    def _services(self) -> Iterator["Unit"]:
        """Itself, or those in the slice that systemd has loaded."""
        if self.section == "Service":
            yield self
        for name in self._general("RequiredBy") if self.section == "Slice" else ():
            if name.endswith((".service", ".slice")):
                inner = Unit(self._manager, name)
                yield from inner._services() if inner._own("Slice") == self.name else ()

    def _general(self, name: str) -> Any:
        return self._manager.get(self._path, "Unit", name)

    def _own(self, name: str) -> Any:
        return self._manager.get(self._path, self.section, name)
