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


@dataclass
class NoisyNeighbour:
    """Why an instance counts as noisy, and when it last was."""

    why: str
    last_seen: float


@dataclass
class NoisyNeighbourDetector:
    """Finds them, and forgets those that have been calm for a while."""

    noisy_neighbours: dict[str, NoisyNeighbour] = field(default_factory=dict)
    _strikes: dict[str, int] = field(default_factory=dict)

    def observe(self, state: NodeState, sample: Sample) -> None:
        requests = {
            n: each.request
            for n, each in state.allocations.items()
            if each.request.qos is Qos.SHARED
        }
        greedy = [n for n, each in requests.items() if _is_greedy(each, sample.instances.get(n))]
        modest: defaultdict[str, list[str]] = defaultdict(list)
        for name, request in requests.items():
            if name not in greedy and name not in self.noisy_neighbours:
                modest[request.pool].append(name)
        for name, noisy in list(self.noisy_neighbours.items()):
            if name in greedy:
                noisy.last_seen = sample.time
            has_neighbours = name in requests and modest[requests[name].pool]
            if not has_neighbours or sample.time - noisy.last_seen >= CALM_SECONDS:
                del self.noisy_neighbours[name]
        strikes, self._strikes = self._strikes, {}
        for name in greedy:
            neighbours = [n for n in modest[requests[name].pool] if _can_meet(state, name, n)]
            others = total(sample.instances[n] for n in neighbours if n in sample.instances)
            if others.delayed and name not in self.noisy_neighbours:
                self._strikes[name] = strikes.get(name, 0) + 1
                if self._strikes[name] >= _STRIKES:
                    why = _evidence(name, requests[name], sample.instances[name], others)
                    self.noisy_neighbours[name] = NoisyNeighbour(why, sample.time)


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
