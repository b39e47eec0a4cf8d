"""Leave alone the CPUs that other agents on this machine have dedicated, and tell them ours."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Protocol

from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.host.enforcer import CpuClaim, ProcessId
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import explain


class CpuClaimRegistry(Protocol):
    """Where the agents of one machine publish their dedicated CPUs."""

    def others(self) -> CpuSet: ...
    def post(self, claims: Sequence[CpuClaim]) -> None: ...
    def locked(self) -> AbstractContextManager[None]: ...


class Neighbours:
    """The other agents on this machine."""

    def __init__(self, registry: CpuClaimRegistry | None, agent: ProcessId) -> None:
        """Without a registry there are none."""
        self._registry, self._agent = registry, agent
        self._theirs, self._locked, self._failure = EMPTY, False, ""
        self._published: list[CpuClaim] | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._registry and not self._locked:
                with suppress(OSError):  # Then publishing fails too, and says why.
                    stack.enter_context(self._registry.locked())
                self._locked = True
                stack.callback(setattr, self, "_locked", False)
            yield

    def exclude_neighbour_cpus(self, state: State, *, keeping: CpuSet) -> State:
        """Return the state with room made for them: the very same one if it has that."""
        self._theirs = EMPTY
        if self._registry and not state.settings.ignore_neighbours:
            self._theirs = self._registry.others()
        return transitions.with_neighbours(state, self._theirs - keeping)

    def publish(self, state: State, *, check: bool = False) -> None:
        """`check` also mends what was published before."""
        claims = [] if state.settings.observe else list(self._claims(state))
        if self._registry and (check or claims != self._published):
            try:
                self._registry.post(claims)
                self._published, self._failure = claims, ""
            except OSError as error:
                self._failure = f"cannot tell them of dedicated CPUs: {explain(error)}"

    def problem(self, state: State) -> str | None:
        if both := self._theirs & (state.dedicated | state.node_state.unallocated):
            return f"one has dedicated CPUs {both}, which work here cannot do without"
        return self._failure or None

    def _claims(self, state: State) -> Iterator[CpuClaim]:
        for name, allocation in state.allocations.items():
            if allocation.cpus:
                holders = filter(None, (self._agent, state.instances[name].process))
                yield CpuClaim(state.node_state.kept_for(allocation), tuple(holders))
