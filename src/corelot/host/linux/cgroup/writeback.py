"""Write a job's dirty pages as they come, on cgroup v1, where no cap holds back buffered writes.

Left to the kernel they reach the disk much later and in great bursts. Then no trial could tie the
harm to the job, and no CPU quota could spread it out.
"""

import glob
import os
import stat
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import cycle

from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup import files as cgroup_files

_PAUSE_SECONDS = 0.05
_SYNC_FILE_RANGE_WRITE = 2


def unwritten_bytes(folders: Mapping[str, str]) -> int:
    """Return 0 on version 2, whose caps hold for these too."""
    if "memory" not in folders:
        return 0
    counters = pseudofs.read_counters(f"{folders['memory']}/memory.stat")
    return counters.get("total_dirty", 0) + counters.get("total_writeback", 0)


class EarlyWriteback:
    """It works in a thread of its own, since a file system can keep it waiting for any time."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._free: list[str] = []
        self._stop: threading.Event | None = None

    def follow(self, held: list[str], free: list[str]) -> None:
        """The `free` cgroups are written in bursts, or a trial would not see the harm they do."""
        self._held, self._free = held, free
        if (held or free) and not self._stop:
            self._stop = threading.Event()
            threading.Thread(target=self._run, args=(self._stop,), daemon=True).start()
        elif self._stop and not (held or free):
            self._stop.set()
            self._stop = None

    def _run(self, stop: threading.Event) -> None:
        import ctypes  # Few agents need it.

        sync_file_range, whole = ctypes.CDLL(None).sync_file_range, ctypes.c_int64(0)
        for is_burst in cycle([True, False, False]):
            if stop.wait(_PAUSE_SECONDS):
                return
            with suppress(OSError):
                for pid in cgroup_files.members(self._held + (self._free if is_burst else [])):
                    _each_file(
                        pid, lambda f: sync_file_range(f, whole, whole, _SYNC_FILE_RANGE_WRITE)
                    )


def _each_file(pid: int, action: Callable[[int], object]) -> None:
    """Act on the regular files of a local disk that a process has open for writing."""
    for link in glob.glob(f"/proc/{pid}/fd/*"):  # It finds none if the process has gone.
        with suppress(OSError):
            if not os.lstat(link).st_mode & stat.S_IWUSR:
                continue
            # This opens nothing yet, so the job cannot swap in a device for us to open as root.
            path = os.open(link, os.O_PATH)
            try:
                found = os.fstat(path)
                if stat.S_ISREG(found.st_mode) and os.major(found.st_dev):
                    flags = os.O_RDONLY | os.O_NONBLOCK
                    with open(os.open(f"/proc/self/fd/{path}", flags), "rb", 0) as file:
                        action(file.fileno())
            finally:
                os.close(path)
