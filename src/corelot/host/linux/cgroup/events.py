"""Learn at once, from inotify and uevents, when cgroups change or a CPU comes or goes."""

import ctypes
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from corelot.host.linux.cpu_lists import CGROUPS

_MODIFY, _CREATE, _DELETE, _OVERFLOW, _IS_FOLDER = 0x2, 0x100, 0x200, 0x4000, 0x40000000
_HEADER = struct.Struct("iIII")
_UEVENTS, _FROM_THE_KERNEL = 15, 1  # NETLINK_KOBJECT_UEVENT, and its group.
_HOTPLUG = b"online@/devices/system/cpu/", b"offline@/devices/system/cpu/"
_MEMBERS = "cgroup.procs", "cgroup.threads", "cgroup.events"
_BUFFER = 65536


@dataclass
class CgroupChanges:
    """What has happened since the last look. Cgroups are named by their folders."""

    entered: set[str] = field(default_factory=set)
    """Those that a thread may have entered."""
    reset: set[str] = field(default_factory=set)
    """Those in which every thread may have been given a new cpuset."""
    reshaped: set[str] = field(default_factory=set)
    """Those with a new child, or with a child whose cpuset is new or was written."""


class CgroupEvents:
    """Watches every cgroup but corelot's own."""

    def __init__(self, own_prefix: str) -> None:
        self._own_prefix, self._libc = own_prefix, ctypes.CDLL(None, use_errno=True)
        self._inotify: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._inotify < 0:
            raise OSError(number := ctypes.get_errno(), os.strerror(number), "inotify")
        self._folders: dict[int, str] = {}
        self.watched: dict[str, int] = {}
        self._cpusets: dict[str, int] = {}
        """The inode of each one's cpuset.cpus, which changes when the controller is turned on."""
        self._watch(CGROUPS)
        self._uevents = _open_uevents()

    @property
    def descriptors(self) -> list[int]:
        return [self._inotify, *([self._uevents.fileno()] if self._uevents else [])]

    def read(self) -> CgroupChanges:
        changes = CgroupChanges()
        for watch, kind, name in self._events():
            if kind & _OVERFLOW:
                self._reset(CGROUPS, changes)
            elif folder := self._folders.get(watch):
                self._interpret(folder, kind, name, changes)
        if self._has_hotplug():
            changes.reset.update(self.watched)
        return changes

    def close(self) -> None:
        os.close(self._inotify)
        if self._uevents:
            self._uevents.close()

    def _interpret(self, folder: str, kind: int, name: str, changes: CgroupChanges) -> None:
        if kind & _IS_FOLDER and kind & _CREATE:
            changes.reshaped.add(folder)
            self._reset(f"{folder}/{name}", changes)
        elif kind & _IS_FOLDER and kind & _DELETE:
            self._forget(f"{folder}/{name}")
        elif name in _MEMBERS:
            changes.entered.add(folder)
        elif name == "cgroup.subtree_control":  # systemd also writes what it holds already.
            for child in [each for each in self.watched if os.path.dirname(each) == folder]:
                if inode(f"{child}/cpuset.cpus") != self._cpusets[child]:
                    changes.reshaped.add(folder)
                    self._reset(child, changes)
                elif not self._cpusets[child]:  # It may have been turned on and off again.
                    changes.reset.update(self._watch(child))
        elif name == "cpuset.cpus":
            changes.reshaped.add(os.path.dirname(folder))

    def _reset(self, top: str, changes: CgroupChanges) -> None:
        folders = self._watch(top)
        changes.reset.update(folders)
        changes.reshaped.update(folders)

    def _watch(self, top: str) -> list[str]:
        """Each is watched before it is listed, so that no new child is missed."""
        folders = [] if os.path.basename(top).startswith(self._own_prefix) else [top]
        for folder in folders:
            kinds = _MODIFY | _CREATE | _DELETE
            watch = self._libc.inotify_add_watch(self._inotify, os.fsencode(folder), kinds)
            if watch >= 0:
                if self.watched.get(folder, watch) != watch:
                    self._forget(folder)
                self._folders[watch], self.watched[folder] = folder, watch
                self._cpusets[folder] = inode(f"{folder}/cpuset.cpus")
            with suppress(OSError), os.scandir(folder) as entries:
                inner = (each for each in entries if each.is_dir())
                folders += (e.path for e in inner if not e.name.startswith(self._own_prefix))
        return folders

    def _forget(self, folder: str) -> None:
        """The kernel does not end the watch of a cgroup that was removed."""
        if (watch := self.watched.pop(folder, None)) is not None:
            del self._folders[watch], self._cpusets[folder]
            self._libc.inotify_rm_watch(self._inotify, watch)

    def _events(self) -> Iterator[tuple[int, int, str]]:
        data, start = b"", 0
        with suppress(BlockingIOError):
            data = os.read(self._inotify, _BUFFER)
        while start < len(data):
            watch, kind, _, length = _HEADER.unpack_from(data, start)
            start += _HEADER.size + length
            yield watch, kind, os.fsdecode(data[start - length : start].rstrip(b"\0"))

    def _has_hotplug(self) -> bool:
        found = False
        try:
            while self._uevents:
                found |= self._uevents.recv(_BUFFER).startswith(_HOTPLUG)
        except BlockingIOError:
            pass
        except OSError:  # Some were lost.
            return True
        return found


def inode(path: str) -> int:
    """Cgroups and their files are numbered in the order of their creation. 0 stands for none."""
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return 0


def _open_uevents() -> socket.socket | None:
    """A service's sandbox may forbid it."""
    with suppress(OSError):
        channel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _UEVENTS)
        try:
            channel.bind((0, _FROM_THE_KERNEL))
        except OSError:
            channel.close()
            raise
        channel.setblocking(False)
        return channel
    return None
