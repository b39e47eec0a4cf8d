"""The last release, taken from git, starts workloads, and this one takes them over."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.support.live import corelot_as, cpus_of, eventually, is_alive, parent_of, shell
from tests.support.needs import REPOSITORY, need

RELEASE = "c809895"
TICKING = shell("while :; do echo tick; sleep 0.05; done")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "-C", REPOSITORY, "archive", f"--output={folder}/src.tar", RELEASE, "src"]
    if not shutil.which("git") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f"needs the git history, back to {RELEASE}")
    subprocess.run(["tar", "-xf", "src.tar"], cwd=folder, check=True)
    return folder / "src"


@pytest.mark.parametrize("settings", [{}, {"cgroup_root": "none"}], ids=["cgroups", "affinity"])
def test_workloads_run_on_through_an_upgrade(release, settings):
    need(os.geteuid() == 0 and len(os.sched_getaffinity(0)) > 1, "needs root and two CPUs")
    workloads = (
        {"name": "db", "qos": "dedicated", "cpu": 1, "command": TICKING},
        {"name": "batch", "qos": "reclaimed", "command": TICKING},
    )
    with corelot_as() as corelot:
        file = corelot.write(*workloads, agent={**settings, "isolate_host": False})
        corelot("apply", file, env={**corelot.env, "PYTHONPATH": str(release)})
        status = corelot.status()
        db, batch = status["placed"].values()
        assert parent_of(db["pid"]) == status["agent"]["pid"]  # That release has no shim.
        corelot.kill_agent(signal.SIGTERM)

        status = corelot.json("apply", file)
        assert (set(status["changes"].values()), status["agent"]["problems"]) == ({"unchanged"}, [])
        assert [each["pid"] for each in status["placed"].values()] == [db["pid"], batch["pid"]]
        assert cpus_of(db["pid"]) == status["placed"]["db.0"]["cpus"] == db["cpus"]
        ticks = len(corelot.log("batch.0"))
        eventually(lambda: len(corelot.log("batch.0")) > ticks)

        os.kill(db["pid"], signal.SIGKILL)
        pid = corelot.until("db.0", state="running", restarts=1, cpus=db["cpus"])["pid"]
    assert not any(map(is_alive, (pid, batch["pid"])))
    assert not os.path.exists(status["agent"]["cgroup_root"] or "")
