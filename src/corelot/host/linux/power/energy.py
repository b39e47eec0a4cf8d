"""Energy counters (RAPL), as totals that do not wrap."""

import glob
import os
from dataclasses import dataclass

from corelot.host.linux import pseudofs

POWERCAP = "/sys/class/powercap"


@dataclass
class RaplZone:
    """One energy counter of the powercap framework."""

    name: str
    """Such as `package-0`, `core` or `dram`."""
    reading: int
    microjoules: int = 0
    """Since it was first read."""


class EnergyMeter:
    """It must be read more often than a counter wraps, which can be every few minutes."""

    def __init__(self, root: str = POWERCAP) -> None:
        self._root = root
        self.zones: dict[str, RaplZone] = {}
        """By id, such as `0` for a package and `0:1` for a part of it."""

    def sample(self) -> None:
        for folder in sorted(glob.glob(f"{glob.escape(self._root)}/intel-rapl:*")):
            if (reading := _number(f"{folder}/energy_uj")) is None:  # Only root may read it.
                continue
            key = os.path.basename(folder).partition(":")[2]
            if (zone := self.zones.get(key)) is None:
                self.zones[key] = RaplZone(pseudofs.read_or_empty(f"{folder}/name"), reading)
                continue
            used = reading - zone.reading
            if used < 0:  # Zones differ in range. Without this one's, the sample is dropped.
                used += _number(f"{folder}/max_energy_range_uj") or 0
            zone.reading, zone.microjoules = reading, zone.microjoules + max(used, 0)


def _number(path: str) -> int | None:
    text = pseudofs.read_or_empty(path)
    return int(text) if text.isdecimal() else None
