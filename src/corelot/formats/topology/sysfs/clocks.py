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

CLUSTER = re.compile(r"uncore[0-9]{1,4}")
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
    has_steps = any(each.steps for each in scalings)  # Only acpi-cpufreq tells of clock domains.
    return Clocks(
        scalings=scalings,
        shared_policies=tuple(_groups(files, CpuSet.of(ranges), "related_cpus", "affected_cpus")),
        shared_clocks=tuple(
            _groups(files, CpuSet.of(ranges), "freqdomain_cpus") if has_steps else ()
        ),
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
        steps=tuple(
            sorted(
                int(n)
                for n in words("scaling_available_frequencies")
                if n.isdecimal() and len(n) < 10
            )
        ),
        floor=files.number(f"{CPUS}/cpu{cpus.first}/cpufreq/amd_pstate_lowest_nonlinear_freq") or 0,
    )


def _groups(files: SysfsFiles, cpus: CpuSet, *names: str) -> Iterator[CpuSet]:
    """Yield those of several CPUs, by the first of these files that there is."""
    seen = EMPTY
    for cpu in cpus:
        if cpu in seen:
            continue
        folder = f"{CPUS}/cpu{cpu}/cpufreq"
        listed = next(filter(None, (files.cpulist(f"{folder}/{name}") for name in names)), EMPTY)
        policy = (listed & cpus) - seen | CpuSet.of([cpu])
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
    """Where a package has several dies, the kernel shows only their clusters."""
    names = files.names(UNCORE)
    folders = [(int(m[1]), int(m[2]), m[0]) for m in map(_DIE.fullmatch, names) if m]
    for name in () if folders else filter(CLUSTER.fullmatch, names):
        package, domain = (files.number(f"{UNCORE}/{name}/{k}_id") for k in ("package", "domain"))
        folders.append((package or 0, domain or 0, name))
    found: dict[tuple[int, int], tuple[int, int]] = {}
    for package, die, name in sorted(folders):
        low, high = (files.number(f"{UNCORE}/{name}/initial_{e}_freq_khz") for e in ("min", "max"))
        if low and high:
            known = found.get((package, die), (low, high))
            found[package, die] = min(low, known[0]), max(high, known[1])
    return (Die(package, die, khz) for (package, die), khz in found.items())
