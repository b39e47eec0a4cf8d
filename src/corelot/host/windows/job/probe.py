"""What a job can enforce here. Each limit is tried on an empty job and read back."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple, TypeVar

from corelot.formats.topology.windows_groups import cpus_of, group_masks
from corelot.host.windows import security
from corelot.host.windows.job.job_object import WHOLE_MACHINE, Job, JobLimits
from corelot.host.windows.win32 import Win32Error
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import MIB

T = TypeVar("T")


class MissingLimits(NamedTuple):
    """Why a job cannot have each limit; empty where it can."""

    affinity: str
    rate: str
    memory: str
    priority: str


def probe(cpus: CpuSet) -> MissingLimits:
    with suppress(Win32Error):  # Without it, setting the priority fails and says so.
        security.enable_privilege("SeIncreaseBasePriorityPrivilege")
    one_of_each_group = cpus_of((group, mask & -mask) for group, mask in group_masks(cpus).items())
    return MissingLimits(
        affinity=_trial(Job.set_affinity, Job.affinity, one_of_each_group),
        rate=_trial(Job.set_rate, Job.rate, WHOLE_MACHINE // 2),
        memory=_trial(Job.set_limits, Job.limits, JobLimits(memory=64 * MIB)),
        priority=_trial(Job.set_limits, Job.limits, JobLimits(idle=True)),
    )


def _trial(write: Callable[[Job, T], None], read: Callable[[Job], object], value: T) -> str:
    with closing(Job.create(None)) as job:
        try:
            write(job, value)
            return "" if read(job) == value else "the setting is accepted and then dropped"
        except Win32Error as error:
            return str(error)
