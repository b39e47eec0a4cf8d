"""What an operator would compare before and after corelot, read without corelot's code."""

import os
from contextlib import suppress
from pathlib import Path

from tests.lab.kernel_view import cgroup_tree, cpus_of, read
from tests.lab.machine import CGROUPS
from tests.support.live import proc

_PF_NO_SETAFFINITY = 0x04000000
_SETTINGS = ("cpuset.cpus", "cpuset.mems", "cpu.weight", "cpu.idle", "cpu.max", "memory.max")
_PROPERTIES = "AllowedCPUs,AllowedMemoryNodes,CPUWeight,CPUQuotaPerSecUSec,MemoryMax,DropInPaths"


def service(command="sleep infinity", *lines):
    return "\n".join(
        ["[Unit]", "DefaultDependencies=no", "[Service]", f"ExecStart={command}", *lines]
    )


def main_pid(machine, unit):
    return int(machine.systemctl("show", "--value", "--property=MainPID", unit))


def interrupt_masks():
    files = [*Path("/proc/irq").glob("*/smp_affinity"), Path("/proc/irq/default_smp_affinity")]
    files.append(Path("/sys/devices/virtual/workqueue/cpumask"))
    return {str(file): int(read(file).replace(",", ""), 16) for file in files}


def thread_masks():
    """Return those of all threads whose CPUs can be set, by id and name."""
    masks = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(FileNotFoundError, ProcessLookupError):
            name, _, fields = proc(pid, "stat").partition("(")[2].rpartition(")")
            if not int(fields.split()[6]) & _PF_NO_SETAFFINITY:
                threads = map(int, os.listdir(f"/proc/{pid}/task"))
                masks |= {(thread, name): cpus_of(thread) for thread in threads}
    return masks


def picture(machine, units, pids):
    cgroups = cgroup_tree()
    files = [Path(cgroup, name) for cgroup in cgroups for name in _SETTINGS]
    files += Path("/run/systemd/system.control").glob("*/*")
    files += Path("/sys/devices/system/cpu/cpufreq").glob("*/scaling_[gm]*")
    shown = machine.systemctl("show", f"--property={_PROPERTIES},NeedDaemonReload", *units)
    return {
        **cgroups,
        **{str(file): read(file) for file in files if file.exists()},
        **{f"line {n} of the units": line for n, line in enumerate(shown.splitlines())},
        **interrupt_masks(),
        **{f"process {pid}": str(cpus_of(pid)) for pid in (1, 2, os.getpid(), *pids)},
    }


def differences(before, after):
    keys = sorted(before | after)
    return {k: (before.get(k), after.get(k)) for k in keys if before.get(k) != after.get(k)}


def unit_setting(unit, file):
    return read(CGROUPS / "system.slice" / unit / file)
