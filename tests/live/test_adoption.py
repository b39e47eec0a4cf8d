"""A process that runs already is confined, and gets all of its own back."""

import os
import signal
import subprocess

import pytest

from corelot.host.linux.procfs import descendants
from corelot.model.errors import InputError
from tests.support.live import cpus_of, eventually, is_alive, parent_of, proc, shell
from tests.support.needs import need


@pytest.fixture
def family():
    with subprocess.Popen(shell("sleep 600 & wait"), start_new_session=True) as parent:
        yield eventually(lambda: descendants(parent.pid), lambda pids: len(pids) == 2)
        os.killpg(parent.pid, signal.SIGKILL)


def settings_of(pids):
    files = "cgroup", "oom_score_adj", "autogroup"
    return [
        (
            cpus_of(pid),
            os.sched_getscheduler(pid),
            *(proc(pid, f) for f in files if os.path.exists(f"/proc/{pid}/{f}")),
        )
        for pid in pids
    ]


def adopt(corelot, pid, **keys):
    request = {"workloads": [{"name": "old", "pid": pid, **keys}]}
    return corelot.client.request("POST", "/v1/apply", request)


def test_it_is_confined_through_changes_and_agents_and_restored_by_down(either, family):
    need(os.geteuid() == 0, "needs root to end idle priority")
    os.sched_setaffinity(family[1], [int(either.pair[1])])
    before = settings_of(family)
    entry = adopt(either, family[0], qos="dedicated", cpu=1)["placed"]["old.0"]
    assert [str(cpus_of(pid)) for pid in family] == [entry["cpus"]] * 2 == [either.pair[0]] * 2
    assert adopt(either, family[0], qos="reclaimed")["changes"] == {"old.0": "updated"}
    assert [os.sched_getscheduler(pid) for pid in family] == [os.SCHED_IDLE] * 2
    either.kill_agent()
    assert either("down").stdout == "released old.0\n"
    assert (settings_of(family), all(map(is_alive, family))) == (before, True)


def test_its_end_frees_its_cpus_and_restores_what_it_leaves(either, family):
    need(os.geteuid() == 0, "needs root to end idle priority")
    before = settings_of(family[1:])
    adopt(either, family[0], qos="reclaimed")
    os.kill(family[0], signal.SIGKILL)
    either.until("old.0", state="gone", cpus="")
    assert settings_of(family[1:]) == before
    assert adopt(either, family[0], qos="reclaimed")["changes"] == {"old.0": "unchanged"}


def test_it_can_be_renamed_but_not_named_beside_its_child(cgroups, family):
    both = [{"name": f"p{n}", "pid": pid} for n, pid in enumerate(family)]
    with pytest.raises(InputError, match="one process tree"):
        cgroups.client.request("POST", "/v1/apply", {"workloads": both})
    before = settings_of(family)
    adopt(cgroups, family[0])
    cgroups.client.request("POST", "/v1/apply", {"workloads": both[:1], "prune": True})
    assert cgroups.instance("p0.0")["state"] == "running"
    cgroups.stop("p0")
    assert settings_of(family) == before


def test_what_cannot_be_adopted_is_refused(affinity):
    status = affinity.send({"name": "web"})
    for pid, cause in (
        (4_194_304, "there is no process"),
        (status["agent"]["pid"], "corelot's already"),
        (status["placed"]["web.0"]["pid"], "belongs to web.0"),
        (parent_of(status["placed"]["web.0"]["pid"]), "corelot's already"),
    ):
        with pytest.raises(InputError, match=cause):
            adopt(affinity, pid)
    assert list(affinity.status()["placed"]) == ["web.0"]
