"""What the job of a container really has. A runtime may accept a pin and drop it."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from corelot.host.linux.cgroup.files import DEFAULT_PERIOD, LEAST_QUOTA, NO_QUOTA, quota_of
from corelot.host.windows import machine
from corelot.host.windows.job.job_object import WHOLE_MACHINE, Job, rate_for
from corelot.host.windows.win32 import FILE_NOT_FOUND, Win32Error
from corelot.kube.agent.container_resources import ContainerResources
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError
from corelot.model.quantity import MILLI

_LEAST_RATE = 1


class NoJobError(CorelotError):
    """A container has no job that could be pinned."""


def read(container: str, everywhere: CpuSet) -> ContainerResources:
    """Return its CPUs, and its cap as the quota that it would be on Linux."""
    try:
        with closing(Job.of_container(container)) as job:
            return ContainerResources(job.affinity() or everywhere, quota=_quota_of(job.rate()))
    except Win32Error as error:
        if error.code == FILE_NOT_FOUND:
            cause = "Windows cannot pin a Hyper-V or HostProcess container"
            raise NoJobError(f"it has no Job Object of its own; {cause}") from None
        raise CorelotError(f"its Job Object cannot be read ({error})") from None


def opened(containers: Iterable[str]) -> Iterator[tuple[str, Job]]:
    """Each is open until the next, since a handle would keep a job from ending."""
    for container in containers:
        with suppress(Win32Error), closing(Job.of_container(container)) as job:
            yield container, job


def rate_of(quota: int) -> int:
    """CRI cannot take a cap away, so the whole machine stands for none."""
    fixed = {0: 0, NO_QUOTA: WHOLE_MACHINE, LEAST_QUOTA: _LEAST_RATE}
    return fixed.get(quota, rate_for(quota * MILLI // DEFAULT_PERIOD, machine.cpu_count()))


def _quota_of(rate: int | None) -> int:
    if rate is None:
        return 0
    fixed = {WHOLE_MACHINE: NO_QUOTA, _LEAST_RATE: LEAST_QUOTA}
    return fixed.get(rate, quota_of(-(-rate * machine.cpu_count() * MILLI // WHOLE_MACHINE)))
