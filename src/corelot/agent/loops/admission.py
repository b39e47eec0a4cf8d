"""This machine as a cluster of one, so that its queue goes through the common auction runner."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from corelot.agent.controller import Controller
from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Instance
from corelot.agent.store.database import StoreError
from corelot.auction.types import NodeInfo
from corelot.daemon.node_poller import Commit
from corelot.daemon.queue import RoundResult, SchedulingQueue
from corelot.model.refusal import Refusal


class LocalCluster:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self.runner = SchedulingQueue(
            self, self._take_report, rules=controller.state.settings.rules
        )
        self.runner.submit([each.item for each in _queued(controller.state).values()])
        controller.listeners.append(self._follow)

    async def nodes(self) -> Sequence[str]:
        return [self._controller.state.node]

    async def state(self, node: str) -> NodeInfo:
        return self._controller.state.node_info()

    async def commit(self, commit: Commit) -> Mapping[str, Refusal]:
        with self._controller.admitting():
            state, refused = transitions.award(
                self._controller.state, [item for item, _ in commit.work]
            )
            self._controller.commit(state)
        return refused

    async def settle(self, commit: Commit) -> Iterable[str]:
        return self._controller.state.node_state.allocations

    def _follow(self, old: State, new: State) -> None:
        before, after = _queued(old), _queued(new)
        self.runner.rules = new.settings.rules
        self.runner.withdraw(name for name, each in before.items() if after.get(name) is not each)
        if fresh := [each.item for name, each in after.items() if before.get(name) is not each]:
            self.runner.submit(fresh)
        if after and _has_more_room(old, new):
            self.runner.room_appeared()

    def _take_report(self, report: RoundResult) -> None:
        if report.refused:
            with suppress(StoreError):
                self._controller.commit(transitions.refused(self._controller.state, report.refused))


def _queued(state: State) -> dict[str, Instance]:
    return {n: i for n, i in state.instances.items() if state.is_up_for_auction(n)}


def _has_more_room(old: State, new: State) -> bool:
    if new.settings.rules.max_starting > 0 and new.node_info().starting < old.node_info().starting:
        return True
    if new.node_state.withheld < old.node_state.withheld:
        return True
    return new.node_state.allocatable is not old.node_state.allocatable or any(
        new.node_state.allocations.get(name) is not allocation
        for name, allocation in old.node_state.allocations.items()
    )
