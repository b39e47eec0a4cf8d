"""Cap the rate at which cgroups read and write, and put back the caps that they had."""

import errno
import glob
import os
from collections.abc import Iterator, Mapping

from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup.hierarchies import BLKIO, UNIFIED
from corelot.host.undo_journal import UndoJournal

_V1_FILES = "blkio.throttle.read_bps_device", "blkio.throttle.write_bps_device"
_NO_CAP = 0
_SECTORS_READ, _SECTORS_WRITTEN, _LEAST_SECTORS = 2, 6, 256


def can_throttle(folders: Mapping[str, str]) -> bool:
    return any(os.path.exists(file) for file, _ in _settings(folders))


class DiskThrottle:
    """A cap holds for each direction, on every disk that has been busy."""

    def __init__(self, journal: UndoJournal[int], disks: str = "/sys/block") -> None:
        """The journal has the original caps by `DEVICE KEY FILE`. Version 1 has no key."""
        self.journal, self._disks = journal, disks
        self._sectors: dict[str, int] = {}
        self._busy: set[str] = set()

    def find_busy_disks(self) -> None:
        """Add those that were used since the last call."""
        before, self._sectors = self._sectors, {}
        for folder in glob.glob(f"{self._disks}/*"):
            device, counts = (pseudofs.read_or_empty(f"{folder}/{n}") for n in ("dev", "stat"))
            if device and counts and not os.path.basename(folder).startswith("zram"):
                columns = counts.split()
                self._sectors[device] = int(columns[_SECTORS_READ]) + int(columns[_SECTORS_WRITTEN])
        self._busy &= self._sectors.keys()
        self._busy |= {
            d for d, n in self._sectors.items() if n - before.get(d, n) >= _LEAST_SECTORS
        }

    def apply(self, caps: list[tuple[Mapping[str, str], int]]) -> None:
        """Each cap is a cgroup's folders with bytes a second. All other cgroups get their own."""
        wanted = {
            f"{device} {key} {file}": rate
            for folders, rate in caps
            for file, key in _settings(folders)
            for device in self._busy
        }
        self.journal.record({each: _read(each) for each in wanted.keys() - self.journal.keys()})
        for setting, own in self.journal.items():
            rate = min(filter(None, (own, wanted.get(setting))), default=_NO_CAP)
            if _read(setting) != rate:
                _write(setting, rate)

    def restore(self) -> None:
        """A trial lifts its caps many times, and only this takes a write to the state file."""
        self.apply([])
        self.journal.record(dict.fromkeys(self.journal))


def _settings(folders: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    if UNIFIED in folders:
        yield from ((f"{folders[UNIFIED]}/io.max", key) for key in ("rbps=", "wbps="))
    elif BLKIO in folders:
        yield from ((f"{folders[BLKIO]}/{file}", "") for file in _V1_FILES)


def _read(setting: str) -> int:
    device, key, file = setting.split(" ", 2)
    for listed, *words in map(str.split, pseudofs.read_or_empty(file).splitlines()):
        for word in words if listed == device else ():
            if word.startswith(key) and word.removeprefix(key).isdigit():
                return int(word.removeprefix(key))
    return _NO_CAP


def _write(setting: str, rate: int) -> None:
    device, key, file = setting.split(" ", 2)
    try:
        pseudofs.write(file, f"{device} {key}{rate or ('max' if key else 0)}")
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):  # The cgroup or the disk has gone.
            raise
