"""The ways to choose the root cgroup without systemd, and to leave it as it was."""

import os
from pathlib import Path

import pytest

from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError
from tests.lab.driver import FAMILY
from tests.lab.kernel_view import cgroup_of, cgroup_tree, child_of, cpus_of, read
from tests.lab.machine import CGROUPS, NODES, UID, in_guests
from tests.support.live import status_field

ordinary_user = pytest.mark.parametrize("as_user", [True], ids=["user"])


@in_guests("cgroup2")
def test_controllers_are_handed_back_unless_a_neighbour_has_come_to_use_them(machine, fresh):
    machine.hand_down(controllers="+memory")
    neighbour = machine.make_cgroup("neighbour")
    fresh.start_agent()
    (neighbour / "cpu.weight").write_text("50")
    machine.callback((CGROUPS / "cgroup.subtree_control").write_text, "-cpu")
    fresh.take_down()
    assert read(CGROUPS / "cgroup.subtree_control") == "cpu memory"
    assert read(neighbour / "cpu.weight") == "50"


@in_guests("cgroup2")
def test_the_setting_confines_everything_to_that_cgroups_effective_cpuset(machine, fresh):
    machine.hand_down()
    outer = machine.make_cgroup("outer")
    (outer / "cpuset.cpus").write_text("6-9")
    (outer / "cpuset.mems").write_text("1")
    machine.hand_down(outer)
    named, found = machine.make_cgroup("outer/named"), cgroup_tree()

    agent = fresh.start_agent(cgroup_root="/outer/named")
    assert Path(agent["cgroup_root"]).parent == named
    web = fresh.launch("web")
    assert (str(cpus_of(web)), status_field(web, "Mems_allowed_list")) == ("6-9", "1")
    assert "db.0" in fresh.submit({"name": "db", "qos": "dedicated", "cpu": 4})["unplaced"]

    (outer / "cpuset.cpus").write_text("6-11")
    db = fresh.until("db.0", state="running")["pid"]
    assert (len(cpus_of(db)), cpus_of(web)) == (4, NODES[1] - cpus_of(db))
    fresh.take_down()
    assert cgroup_tree() == found


@in_guests("cgroup2", "cgroup1")
def test_a_root_that_corelot_made_regains_a_cpu_and_is_removed(machine, fresh, guest):
    if guest == "cgroup2":
        machine.hand_down()
    found, cpu = cgroup_tree(), CpuSet.parse("7")
    fresh.start_agent(cgroup_root="/made")
    web = fresh.launch("web")
    before = cpus_of(web)
    machine.unplug(cpu)
    fresh.until("web.0", cpus=str(before - cpu))
    machine.plug_in(cpu)
    fresh.until("web.0", cpus=str(before))
    assert cpus_of(web) == before
    fresh.take_down()
    assert cgroup_tree() == found


@in_guests("cgroup2")
def test_a_setting_without_cpusets_is_refused_and_leaves_nothing(fresh):
    found = cgroup_tree()
    with pytest.raises(InputError, match=r"write \+cpuset to /sys/fs/cgroup/cgroup.subtree_co"):
        fresh.start_agent(cgroup_root="/made")
    assert cgroup_tree() == found


@in_guests("cgroup2")
def test_a_new_setting_replaces_the_empty_root_of_a_killed_agent(machine, fresh):
    machine.hand_down()
    old = Path(fresh.start_agent()["cgroup_root"])
    fresh.kill_agent()
    new = Path(fresh.start_agent(cgroup_root="/made")["cgroup_root"])
    assert (old.exists(), new.parent) == (False, CGROUPS / "made")


@in_guests("cgroup2")
@ordinary_user
def test_a_user_works_in_a_delegated_cgroup_and_their_shell_keeps_its_cpus(machine, fresh):
    machine.hand_down()
    delegated = machine.make_cgroup("delegated", owner=UID)
    shell, found = machine.start_bystander(delegated), cgroup_tree()
    fresh.start_agent(inside=delegated)
    db = fresh.launch("db", qos="dedicated", cpu=6, numa="bind", memory_policy="bind")
    assert cgroup_of(db).parent.parent == delegated
    assert (cpus_of(db), status_field(db, "Mems_allowed_list")) == (NODES[1], "1")
    assert cpus_of(shell) == NODES[0] | NODES[1]

    with fresh.inside(cgroup_of(shell)):
        assert "/one.0" in fresh("run", "--name", "one", "--", "cat", "/proc/self/cgroup").stdout
        fresh("down")
    assert (cgroup_of(shell), cgroup_tree()) == (delegated, found)


@in_guests("cgroup2")
def test_root_alone_in_a_cgroup_works_beneath_it(machine, fresh):
    machine.hand_down(controllers="+cpuset")
    own, found = machine.make_cgroup("own"), cgroup_tree()
    with fresh.inside(own):  # The command that starts the agent is there too, and does not count.
        status = fresh.apply({"name": "db", "qos": "dedicated", "cpu": 6})
    assert [warning.split()[1] for warning in status["agent"]["warnings"]] == ["cpu", "memory"]
    db = status["placed"]["db.0"]["pid"]
    assert (cgroup_of(db).parent.parent, cpus_of(db)) == (own, NODES[1])
    fresh.take_down()
    assert cgroup_tree() == found


@in_guests("cgroup2")
def test_root_in_a_crowded_cgroup_uses_affinity_and_says_why(machine, fresh):
    machine.hand_down()
    crowded = machine.make_cgroup("crowded")
    bystander, found = machine.start_bystander(crowded), cgroup_tree()
    [warning] = fresh.start_agent(inside=crowded)["warnings"]
    assert f"using CPU affinity, because other processes share {crowded}" in warning
    assert cpus_of(fresh.launch("db", qos="dedicated", cpu=6)) == NODES[1]
    assert (cgroup_of(bystander), cgroup_tree()) == (crowded, found)


@in_guests("cgroup2")
def test_work_that_began_without_cgroups_stays_whole_under_the_next_agent(machine, fresh):
    fresh.start_agent(inside=machine.make_cgroup("without-cpusets"))
    child = child_of(fresh.launch("web", command=FAMILY))
    fresh.kill_agent()
    fresh.start_agent()
    assert cpus_of(fresh.launch("db", qos="dedicated", cpu=6)).isdisjoint(cpus_of(child))


@in_guests("cgroup2")
def test_where_real_time_is_budgeted_the_cpu_controller_stays_off(machine, fresh):
    """Debian's kernel does not budget it, so this only says that it does."""
    config = Path(f"/boot/config-{os.uname().release}")
    config.parent.mkdir(exist_ok=True)
    config.write_text("\nCONFIG_RT_GROUP_SCHED=y\n")
    machine.callback(config.unlink)
    [warning] = fresh.start_agent()["warnings"]
    assert "it would take SCHED_FIFO from other processes" in warning
    batch = fresh.launch("batch", qos="reclaimed")
    assert read(CGROUPS / "cgroup.subtree_control") == "cpuset io memory"
    assert read(Path(f"/proc/{batch}/autogroup")).endswith("nice 19")
