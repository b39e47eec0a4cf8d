"""The decisions about units. tests/lab has them against systemd."""

import pytest

from corelot.advise.usage import Usage
from corelot.agent.state import transitions
from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.config.inputs import read_inputs
from corelot.formats.config.workloads import read_workload
from corelot.model.errors import InputError
from corelot.model.workload import Launch
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.machines import dedicated, even, request
from tests.support.needs import REPOSITORY
from tests.support.simulation import Simulation

DB = Launch(unit="db.service")


@pytest.mark.parametrize(
    ("written", "unit"),
    [
        ("nginx", "nginx.service"),
        ("a.b", "a.b.service"),
        ("pg@16-main.service",) * 2,
        ("a.slice",) * 2,
    ],
)
def test_a_unit_is_named_as_for_systemctl(written, unit):
    assert read_workload({"name": "w", "unit": written}).launch.unit == unit


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"unit": "../../etc/x.service"}, "not a unit's name"),
        ({"unit": "backup.timer"}, "such as backup.service"),
        ({"unit": "pg@.service"}, "template"),
        ({"command": ["true"]}, "command: systemd starts"),
        ({"replicas": "2"}, "replicas: a unit is one instance"),
        ({"type": "task"}, "type: a unit is followed"),
        ({"memory_policy": "interleave"}, "NUMAPolicy="),
    ],
)
def test_what_a_unit_cannot_have_is_refused(keys, complaint):
    with pytest.raises(InputError, match=complaint):
        read_workload({"name": "w", "unit": "db", **keys})


def test_a_unit_changes_class_in_place_and_is_let_go_only_for_another():
    state = running(workload("db", request(cpu=1), launch=DB))
    state, changes = transitions.apply(state, [workload("db", dedicated(2), launch=DB)])
    assert (changes, state.instances["db.0"].ending) == ({"db.0": "updated"}, None)
    assert len(state.resource_specs()["db.0"].cpus) == 2
    other = workload("db", dedicated(2), launch=Launch(unit="other.service"))
    assert transitions.apply(state, [other])[0].instances["db.0"].ending


def test_a_unit_is_never_evicted_and_does_not_shield_those_that_can_be():
    batch = request("reclaimed")
    workloads = (
        workload("web", request(cpu=1)),
        workload("a", batch, launch=DB),
        workload("b", batch),
    )
    simulation = Simulation(even(1, 2), *workloads, evict_after=5)
    simulation.run(30, web=Usage(4, wait=4), a=1, b=1)
    assert [bool(simulation.state.instances[n].evictions) for n in ("a.0", "b.0")] == [False, True]


def test_the_agent_takes_what_apply_sends_it_for_a_unit():
    inputs = read_inputs([str(REPOSITORY / "examples/database-and-analytics.yaml")])
    sent = read_apply_request(inputs.apply_request()).workloads
    assert sent[0].launch == Launch(unit="postgresql.service")
