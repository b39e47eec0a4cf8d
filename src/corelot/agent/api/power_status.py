"""The agent's power settings, as its clients are told them."""

import re
from collections.abc import Iterable

from corelot.agent.state.agent_state import State
from corelot.formats.report.entries import Json
from corelot.formats.report.power import warnings_of
from corelot.host.linux.power.files import CPUS, PowerFiles
from corelot.host.linux.power.readings import actual_settings, actual_uncore
from corelot.model.clocks import Die
from corelot.model.cpuset import CpuSet
from corelot.model.power_objects import title


def warnings_for(state: State, name: str) -> list[str]:
    """Return what whoever starts an instance with a profile should hear."""
    allocation = state.node_state.allocations.get(name)
    if not allocation or not (profile := allocation.request.power):
        return []
    return [each for each in warnings_of(state.power) if profile in re.split("[ ,:;]", each)]


def power_document(state: State, warnings: Iterable[str] = (), root: str = CPUS) -> Json:
    from corelot.formats.report.power_document import (
        node_document,  # An unasked agent stays smaller.
    )

    node, files = (
        node_document(state.node, state.node_state, state.unsuppressed_pools),
        PowerFiles(root),
    )
    for entry in node["pools"]:
        entry["actual"] = actual_settings(files, CpuSet.parse(entry["cpus"]))
    for entry in node["uncore"]:
        entry["actual"] = actual_uncore(files, Die(entry["package"], entry["die"]))
    node["warnings"] += warnings
    return {"nodes": {state.node: node}, "objects": [*map(title, state.settings.power_objects)]}
