"""Give groups of threads a part of the last-level cache and of the memory bandwidth."""

import errno
import fcntl
import glob
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from corelot.host.linux import pseudofs
from corelot.model.errors import CorelotError
from corelot.model.quantity import MIB

BANDWIDTH = "MB"

Schemata = dict[str, dict[int, int]]
"""A value for each resource and cache id: a mask of cache ways, or a bandwidth."""

_CACHES = ("L3", "L3CODE", "L3DATA")
_SHARE_OF_WAYS = 1 / 3
_LOCK_TRIES, _LOCK_PAUSE = 10, 0.02
_AMD_UNIT = 1e9 / 8


class Resctrl:
    """The file system. Its root group, and what others have put into theirs, are left alone."""

    def __init__(self, sysfs: str = "/sys") -> None:
        self._mount, self._cpus = f"{sysfs}/fs/resctrl", f"{sysfs}/devices/system/cpu"

    @property
    def is_usable(self) -> bool:
        return os.access(f"{self._mount}/schemata", os.W_OK)

    def cache_ids(self, cpus: Iterable[int]) -> set[int]:
        ids = (pseudofs.read_or_empty(f"{self._cpus}/cpu{cpu}/cache/index3/id") for cpu in cpus)
        return {int(each) for each in ids if each}

    def for_batch(self, shared: Collection[int]) -> Schemata:
        """Return the root group's, with the lowest third of its ways in the `shared` caches."""
        schemata = self._schemata(self._mount)
        for resource in schemata.keys() & _CACHES:
            least = max(self._info(resource, "min_cbm_bits"), 1)
            for cache in schemata[resource].keys() & shared:
                schemata[resource][cache] = _lowest_ways(schemata[resource][cache], least)
        return schemata

    def least_bandwidth_share(self) -> float | None:
        """Return the least that it can throttle to, or None if it cannot."""
        if BANDWIDTH not in self._schemata(self._mount):
            return None
        mode = pseudofs.read_or_empty(f"{self._mount}/info/{BANDWIDTH}/thread_throttle_mode")
        if mode == "max" and pseudofs.read_or_empty(f"{self._cpus}/smt/active") == "1":
            return None  # It would throttle a service on the job's sibling too.
        if not self._bytes_per_unit():
            return max(self._info(BANDWIDTH, "min_bandwidth"), 1) / 100
        # An absolute limit is only a share of something if the use is known.
        return 0.1 if glob.glob(f"{self._mount}/mon_data/*/mbm_total_bytes") else None

    def bandwidth(self, share: float, used: Mapping[int, float]) -> dict[int, int]:
        """`used` has the bytes a second, by cache id, of which an absolute limit is the share."""
        unit, step = self._bytes_per_unit(), max(self._info(BANDWIDTH, "bandwidth_gran"), 1)
        least = max(self._info(BANDWIDTH, "min_bandwidth"), step)
        limits = {}
        for cache, most in self._schemata(self._mount)[BANDWIDTH].items():
            # The job may move to another cache, so each gets the limit of the busiest.
            whole = (max(used.values(), default=0) / unit or most) if unit else most
            limits[cache] = min(max(round(whole * share / step) * step, least), most)
        return limits

    def bytes_moved(self, group: str) -> dict[int, int]:
        files = glob.glob(f"{self._mount}/{glob.escape(group)}/mon_data/mon_L3_*/mbm_total_bytes")
        counts = {os.path.dirname(f).rpartition("_")[2]: pseudofs.read_or_empty(f) for f in files}
        return {int(cache): int(count) for cache, count in counts.items() if count.isdigit()}

    def apply(self, groups: Mapping[str, tuple[Schemata, Collection[int]] | None]) -> None:
        """Give each group these settings and threads, or remove it."""
        with self._locked():
            ours = {name: self._tasks(f"{self._mount}/{name}") for name in groups}
            movable = self._tasks(self._mount).union(*ours.values())
            for name, wanted in groups.items():
                folder = f"{self._mount}/{name}"
                if wanted is None:
                    with suppress(FileNotFoundError):
                        os.rmdir(folder)
                    continue
                schemata, threads = wanted
                if not os.path.isdir(folder):
                    self._make(folder)
                if self._schemata(folder) != schemata:
                    self._write(f"{folder}/schemata", _spelled(schemata))
                for thread in sorted((movable & set(threads)) - ours[name]):
                    with suppress(ProcessLookupError):
                        self._write(f"{folder}/tasks", f"{thread}\n")

    def has_group(self, name: str) -> bool:
        return os.path.isdir(f"{self._mount}/{name}")

    def _bytes_per_unit(self) -> float:
        """Intel's unit is a percentage, unless it is mounted with mba_MBps. AMD's is absolute."""
        if not self._info(BANDWIDTH, "delay_linear"):
            return _AMD_UNIT
        return MIB if max(self._schemata(self._mount)[BANDWIDTH].values()) > 100 else 0

    def _info(self, resource: str, name: str) -> int:
        return int(pseudofs.read_or_empty(f"{self._mount}/info/{resource}/{name}") or 0)

    def _schemata(self, folder: str) -> Schemata:
        found = {}
        for line in pseudofs.read_or_empty(f"{folder}/schemata").splitlines():
            resource, _, values = line.replace(" ", "").partition(":")
            if resource in (*_CACHES, BANDWIDTH):
                pairs = (each.split("=") for each in values.split(";"))
                base = 10 if resource == BANDWIDTH else 16
                found[resource] = {int(cache): int(value, base) for cache, value in pairs}
        return found

    def _tasks(self, folder: str) -> set[int]:
        return set(map(int, pseudofs.read_or_empty(f"{folder}/tasks").split()))

    def _make(self, folder: str) -> None:
        try:
            os.mkdir(folder)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise CorelotError(f"other groups in {self._mount} have taken every CLOSID") from None

    def _write(self, file: str, text: str) -> None:
        try:
            pseudofs.write(file, text)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            why = pseudofs.read_or_empty(f"{self._mount}/info/last_cmd_status")
            raise CorelotError(f"{file} refused {text.strip()!r}: {why}") from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Other programs hold the lock for moments. If one keeps it, this raises."""
        descriptor = os.open(self._mount, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for _ in range(_LOCK_TRIES):
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_LOCK_PAUSE)
            else:
                raise CorelotError(f"another program keeps the lock on {self._mount}")
            yield
        finally:
            os.close(descriptor)


def _lowest_ways(mask: int, least: int) -> int:
    """Devices write to the highest ways, which services need too. Intel wants no gap in a mask."""
    ways = [1 << way for way in range(mask.bit_length()) if mask >> way & 1]
    return sum(ways[: max(round(len(ways) * _SHARE_OF_WAYS), least)])


def _spelled(schemata: Schemata) -> str:
    lines = []
    for resource, values in schemata.items():
        form = "d" if resource == BANDWIDTH else "x"
        lines.append(f"{resource}:" + ";".join(f"{c}={n:{form}}" for c, n in values.items()) + "\n")
    return "".join(lines)
