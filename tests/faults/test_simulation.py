"""A short simulation, and proof that it notices faults. `python -m tests.faults` runs it longer."""

import re
from contextlib import suppress

import pytest
from msgspec.structs import replace

from corelot.agent.controller import BaseController
from corelot.agent.state import after_restart
from corelot.agent.state.instance import Instance
from corelot.agent.store.database import StoreError
from corelot.agent.store.state_store import Store
from corelot.host.enforcer import EnforceResult
from tests.faults.simulation import ODDS, simulate

STEPS = 600


def test_every_invariant_holds(tmp_path):
    tally = simulate(tmp_path, seed=0, steps=STEPS)
    assert all(tally[event] for event in (*ODDS, "failed requests", "refused advice")), tally


def ignore_failed_writes(patch):
    save = Store.save

    def save_or_not(store, state):
        with suppress(StoreError):
            save(store, state)

    patch(Store, "save", save_or_not)


def trust_pids_after_a_reboot(patch):
    patch(after_restart, "_after_reboot", lambda state, stored: state)


def run_tasks_again(patch):
    ended = Instance.ended
    patch(Instance, "ended", lambda instance, how: ended(instance, replace(how, ran=False)))


def leave_others_where_they_are(patch):
    patch(BaseController, "converge", lambda core, names: EnforceResult())


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (ignore_failed_writes, "request was lost|not stored|before its pid is stored"),
        (trust_pids_after_a_reboot, "a stranger's process"),
        (run_tasks_again, "runs a second time"),
        (leave_others_where_they_are, "is elsewhere"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, monkeypatch, plant, finding):
    plant(monkeypatch.setattr)
    with pytest.raises((AssertionError, ExceptionGroup)) as raised:
        simulate(tmp_path, seed=0, steps=10 * STEPS)
    assert re.search(finding, str(first_of(raised.value)))


def first_of(error):
    return first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
