"""What an agent decides about power, and keeps of it."""

import asyncio
from contextlib import closing
from itertools import permutations
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from corelot.agent.features.power import PowerFeature
from corelot.agent.state import power as power_transitions, transitions
from corelot.agent.state.after_restart import recover
from corelot.agent.state.instance import Exit
from corelot.agent.store.state_store import Store, Stored
from corelot.cli.power_checks import check_power
from corelot.daemon.metrics import exposition
from corelot.daemon.problems import Problems
from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.config.inputs import read_inputs
from corelot.formats.report.power import power_entry
from corelot.formats.text.documents import read_documents
from corelot.formats.topology.shape import read_shape
from corelot.host.enforcer import ProcessId
from corelot.host.linux.power.energy import EnergyMeter
from corelot.host.undo_journal import UndoJournal
from corelot.model.errors import InputError
from corelot.model.node import AgentSettings
from tests.formats.topology.made_up import write_folder
from tests.support.needs import REPOSITORY
from tests.support.power import FAST, SLOW

MACHINE = read_shape("sockets=2 cores=16 threads=2 mhz=1200-3600")
OBJECTS = [each.value for each in read_documents(str(REPOSITORY / "examples/power-two-nodes.yaml"))]
JOB = {"name": "job", "type": "task", "qos": "dedicated", "cpu": "2", "command": ["true"]}


def started(node, stored=None):
    stored = stored or Stored()
    return recover(stored, stored.header.settings, MACHINE, node=node, boot="boot")


def applied(state, **sections):
    apply_request = read_apply_request(sections)
    new = transitions.with_topology(state, MACHINE, apply_request.settings(state.settings))
    new, _ = transitions.apply(new, apply_request.workloads)
    power_transitions.check_change(state, new)
    return transitions.admit_queued(new)


def profiles(state):
    return {
        name: tuple(entry.values()) for name, entry in power_entry(state.power)["power"].items()
    }


@pytest.mark.parametrize(
    ("node", "wanted"),
    [
        ("node1", {"shared-node1": ("2-63", 1500, 2500)}),
        ("node2", {"shared-node2": ("5-63", 1600, 2600)}),
    ],
)
def test_objects_applied_one_by_one_in_any_order_and_a_restart(tmp_path, node, wanted):
    for order in permutations(OBJECTS):
        state = started(node)
        for each in order:
            state = applied(state, power_objects=[each])
            assert profiles(state) in ({}, wanted)
        assert profiles(state) == wanted
    with closing(Store(tmp_path / "state.db")) as store:
        store.save(state)
        assert profiles(started(node, store.load())) == wanted


def test_the_cpus_of_a_finished_task_return_to_the_shared_profile():
    state = applied(
        started("node1"), power_objects=OBJECTS, workloads=[{**JOB, "power": "performance"}]
    )
    state = state.with_instance(state.instances["job.0"].started(ProcessId(9, 1)).running())
    assert profiles(state)["shared-node1"][0] == "2-32,34-63"
    state = transitions.ended(state, "job.0", Exit(0))
    assert "job.0" in state.instances
    assert profiles(state) == {"shared-node1": ("2-63", 1500, 2500)}


def test_a_profile_in_use_can_be_neither_removed_nor_made_impossible():
    fast = {"name": "fast", "min": "3GHz"}
    state = applied(started("n"), power_profiles=[fast], workloads=[{**JOB, "power": "fast"}])
    with pytest.raises(InputError, match=r"job\.0 has the profile fast"):
        power_transitions.without(state, ["PowerProfile/fast"])
    with pytest.raises(InputError, match="outside the hardware's 1200-3600 MHz"):
        applied(state, power_profiles=[{**fast, "min": "4GHz"}])
    with pytest.raises(InputError, match=r"job\.0: the profile fast cannot be had"):
        applied(
            started("n"),
            power_profiles=[{**fast, "min": "4GHz"}],
            workloads=[{**JOB, "power": "fast"}],
        )


@pytest.mark.parametrize(("edited", "blamed"), [("fast", "job.0"), ("slow", "power.share")])
def test_an_edit_that_makes_what_is_stored_impossible_is_refused_at_its_line(
    tmp_path, monkeypatch, edited, blamed
):
    state = applied(
        started("n"),
        power_profiles=[FAST, SLOW],
        agent={"power": {"share": "slow"}},
        workloads=[{**JOB, "power": "fast"}],
    )
    with closing(Store(tmp_path / "state.db")) as store:
        store.save(state)
    monkeypatch.setenv("CORELOT_HOME", str(tmp_path))
    (edit := tmp_path / "edit.yaml").write_text(f"power_profiles:\n- {{name: {edited}, max: 5GHz}}")
    with pytest.raises(
        InputError, match=rf"edit\.yaml:2: .* {blamed}: the profile {edited} cannot"
    ):
        check_power(read_inputs([str(edit)]), MACHINE)


def test_frequency_and_energy_are_coarse_in_value_and_in_time(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "corelot.agent.features.power.EnergyMeter", lambda: EnergyMeter(str(tmp_path))
    )
    state = applied(started("node1"), power_objects=OBJECTS)
    store = SimpleNamespace(undo_journal=lambda *_: UndoJournal())
    feature = PowerFeature(store, "boot", str(tmp_path), observe=True)
    feature.start(controller := SimpleNamespace(state=state, problems=Problems(), listeners=[]))

    def scrape(khz, microjoules):
        write_folder(tmp_path, {"cpu3/cpufreq/scaling_cur_freq": khz})
        write_folder(tmp_path / "intel-rapl:0", {"name": "package-0", "energy_uj": microjoules})
        families = text_string_to_metric_families(exposition(feature.metrics(state)).decode())
        samples = (s for each in families if each.name[:8] == "corelot_" for s in each.samples)
        return {(s.name, *s.labels.values()): s.value for s in samples}

    first = scrape(2_412_345, 5)
    assert first == {
        ("corelot_cpu_frequency_hertz", "3"): 2.4e9,
        ("corelot_power_profile_cpus", "share", "shared-node1"): 62,
        ("corelot_power_writes_total",): 0,
        ("corelot_energy_joules_total", "package-0", "0"): 0,
    }
    assert scrape(2_987_654, 1_234_567_890) == first
    sleep = AsyncMock(side_effect=[None, TimeoutError])
    monkeypatch.setattr("corelot.agent.features.power.asyncio", SimpleNamespace(sleep=sleep))
    with pytest.raises(TimeoutError):
        asyncio.run(feature._keep_reading(controller))
    sleep.assert_called_with(30)
    assert scrape(1_200_000, 9_000_000_000) == first | {
        ("corelot_cpu_frequency_hertz", "3"): 3e9,
        ("corelot_energy_joules_total", "package-0", "0"): 1200,
    }


def test_originals_outlast_everything_else_in_the_store(tmp_path):
    power = {"cpufreq/policy0": {"scaling_governor": "schedutil"}}
    settings = applied(started("n"), power_objects=OBJECTS).settings
    with closing(Store(tmp_path / "state.db")) as store:
        store.save(replace(started("n"), settings=settings))
        store.undo_journal("power", "boot", dict).record(power)
        store.clear(keeping=settings)
        assert store.load().header.settings == settings
        store.clear()
        assert store.load().header.settings == AgentSettings()
        assert store.undo_journal("power", "boot", dict) == power
        assert store.undo_journal("power", "another boot", dict) == {}
        assert store.load().is_clear
