"""From merged files to a timed plan."""

import time
from collections.abc import Collection
from functools import partial

from corelot.auction.batch import strategy_for
from corelot.auction.whatif.plan import Plan, PlanInput, make_plan
from corelot.formats.config.inputs import Inputs
from corelot.formats.config.plan_input import read_plan_input
from corelot.formats.text.documents import Document
from corelot.library.local_machine import this_node
from corelot.model.refusal import some_of


def plan_input_from(
    inputs: Inputs, drain: Collection[str], live: list[Document] | None = None
) -> tuple[PlanInput, list[str]]:
    """Return the input, and what the user should know. `live` is a cluster's objects."""
    inputs.objects[:0] = live or ()  # Of an object that is given twice, the last counts.
    here = partial(this_node, inputs) if live is None else None
    given, notes = read_plan_input(inputs, here, drain)
    if misfits := list(given.misfits):
        notes.append(f"running where corelot would not admit them: {some_of(misfits)}")
    return given, notes


def timed_plan(given: PlanInput) -> tuple[Plan, float]:
    strategy_for(len(given.node_infos), given.auction)  # Loading NumPy is no part of the time.
    began = time.perf_counter()
    return make_plan(given), time.perf_counter() - began
