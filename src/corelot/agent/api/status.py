"""What any agent tells its clients, whoever starts its work."""

import os
import time

from corelot.agent.api.power_status import power_document
from corelot.agent.api.status_document import status_document
from corelot.agent.controller import BaseCore
from corelot.agent.loops.advice import Advising
from corelot.agent.loops.power import Powering
from corelot.agent.loops.reconcile import Reconciler
from corelot.formats.report.entries import Json
from corelot.model.version import __version__

_STALLED_AFTER_SECONDS = 30


class Reporter:
    def __init__(
        self, core: BaseCore, reconciler: Reconciler, advising: Advising, powering: Powering
    ) -> None:
        self.core, self.advising = core, advising
        self._reconciler, self.powering = reconciler, powering

    def status(self) -> Json:
        enforcer = self.core.enforcer
        agent = {
            "pid": os.getpid(),
            "version": __version__,
            "enforcement": enforcer.method,
            "cgroup_root": enforcer.root,
            "warnings": [*self.core.store.warnings, *enforcer.shortcomings],
            "problems": self.problems(),
        }
        document = status_document(self.core.state, agent)
        self.advising.record.add_to(document, self.core.state)
        for name in self.core.problems.keys() & document["placed"].keys():
            document["placed"][name]["message"] = f"cannot be enforced: {self.core.problems[name]}"
        if clamps := self.powering.applier.clamps():
            document["nodes"][self.core.state.node].setdefault("power_warnings", []).extend(clamps)
        return document

    def power(self) -> Json:
        applier = self.powering.applier
        warnings = [*applier.failures(), *applier.clamps()]
        return power_document(self.core.state, warnings, applier.files.root)

    def problems(self) -> list[str]:
        found = [f"{subject}: {problem}" for subject, problem in self.core.problems.items()]
        if time.monotonic() - self._reconciler.last_tick > _STALLED_AFTER_SECONDS:
            found.append("the reconcile loop has stalled")
        return found
