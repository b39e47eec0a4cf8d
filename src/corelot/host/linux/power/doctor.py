"""What power profiles could set on this machine. Nothing here writes."""

from collections.abc import Iterator

from corelot.host.checks import CheckResult
from corelot.host.linux.machine import with_our_rights
from corelot.host.linux.power.energy import EnergyMeter
from corelot.host.linux.power.files import PSTATE, PowerFiles
from corelot.model.topology import Topology, format_range


def diagnose_power(topology: Topology) -> Iterator[CheckResult]:
    controls = with_our_rights(topology).controls
    if not controls.khz:
        remedy = "let the firmware or hypervisor hand them to Linux, or mark profiles optional"
        yield CheckResult(
            "clock speeds", False, "no cpufreq, so power profiles cannot set them", remedy
        )
    else:
        first = controls.scalings[0]
        governors = ", ".join(first.governors or ())
        found = f"{format_range(*controls.khz)} by {first.driver}; governors: {governors}"
        found += "; with energy preferences" * bool(first.preferences)
        found += "; some CPUs share a policy" * bool(controls.shared_policies)
        found += "; turbo is off" * (PowerFiles().read(PSTATE, "no_turbo") == "1")
        remedy = "" if controls.writable else "run as root, with /sys writable"
        yield CheckResult("clock speeds", controls.writable, found, remedy)
    if controls.idle_states:
        states = ", ".join(f"{name} ({latency}us)" for name, latency in controls.idle_states)
        yield CheckResult("idle states", controls.writable, states)
    if ranges := {format_range(*die.khz) for die in controls.dies or () if die.khz}:
        yield CheckResult("uncore speeds", controls.writable, ", ".join(sorted(ranges)))
    meter = EnergyMeter()
    meter.sample()
    if meter.zones:
        yield CheckResult("energy", True, ", ".join(zone.name for zone in meter.zones.values()))
