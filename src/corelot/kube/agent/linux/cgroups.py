"""The cgroups of pods and their containers."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path, PurePosixPath

from corelot.host.enforcer import Meter
from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.cgroup import files as cgroup_files
from corelot.host.linux.cgroup.files import LEAST_QUOTA, LEAST_SHARES, NO_QUOTA, Setting, shares_of
from corelot.host.linux.cgroup.hierarchies import BLKIO, UNIFIED, V1_CONTROLLERS
from corelot.host.linux.usage.free_resources import FreeMemory
from corelot.host.linux.usage.meters import cgroup_meter
from corelot.kube.agent.container_resources import ContainerResources
from corelot.model.cpuset import CpuSet, NumaSet
from corelot.model.quantity import MILLI

_SLICE = ".slice"
_MOST_SHARES, _MOST_WEIGHT = 262_144, 10_000


def cgroup_path(named: str) -> str:
    """Return the path for a runtime's name: a path, a systemd slice, or `slice:prefix:id`."""
    parent, *scope = named.split(":")
    if parent.endswith(_SLICE) and "/" not in parent:  # To systemd, a dash means a level.
        levels = accumulate(parent.removesuffix(_SLICE).split("-"), "{}-{}".format)
        parent = "/".join(level + _SLICE for level in levels)
    path = PurePosixPath("/", parent, "-".join(scope) + ".scope" if scope else "")
    return "" if ".." in path.parts else str(path).strip("/")


class PodCgroups:
    """The cgroups under `kubepods`, by their path below the mount."""

    def __init__(self, root: Path) -> None:
        self._system, mount = root / "sys/devices/system", root / "sys/fs/cgroup"
        self._unified = (mount / "cgroup.controllers").exists()
        present = [name for name in (*V1_CONTROLLERS, BLKIO) if (mount / name).exists()]
        self._mounts = {UNIFIED: mount} if self._unified else {n: mount / n for n in present}
        self._mount = mount
        self._memory = FreeMemory(self.top("memory"))

    def top(self, controller: str = "cpuset") -> str | None:
        """Return the folder that holds all pods, under either driver."""
        folders = (self._folder(controller, name) for name in ("kubepods.slice", "kubepods"))
        return next(filter(os.path.isdir, folders), None)

    def usable(self) -> tuple[CpuSet, NumaSet]:
        def read(kind: str, otherwise: str) -> str:
            file = cgroup_files.effective(kind, unified=self._unified)
            allowed = top and pseudofs.read_or_empty(f"{top}/{file}")
            return allowed or pseudofs.read_or_empty(f"{self._system}/{otherwise}")

        top = self.top()
        cpus, mems = read("cpus", "cpu/online"), read("mems", "node/has_memory")
        return CpuSet.parse(cpus), NumaSet.parse(mems or "0")

    def free_memory_and_total(self) -> tuple[int, int] | None:
        return self._memory.read()

    def folders(self, path: str) -> dict[str, str]:
        """Return those of one cgroup, by hierarchy."""
        return {key: f"{mount}/{path}" for key, mount in self._mounts.items() if path}

    def meter(self, path: str) -> Meter | None:
        folders = self.folders(path)
        return cgroup_meter(folders) if folders.keys() & {UNIFIED, "cpuset"} else None

    def drift(self, path: str, wanted: ContainerResources) -> str:
        """Say how a container differs. The runtime reports no update that fails."""
        try:
            for kind, due in (("cpus", wanted.cpus), ("mems", wanted.mems)):
                found = pseudofs.read_set(f"{self._folder('cpuset', path)}/cpuset.{kind}")
                if due and found != due:
                    return f"its cpuset.{kind} is {found or 'not set'}, and should be {due}"
            if wanted.quota:
                quota, _ = self._quota(path)
                if _differs(quota, wanted.quota):
                    return f"its CPU quota is {quota}, and should be {wanted.quota}"
        except OSError:  # It has not started, or has just ended.
            pass
        return ""

    def cpus(self, path: str) -> CpuSet:
        return CpuSet.parse(pseudofs.read_or_empty(f"{self._folder('cpuset', path)}/cpuset.cpus"))

    def write(self, path: str, resources: ContainerResources) -> None:
        """Change a container's cgroup, without the runtime's knowledge."""
        if not path:
            return
        with _unless_gone():
            for kind, due in (("mems", resources.mems), ("cpus", resources.cpus)):
                if due:
                    cgroup_files.apply(
                        self._folder("cpuset", path), Setting("cpuset", f"cpuset.{kind}", str(due))
                    )
        with _unless_gone():
            if resources.quota:
                quota, period = self._quota(path)
                if _differs(quota, resources.quota):
                    millicores = max(resources.quota, 0) * MILLI // period
                    setting = cgroup_files.quota(millicores, period, unified=self._unified)
                    cgroup_files.apply(self._folder("cpu", path), setting)
            if resources.shares:
                cgroup_files.apply(self._folder("cpu", path), self._weight(resources.shares))

    def make_idle(self, path: str) -> None:
        """Have a whole pod yield to all others. Some kernels go only by each thread's policy."""
        with _unless_gone():
            folder = self._folder("cpu", path)
            cgroup_files.apply(folder, cgroup_files.idle(folder, unified=self._unified))
            _set_idle(folder, True)

    def end_idle(self, path: str, millicores: int) -> None:
        """Give a pod the weight that the kubelet would, for a request of so much."""
        with _unless_gone():
            folder = self._folder("cpu", path)
            if pseudofs.read_or_empty(f"{folder}/cpu.idle") == "1":
                pseudofs.write(f"{folder}/cpu.idle", 0)
            cgroup_files.apply(folder, self._weight(shares_of(millicores)))
            _set_idle(folder, False)

    def limit_pod(self, path: str, millicores: int) -> bool:
        """Lift a pod's quota with 0, or put a lifted one back. Tell whether that took a write."""
        try:
            quota, period = self._quota(path)
            if not path or (quota == NO_QUOTA) == (not millicores):
                return False
            setting = cgroup_files.quota(millicores, period, unified=self._unified)
            cgroup_files.apply(self._folder("cpu", path), setting)
        except FileNotFoundError:  # The pod has gone, or the kernel has no quotas.
            return False
        return True

    def _weight(self, shares: int) -> Setting:
        if not self._unified:
            return Setting("cpu", "cpu.shares", str(shares))
        weight = 1 + (shares - LEAST_SHARES) * (_MOST_WEIGHT - 1) // (_MOST_SHARES - LEAST_SHARES)
        return Setting("cpu", "cpu.weight", str(weight))

    def _quota(self, path: str) -> tuple[int, int]:
        folder = self._folder("cpu", path)
        if self._unified:
            quota, period = pseudofs.read(f"{folder}/cpu.max").split()[:2]
        else:
            quota, period = (pseudofs.read(f"{folder}/cpu.cfs_{n}_us") for n in ("quota", "period"))
        return NO_QUOTA if quota == "max" else int(quota), int(period)

    def _folder(self, controller: str, path: str) -> str:
        return f"{self._mount}/{path}" if self._unified else f"{self._mount}/{controller}/{path}"


def _differs(quota: int, wanted: int) -> bool:
    """systemd rounds a quota, so only the two that corelot sets are compared."""
    return quota != wanted and bool({quota, wanted} & {NO_QUOTA, LEAST_QUOTA})


def _set_idle(folder: str, idle: bool) -> None:
    for pid in cgroup_files.members([folder]):
        for thread in procfs.threads(pid):
            with suppress(ProcessLookupError, PermissionError):
                procfs.set_idle(thread, idle)


@contextmanager
def _unless_gone() -> Iterator[None]:
    """A cgroup is there only from its container's start to its end."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
