"""Frequency and energy for Prometheus. Whoever can connect sees them, so they are coarse."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from corelot.agent.loops.power import PowerReconciler
from corelot.agent.state.agent_state import State
from corelot.host.linux.power.files import MAX, MIN
from corelot.model.cpuset import CpuSet

_LIMITS = (
    (MIN, "frequency_min", "The lower limit that is in effect."),
    (MAX, "frequency_max", "The upper limit that is in effect."),
)
_HZ_PER_KHZ = 1000


def power_metrics(state: State, power_reconciler: PowerReconciler) -> Iterator[Metric]:
    files, scalings = (
        power_reconciler.applier.files,
        state.node_state.allocatable.topology.controls.scalings,
    )
    readings, text = (
        power_reconciler.readings(),
        "Each CPU's clock speed, read every 30 s, to 100 MHz.",
    )
    speeds = GaugeMetricFamily("corelot_cpu_frequency_hertz", text, labels=["cpu"])
    for cpu, speed in readings.khz.items():
        speeds.add_metric([str(cpu)], speed * _HZ_PER_KHZ)
    yield speeds
    for file, name, text in _LIMITS:
        speeds = GaugeMetricFamily(f"corelot_cpu_{name}_hertz", text, labels=["cpu"])
        for cpu in CpuSet.union(scaling.cpus for scaling in scalings):
            if khz := files.number(files.policy_of(cpu), file):
                speeds.add_metric([str(cpu)], khz * _HZ_PER_KHZ)
        yield speeds
    text = "CPUs of each pool that have each power profile."
    profiles = GaugeMetricFamily("corelot_power_profile_cpus", text, labels=["pool", "profile"])
    for part in state.power.parts:
        if part.profile:
            profiles.add_metric([part.pool, part.profile], len(part.cpus))
    yield profiles
    text = "Writes of power settings."
    yield CounterMetricFamily("corelot_power_writes", text, power_reconciler.applier.writes)
    text = "Energy that each RAPL zone has used since the first scrape, read every 30 s, to 100 J."
    energy = CounterMetricFamily("corelot_energy_joules", text, labels=["zone", "name"])
    for zone, joules in readings.joules.items():
        energy.add_metric(zone, joules)
    yield energy
