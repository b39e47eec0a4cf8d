"""Admit queued instances when they arrive, and try the refused ones again when room appears."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator

from corelot.agent.controller import Controller
from corelot.agent.state import transitions
from corelot.agent.state.agent_state import State
from corelot.daemon.metrics import Metric
from corelot.model.backoff import Backoff
from corelot.model.errors import CorelotError, explain
from corelot.model.workload import WorkloadType

log = logging.getLogger(__name__)

_RETRY = Backoff(0.1, 30.0)


class AdmissionLoop:
    """Takes all that is due in one round, so that priorities and gangs hold among it."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._due, self._wake = set(controller.state.admissible), asyncio.Event()
        self._outcomes: Counter[tuple[bool, WorkloadType]] = Counter()
        self._rounds, self.last_round_seconds = 0, 0.0
        controller.listeners.append(self._on_commit)

    async def run(self) -> None:
        failures = 0
        while True:
            while not self._due:
                self._wake.clear()
                await self._wake.wait()
            try:
                self._admit()
                failures = 0
            except (OSError, CorelotError) as error:
                log.warning("cannot admit queued work: %s", explain(error))
                failures += 1
            await asyncio.sleep(_RETRY.after(failures) if failures else 0)

    def metrics(self) -> Iterator[Metric]:
        for outcome, admitted in (("started", True), ("failed", False)):
            counts = {kind: self._outcomes[admitted, kind] for kind in WorkloadType}
            yield Metric(f"auctions_{outcome}_total", f"Instances {outcome}.", counts, ("type",))
        queued = len(self._controller.state.admissible)
        yield Metric("auction_queued", "Instances in the queue.", queued)
        yield Metric("auction_rounds_total", "Rounds of admission.", self._rounds)
        yield Metric("auction_seconds", "How long the last round took.", self.last_round_seconds)
        for name in ("auction_fetch_seconds", "auction_failed_state_requests_total"):
            yield Metric(name, "Always 0, since an agent asks no other node.", 0)

    def _admit(self) -> None:
        controller = self._controller
        with controller.admitting():
            began, before = time.perf_counter(), controller.state
            names, self._due = self._due, set()
            try:
                after = transitions.admit_queued(before, names)
                self.last_round_seconds = time.perf_counter() - began
                controller.commit(after)
            except (OSError, CorelotError):
                self._due.update(names)
                raise
        self._rounds += 1
        placed = after.node_state.allocations
        self._outcomes.update((n in placed, before.instances[n].workload.type) for n in names)

    def _on_commit(self, old: State, new: State) -> None:
        if queued := new.admissible:
            tried = {} if _has_more_room(old, new) else old.admissible
            self._due.update(name for name, each in queued.items() if tried.get(name) is not each)
            self._wake.set()
        self._due.intersection_update(queued)


def _has_more_room(old: State, new: State) -> bool:
    if (
        new.settings.auction.max_starting > 0
        and new.node_info().starting < old.node_info().starting
    ):
        return True
    if new.node_state.withheld < old.node_state.withheld:
        return True
    return new.node_state.allocatable is not old.node_state.allocatable or any(
        new.node_state.allocations.get(name) is not each
        for name, each in old.node_state.allocations.items()
    )
