"""Changes to the whole machine. They can be made only in the guest, and each is undone."""

import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from corelot.model.cpuset import CpuSet
from tests.support.live import eventually

BUSYBOX = "/run/lab/busybox"
CGROUPS = Path("/sys/fs/cgroup")
CONTROLLERS = "+cpuset +cpu +io +memory"
NODES = CpuSet.parse("0-5"), CpuSet.parse("6-11")
RESERVED = CpuSet.parse("0-1")
ISOLATED = CpuSet.parse("12-15")  # Only in the systemd guest, where node 1 has them too.
USER, UID = "tester", 4242


def in_guests(*kinds):
    """Mark a test to run in each of these: `cgroup1`, `cgroup2`, `systemd`, `systemd-6.12`."""
    return pytest.mark.parametrize("guest", kinds)


def this_guest():
    """Return the kind of guest that this is, or None on any other machine."""
    arguments = Path("/proc/cmdline")
    found = arguments.exists() and re.search(r"\bcorelot_lab=(\w+)", arguments.read_text())
    return found[1] if found else None


class Machine(ExitStack):
    def __init__(self):
        assert this_guest(), "this changes the whole machine, so it runs only in the guest"
        super().__init__()

    def unplug(self, cpus):
        self.callback(self.plug_in, cpus)
        self._set_online(cpus, "0")

    def plug_in(self, cpus):
        self._set_online(cpus, "1")

    def switch_smt_off(self):
        control = Path("/sys/devices/system/cpu/smt/control")
        self.callback(control.write_text, "on")
        control.write_text("off")

    def change_boot_id(self, folder):
        (made_up := folder / "boot_id").write_text("another boot")
        real = "/proc/sys/kernel/random/boot_id"
        subprocess.run([BUSYBOX, "mount", "--bind", made_up, real], check=True)
        self.callback(subprocess.run, [BUSYBOX, "umount", real], check=True)

    def add_huge_pages(self, node, count):
        assert self._ask_for_huge_pages(node, count) == count

    def fill_node(self, node):
        """Leave a NUMA node next to no memory."""
        self._ask_for_huge_pages(node, 512)

    def rename_interface(self, old, new):
        subprocess.run([BUSYBOX, "ip", "link", "set", old, "name", new], check=True)
        self.callback(subprocess.run, [BUSYBOX, "ip", "link", "set", new, "name", old], check=True)

    def hand_down(self, cgroup=CGROUPS, controllers=CONTROLLERS):
        control = cgroup / "cgroup.subtree_control"
        self.callback(control.write_text, controllers.replace("+", "-"))
        control.write_text(controllers)

    def make_cgroup(self, name, owner=None):
        cgroup = CGROUPS / name
        cgroup.mkdir()
        self.callback(_remove_when_empty, cgroup)
        if owner:
            for entry in (".", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control"):
                os.chown(cgroup / entry, owner, owner)
        return cgroup

    def start_bystander(self, cgroup):
        """Start a process of the cgroup's owner that is none of corelot's business."""
        owner = cgroup.stat().st_uid
        process = self.enter_context(subprocess.Popen(["sleep", "infinity"], user=owner))
        self.callback(process.kill)
        (cgroup / "cgroup.procs").write_text(str(process.pid))
        return process.pid

    def start_unit(self, name, text, drop_in=""):
        """Start a systemd unit from this text, or an installed one with it as a drop-in."""
        path = Path("/run/systemd/system", f"{name}.d/{drop_in}" if drop_in else name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        self.callback(path.unlink)
        self.systemctl("daemon-reload")
        self.callback(self.systemctl, "stop", name)
        self.systemctl("start", name)

    def systemctl(self, *arguments):
        done = subprocess.run(["systemctl", *arguments], stdout=subprocess.PIPE, check=True)
        return done.stdout.decode().strip()

    def let_all_reach(self, *paths):
        """The checkout and Python may lie in a private folder. This change lasts."""
        for path in map(Path, paths):
            for folder in (path, *path.parents):
                if folder.stat().st_mode & 0o005 != 0o005:
                    folder.chmod(folder.stat().st_mode | 0o005)

    def _ask_for_huge_pages(self, node, count):
        path = Path(f"/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB/nr_hugepages")
        self.callback(path.write_text, "0")
        path.write_text(str(count))
        return int(path.read_text())

    def _set_online(self, cpus, value):
        for cpu in cpus:
            Path(f"/sys/devices/system/cpu/cpu{cpu}/online").write_text(value)


def _remove_when_empty(cgroup):
    eventually(lambda: not (cgroup / "cgroup.procs").read_text())
    cgroup.rmdir()
