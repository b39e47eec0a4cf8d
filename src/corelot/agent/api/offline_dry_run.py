"""`apply --dry-run` where no agent is running: what a new one would do."""

from contextlib import closing

from corelot.agent.api.commands import applied
from corelot.agent.api.dry_run import dry_run_document
from corelot.agent.home import Home
from corelot.agent.loops.units import check_units
from corelot.agent.offline_status import stored_state
from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.report.entries import Json
from corelot.host.undo_journal import UndoJournal


def offline_dry_run(home: Home, request: Json) -> Json:
    asked, before = read_apply_request(request), stored_state(home)
    settings = asked.settings(before.settings, before.topology)
    after, changes = applied(before, asked.workloads, settings, lambda _: (), prune=asked.prune)
    if any(each.launch.unit for each in asked.workloads):
        from corelot.host.linux.units.overrides import UnitOverrides  # Only Linux has units.
        from corelot.host.linux.units.registry import UnitRegistry

        overrides = UnitOverrides(UndoJournal(), str(home.path))
        with closing(UnitRegistry(overrides, observe=True)) as units:
            check_units(units, before.instances, asked.workloads, None)
    return dry_run_document(before, after, changes, {"pid": None, "warnings": [], "problems": []})
