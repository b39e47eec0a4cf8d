"""Reload systemd only when that makes nobody's edits live.

systemd lists a unit's drop-ins until the next reload, and warns of one that has been removed. No
call makes it read a single unit again.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import glob

from corelot.host.linux import pseudofs
from corelot.host.linux.systemd.bus import Manager
from corelot.model.errors import CorelotError

# systemd writes these itself, and what they say is in force already.
_WRITTEN_BY_SYSTEMD = (".control", "/transient")
_GENERATED = ("/generator", "/generator.early", "/generator.late")
_SOURCE = "SourcePath="
_TABLES = ("/etc/fstab", "/etc/crypttab")
_CONFIGURATION = ("/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd")


def reload_unless_edited(manager: Manager) -> None:
    # The units are restored without it, and asking again would only add to a slow one.
    with suppress(CorelotError):
        folders = manager.get(manager.path, "Manager", "UnitPath")
        paths = [*read_on_reload(folders), *configuration_files(of_user=manager.of_user)]
        if not changed_since(paths, _last_load(manager)):
            manager.call("Reload")
    with suppress(CorelotError):  # It answers once it has also brought the cgroups up to date.
        manager.get(manager.path, "Manager", "Version")


def configuration_files(*, of_user: bool) -> list[str]:
    """Return the manager's own settings and their folders, in the order in which it reads them."""
    name = "user.conf" if of_user else "system.conf"
    tops = [os.path.expanduser("~/.config/systemd")] * of_user + [*_CONFIGURATION]
    main = [path for top in tops if os.path.exists(path := f"{top}/{name}")][:1]
    folders = [f"{top}/{name}.d" for top in reversed(tops)]
    parts = {os.path.basename(path): path for each in folders for path in glob(f"{each}/*.conf")}
    return [*main, *folders, *(parts[part] for part in sorted(parts))]


def read_on_reload(unit_path: Iterable[str]) -> Iterator[str]:
    """Yield the unit files, their folders, and the files from which units are generated."""
    yield from _TABLES
    for top in unit_path:
        if top.endswith(_GENERATED):
            lines = (line for p in _tree(top) for line in pseudofs.read_or_empty(p).splitlines())
            yield from (line.removeprefix(_SOURCE) for line in lines if line.startswith(_SOURCE))
        elif not top.endswith(_WRITTEN_BY_SYSTEMD):
            yield from _tree(top)


def changed_since(paths: Iterable[str], time_ns: int) -> bool:
    """Go by ctime, since package managers set an old mtime. A removal changes the folder's."""
    for path in paths:
        with suppress(OSError):
            found = os.stat(path)
            if found.st_ctime_ns >= time_ns and not stat.S_ISCHR(found.st_mode):  # A masked unit.
                return True
    return False


def _tree(top: str) -> Iterator[str]:
    for folder, _, files in os.walk(top):
        yield folder
        yield from (f"{folder}/{file}" for file in files)


def _last_load(manager: Manager) -> int:
    microseconds: int = manager.get(manager.path, "Manager", "UnitsLoadStartTimestamp")
    with suppress(CorelotError):  # Older ones tell only of their first load.
        microseconds = max(microseconds, manager.get(manager.path, "Manager", "UnitsLoadTimestamp"))
    return microseconds * 1000
