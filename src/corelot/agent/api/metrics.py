"""The metrics that every agent has."""

from collections import Counter
from collections.abc import Iterator, Mapping

from corelot.advise.usage import Sample
from corelot.agent.api.status_document import shown_state
from corelot.agent.controller import BaseController
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Phase
from corelot.auction.node_fit import headroom
from corelot.daemon.metrics import Metric
from corelot.model.quantity import MILLI
from corelot.model.version import __version__
from corelot.model.workload import Qos

_STATES = (*(phase.value for phase in Phase), "degraded", "paused")
_TIMES = {
    "cpu": "The CPU time that each instance has used.",
    "wait": "The time that its threads have stood in run queues.",
    "throttled": "Its time behind its CPU limit.",
    "disk_stall": "The time in which it has waited for a disk.",
    "memory_stall": "The time in which it has waited for memory.",
}


def state_metrics(controller: BaseController) -> Iterator[Metric]:
    state, info = controller.state, {(__version__, controller.enforcer.method): 1}
    yield Metric("info", "The agent.", info, ("version", "enforcement"))
    placements = {name: state.placement(name) for name in state.instances}
    states = {name: shown_state(each, placements[name]) for name, each in state.instances.items()}
    yield Metric(
        "instance_state",
        "1 for the state that each instance is in.",
        dict.fromkeys(states.items(), 1),
        ("name", "state"),
    )
    failed = {name: int(bool(each.rollout_error)) for name, each in state.instances.items()}
    yield Metric("instance_rollout_failed", "1 if its last rollout failed.", failed, ("name",))
    counts = Counter(states.values())
    by_state = {name: counts[name] for name in _STATES}
    yield Metric("instances", "Instances in each state.", by_state, ("state",))
    pools = {pool: len(cpus) for pool, cpus in state.pools.items()}
    pools["dedicated"] = sum(len(each.cpus) for each in state.allocations.values())
    yield Metric("pool_cpus", "CPUs in each pool.", pools, ("pool",))
    cpus = {name: len(placed.cpus) for name, placed in placements.items() if placed}
    yield Metric("instance_cpus", "CPUs that each instance may run on.", cpus, ("name",))
    restarts = {name: state.instances[name].restarts for name in cpus}
    yield Metric("instance_restarts_total", "Restarts of each instance.", restarts, ("name",))
    yield Metric("repairs_total", "Drift repaired.", controller.repairs)


def usage_metrics(
    state: State, sample: Sample, totals: Mapping[str, Mapping[str, float]]
) -> Iterator[Metric]:
    for field, text in _TIMES.items():
        seconds = {name: each.get(field, 0.0) for name, each in totals.items()}
        yield Metric(f"instance_{field}_seconds_total", text, seconds, ("name",))
    for field, name, text in (
        ("cpu", "use_cpus", "CPU that each instance used in the last second."),
        ("wait", "wait_cpus", "Its time in run queues, likewise."),
        ("throttled", "throttled_cpus", "Its time behind its CPU limit, likewise."),
        (
            "disk_stall",
            "disk_stall_ratio",
            "The share of that second in which it waited for a disk.",
        ),
        ("memory_stall", "memory_stall_ratio", "The same for memory."),
        ("memory", "memory_bytes", "Its anonymous and shared memory."),
    ):
        values = {each: getattr(usage, field) for each, usage in sample.instances.items()}
        yield Metric(f"instance_{name}", text, values, ("name",))
    evictions = {
        name: each.evictions
        for name, each in state.instances.items()
        if each.evictions or each.workload.request.qos is Qos.RECLAIMED  # `increase` needs the 0.
    }
    yield Metric("instance_evictions_total", "Evictions of each instance.", evictions, ("name",))
    spare, withdrawn = headroom(state.node_state) / MILLI, len(state.suppression.withdrawn)
    yield Metric("headroom_cpus", "CPU that reclaimed work may request.", spare)
    yield Metric("unmanaged_cpus", "CPU that other processes use.", sample.unmanaged)
    yield Metric("withdrawn", "Pools and instances that have stopped lending.", withdrawn)
