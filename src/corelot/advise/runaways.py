"""Which shared instances take far more than they asked for, at their neighbours' cost."""

from collections import defaultdict
from dataclasses import dataclass, field

from corelot.advise.usage import Sample, Usage, total
from corelot.allocate.node_state import NodeState
from corelot.allocate.pools.advice import ISOLATION
from corelot.model.quantity import MILLI
from corelot.model.workload import Qos, Request

CALM_SECONDS = 30.0
_STRIKES = 3
_TIMES_REQUEST, _PLUS_CPUS = 1.5, 0.5
_SLIGHT_WAIT, _SLIGHT_PER_USE = 0.005, 0.025
_LEAST_DUE = 0.1  # In CPUs, for one that requests nothing.
_MOST_SAVED_SECONDS, _MOST_OWED_SECONDS, _LONGEST_SAMPLE = 0.5, 3.0, 2.0


@dataclass
class Runaway:
    """Why an instance counts as one, and when it last wanted that much."""

    why: str
    last_seen: float
    surplus: float = 0.0
    """The CPU seconds that it has had beyond its request. It is demoted while there are some."""


@dataclass
class RunawayDetector:
    """Finds them, and forgets those that have been calm for a while."""

    runaways: dict[str, Runaway] = field(default_factory=dict)
    _strikes: dict[str, int] = field(default_factory=dict)
    _time: float = 0.0

    def observe(self, state: NodeState, sample: Sample, *, can_demote: bool) -> None:
        seconds, self._time = min(sample.time - self._time, _LONGEST_SAMPLE), sample.time
        requests = {
            n: each.request
            for n, each in state.allocations.items()
            if each.request.qos is Qos.SHARED
        }
        greedy = [n for n, each in requests.items() if _is_greedy(each, sample.instances.get(n))]
        modest: defaultdict[str, list[str]] = defaultdict(list)
        for name, request in requests.items():
            if name not in greedy and name not in self.runaways:
                modest[request.pool].append(name)
        for name, runaway in list(self.runaways.items()):
            if name in greedy:
                runaway.last_seen = sample.time
            has_neighbours = name in requests and modest[requests[name].pool]
            if not has_neighbours or sample.time - runaway.last_seen >= CALM_SECONDS:
                del self.runaways[name]
        strikes, self._strikes = self._strikes, {}
        for name in greedy:
            neighbours = [n for n in modest[requests[name].pool] if _can_meet(state, name, n)]
            others = total(sample.instances[n] for n in neighbours if n in sample.instances)
            # A demotion costs a runaway little, so a wait that shows only in the tail is enough.
            slightly = can_demote and others.wait > max(_SLIGHT_WAIT, _SLIGHT_PER_USE * others.cpu)
            if (others.delayed or slightly) and name not in self.runaways:
                self._strikes[name] = strikes.get(name, 0) + 1
                if self._strikes[name] >= _STRIKES:
                    why = _evidence(name, requests[name], sample.instances[name], others)
                    self.runaways[name] = Runaway(why, sample.time)
        for name in self.runaways.keys() & sample.instances.keys():
            runaway, due = self.runaways[name], max(requests[name].millicores / MILLI, _LEAST_DUE)
            surplus = runaway.surplus + (sample.instances[name].cpu - due) * seconds
            # It saves little, so that it gets its request soon after the machine has filled.
            runaway.surplus = min(
                max(surplus, -due * _MOST_OWED_SECONDS), due * _MOST_SAVED_SECONDS
            )


def _is_greedy(request: Request, usage: Usage | None) -> bool:
    allowed = _TIMES_REQUEST * request.millicores / MILLI + _PLUS_CPUS
    return usage is not None and usage.demand > allowed


def _evidence(name: str, request: Request, usage: Usage, neighbours: Usage) -> str:
    return (
        f"{name} requests {request.millicores / MILLI:.3g} and wanted {usage.demand:.2f}, "
        f"while the others in {request.pool} waited for {neighbours.wait:.2f}"
    )


def pool_of(instance: str) -> str:
    return f"{ISOLATION}-{instance}"


def _can_meet(state: NodeState, one: str, other: str) -> bool:
    first, second = state.allocations[one].numa_nodes, state.allocations[other].numa_nodes
    return not (first and second and first.isdisjoint(second))
