"""Measure what batch jobs use, and hold them back as trials and throttles ask."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from corelot.advise.batch_cpus import apart_from
from corelot.advise.interference.harm import Resource
from corelot.advise.interference.throttle import FLOOR, Restriction
from corelot.advise.interference.trial import Cause, Limit, Suspect
from corelot.advise.interference.write_quota import Counters, WriteQuota
from corelot.advise.usage import Usage
from corelot.agent.controller import BaseController
from corelot.agent.features.resctrl import ResctrlFeature
from corelot.agent.state import reclaim
from corelot.agent.state.agent_state import JobLimits, State
from corelot.host.linux.cgroup.disk_throttle import DiskThrottle, can_throttle
from corelot.host.linux.cgroup.writeback import EarlyWriteback, unwritten_bytes
from corelot.host.linux.usage.consumers import disk_bytes
from corelot.model.quantity import MIB, MILLI, format_resource_rate

_LEAST_RATE = {Limit.CPU: 0.02, Limit.DISK: 1.0 * MIB, Limit.PAUSE: 0}  # Less makes no suspect.
_MUCH_UNWRITTEN = 16 * MIB


def jobs_of(state: State) -> list[str]:
    """One that is being stopped needs its full rate, to finish in time."""
    return [name for name in state.reclaimed if not state.instances[name].ending]


class JobThrottler:
    """Limits on CPUs go through the agent's state, and disk caps through their own journal."""

    def __init__(
        self, controller: BaseController, disks: DiskThrottle, resctrl: ResctrlFeature
    ) -> None:
        self._controller, self._disks, self._resctrl = controller, disks, resctrl
        self._disk_bytes: dict[str, int] = {}
        self._buffered: dict[str, WriteQuota] = {}
        """The jobs whose writes only a CPU quota can slow."""
        self.has_write_quotas = False
        """One of those is held to a rate, which takes frequent calls of `apply`."""
        self._writeback = EarlyWriteback()

    def measure(
        self, usages: Mapping[str, Usage], seconds: float, *, disks: bool, held: Collection[str]
    ) -> dict[Suspect, float]:
        """Return what the busy jobs use, and those that are `held` back."""
        enforcer, jobs = self._controller.enforcer, jobs_of(self._controller.state)
        used = {Suspect(job, Limit.CPU): usages[job].cpu for job in jobs if job in usages}
        before, self._disk_bytes = self._disk_bytes, {}
        self._buffered = {job: each for job, each in self._buffered.items() if job in held}
        if used and disks:
            for job in [each.job for each, cpu in used.items() if cpu or each.job in held]:
                self._disk_bytes[job] = total = disk_bytes(enforcer.members(job))
                rate = max(total - before.get(job, total), 0) / seconds
                used[Suspect(job, Limit.DISK)] = rate
                is_new = rate > _LEAST_RATE[Limit.DISK] and job not in self._buffered
                if is_new and usages[job].cpu and self._unwritten(job) > _MUCH_UNWRITTEN:
                    self._buffered[job] = WriteQuota(usages[job].cpu / rate, self._counters(job))
        used = {s: n for s, n in used.items() if n >= _LEAST_RATE[s.limit] or s.job in held}
        if any(each.limit is Limit.DISK for each in used):
            self._disks.find_busy_disks()
        return used

    def can_hold(self, suspect: Suspect, rate: float) -> bool:
        if rate < _LEAST_RATE[suspect.limit]:
            return False
        folders = self._controller.enforcer.cgroup_folders(suspect.job)
        return can_throttle(folders) if suspect.limit is Limit.DISK else bool(folders)

    def separable(self, service: str) -> list[str]:
        """Buffered writes do their harm from any CPU."""
        state = self._controller.state
        theirs = state.cpus_of(service)
        return [
            job
            for job in jobs_of(state)
            if job not in self._buffered
            and apart_from(state.topology, cpus := state.cpus_of(job), theirs, caches=True) != cpus
        ]

    def blame_buffered_writes(self, cause: Cause, tried: Collection[Suspect]) -> Cause:
        """A buffered writer gets a quota either way, and one that follows its bytes is steadier."""
        (job, limit), by_bytes = cause.suspect, Suspect(cause.suspect.job, Limit.DISK)
        is_writer = limit is Limit.CPU and cause.resource is Resource.DISK and job in self._buffered
        return replace(cause, suspect=by_bytes) if is_writer and by_bytes in tried else cause

    def still_writing(self, held: Iterable[Suspect]) -> int:
        """Return the bytes that reach the disk however these are held back, if they are many."""
        unwritten = sum(self._unwritten(s.job) for s in held if s.job in self._buffered)
        return unwritten if unwritten > _MUCH_UNWRITTEN else 0

    def apply(
        self,
        restrictions: Iterable[tuple[str, Restriction]],
        held: Mapping[Suspect, float],
        on_trial: Collection[Suspect],
    ) -> None:
        """`restrictions` come with their services. `held` has the rates of a trial's window."""
        controller, jobs = self._controller, jobs_of(self._controller.state)
        limits: defaultdict[str, JobLimits] = defaultdict(JobLimits)
        rates, bandwidth = dict(held), dict[str, float]()
        for service, each in restrictions:
            job, limit = suspect = each.cause.suspect
            if limit is Limit.PAUSE:
                limits[job] = replace(limits[job], harmful=f"it harms {service} at any throttle")
                continue
            if each.is_separated:
                key = "off_caches_of" if each.cause.resource is Resource.CACHE else "off_cores_of"
                limits[job] = replace(limits[job], **{key: (*getattr(limits[job], key), service)})
            rate, share = self._split(each)
            if share is not None:
                bandwidth[job] = min(share, bandwidth.get(job, share))
            if rate is not None:
                rates[suspect] = min(rate, rates.get(suspect, rate))
        quotas = {
            job: each.cpus(self._counters(job), rates.get(Suspect(job, Limit.DISK)))
            for job, each in self._buffered.items()
            if job in jobs
        }
        self.has_write_quotas = any(quotas.values())
        for (job, limit), rate in rates.items():
            cpus = rate if limit is Limit.CPU else quotas.get(job)
            if limit is Limit.PAUSE:
                limits[job] = replace(limits[job], paused=True)
            elif cpus:
                millicores = max(round(cpus * MILLI), 1)
                least = min(millicores, limits[job].millicores or millicores)
                limits[job] = replace(limits[job], millicores=least)
        new = reclaim.with_job_limits(controller.state, {j: limits[j] for j in jobs if j in limits})
        if new is not controller.state:
            controller.commit(new)
        self._resctrl.throttle(bandwidth)
        self._write_early(quotas, {each.job for each in rates}, {each.job for each in on_trial})
        self._cap_disks(rates, on_trial, jobs)

    def release(self) -> None:
        self._writeback.follow([], [])

    def describe(self, restriction: Restriction) -> str:
        """Say what is done to the job."""
        cause, (rate, share) = restriction.cause, self._split(restriction)
        if cause.suspect.limit is Limit.PAUSE:
            return "paused in turns"
        done = []
        if restriction.is_separated:
            done.append("kept apart")
        if share is not None:
            done.append(f"throttled to {share:.0%} of its memory bandwidth")
        if rate is not None:
            done.append(f"throttled to {format_resource_rate(cause.suspect.limit, rate)}")
        return " and ".join(done) or "watched without a limit"

    def _split(self, restriction: Restriction) -> tuple[float | None, float | None]:
        """Return a rate and a share of the bandwidth. A quota does what resctrl cannot."""
        rate, share, least = restriction.rate, restriction.share, self._resctrl.least_share
        if rate is None or restriction.cause.resource is not Resource.CACHE or not least:
            return rate, None
        if share >= least:
            return None, share
        return (rate if share <= FLOOR else rate / least), least

    def _write_early(self, writers: Collection[str], held: set[str], on_trial: set[str]) -> None:
        folders = self._controller.enforcer.cgroup_folders
        cgroups = {job: folder for job in writers if (folder := folders(job).get("memory"))}
        self._writeback.follow(
            [cgroups[job] for job in cgroups.keys() & held],
            [cgroups[job] for job in cgroups.keys() & (on_trial - held)],
        )

    def _cap_disks(
        self, rates: Mapping[Suspect, float], on_trial: Collection[Suspect], jobs: Collection[str]
    ) -> None:
        folders = self._controller.enforcer.cgroup_folders
        # A cap on a buffered writer would leave gigabytes under writeback whenever it syncs.
        caps = [
            (folders(job), round(rate))
            for (job, limit), rate in rates.items()
            if limit is Limit.DISK and job in jobs and job not in self._buffered
        ]
        if caps or on_trial:
            self._disks.apply(caps)
        elif self._disks.journal:
            self._disks.restore()

    def _counters(self, job: str) -> Counters:
        enforcer, cpu = self._controller.enforcer, 0.0
        with ExitStack() as stack, suppress(OSError):  # It may be ending.
            if (meter := enforcer.meter(job)) and (clock := meter.cpu_clock(stack)):
                cpu = clock()
        return Counters(time.monotonic(), cpu, disk_bytes(enforcer.members(job)))

    def _unwritten(self, job: str) -> int:
        return unwritten_bytes(self._controller.enforcer.cgroup_folders(job))
