"""What any agent tells its clients, whoever starts its work."""

import os
import time

from corelot.agent.api.status_document import power_document, status_document
from corelot.agent.controller import BaseController
from corelot.agent.features.power import PowerReconciler
from corelot.agent.loops.advice import AdviceLoop
from corelot.agent.loops.reconcile import Reconciler
from corelot.formats.report.entries import Json
from corelot.model.version import __version__

_STALLED_AFTER_SECONDS = 30


class StatusService:
    def __init__(
        self,
        controller: BaseController,
        reconciler: Reconciler,
        advice_loop: AdviceLoop,
        power_reconciler: PowerReconciler,
    ) -> None:
        self.controller, self.advice_loop = controller, advice_loop
        self._reconciler, self.power_reconciler = reconciler, power_reconciler

    def status(self) -> Json:
        enforcer = self.controller.enforcer
        agent = {
            "pid": os.getpid(),
            "version": __version__,
            "enforcement": enforcer.method,
            "cgroup_root": enforcer.root,
            "warnings": [*self.controller.store.warnings, *enforcer.warnings],
            "problems": self.problems(),
        }
        document = status_document(self.controller.state, agent)
        self.advice_loop.record.add_to(document, self.controller.state)
        for name in self.controller.problems.keys() & document["placed"].keys():
            document["placed"][name]["message"] = (
                f"cannot be enforced: {self.controller.problems[name]}"
            )
        if clamps := self.power_reconciler.applier.clamps():
            document["nodes"][self.controller.state.node].setdefault("power_warnings", []).extend(
                clamps
            )
        return document

    def power(self) -> Json:
        applier = self.power_reconciler.applier
        warnings = [*applier.failures(), *applier.clamps()]
        return power_document(self.controller.state, warnings, applier.files.root)

    def problems(self) -> list[str]:
        found = [f"{subject}: {problem}" for subject, problem in self.controller.problems.items()]
        if time.monotonic() - self._reconciler.last_tick > _STALLED_AFTER_SECONDS:
            found.append("the reconcile loop has stalled")
        return found
