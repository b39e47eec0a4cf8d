"""Ban the dedicated CPUs in a running irqbalance, through its socket, and lift the ban again.

The ban replaces the operator's, so it includes that. It lasts until irqbalance restarts.
"""

import glob
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from corelot.allocate.fence.mask_plan import OriginalMask, OriginalMasks
from corelot.host.linux import cpu_lists, procfs, pseudofs
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError, InputError

_FOLDER = "/run/irqbalance"
_TIMEOUT_SECONDS = 1
_LONGEST_MESSAGE = 500


def sockets() -> dict[int, str]:
    """Return them by pid. One that was killed leaves its socket behind."""
    found = {}
    for path in glob.glob(f"{_FOLDER}/irqbalance*.sock"):
        pid = os.path.basename(path).removeprefix("irqbalance").removesuffix(".sock")
        if pid.isdigit() and pseudofs.read_or_empty(f"/proc/{pid}/comm") == "irqbalance":
            found[int(pid)] = path
    return found


def ban(avoid: CpuSet, record: OriginalMasks, keep: Callable[[OriginalMasks], None]) -> None:
    """With nothing to avoid, the operator's ban returns. `keep` stores the way back."""
    running = {
        f"{pid}/{stat.started}": (pid, path)
        for pid, path in sockets().items()
        if (stat := procfs.stat(pid))
    }
    bans = {key: each for key, each in record.exceptions.items() if key in running}
    for key, (pid, path) in running.items():
        known = bans.get(key)
        if known.masks == (avoid,) if known else not avoid:
            continue
        own = known.original if known else _own_ban(pid, path)
        keep(OriginalMasks(exceptions=bans | {key: OriginalMask(own, ())}))
        if avoid:
            _send(path, f"settings cpus {own | avoid | _signature()}")
            bans[key] = OriginalMask(own, (avoid,))
        else:
            _send(path, f"settings cpus {own if own and own != _configured(pid) else 'NULL'}")
            del bans[key]
    keep(OriginalMasks(exceptions=bans))


def _signature() -> CpuSet:
    """A CPU that cannot exist marks corelot's bans: irqbalance reports one until its next scan."""
    return CpuSet(1 << cpu_lists.possible().mask.bit_length())


def _own_ban(pid: int, path: str) -> CpuSet:
    _, found, mask = _send(path, "setup").rpartition("BANNED ")
    try:
        banned = CpuSet(int(mask.replace(",", ""), 16)) if found else _signature()
    except ValueError:
        banned = _signature()
    return _configured(pid) if banned & _signature() else banned


def _configured(pid: int) -> CpuSet:
    """Return the ban with which it started."""
    listed = pseudofs.read_or_empty(f"/proc/{pid}/environ").split("\0")
    variables = {name: value for name, _, value in (each.partition("=") for each in listed)}
    with suppress(ValueError, InputError):
        if mask := variables.get("IRQBALANCE_BANNED_CPUS"):
            return CpuSet(int(mask.replace(",", ""), 16))
        if cpus := variables.get("IRQBALANCE_BANNED_CPULIST"):
            return CpuSet.parse(cpus)
        return cpu_lists.isolated() | cpu_lists.tickless()
    return EMPTY


def _send(path: str, message: str) -> str:
    if len(message) >= _LONGEST_MESSAGE:
        raise CorelotError("the list of dedicated CPUs is too long for irqbalance's socket")
    sender = struct.pack("iII", os.getpid(), os.geteuid(), os.getegid())
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(_TIMEOUT_SECONDS)
            channel.connect(path)
            channel.sendmsg(
                [message.encode()], [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, sender)]
            )
            with channel.makefile(errors="replace") as answer:
                return answer.read()
    except OSError as error:
        raise CorelotError(f"irqbalance cannot be told: {error.strerror or error}") from None
