"""Outside a cpu cgroup, the scheduler first divides time between sessions, by their nice values."""

from contextlib import suppress

from corelot.host.linux import pseudofs

LOWEST_NICE = 19
RETRY_SECONDS = 0.05  # The kernel lets ordinary users set one nice value every 100 ms.


def is_enabled() -> bool:
    return pseudofs.read_or_empty("/proc/sys/kernel/sched_autogroup_enabled") == "1"


def nice_of(pid: int) -> int | None:
    """Return that of its session, or None if it has no autogroup."""
    words = pseudofs.read_or_empty(f"/proc/{pid}/autogroup").split()
    return int(words[-1]) if words else None


def set_nice(pid: int, nice: int) -> bool:
    """Tell whether that changed anything. It raises BlockingIOError when it comes too soon."""
    if nice_of(pid) in (None, nice):
        return False
    with suppress(FileNotFoundError, ProcessLookupError):
        pseudofs.write(f"/proc/{pid}/autogroup", nice)
    return True
