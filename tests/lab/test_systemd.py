"""Under systemd, corelot keeps to cgroups that systemd leaves alone."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from corelot.host.linux import choose_enforcer
from tests.lab.kernel_view import cgroup_of, cgroup_tree, cpus_of, read, setting_of
from tests.lab.machine import CGROUPS, NODES, UID, USER, in_guests
from tests.support.live import eventually, is_alive
from tests.support.needs import REPOSITORY

pytestmark = in_guests("systemd")
ordinary_user = pytest.mark.parametrize("as_user", [True], ids=["user"])

DB = {"name": "db", "qos": "dedicated", "cpu": 6, "numa": "bind"}
BATCH = {"name": "batch", "qos": "reclaimed"}
UNIT, WORKLOADS = "corelot.service", "corelot-workloads.service"
USER_MANAGER = f"user@{UID}.service"


def environment_of(corelot):
    passed = [name for name in corelot.env if name.startswith(("CORELOT_HOME", "PYTHON"))]
    return [f'Environment="{name}={corelot.env[name]}"' for name in passed]


def start_as_service(machine, corelot, *lines):
    command = shlex.join([sys.executable, "-m", "corelot", "agent", str(corelot.write(DB))])
    environment = environment_of(corelot)
    machine.start_unit(UNIT, "\n".join(["[Service]", f"ExecStart={command}", *environment, *lines]))
    return running_db(corelot)


def running_db(corelot, restarts=0):
    eventually(corelot.has_agent)
    pid = corelot.until("db.0", state="running", restarts=restarts)["pid"]
    assert cpus_of(pid) == NODES[1]
    return pid


def cgroup_of_a_run(corelot):
    done = corelot("run", "--name", "one", "--", "cat", "/proc/self/cgroup")
    return CGROUPS / done.stdout.strip().removeprefix("0::/")


def units_of_corelot(machine):
    listed = machine.systemctl(
        "list-units", "--all", "--plain", "--no-legend", "corelot-??????????-*"
    )
    return [line.split()[0] for line in listed.splitlines()]


def test_root_gets_two_scopes_at_the_top_that_outlast_reloads_and_agents(machine, fresh):
    pinned = machine.enter_context(subprocess.Popen(["taskset", "-c", "13", "sleep", "600"]))
    machine.callback(pinned.kill)
    eventually(lambda: str(cpus_of(pinned.pid)) == "13")
    masks = [cpus_of(1), cpus_of(pinned.pid)]
    status = fresh.apply(DB, BATCH)
    db, root = running_db(fresh), Path(status["agent"]["cgroup_root"])
    batch = status["placed"]["batch.0"]["pid"]
    scope, idle = root.parent, cgroup_of(batch).parent.parent
    assert (scope.parent, idle.parent, status["agent"]["warnings"]) == (CGROUPS, CGROUPS, [])
    assert all(each.name.startswith(root.name) for each in (scope, idle))
    properties = machine.systemctl("show", "--property=Delegate,TasksMax", scope.name)
    assert set(properties.split()) == {"Delegate=yes", "TasksMax=infinity"}
    assert cgroup_of_a_run(fresh) == root / "one.0"
    holder = int(read(cgroup_of(batch).with_name("holder") / "cgroup.procs"))
    assert cpus_of(holder) == cpus_of(status["agent"]["pid"])

    fresh.kill_agent()  # So that nothing repairs what a reload might undo.
    handed_down = cgroup_tree(scope), cgroup_tree(idle)
    machine.systemctl("daemon-reload")
    assert (cpus_of(db), setting_of(db, "cpu.weight")) == (NODES[1], "600")
    assert (read(idle / "cpu.idle"), cgroup_tree(scope), cgroup_tree(idle)) == ("1", *handed_down)

    agent = fresh.start_agent()
    assert (cgroup_of(agent["pid"]), running_db(fresh)) == (root / "agent", db)
    machine.systemctl("stop", idle.name)
    batch = fresh.until("batch.0", state="running", restarts=1)["pid"]
    again = cgroup_of(batch).parent.parent
    assert (again.parent, read(again / "cpu.idle"), is_alive(holder)) == (CGROUPS, "1", False)

    fresh.kill_agent()
    (scope / "cgroup.kill").write_text("1")
    eventually(lambda: not scope.exists())
    assert Path(fresh.start_agent()["cgroup_root"]).parent != scope
    assert (fresh.instance("batch.0")["pid"], cgroup_of(batch).parent.parent) == (batch, again)

    fresh.take_down()
    assert (units_of_corelot(machine), list(CGROUPS.glob("corelot-*"))) == ([], [])
    assert "cpuset" not in read(CGROUPS / "cgroup.subtree_control")
    assert [cpus_of(1), cpus_of(pinned.pid)] == masks


def test_workloads_outlast_the_agents_unit_and_end_with_their_own(machine, fresh):
    shipped = {path.name: path.read_text() for path in (REPOSITORY / "deploy/systemd").iterdir()}
    polite = "env; trap 'echo stopped by its signal; exit' USR1; sleep 600 & wait"
    env = {"name": "env", "qos": "reclaimed", "command": ["sh", "-c", polite]}
    file = fresh.write(DB, {**env, "stop_signal": "USR1"})
    text = shipped[UNIT].replace("/usr/local/bin/corelot", f"{sys.executable} -m corelot")
    text = text.replace("/etc/corelot/corelot.yaml", str(file))
    init, log = cpus_of(1), fresh.home / "logs/env.0.log"
    machine.start_unit(WORKLOADS, shipped[WORKLOADS])
    assert "cpuset" not in read(CGROUPS / "cgroup.subtree_control")
    assert machine.systemctl("show", "--value", "--property=MainPID", WORKLOADS) == "0"
    machine.start_unit(UNIT, "\n".join([text, "[Service]", *environment_of(fresh)]))
    first, db = fresh.status()["agent"]["pid"], running_db(fresh)
    other, units = fresh.until("env.0", state="running")["pid"], units_of_corelot(machine)
    assert [cgroup_of(pid).parents[2] for pid in (db, other)] == [CGROUPS, CGROUPS]
    assert "NOTIFY_SOCKET" not in eventually(log.read_text)

    machine.systemctl("restart", UNIT)
    assert (is_alive(first), running_db(fresh), units_of_corelot(machine)) == (False, db, units)
    assert (fresh.instance("env.0")["pid"], fresh.status()["agent"]["problems"]) == (other, [])

    machine.systemctl("stop", WORKLOADS)
    assert (is_alive(db), is_alive(other), fresh.has_agent()) == (False, False, False)
    assert "stopped by its signal" in log.read_text()
    eventually(lambda: not units_of_corelot(machine))
    assert cpus_of(1) == init


def test_the_shutdown_command_runs_as_given_unless_it_is_cancelled(machine, tmp_path, monkeypatch):
    name, odd, said = (
        "corelot-0123456789",
        "$HOME ${HOME} $$ %i 100% \"a\" 'b' \\n",
        tmp_path / "said",
    )
    command = ["/bin/sh", "-c", 'printf "%s|" "$1" "$CORELOT_ODD" >>"$0"', str(said), odd]
    monkeypatch.setenv("CORELOT_ODD", odd)

    def install():
        assert choose_enforcer.stop_at_shutdown(name, command) == []
        [unit] = eventually(lambda: units_of_corelot(machine), lambda units: len(units) == 1)
        eventually(lambda: machine.systemctl("show", "--value", "-p", "SubState", unit) == "exited")
        return unit

    unit = install()
    after = machine.systemctl("show", "--value", "--property=After", unit).split()
    assert {"job.service", "dbus.service", "network.target", "remote-fs.target"} <= set(after)
    assert install() == unit
    monkeypatch.setenv("CORELOT_MORE", "1")
    assert install() != unit
    choose_enforcer.cancel_shutdown(name)
    assert (units_of_corelot(machine), said.exists()) == ([], False)

    unit = install()
    machine.systemctl("daemon-reload")  # Now systemd has read the unit back from a file.
    machine.systemctl("stop", unit)
    assert (said.read_text(), list(Path("/run").glob(f"{name}*"))) == (f"{odd}|" * 2, [])


@pytest.mark.parametrize("settings", [{"observe": True}, {"cgroup_root": "none"}])
def test_an_agent_without_scopes_has_a_shutdown_unit_until_down(machine, fresh, settings):
    fresh.start_agent(**settings)
    assert len(units_of_corelot(machine)) == ("observe" not in settings)
    fresh.launch("web")
    [unit] = units_of_corelot(machine)
    assert ("-shutdown-" in unit, "cpuset" in read(CGROUPS / "cgroup.subtree_control")) == (
        True,
        False,
    )
    fresh.take_down()
    assert units_of_corelot(machine) == []


def test_an_agent_without_cgroups_outlives_the_session_that_started_it(machine, fresh):
    session = "session-7.scope"
    shell = ["systemd-run", "--quiet", "--scope", f"--unit={session}", "sleep", "600"]
    with subprocess.Popen(shell) as login:
        machine.callback(login.kill)
        eventually(lambda: cgroup_of(login.pid).name == session)
        fresh.start_agent(inside=cgroup_of(login.pid), cgroup_root="none")
        pid = fresh.launch("web")
        machine.systemctl("stop", session)
    assert (is_alive(pid), fresh.instance("web.0")["pid"]) == (True, pid)


def test_a_delegated_service_holds_its_workloads_and_takes_them_with_it(machine, fresh):
    db = start_as_service(machine, fresh, "Delegate=yes")
    assert cgroup_of(db).parent.parent.name == UNIT
    machine.systemctl("restart", UNIT)
    assert not is_alive(db)
    assert cgroup_of(running_db(fresh, restarts=1)).parent.parent.name == UNIT


@ordinary_user
def test_the_user_of_a_delegated_service_can_run_from_outside_it(machine, fresh):
    db = start_as_service(machine, fresh, "Delegate=yes", f"User={USER}")
    assert cgroup_of(db).parent.parent.name == UNIT
    assert cgroup_of_a_run(fresh) == cgroup_of(db).with_name("one.0")


@ordinary_user
def test_a_user_gets_a_scope_from_their_own_manager(machine, fresh):
    machine.start_unit(USER_MANAGER, "[Service]\nDelegate=cpu cpuset memory", drop_in="lab.conf")
    assert fresh.start_agent()["warnings"] == []
    root = Path(fresh.submit(DB)["agent"]["cgroup_root"])
    assert USER_MANAGER in root.parts
    db = running_db(fresh)
    assert cgroup_of_a_run(fresh) == root / "one.0"
    idle = cgroup_of(fresh.launch(**BATCH)).parent.parent
    assert (idle.parent.name, read(idle / "cpu.idle")) == (USER_MANAGER, "1")

    fresh.kill_agent()
    agent = fresh.start_agent()
    assert (cgroup_of(agent["pid"]), running_db(fresh)) == (root / "agent", db)
    fresh.take_down()
    eventually(lambda: not root.parent.exists() and not idle.exists())


@ordinary_user
def test_doctor_tells_a_user_what_to_delegate_and_what_would_get_in_the_way(machine, fresh):
    machine.start_unit(USER_MANAGER, "[Service]\nDelegate=\nDelegate=memory", drop_in="lab.conf")
    rival = fresh.folder / "irqbalance"
    rival.symlink_to("/bin/sleep")
    machine.callback(machine.enter_context(subprocess.Popen([rival, "600"])).kill)
    with fresh.inside(CGROUPS / f"user.slice/user-{UID}.slice/{USER_MANAGER}/init.scope"):
        checks = {each["name"]: each for each in fresh.json("doctor")["checks"] if not each["ok"]}
    assert "Delegate=cpu cpuset memory" in checks["cgroups"]["remedy"]
    assert "enable-linger" in checks["logout"]["remedy"]
    assert checks["neighbours"]["found"].startswith("irqbalance is running")
