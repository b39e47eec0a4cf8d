"""From one sample to the agent's next state. It remembers, but reads no clock and no file."""

from collections.abc import Callable, Collection

from corelot.advise.advisor import Advisor, Recommendation
from corelot.advise.pause_and_evict import EvictionManager
from corelot.advise.pool_load import PoolPart
from corelot.advise.usage import Sample
from corelot.agent.state import reclaim
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Instance
from corelot.allocate.explicit_placement import nodes_for
from corelot.allocate.pools.advice import BadAdviceError
from corelot.host.enforcer import ProcessId
from corelot.model.cpuset import EMPTY, NumaSet

_LEAST_HEADROOM = 100  # In millicores. With less, evicted work would come back only to starve.


class AdviceStep:
    """Runs the advisor and the eviction manager, and times ramp-ups and evicted instances."""

    def __init__(self) -> None:
        self._advisor, self._eviction_manager = Advisor(), EvictionManager()
        self._ramps, self._holds = _Timers(), _Timers()
        self.refusal: str | None = None
        """Why the last step's advice was not taken."""

    def step(
        self, state: State, sample: Sample, *, advise: bool = True
    ) -> tuple[State, Recommendation]:
        """Return the very same state if nothing is to change.

        Under an outside advisor ours still runs, for the headroom and to be ready to take over.
        """
        decision = self._eviction_manager.observe(reclaim.eviction_input_of(state, sample), sample)
        recommendation = self._advisor.advise(
            reclaim.sizing_input_of(state), sample, decision.suppression.withdrawn
        )
        self.refusal = None
        try:
            state = reclaim.advised(state, recommendation.advice) if advise else state
        except BadAdviceError as error:  # Eviction has to act all the same.
            self.refusal = f"its advice was refused: {error}"
        state = reclaim.with_headroom(
            reclaim.with_evictions(state, decision), recommendation.headroom
        )
        state = reclaim.with_runaways(state, recommendation)
        ramp_up = state.settings.lending.ramp_up
        ramping = [state.instances[name] for name in state.ramping]
        state = reclaim.ramped_up(state, self._ramps.due(sample.time, ramping, lambda _: ramp_up))
        held = [each for each in state.instances.values() if each.held]
        due = self._holds.due(sample.time, held, lambda each: each.hold_seconds)
        if recommendation.headroom >= _LEAST_HEADROOM and not decision.memory_is_short:
            short = decision.short_nodes
            state = reclaim.released(
                state, [n for n in due if not _is_confined_to(state, n, short)]
            )
        return state, recommendation

    def grow(
        self, state: State, now: float, full: Collection[PoolPart]
    ) -> tuple[State, Recommendation]:
        """Give more CPUs to pools that a burst has filled, or raise `BadAdviceError`."""
        recommendation = self._advisor.grow(state.node_state, now, full)
        return reclaim.advised(state, recommendation.advice), recommendation


def _is_confined_to(state: State, name: str, nodes: NumaSet) -> bool:
    """Tell whether an instance could only return to one of these NUMA nodes."""
    allocatable, request = state.allocatable, state.instances[name].workload.request
    own = nodes_for(allocatable, request, EMPTY) if nodes and request.explicit else EMPTY
    return isinstance(own, NumaSet) and not own.isdisjoint(nodes)


class _Timers:
    """Each starts when its instance is first seen, so a new agent counts anew."""

    def __init__(self) -> None:
        self._since: dict[tuple[str, ProcessId | None], float] = {}

    def due(
        self, now: float, instances: list[Instance], seconds: Callable[[Instance], float]
    ) -> list[str]:
        keys = [(each.name, each.process) for each in instances]
        self._since = {key: self._since.get(key, now) for key in keys}
        return [
            each.name
            for each, key in zip(instances, keys, strict=True)
            if now - self._since[key] >= seconds(each)
        ]
