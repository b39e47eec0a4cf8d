"""On made-up cgroup files. `make test-cluster` has a real pod on cgroup v2."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from corelot.daemon.problems import Problems
from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup.hierarchies import UNIFIED
from corelot.host.undo_journal import UndoJournal
from corelot.kube.agent.linux import pod_limits
from corelot.kube.agent.linux.pod_limits import PodLimitsFeature
from corelot.model.workload import Limits

QUOTA, PERIOD = "cpu.cfs_quota_us", "cpu.cfs_period_us"
V1 = {PERIOD: "100000", f"app/{PERIOD}": "100000"}
LIMITED = {**V1, QUOTA: "50000", f"app/{QUOTA}": "50000"}


@pytest.fixture
def start(tmp_path, monkeypatch):
    def with_files(files, *, millicores=None, demoted=False, paused=False):
        (tmp_path / "app").mkdir()
        for file, text in files.items():
            (tmp_path / file).write_text(text)
        controller = Mock(problems=Problems(), listeners=[])
        controller.store.undo_journal.return_value = UndoJournal({}, controller.save)
        controller.state = Mock(job_limits=["p"], demoted=[], reclaimed=[])
        controller.wanted = {
            "p": Mock(demoted=demoted, paused=paused, limits=Limits(millicores=millicores))
        }
        hierarchy = "cpu" if QUOTA in files else UNIFIED
        controller.enforcer.cgroup_folders = lambda _: {hierarchy: str(tmp_path)}
        PodLimitsFeature(controller.store, "boot", observe=False).start(controller)
        return controller

    monkeypatch.setattr(pseudofs, "write", lambda file, text: Path(file).write_text(text))
    monkeypatch.setattr(pod_limits, "RestoreOnExit", Mock)
    return with_files


@pytest.mark.parametrize(
    ("files", "wanted", "changed"),
    [
        ({"cpu.max": "max 100000"}, {"millicores": 50}, {"cpu.max": "5000 100000"}),
        ({"cpu.max": "max 100000"}, {"paused": True}, {"cpu.max": "1000 100000"}),
        ({"cpu.max": "2000 100000"}, {"millicores": 50}, {}),
        ({"cpu.weight": "39"}, {"demoted": True}, {"cpu.weight": "1"}),
        ({**V1, QUOTA: "-1", f"app/{QUOTA}": "-1"}, {"millicores": 50}, {QUOTA: "5000"}),
        (LIMITED, {"millicores": 50}, {f"app/{QUOTA}": "5000"}),
        (LIMITED, {"millicores": 2}, {f"app/{QUOTA}": "1000", f"app/{PERIOD}": "500000"}),
    ],
)
def test_the_next_agent_puts_back_what_a_pod_had(tmp_path, start, files, wanted, changed):
    store = start(files, **wanted).store
    assert {file: (tmp_path / file).read_text() for file in files} == files | changed
    assert PodLimitsFeature(store, "boot", observe=False).restore() == []
    assert {file: (tmp_path / file).read_text() for file in files} == files


def test_a_moving_quota_is_stored_only_once(tmp_path, start):
    controller, quotas = start(LIMITED, millicores=490), []
    for millicores in (510, 1, 490):
        controller.wanted["p"].limits = Limits(millicores=millicores)
        controller.listeners[0](None, None)
        quotas.append([(tmp_path / "app" / file).read_text() for file in (QUOTA, PERIOD)])
    assert quotas == [["50000", "100000"], ["1000", "1000000"], ["49000", "100000"]]
    controller.save.assert_called_once()
