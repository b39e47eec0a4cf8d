"""Read what cpufreq, cpuidle and the uncore driver offer.

Every agent start and every `status` comes through here, so what is the same for CPUs of one
clock range is read from the first of them.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from corelot.formats.topology import normalise
from corelot.formats.topology.sysfs.files import CPUS, UNCORE, SysfsFiles
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.topology import PERFORMANCE, PREFERENCES, Clocks, Die, Scaling

_DIE = re.compile(r"package_([0-9]{1,4})_die_([0-9]{1,4})")


def read_clocks(
    files: SysfsFiles, online: CpuSet, min_khz: Mapping[int, int], max_khz: Mapping[int, int]
) -> Clocks:
    ranges = {
        cpu: (low, max_khz[cpu]) for cpu, low in min_khz.items() if 0 < low <= max_khz.get(cpu, 0)
    }
    scalings = tuple(
        _scaling(files, cpus, khz) for khz, cpus in normalise.grouped_by(ranges).items()
    )
    samples = [scaling.cpus.first for scaling in scalings] or [online.first]
    return Clocks(
        scalings=scalings,
        shared_policies=tuple(_shared_policies(files, CpuSet.of(ranges))),
        idle_states=tuple(dict(_idle_states(files, samples)).items()),
        dies=tuple(_dies(files)),
    )


def _scaling(files: SysfsFiles, cpus: CpuSet, khz: tuple[int, int]) -> Scaling:
    def words(name: str) -> tuple[str, ...]:
        return tuple((files.text(f"{CPUS}/cpu{cpus.first}/cpufreq/{name}") or "").split())

    preferences = words("energy_performance_available_preferences")
    return Scaling(
        cpus,
        khz,
        driver=" ".join(words("scaling_driver")),
        governors=words("scaling_available_governors") or None,
        # AMD's driver hides the others for as long as the governor is `performance`.
        preferences=PREFERENCES if preferences == (PERFORMANCE,) else preferences,
    )


def _shared_policies(files: SysfsFiles, cpus: CpuSet) -> Iterator[CpuSet]:
    seen = EMPTY
    for cpu in cpus:
        if cpu in seen:
            continue
        folder = f"{CPUS}/cpu{cpu}/cpufreq"
        listed = files.cpulist(f"{folder}/related_cpus") or files.cpulist(f"{folder}/affected_cpus")
        policy = ((listed or EMPTY) & cpus) - seen | CpuSet.of([cpu])
        seen |= policy
        if len(policy) > 1:
            yield policy


def _idle_states(files: SysfsFiles, cpus: Iterable[int]) -> Iterator[tuple[str, int]]:
    for cpu in cpus:
        folder = f"{CPUS}/cpu{cpu}/cpuidle"
        for state in (f"{folder}/state{n}" for n in files.numbered(folder, "state")):
            # Old kernels show states that cannot be turned off.
            if (name := files.text(f"{state}/name")) and files.text(f"{state}/disable"):
                yield name, files.number(f"{state}/latency") or 0


def _dies(files: SysfsFiles) -> Iterator[Die]:
    for found in filter(None, map(_DIE.fullmatch, files.names(UNCORE))):
        low, high = (
            files.number(f"{UNCORE}/{found[0]}/initial_{end}_freq_khz") for end in ("min", "max")
        )
        if low and high:
            yield Die(int(found[1]), int(found[2]), (low, high))
