"""This machine as a cluster of one, so that its queue goes through the common auction runner."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from corelot.agent.controller import Core
from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Instance
from corelot.agent.store.database import StoreError
from corelot.auction.types import Bidder
from corelot.daemon.cluster import Commit
from corelot.daemon.queue import Report, Runner
from corelot.model.refusal import Refusal


class LocalCluster:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.runner = Runner(self, self._take_report, rules=core.state.settings.rules)
        self.runner.submit([each.item for each in _queued(core.state).values()])
        core.listeners.append(self._follow)

    async def nodes(self) -> Sequence[str]:
        return [self._core.state.node]

    async def state(self, node: str) -> Bidder:
        return self._core.state.bidder()

    async def commit(self, commit: Commit) -> Mapping[str, Refusal]:
        with self._core.admitting():
            state, refused = transitions.award(self._core.state, [item for item, _ in commit.work])
            self._core.commit(state)
        return refused

    async def settle(self, commit: Commit) -> Iterable[str]:
        return self._core.state.ledger.grants

    def _follow(self, old: State, new: State) -> None:
        before, after = _queued(old), _queued(new)
        self.runner.rules = new.settings.rules
        self.runner.withdraw(name for name, each in before.items() if after.get(name) is not each)
        if fresh := [each.item for name, each in after.items() if before.get(name) is not each]:
            self.runner.submit(fresh)
        if after and _has_more_room(old, new):
            self.runner.room_appeared()

    def _take_report(self, report: Report) -> None:
        if report.refused:
            with suppress(StoreError):
                self._core.commit(transitions.refused(self._core.state, report.refused))


def _queued(state: State) -> dict[str, Instance]:
    return {n: i for n, i in state.instances.items() if state.is_up_for_auction(n)}


def _has_more_room(old: State, new: State) -> bool:
    if new.settings.rules.max_starting > 0 and new.bidder().starting < old.bidder().starting:
        return True
    if new.ledger.withheld < old.ledger.withheld:
        return True
    return new.ledger.capacity is not old.ledger.capacity or any(
        new.ledger.grants.get(name) is not grant for name, grant in old.ledger.grants.items()
    )
