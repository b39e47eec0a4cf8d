"""`apply --dry-run` where no agent is running: what a new one would do."""

import os
from contextlib import closing

from corelot.agent.api.commands import applied
from corelot.agent.api.dry_run import dry_run_document
from corelot.agent.home import Home
from corelot.agent.loops.units import check_units
from corelot.agent.offline_status import stored_state
from corelot.agent.process.environment import Environment, with_applier
from corelot.agent.process.preflight import check_commands
from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.report.entries import Json
from corelot.host.environment import path_and_locale
from corelot.host.platform import platform
from corelot.host.undo_journal import UndoJournal
from corelot.model.errors import InputError


def offline_dry_run(home: Home, request: Json) -> Json:
    asked, before = read_apply_request(request), stored_state(home)
    settings = asked.settings(before.settings, before.topology)
    after, changes = applied(before, asked.workloads, settings, lambda _: (), prune=asked.prune)
    if settings.observe and before.allocations and not before.settings.observe:
        raise InputError("agent.observe: settings are in force; run `corelot down` first")
    after = with_applier(after, changes, path_and_locale(os.environ))
    launcher, environment = platform.launcher(home.folders), Environment(home, in_background=True)
    check_commands(before, after, changes, launcher, environment)
    if any(each.launch.unit for each in asked.workloads):
        from corelot.host.linux.units.overrides import UnitOverrides  # Only Linux has units.
        from corelot.host.linux.units.registry import UnitRegistry

        overrides = UnitOverrides(UndoJournal(), str(home.path))
        with closing(UnitRegistry(overrides, observe=True)) as units:
            check_units(units, before.instances, asked.workloads, None)
    return dry_run_document(before, after, changes, {"pid": None, "warnings": [], "problems": []})
