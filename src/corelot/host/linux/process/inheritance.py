"""What a process inherits besides its environment: limits, umask, groups and priorities."""

import ctypes
import os
import pwd
import resource
from contextlib import suppress

from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.process import pre_exec
from corelot.host.linux.systemd import manager as systemd

_NO_LIMIT = resource.RLIM_INFINITY
_UMASK = 0o022
_VALUES_COLUMN = 26  # Of /proc/PID/limits, whose rows are in the order of the limits' numbers.
# Process 1 raises these soft limits for itself, and gives its services the usual ones.
_UNDER_SYSTEMD = {resource.RLIMIT_NOFILE: 1024, resource.RLIMIT_CORE: 0}
_UNLIMITED_BY_DEFAULT = {
    resource.RLIMIT_CPU: "CPU time",
    resource.RLIMIT_FSIZE: "file size",
    resource.RLIMIT_DATA: "data size",
    resource.RLIMIT_AS: "address space",
}
# The C library has no function for ioprio_set. Its numbers, for 32-bit and 64-bit programs:
_IOPRIO_SET: pre_exec.Numbers = {
    ("x86", "i386", "i586", "i686"): (289, 251),
    ("aarch64", "arm"): (314, 30),
    ("riscv", "loongarch"): (30, 30),
    ("ppc",): (273, 273),
    ("s390",): (282, 282),
}
_IOPRIO_GET = {names: (old + 1, new + 1) for names, (old, new) in _IOPRIO_SET.items()}
_IOPRIO_WHO_PROCESS = 1
_NAMESPACES = "mnt", "net", "ipc", "uts", "user"


def reset() -> list[str]:
    """Give this process what one gets that init starts. Return what it may not get rid of."""
    os.umask(_UMASK)
    defaults = dict.fromkeys(_UNLIMITED_BY_DEFAULT, (_NO_LIMIT, _NO_LIMIT)) | _limits_of(1)
    usual = _UNDER_SYSTEMD if systemd.is_running() else {}
    for kind, (soft, hard) in defaults.items():
        _set_limit(0, kind, usual.get(kind, soft), hard)
    with suppress(OSError, KeyError):
        user = pwd.getpwuid(os.geteuid())
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
    ctypes.CDLL(None).personality(0)
    _set_priorities(0, os.SCHED_OTHER, nice=0, io=0, oom_score=0)
    pre_exec.system_call(pre_exec.SET_MEMPOLICY, 0, 0, 0)
    kept = [
        f"a limit on {what}"
        for kind, what in _UNLIMITED_BY_DEFAULT.items()
        if _size(resource.getrlimit(kind)[1]) < _size(defaults[kind][1])
    ]
    return kept + ["a low priority"] * (_niceness(0) > 0)


def has_inherited_limits() -> bool:
    """Tell whether this process may do less than init in any way."""
    try:
        return any(a < b for a, b in zip(_allowance(os.getpid()), _allowance(1), strict=True))
    except (OSError, ValueError):  # /proc hides it.
        return True


def has_stricter_limits(pid: int) -> bool:
    """Tell whether a process may do less than this one in some way, and more in none."""
    ours, theirs = _allowance(os.getpid()), _allowance(pid)
    return ours != theirs and all(a >= b for a, b in zip(ours, theirs, strict=False))


def pass_on_to(pid: int) -> None:
    """Give a process what it would have inherited from this one, as far as we may."""
    for kind, limits in _limits_of(os.getpid()).items():
        _set_limit(pid, kind, *limits)
    oom_score = int(pseudofs.read_or_empty("/proc/self/oom_score_adj") or 0)
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    io = max(pre_exec.system_call(_IOPRIO_GET, _IOPRIO_WHO_PROCESS, 0), 0)
    _set_priorities(pid, os.sched_getscheduler(0), nice=nice, io=io, oom_score=oom_score)


def _allowance(pid: int) -> list[float]:
    """Return numbers of which more is better, for all that a process cannot get back."""
    restrictions = (procfs.status_field(pid, key) for key in ("NoNewPrivs:", "Seccomp:"))
    return [
        -max(_niceness(pid), 0),
        int(procfs.status_field(pid, "CapBnd:") or "0", 16).bit_count(),
        *(-int(value or 0) for value in restrictions),
        *(_shares_with_init(pid, namespace) for namespace in _NAMESPACES),
        *(_size(hard) for _, hard in _limits_of(pid).values()),
    ]


def _shares_with_init(pid: int, namespace: str) -> bool:
    try:
        return os.path.samefile(f"/proc/{pid}/ns/{namespace}", f"/proc/1/ns/{namespace}")
    except OSError:  # Only root may look.
        return True


def _niceness(pid: int) -> int:
    """The idle class counts as nicer than any value."""
    is_idle = os.sched_getscheduler(pid) & ~os.SCHED_RESET_ON_FORK == os.SCHED_IDLE
    return 20 if is_idle else os.getpriority(os.PRIO_PROCESS, pid)


def _limits_of(pid: int) -> dict[int, tuple[int, int]]:
    rows = pseudofs.read_or_empty(f"/proc/{pid}/limits").splitlines()[1:]
    pairs = (row[_VALUES_COLUMN:].replace("unlimited", str(_NO_LIMIT)).split() for row in rows)
    return {kind: (int(soft), int(hard)) for kind, (soft, hard, *_) in enumerate(pairs)}


def _set_limit(pid: int, kind: int, soft: int, hard: int) -> None:
    """A hard limit is never lowered, since it might not be raised again."""
    with suppress(OSError):
        own = resource.prlimit(pid, kind)[1]
        for most in (max(hard, own, key=_size), own):
            with suppress(PermissionError, ValueError):
                resource.prlimit(pid, kind, (min(soft, most, key=_size), most))
                return


def _set_priorities(pid: int, policy: int, *, nice: int, io: int, oom_score: int) -> None:
    pre_exec.system_call(_IOPRIO_SET, _IOPRIO_WHO_PROCESS, pid, io)
    with suppress(OSError):
        os.sched_setscheduler(pid, policy, os.sched_param(0))
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, nice)
    with suppress(OSError):
        pseudofs.write(f"/proc/{pid or 'self'}/oom_score_adj", oom_score)


def _size(limit: int) -> float:
    return float("inf") if limit == _NO_LIMIT else limit
