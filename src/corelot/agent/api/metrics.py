"""The agent's figures for Prometheus, read from its state when they are asked for."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from corelot.agent.api.commands import CommandService
from corelot.agent.api.status import StatusService
from corelot.agent.api.status_document import shown_state
from corelot.agent.features.power import PowerReconciler
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Phase
from corelot.auction.filters import headroom
from corelot.daemon.queue import SchedulingQueue
from corelot.host.linux.power.files import MAX, MIN
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import MILLI
from corelot.model.version import __version__
from corelot.model.workload import WorkloadType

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


_STATES = (*(phase.value for phase in Phase), "degraded", "paused")


def exposition(service: StatusService) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Agent(service))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Agent(Collector):
    def __init__(self, service: StatusService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        yield from self._machine()
        yield from self._advice()
        if isinstance(self._service, CommandService):
            yield from self._auctions(self._service.runner)
        yield from power_metrics(self._service.controller.state, self._service.power_reconciler)

    def _machine(self) -> Iterator[Metric]:
        controller = self._service.controller
        state = controller.state
        info = GaugeMetricFamily("corelot_info", "The agent.", labels=["version", "enforcement"])
        info.add_metric([__version__, controller.enforcer.method], 1)
        yield info
        placements = {name: state.placement(name) for name in state.instances}
        states = Counter(shown_state(each, placements[n]) for n, each in state.instances.items())
        by_state = {name: states[name] for name in _STATES}
        yield _gauge("instances", "Instances in each state.", "state", by_state)
        pools = {pool: len(cpus) for pool, cpus in state.pools.items()}
        pools["dedicated"] = sum(
            len(allocation.cpus) for allocation in state.node_state.allocations.values()
        )
        yield _gauge("pool_cpus", "CPUs in each pool.", "pool", pools)
        cpus = {name: len(placed.cpus) for name, placed in placements.items() if placed}
        yield _gauge("instance_cpus", "CPUs that each instance may run on.", "name", cpus)
        restarts = {name: state.instances[name].restarts for name in cpus}
        yield _counter("instance_restarts", "Restarts of each instance.", "name", restarts)
        yield CounterMetricFamily("corelot_repairs", "Drift repaired.", controller.repairs)
        problems = len(self._service.problems())
        yield GaugeMetricFamily("corelot_problems", "What cannot be enforced or stored.", problems)

    def _advice(self) -> Iterator[Metric]:
        state, sample = self._service.controller.state, self._service.advice_loop.record.sample
        for field, name, text in (
            ("cpu", "use_cpus", "CPU that each instance used in the last second."),
            ("wait", "wait_cpus", "Its time in run queues, likewise."),
            ("throttled", "throttled_cpus", "Its time behind its CPU limit, likewise."),
            ("memory", "memory_bytes", "Its anonymous and shared memory."),
        ):
            values = {each: getattr(usage, field) for each, usage in sample.instances.items()}
            yield _gauge(f"instance_{name}", text, "name", values)
        evictions = {name: i.evictions for name, i in state.instances.items() if i.evictions}
        yield _counter("instance_evictions", "Evictions of each instance.", "name", evictions)
        for name, text, value in (
            (
                "headroom_cpus",
                "CPU that reclaimed work may request.",
                headroom(state.node_state) / MILLI,
            ),
            ("unmanaged_cpus", "CPU that other processes use.", sample.unmanaged),
            (
                "withdrawn",
                "Pools and instances that have stopped lending.",
                len(state.suppression.withdrawn),
            ),
        ):
            yield GaugeMetricFamily(f"corelot_{name}", text, value)

    def _auctions(self, runner: SchedulingQueue) -> Iterator[Metric]:
        tally = runner.tally
        for outcome, counts in (("started", tally.placed), ("failed", tally.failed)):
            by_type = {kind.value: counts[kind] for kind in WorkloadType}
            yield _counter(
                f"auctions_{outcome}", f"Instances {outcome} by auction.", "type", by_type
            )
        for name, text, value in (
            ("queued", "Instances in the queue.", runner.queued),
            ("seconds", "How long the last auction took.", tally.auction_seconds),
            ("fetch_seconds", "How long the last round waited for states.", tally.fetch_seconds),
        ):
            yield GaugeMetricFamily(f"corelot_auction_{name}", text, value)
        for name, text, value in (
            ("rounds", "Auctions held.", tally.rounds),
            ("failed_state_requests", "State requests that failed.", runner.poller.failed_requests),
        ):
            yield CounterMetricFamily(f"corelot_auction_{name}", text, value)


def _gauge(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    return _filled(GaugeMetricFamily(f"corelot_{name}", text, labels=[label]), values)


def _counter(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    return _filled(CounterMetricFamily(f"corelot_{name}", text, labels=[label]), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, int]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
