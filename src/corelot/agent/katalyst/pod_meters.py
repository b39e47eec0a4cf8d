"""Find what the pods of a plugin use. The protocol carries no usage."""

import os
import re
from collections.abc import Iterator, Mapping

from corelot.agent.katalyst.advisor_state import ReportedPod
from corelot.host.enforcer import Meter
from corelot.host.linux.cgroup.hierarchies import find_hierarchies
from corelot.host.linux.usage.meters import meter_of_cgroup, meter_of_pid

_UID = re.compile(r"[\w-]{1,128}", re.ASCII)


def cgroup_paths(uid: str) -> Iterator[str]:
    """Yield where the kubelet may have put a pod: by its class, with cgroupfs and with systemd."""
    if not _UID.fullmatch(uid):
        return
    unit = f"pod{uid.replace('-', '_')}.slice"  # To systemd, a dash means a level.
    yield f"kubepods/pod{uid}"
    yield f"kubepods.slice/kubepods-{unit}"
    for qos in ("burstable", "besteffort"):
        yield f"kubepods/{qos}/pod{uid}"
        yield f"kubepods.slice/kubepods-{qos}.slice/kubepods-{qos}-{unit}"


class PodMeters:
    """Finds a meter for each reported pod."""

    def __init__(self) -> None:
        self._mounts = {hierarchy.mount for hierarchy in find_hierarchies().values()}
        self._kept: dict[tuple[str, int | None], Meter] = {}

    def of(self, pods: Mapping[str, ReportedPod]) -> dict[str, Meter]:
        """A meter reads differences, so each pod keeps its own. One not found is sought again."""
        before, self._kept = self._kept, {}
        for uid, pod in pods.items():
            if meter := before.get((uid, pod.pid)) or self._find(uid, pod.pid):
                self._kept[uid, pod.pid] = meter
        return {uid: meter for (uid, _), meter in self._kept.items()}

    def _find(self, uid: str, pid: int | None) -> Meter | None:
        for path in cgroup_paths(uid):
            if any(os.path.isdir(f"{mount}/{path}") for mount in self._mounts):
                return meter_of_cgroup(path)
        return meter_of_pid(pid) if pid else None
