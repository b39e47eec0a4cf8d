"""What any agent tells its clients, whoever starts its work."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from corelot.agent.api.metrics import state_metrics, usage_metrics
from corelot.agent.api.status_document import status_document
from corelot.agent.controller import BaseController
from corelot.agent.features.base import HostFeature
from corelot.agent.loops.advice import AdviceLoop
from corelot.agent.loops.reconcile import Reconciler
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import STABLE_SECONDS, Phase, Problem
from corelot.daemon.metrics import Metric
from corelot.formats.report.entries import Json
from corelot.model.version import __version__

_STALLED_AFTER_SECONDS = 30


class StatusService:
    """The half of the API that only reads."""

    def __init__(
        self,
        controller: BaseController,
        reconciler: Reconciler,
        advice_loop: AdviceLoop,
        features: Sequence[HostFeature[Any]],
    ) -> None:
        self.controller, self.advice_loop = controller, advice_loop
        self._reconciler, self._features = reconciler, features
        self._failed_at: dict[str, float] = {}
        """When each instance last waited to be restarted."""
        controller.listeners.append(self._follow_failures)
        self._documents = {n: f for feature in features for n, f in feature.documents().items()}
        self.document_names = ["status", *self._documents]
        self.routes = [route for feature in features for route in feature.routes()]

    def document(self, name: str) -> Json:
        return self.status() if name == "status" else self._documents[name](self.controller.state)

    def status(self) -> Json:
        controller, enforcer = self.controller, self.controller.enforcer
        agent = {
            "pid": os.getpid(),
            "version": __version__,
            "enforcement": enforcer.method,
            "cgroup_root": enforcer.root,
            "warnings": [*controller.store.warnings, *enforcer.warnings],
            "problems": self.problems(),
        }
        document = status_document(controller.state, agent)
        self.advice_loop.history.add_to(document, controller.state)
        for name in controller.problems.keys() & document["placed"].keys():
            message = f"cannot be enforced: {controller.problems[name]}"
            document["placed"][name] |= {"problem": Problem.NOT_ENFORCED, "message": message}
        for name in self._crashing() & document["placed"].keys():
            document["placed"][name]["crashing"] = True
        for feature in self._features:
            feature.add_to_status(document, controller.state)
        return document

    def _crashing(self) -> set[str]:
        """A service in a crash loop is seen running between its exits."""
        instances, now = self.controller.state.instances, time.monotonic()
        return {
            n
            for n, when in self._failed_at.items()
            if n in instances and instances[n].failures and now - when < STABLE_SECONDS
        }

    def _follow_failures(self, old: State, new: State) -> None:
        if new.instances is not old.instances:
            kept = {n: when for n, when in self._failed_at.items() if n in new.instances}
            waiting = (n for n, each in old.instances.items() if each.phase is Phase.BACKOFF)
            self._failed_at = kept | dict.fromkeys(waiting, time.monotonic())

    def problems(self) -> list[str]:
        found = self.controller.problems.lines()
        if time.monotonic() - self._reconciler.last_tick > _STALLED_AFTER_SECONDS:
            found.append("the reconcile loop has stalled")
        return found

    def metrics(self) -> Iterator[Metric]:
        yield from state_metrics(self.controller)
        yield Metric("problems", "What cannot be enforced or stored.", len(self.problems()))
        history = self.advice_loop.history
        yield from usage_metrics(self.controller.state, history.sample, history.totals)
        for feature in self._features:
            yield from feature.metrics(self.controller.state)
