"""From merged files to a timed plan."""

import time
from collections.abc import Collection
from functools import partial

from corelot.auction.batch import strategy_for
from corelot.auction.whatif.plan import Plan, Question, answer
from corelot.formats.config.inputs import Inputs
from corelot.formats.config.plan_input import read_question
from corelot.formats.text.documents import Document
from corelot.library.local_machine import this_node
from corelot.model.refusal import some_of


def question_from(
    inputs: Inputs, drain: Collection[str], live: list[Document] | None = None
) -> tuple[Question, list[str]]:
    """Return the question, and what the user should know. `live` is a cluster's objects."""
    inputs.objects[:0] = live or ()  # Of an object that is given twice, the last counts.
    here = partial(this_node, inputs) if live is None else None
    question, notes = read_question(inputs, here, drain)
    if misfits := list(question.misfits):
        notes.append(f"running where corelot would not admit them: {some_of(misfits)}")
    return question, notes


def timed_answer(question: Question) -> tuple[Plan, float]:
    strategy_for(len(question.bidders), question.rules)  # Loading NumPy is no part of the time.
    began = time.perf_counter()
    return answer(question), time.perf_counter() - began
