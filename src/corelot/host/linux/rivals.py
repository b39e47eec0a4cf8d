"""Daemons that write what corelot writes."""

from corelot.host.linux import procfs, pseudofs

# What each does, and what to do about it.
RIVALS = {
    "irqbalance": ("moves interrupts", "it has no socket, so ban the dedicated CPUs in it"),
    "numad": ("moves processes and their memory", "stop it"),
    "tuned": ("may set clocks and affinities", "turn off its cpu and scheduler plugins"),
}


def conflicting_daemons() -> list[str]:
    names = {pseudofs.read_or_empty(f"/proc/{pid}/comm") for pid in procfs.pids()}
    return [name for name in RIVALS if name in names]
