"""The one place where the agent's state changes: decide, record, apply."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from corelot.advise.usage import Sample
from corelot.agent.other_agents import CpuClaimRegistry, Neighbours
from corelot.agent.state import events, transitions
from corelot.agent.state.agent_state import State
from corelot.agent.state.events import Event
from corelot.agent.store.state_store import Store
from corelot.daemon.problems import Problems
from corelot.host.conflicts import ConflictBackoff, conflict_message
from corelot.host.enforcer import (
    AGENT,
    BaseEnforcer,
    Enforcer,
    EnforceResult,
    ResourceSpec,
    UnitManager,
)
from corelot.host.platform import Machine, platform
from corelot.model.cpuset import CpuSet
from corelot.model.errors import explain

log = logging.getLogger(__name__)

Listener = Callable[[State, State], None]
_STORE = "the state file"


class BaseController:
    """Holds the state. It stores each new one, enforces it, and then tells its listeners."""

    def __init__(
        self, state: State, store: Store, enforcer: BaseEnforcer, machine: Machine
    ) -> None:
        self.state, self.enforcer = state, enforcer
        self.store, self._machine = store, machine
        self._process = platform.identify(os.getpid())
        self._changed, self._sampled, self._sample = (
            asyncio.Event(),
            asyncio.Event(),
            Sample(time=0),
        )
        self.listeners: list[Listener] = []
        self.record: Callable[[Iterable[Event]], None] = lambda _: None
        """Adds to the history of events, where the agent keeps one."""
        self.wanted: dict[str, ResourceSpec] = {}
        self.problems = Problems()
        self.repairs = 0
        self._conflicts = ConflictBackoff()

    def commit(self, new: State) -> None:
        """If the new state cannot be stored, this raises and nothing has changed."""
        try:
            self.store.save(new)
        finally:
            self.problems.set(_STORE, self.store.problem)
        old, self.state = self.state, new
        self.record(events.between(old, new))
        before, self.wanted = self.wanted, self._resource_specs()
        for name in before.keys() - self.wanted.keys():
            self.problems.set(name, None)
            self._conflicts.forget(name)
        # A new process is confined by whoever started it, once the others have made way.
        self.converge(n for n, each in self.wanted.items() if before.get(n, each) != each)
        for listener in self.listeners:
            listener(old, new)
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, holds: Callable[[State], bool]) -> None:
        while not holds(self.state):
            await self.next_change()

    async def next_change(self) -> None:
        await self._changed.wait()

    def publish_sample(self, sample: Sample) -> None:
        self._sample = sample
        self._sampled.set()
        self._sampled.clear()

    async def next_sample(self) -> Sample:
        await self._sampled.wait()
        return self._sample

    def follow_machine(self) -> None:
        topology = self._machine.topology(*self.enforcer.usable())
        if topology is not self.state.topology:
            log.info("the machine changed; its usable CPUs are %s", topology.cpus)
            self.commit(transitions.with_topology(self.state, topology, self.state.settings))

    def repair_store(self) -> None:
        self.store.repair()
        self.problems.set(_STORE, self.store.problem)

    def repair(self, names: Iterable[str]) -> None:
        outcome = self.converge(set(names) - self._conflicts.yielded())
        for name in outcome.changed:
            log.info("%s: repaired its settings", name)
            self.repairs += 1
        for name in outcome.changed - outcome.routine:
            self._conflicts.repaired(name)
            if name in self._conflicts.yielded():
                self.problems.set(
                    name, conflict_message("its settings", platform.conflicting_daemons())
                )

    def converge(self, names: Iterable[str]) -> EnforceResult:
        wanted = {name: self.wanted[name] for name in names if name in self.wanted}
        if not wanted:
            return EnforceResult()
        try:
            outcome = self.enforcer.converge(wanted)
        except OSError as error:
            outcome = EnforceResult(problems=dict.fromkeys(wanted, explain(error)))
        for name in wanted.keys() - self._conflicts.yielded():
            self.problems.set(name, outcome.problems.get(name))
        return outcome

    def _resource_specs(self) -> dict[str, ResourceSpec]:
        return {**self.state.resource_specs(), AGENT: self.state.own_resource_spec(self._process)}


class Controller(BaseController):
    """The controller of an agent that starts processes, and shares its host with other agents."""

    enforcer: Enforcer

    def __init__(
        self,
        state: State,
        store: Store,
        enforcer: Enforcer,
        machine: Machine,
        *,
        claims: CpuClaimRegistry | None = None,
        units: UnitManager | None = None,
    ) -> None:
        super().__init__(state, store, enforcer, machine)
        self.units, self._neighbours = units, Neighbours(claims, self._process)
        self.may_start = True
        """Whether it may start or adopt processes."""

    def commit(self, new: State) -> None:
        if not new.dedicated <= (held := self.state.dedicated):
            with self._neighbours.locked():
                new = self._neighbours.exclude_neighbour_cpus(new, keeping=held)
                self._neighbours.publish(new)
        super().commit(new)
        self._neighbours.publish(self.state)

    @property
    def has_work(self) -> bool:
        """What a lost state left running counts too."""
        return bool(self.state.instances or self.enforcer.unknown())

    @contextmanager
    def admitting(self) -> Iterator[None]:
        """Decide inside this: no other agent takes CPUs meanwhile."""
        with self._neighbours.locked():
            self._follow_neighbours()
            yield

    def follow_machine(self) -> None:
        super().follow_machine()
        self._follow_neighbours()

    async def take_over(self) -> None:
        """Adopt the processes of the last agent, and finish whatever it left half applied."""
        processes = {name: each.process for name, each in self.state.instances.items()}
        in_use = CpuSet.union(
            self.state.node_state.kept_for(each)
            for name, each in self.state.allocations.items()
            if (process := processes[name]) and platform.is_alive(process)
        )
        with self._neighbours.locked():
            self.state = self._neighbours.exclude_neighbour_cpus(self.state, keeping=in_use)
            self._neighbours.publish(self.state)
        self.store.save(self.state)
        self.wanted = self._resource_specs()
        for name, spec in self.wanted.items():
            if name != AGENT:
                self.enforcer.adopt(name, spec)
        await self.enforcer.enter(AGENT, self.wanted[AGENT])
        self.converge(self.wanted)

    def _follow_neighbours(self) -> None:
        new = self._neighbours.exclude_neighbour_cpus(self.state, keeping=self.state.dedicated)
        if new is not self.state:
            self.commit(new)
        self._neighbours.publish(self.state, check=True)
        self.problems.set("other agents", self._neighbours.problem(self.state))
