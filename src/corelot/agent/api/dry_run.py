"""The document of `apply --dry-run`, with or without an agent."""

from collections.abc import Mapping

from corelot.agent.api.status_document import status_document
from corelot.agent.state import dry_run, rollouts
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Change
from corelot.formats.report.entries import Json


def dry_run_document(
    before: State, applied: State, changes: Mapping[str, Change], agent: Json
) -> Json:
    after = dry_run.played_out(applied)
    return {
        **status_document(after, agent),
        "changes": rollouts.outcomes(before, after, changes),
        "actions": dry_run.actions(before, applied, after, changes),
        "dry_run": True,
    }
