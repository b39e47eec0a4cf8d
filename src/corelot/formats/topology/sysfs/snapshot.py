"""Capture the part of sysfs that describes a machine, as an archive that reads back the same."""

import io
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from corelot.formats.topology.sysfs.devices import INTERFACES, PCI
from corelot.formats.topology.sysfs.file_tree import FolderTree
from corelot.formats.topology.sysfs.files import (
    CORE_KINDS,
    CPUS,
    HUGEPAGES,
    NODES,
    TSC,
    UNCORE,
    SysfsFiles,
)
from corelot.formats.topology.sysfs.topology import read_sysfs
from corelot.model.errors import InputError
from corelot.model.tsc import Tsc

_CPU, _NODE = f"{CPUS}/cpu[0-9]*", f"{NODES}/node[0-9]*"

# Folders and the files to take from each. Snapshots get passed around, so this lists what is
# wanted: beside these lie serial numbers (topology/ppin) and files that only root may read.
_WANTED = {
    CPUS: "online offline present possible isolated nohz_full kernel_max",
    f"{CPUS}/smt": "active control",
    f"{CPUS}/cpufreq": "boost",
    f"{CPUS}/cpuidle": "current_driver current_governor*",
    f"{CPUS}/*_pstate": "status no_turbo m??_perf_pct",
    f"{UNCORE}/package_*": "m??_freq_khz initial_m??_freq_khz",
    f"{UNCORE}/uncore*": "m??_freq_khz initial_m??_freq_khz package_id domain_id",
    _CPU: "online cpu_capacity",
    f"{_CPU}/topology": "*_id *_cpus *_siblings *_list",
    f"{_CPU}/cache/index*": "id level type size shared_cpu_*",
    f"{_CPU}/cpufreq": "cpuinfo_m??_freq scaling_m??_freq base_frequency scaling_driver "
    "scaling_governor scaling_available_* energy_performance_* related_cpus affected_cpus "
    "freqdomain_cpus amd_pstate_lowest_nonlinear_freq",
    f"{_CPU}/cpuidle/state*": "name latency residency disable",
    NODES: "online possible has_*",
    _NODE: "cpulist cpumap distance meminfo",
    f"{_NODE}/hugepages/hugepages-*": "nr_hugepages free_hugepages",
    f"{HUGEPAGES}/hugepages-*": "nr_hugepages free_hugepages",
    **dict.fromkeys(CORE_KINDS, "cpus"),
    f"{PCI}/*": "class numa_node",
    f"{INTERFACES}/*/device": "numa_node",
    "proc": "meminfo",
}
# Of these only the names are wanted, so they are saved as empty folders.
_NAMED = {
    PCI: "*",
    **{f"{PCI}/*/{each}": "*" for each in ("net", "virtio*/net", "infiniband", "drm", "nvme")},
    f"{PCI}/*/nvme/*": "nvme*",
    INTERFACES: "*",
    f"{INTERFACES}/*": "device upper_*",
}


def save_snapshot(source_root: Path, destination: Path, tsc: Tsc | None = None) -> None:
    """Write a .tar.gz of the machine under `source_root`, whole or not at all."""
    tree = FolderTree(source_root)
    read_sysfs(tree)  # Refuse now what could not be read back later.
    files = SysfsFiles(tree)
    read = ((path, files.content(path)) for path in _paths(files, _WANTED))
    contents = {path: content for path, content in read if content is not None}
    if tsc:
        contents[TSC] = f"{tsc.hz} {'scalable' if tsc.scalable else 'fixed'}\n".encode()
    save_archive(contents, destination, _paths(files, _NAMED))


def save_archive(
    contents: Mapping[str, bytes], destination: Path, folders: Iterable[str] = ()
) -> None:
    _write_atomically(destination, _pack(contents, folders))


def _paths(files: SysfsFiles, patterns: Mapping[str, str]) -> Iterator[str]:
    for pattern, wanted in patterns.items():
        top, *parts = pattern.split("/")
        paths = [top]
        for choices in [*([part] for part in parts), wanted.split()]:
            paths = [path for folder in paths for path in _matching(files, folder, choices)]
        yield from paths


def _matching(files: SysfsFiles, folder: str, patterns: Sequence[str]) -> Iterator[str]:
    for name in files.names(folder):
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            yield f"{folder}/{name}"


def _pack(contents: Mapping[str, bytes], folders: Iterable[str]) -> bytes:
    import tarfile  # Slow to load, and only `--save` needs it.

    packed, now = io.BytesIO(), int(time.time())
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
        for path in sorted(folders):
            member = tarfile.TarInfo(path)
            member.type, member.mode, member.mtime = tarfile.DIRTYPE, 0o755, now
            archive.addfile(member)
        for path, content in sorted(contents.items()):
            member = tarfile.TarInfo(path)
            member.size, member.mtime = len(content), now
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def _write_atomically(destination: Path, content: bytes) -> None:
    # Renaming would replace a device such as /dev/null, and a link rather than its target.
    if os.path.exists(destination) and not os.path.isfile(destination):
        raise InputError(f"{destination}: it is not a regular file; name one like machine.tar.gz")
    target = Path(os.path.realpath(destination))
    draft = target.with_name(f".corelot-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"{destination}: cannot write it ({error.strerror}); "
            "choose a folder that exists, is writable and has room"
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()
