"""Podman's containers and running processes, and the agent as an installed service."""

import json
import operator
import shutil
import subprocess
from pathlib import Path

import pytest

from corelot.agent.home import Home
from corelot.cli.main import execute
from corelot.model.cpuset import CpuSet
from tests.lab.kernel_view import cgroup_of, cpus_of, read
from tests.lab.machine import BUSYBOX, CGROUPS, in_guests
from tests.support.live import eventually, is_alive
from tests.support.needs import need

DEDICATED = {"qos": "dedicated", "cpu": 2}
# The guest has no network, no disk for images, and a root that cannot be pivoted.
CONTAINERS_CONF = """[containers]
netns = "host"
default_sysctls = []
default_ulimits = []
[engine]
events_logger = "none"
no_pivot_root = true
"""


@pytest.fixture
def start_container(machine, tmp_path):
    need(shutil.which("podman"), "needs podman; run tests/lab/install.sh")
    Path("/etc/containers/containers.conf").write_text(CONTAINERS_CONF)
    storage = '[storage]\ndriver = "vfs"\ngraphroot = "/run/graph"\nrunroot = "/run/containers"\n'
    Path("/etc/containers/storage.conf").write_text(storage)
    shutil.copy(BUSYBOX, tmp_path / "sleep")

    def podman(*words):
        return subprocess.run(["podman", *words], check=True, stdout=subprocess.PIPE).stdout

    def start(manager):
        flags = "--detach", "--replace", "--name=box", "--stop-signal=KILL", "--cpu-shares=2048"
        flags += ("--security-opt=seccomp=unconfined", "--log-driver=none")
        podman(f"--cgroup-manager={manager}", "run", *flags, "--rootfs", tmp_path, "/sleep", "900")
        return int(podman("inspect", "--format={{.State.Pid}}", "box"))

    machine.callback(podman, "rm", "--force", "--all")
    return start


def weight_of(pid):
    for folder in (cgroup_of(pid).parent, cgroup_of(pid)):
        if "libpod-" in folder.name and (folder / "cpu.weight").exists():
            return read(folder / "cpu.weight")
    return None


@in_guests("systemd")
@pytest.mark.parametrize("manager", ["systemd", "cgroupfs"])
def test_a_container_is_confined_followed_and_restored(corelot, start_container, manager):
    pid = start_container(manager)
    before = cpus_of(pid), weight_of(pid)
    entry = corelot.send(workloads=[{"name": "box", "container": "box", **DEDICATED}])["placed"][
        "box.0"
    ]
    assert (entry["pid"], entry["fenced"], "unit" in entry) == (pid, True, manager == "systemd")
    assert cpus_of(pid) == CpuSet.parse(entry["cpus"])

    pid = start_container(manager)
    corelot.until("box.0", state="running", pid=pid)
    assert cpus_of(pid) == corelot.cpus("box.0")

    corelot.send(workloads=[{"name": "box", "container": "box", "qos": "reclaimed"}])
    eventually(lambda: read(Path(f"/proc/{pid}/oom_score_adj")) == "1000")
    corelot.stop("box")
    eventually(lambda: (cpus_of(pid) & before[0], weight_of(pid)) == before)
    assert read(Path(f"/proc/{pid}/oom_score_adj")) == "0"


@in_guests("cgroup1")
def test_a_container_that_is_gone_frees_its_cpus_until_it_is_back(
    machine, corelot, start_container
):
    for name in ("cpu", "cpuacct"):  # crun needs these and `devices`, as distributions have them.
        (link := CGROUPS / name).symlink_to("cpu,cpuacct")
        machine.callback(link.unlink)
    (CGROUPS / "devices").mkdir()
    subprocess.run(
        ["mount", "-t", "cgroup", "-o", "devices", "cgroup", CGROUPS / "devices"], check=True
    )
    status = corelot.send(workloads=[{"name": "box", "container": "box", **DEDICATED}])
    assert status["placed"]["box.0"]["state"] == "gone"
    pid = start_container("cgroupfs")
    corelot.until("box.0", state="running", pid=pid)
    assert len(cpus_of(pid)) == 2
    subprocess.run(["podman", "rm", "--force", "box"], check=True)
    corelot.until("box.0", state="gone", cpus="")


@in_guests("systemd")
def test_a_process_leaves_a_shared_cgroup_and_a_service_keeps_its_own(machine, fresh):
    machine.start_unit("alone.service", "[Service]\nExecStart=/bin/sleep 600")
    main = int(machine.systemctl("show", "--value", "--property=MainPID", "alone.service"))
    other = machine.enter_context(subprocess.Popen(["sleep", "600"]))
    machine.callback(other.kill)
    pids = main, other.pid
    before = [(cgroup_of(pid), cpus_of(pid)) for pid in pids]
    fresh.start_agent()
    status = fresh.send(
        workloads=[{"name": f"p{n}", "pid": p, **DEDICATED} for n, p in enumerate(pids)]
    )
    assert [str(cpus_of(pid)) for pid in pids] == [e["cpus"] for e in status["placed"].values()]
    assert [cgroup_of(pid).name for pid in pids] == ["alone.service", "p1.0"]
    fresh.take_down()
    assert [(cgroup_of(pid), cpus_of(pid)) for pid in pids] == before


@in_guests("systemd")
def test_the_service_takes_over_logs_prunes_and_leaves_no_trace(
    machine, fresh, capsys, monkeypatch
):
    def command(*words):
        """In this process, since a new one takes a quarter of a minute in the guest."""
        capsys.readouterr()
        assert execute([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setenv("CORELOT_HOME", str(fresh.home))
    machine.systemctl("start", "systemd-journald")
    machine.start_unit("nginx.service", "[Service]\nExecStart=/bin/sleep 600")
    found = command("init", "--seconds=0.1")["workloads"]
    assert [each["unit"] for each in found] == ["nginx.service"]
    file, web = fresh.folder / "corelot.json", {"name": "web", "command": ["sleep", "600"]}
    unit = {"name": "nginx", "unit": "nginx", **DEDICATED}
    file.write_text(json.dumps({"workloads": [web, unit]}))
    fresh.start_agent()
    pid = fresh.send(workloads=[{**web, "cwd": str(fresh.folder)}, unit])["placed"]["web.0"]["pid"]

    agent = command("service", "install", file)["pid"]
    shown = machine.systemctl("show", "--property=MainPID,Before,UnitFileState", "corelot").split()
    assert {f"MainPID={agent}", "UnitFileState=enabled"} <= set(shown)
    assert "nginx.service" in " ".join(shown)
    file.write_text(json.dumps({"workloads": [web]}))
    machine.systemctl("reload", "corelot")
    assert {name: e["pid"] for name, e in fresh.status()["placed"].items()} == {"web.0": pid}
    journal = subprocess.run(["journalctl", "-u", "corelot"], capture_output=True, text=True)
    assert "is up, enforcing by cgroup2" in journal.stdout

    assert command("service", "uninstall")["pid"] != agent
    assert (fresh.instance("web.0")["pid"], is_alive(pid)) == (pid, True)
    fresh.take_down()
    name = Home(fresh.home).name
    ours = "corelot.service", "corelot-workloads.service", f"{name}*"
    eventually(
        lambda: machine.systemctl("list-units", "--plain", "--no-legend", *ours), operator.not_
    )
    assert [*Path("/etc/systemd/system").rglob("corelot*"), *CGROUPS.glob(f"{name}*")] == []
