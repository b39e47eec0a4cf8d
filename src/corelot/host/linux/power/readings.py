"""The power settings that are in effect now. Nothing here writes."""

import json

from corelot.formats.report.power import Json, in_mhz
from corelot.host.linux.power import files as names
from corelot.host.linux.power.files import PowerFiles
from corelot.model.cpuset import CpuSet
from corelot.model.topology import Die


def actual_settings(files: PowerFiles, cpus: CpuSet) -> list[Json]:
    """Return an entry for each set of these CPUs that are set alike."""
    alike: dict[str, list[int]] = {}
    for cpu in cpus:
        if settings := _settings(files, cpu):
            alike.setdefault(json.dumps(settings), []).append(cpu)
    return [{"cpus": str(CpuSet.of(ids)), **json.loads(text)} for text, ids in alike.items()]


def actual_uncore(files: PowerFiles, die: Die) -> Json:
    lows, highs = (
        [khz for folder in files.uncores_of(die) if (khz := files.number(folder, file))]
        for file in (names.UNCORE_MIN, names.UNCORE_MAX)
    )
    return in_mhz((min(lows, default=None), max(highs, default=None)))


def _settings(files: PowerFiles, cpu: int) -> Json:
    policy = files.policy_of(cpu)
    found = {
        **in_mhz((files.number(policy, names.MIN), files.number(policy, names.MAX))),
        "governor": files.read(policy, names.GOVERNOR),
        "epp": files.read(policy, names.EPP),
        "idle_states": {
            state.name: files.read(names.idle_of(cpu), state.file) == "0"
            for state in files.idle_states(cpu)
        },
    }
    return {key: value for key, value in found.items() if value}
