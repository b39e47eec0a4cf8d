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

QUOTA = "cpu.cfs_quota_us"
V1 = {"cpu.cfs_period_us": "100000", "app/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "demoted", "changed"),
    [
        ({"cpu.max": "max 100000"}, False, {"cpu.max": "5000 100000"}),
        ({"cpu.max": "2000 100000"}, False, {}),
        ({"cpu.weight": "39"}, True, {"cpu.weight": "1"}),
        ({**V1, QUOTA: "-1", f"app/{QUOTA}": "-1"}, False, {QUOTA: "5000"}),
        ({**V1, QUOTA: "50000", f"app/{QUOTA}": "50000"}, False, {f"app/{QUOTA}": "5000"}),
    ],
)
def test_the_next_agent_puts_back_what_a_pod_had(tmp_path, monkeypatch, files, demoted, changed):
    (tmp_path / "app").mkdir()
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    monkeypatch.setattr(pseudofs, "write", lambda file, text: Path(file).write_text(text))
    store, controller = Mock(), Mock(problems=Problems())
    store.undo_journal.return_value = UndoJournal()
    controller.state = Mock(job_limits=["p"], demoted=[], reclaimed=[])
    controller.wanted = {
        "p": Mock(demoted=demoted, paused=False, limits=Limits(millicores=None if demoted else 50))
    }
    controller.enforcer.cgroup_folders = lambda _: {
        "cpu" if QUOTA in files else UNIFIED: str(tmp_path)
    }

    monkeypatch.setattr(pod_limits, "RestoreOnExit", Mock)
    PodLimitsFeature(store, "boot", observe=False).start(controller)
    assert {file: (tmp_path / file).read_text() for file in files} == files | changed
    assert PodLimitsFeature(store, "boot", observe=False).restore() == []
    assert {file: (tmp_path / file).read_text() for file in files} == files
