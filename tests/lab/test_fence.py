"""With no settings, nothing else runs on a dedicated CPU, and nobody's affinity grows."""

import os
import signal
import socket
import subprocess
from pathlib import Path

from corelot.formats.topology.sysfs.topology import read_live
from corelot.host.linux.doctor import diagnose
from corelot.model.cpuset import CpuSet
from tests.lab.driver import fresh_home
from tests.lab.kernel_view import cpus_of, read
from tests.lab.machine import CGROUPS, ISOLATED, in_guests
from tests.lab.server import (
    differences,
    interrupt_masks,
    main_pid,
    picture,
    service,
    thread_masks,
)
from tests.support.live import eventually
from tests.support.needs import need

BALANCED = CpuSet.parse("0-11")
DEDICATED, LENT = CpuSet.parse("2-3"), CpuSet.parse("4-5")
SLICES = ["system.slice", "user.slice", "machine.slice", "init.scope"]


def until(look, expected):
    eventually(look, lambda seen: seen == expected)


def sleeper(machine, cpus):
    process = machine.enter_context(subprocess.Popen(["sleep", "600"]))
    machine.callback(process.kill)
    os.sched_setaffinity(process.pid, CpuSet.parse(cpus))
    return process.pid


def run_unit(machine, name, *properties, command=("sleep", "600")):
    options = [
        f"--property={each}" for each in ("DefaultDependencies=no", "Type=exec", *properties)
    ]
    subprocess.run(["systemd-run", "--quiet", f"--unit={name}", *options, *command], check=True)
    machine.callback(subprocess.run, ["systemctl", "stop", name], stderr=subprocess.DEVNULL)
    return main_pid(machine, name)


def stop(machine, *units):
    machine.systemctl("stop", *units)


def intruders(cpus, *owners):
    """Return the threads and interrupts that may run on these CPUs, and that could be moved."""
    threads = [key for key, mask in thread_masks().items() if mask & cpus and key[0] not in owners]
    masks = interrupt_masks()
    # The kernel moves neither the timer's nor the cascade.
    fixed = [f"/proc/irq/{number}/smp_affinity" for number in (0, 2)]
    return threads + [
        file for file, mask in masks.items() if mask & cpus.mask and file not in fixed
    ]


def changed_masks(before):
    now = thread_masks()
    return {key: (mask, now[key]) for key, mask in before.items() if now.get(key, mask) != mask}


def give_back(masks):
    for (thread, _), (mask, _) in changed_masks(masks).items():
        os.sched_setaffinity(thread, mask)


def cannot_reach(pid, cpus):
    """Have a process ask for every CPU, and tell whether the kernel keeps it off these."""
    had = cpus_of(pid)
    os.sched_setaffinity(pid, range(64))
    got = cpus_of(pid)
    os.sched_setaffinity(pid, had)
    return got.isdisjoint(cpus)


@in_guests("systemd", "systemd-6.12")
def test_the_host_is_fenced_by_default_and_is_as_it_was_after_down(machine, fresh):
    machine.callback(give_back, thread_masks())  # Stopping the unit with a cpuset resets them.
    on_13, on_2, wide = (sleeper(machine, cpus) for cpus in ("13", "2", "1-10"))
    db = run_unit(machine, "db.service")
    confined = run_unit(machine, "confined.service", "AllowedCPUs=0-7", "Slice=other.slice")
    machine.callback(stop, machine, "other.slice", "user.slice")
    for pid in (1, os.getpid(), db):  # Linux 6.1 has given them the isolated CPUs for that cpuset.
        os.sched_setaffinity(pid, BALANCED)
    for pid, cpus in ((on_13, [13]), (on_2, [2]), (wide, range(1, 11))):
        os.sched_setaffinity(pid, cpus)
    before, masks = picture(machine, SLICES, []), thread_masks()

    fresh.start_agent()
    early = run_unit(machine, "early.service", "Slice=other.slice")
    until(lambda: cpus_of(early), BALANCED)
    assert changed_masks(masks) == {}

    own = fresh.launch("own", qos="dedicated", cpus=str(LENT), lend=True)
    assert intruders(LENT, own) == []
    assert cannot_reach(wide, LENT)
    assert (str(cpus_of(on_13)), cpus_of(1)) == ("13", BALANCED - LENT)
    batch = fresh.launch("batch", qos="reclaimed")
    eventually(lambda: cpus_of(batch), LENT.__le__)

    # A unit in system.slice, which then cannot be fenced as a whole.
    unit = {"name": "db", "unit": "db.service", "qos": "dedicated", "cpus": str(DEDICATED)}
    status, both = fresh.send(workloads=[unit]), DEDICATED | LENT
    assert [entry.get("fenced") for entry in status["placed"].values()] == [True, None, True]
    assert (status["agent"]["problems"], cpus_of(db)) == ([], DEDICATED)
    assert (intruders(DEDICATED, db), intruders(LENT, own, batch)) == ([], [])
    assert cannot_reach(wide, both)
    assert (cpus_of(on_2), cpus_of(confined)) == (BALANCED - both, CpuSet.parse("0-1,6-7"))

    sibling = run_unit(machine, "sibling.service")
    pinned = run_unit(machine, "pinned.service", "CPUAffinity=13")
    limited = run_unit(machine, "limited.service", "AllowedCPUs=3-9", "Slice=other.slice")
    until(lambda: cpus_of(sibling), BALANCED - both)
    eventually(lambda: read(CGROUPS / "system.slice/sibling.service/cpuset.cpus"))
    assert (str(cpus_of(pinned)), str(cpus_of(limited))) == ("13", "6-9")

    machine.unplug([10])
    until(lambda: cpus_of(1), BALANCED - both - CpuSet.of([10]))
    fresh.stop("db")  # Every mask is written while the CPU is offline.
    machine.plug_in([10])
    until(lambda: [cpus_of(1), cpus_of(2) - ISOLATED], [BALANCED - LENT] * 2)
    assert (str(cpus_of(on_13)), str(cpus_of(on_2))) == ("13", "2")

    # The kernel and systemd hold the fence by themselves.
    fresh.kill_agent()
    machine.systemctl("daemon-reload")
    login = run_unit(machine, "login.service", "Slice=user.slice")
    assert cpus_of(login).isdisjoint(LENT)
    assert cannot_reach(sibling, LENT)

    fresh.restart_agent()
    fresh.take_down()
    assert changed_masks(masks) == {}
    born = [sibling, login, db, pinned, limited]
    assert [str(cpus_of(pid)) for pid in born] == ["0-11", "0-11", "0-11", "13", "3-9"]
    stop(
        machine, "user.slice", *(f"{n}.service" for n in ("early", "sibling", "pinned", "limited"))
    )
    # The operator's unit keeps the controller on, and the kernel empties no cpuset that is in use.
    left = differences(before, picture(machine, SLICES, []))
    assert {(Path(file).name, *values) for file, values in left.items()} == {
        ("cpuset.cpus", "", read(Path("/sys/devices/system/cpu/possible")))
    }


@in_guests("systemd")
def test_an_instance_that_is_not_fenced_says_why(machine, fresh):
    sleeper(machine, "13")
    before, masks = picture(machine, SLICES, []), thread_masks()
    fresh.start_agent(isolate_host=False, reserved_cpus="")
    fresh.launch("db", qos="dedicated", cpus="0-5")
    assert fresh.instance("db.0")["unfenced_reason"] == "isolate_host is false"
    assert changed_masks(masks) == {}

    fresh.submit({"name": "rest", "qos": "dedicated", "cpus": "6-11"}, agent={"isolate_host": True})
    placed = fresh.status()["placed"]
    assert placed["db.0"]["unfenced_reason"].startswith("the host keeps CPU 0")
    assert (placed["rest.0"]["fenced"], str(cpus_of(1) - ISOLATED)) == (True, "0")
    found = {each.name: each.found for each in diagnose(read_live(), "none")}
    assert found["CPUs"].startswith("0-11 of")  # Though this process is fenced too.
    fresh.stop("rest")

    with fresh_home(as_user=False) as second:
        second.start_agent(reserved_cpus="6")
        second.launch("late", qos="dedicated", cpus="8-9")
        status = second.status()
        assert f"the agent of {fresh.home}" in status["placed"]["late.0"]["unfenced_reason"]
        assert status["agent"]["problems"] == []
        fresh.take_down()
        second.until("late.0", fenced=True)
    assert changed_masks(masks) == {}
    until(lambda: differences(before, picture(machine, SLICES, [])), {})


@in_guests("systemd")
def test_irqbalance_is_told_and_gets_the_operators_ban_back(machine, fresh):
    need(folder := os.environ["GUEST_IRQBALANCE"], "needs irqbalance; run tests/lab/install.sh")
    command = f"{folder}/usr/sbin/irqbalance --foreground --interval=1"
    settings = "RuntimeDirectory=irqbalance", "Environment=IRQBALANCE_BANNED_CPULIST=0,12-15"
    for file, mask in interrupt_masks().items():
        machine.callback(subprocess.run, f"echo {mask:x} 2>&- >{file}", shell=True)
    machine.start_unit("irqbalance.service", service(command, *settings))

    def banned():
        for path in Path("/run/irqbalance").glob("*.sock"):
            with socket.socket(socket.AF_UNIX) as channel:
                channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
                if channel.connect_ex(str(path)) == 0:
                    channel.sendall(b"setup")
                    mask = int(channel.recv(4096).split()[-1].replace(b",", b""), 16)
                    return str(CpuSet(mask) & (BALANCED | ISOLATED))
        return None

    until(banned, "0,12-15")
    fresh.start_agent()
    db = fresh.launch("db", qos="dedicated", cpus="2-9")
    until(banned, "0,2-9,12-15")
    machine.systemctl("restart", "irqbalance.service")
    until(banned, "0,2-9,12-15")
    until(lambda: intruders(CpuSet.parse("2-9"), db), [])
    assert fresh.instance("db.0")["fenced"]

    fresh.kill_agent()
    fresh.restart_agent()
    fresh.take_down()
    until(banned, "0,12-15")


@in_guests("systemd")
def test_a_cpuset_that_came_and_went_between_two_looks_widens_no_mask(machine, fresh):
    pinned = sleeper(machine, "2")
    fresh.start_agent(isolate_host=False)
    fresh.launch("web")
    masks, agent = thread_masks(), fresh.status()["agent"]["pid"]
    os.kill(agent, signal.SIGSTOP)
    for change in ("+cpuset", "-cpuset"):
        (CGROUPS / "system.slice/cgroup.subtree_control").write_text(change)
    was_reset = len(cpus_of(pinned)) > 1
    os.kill(agent, signal.SIGCONT)
    assert was_reset
    until(lambda: changed_masks(masks), {})


@in_guests("systemd", "systemd-6.12")
def test_cpus_that_the_operator_allows_a_fenced_slice_hold_and_outlast_the_fence(machine, fresh):
    machine.callback(give_back, thread_masks())
    machine.callback(stop, machine, "other.slice")
    machine.callback(machine.systemctl, "revert", "other.slice")
    login = run_unit(machine, "login.service", "Slice=other.slice")
    fresh.start_agent()
    fresh.launch("own", qos="dedicated", cpus=str(DEDICATED))
    machine.systemctl("set-property", "--runtime", "other.slice", "AllowedCPUs=0-5")
    until(lambda: read(CGROUPS / "other.slice/cpuset.cpus"), "0-1,4-5")
    fresh.take_down()
    machine.systemctl("daemon-reload")
    assert (read(CGROUPS / "other.slice/cpuset.cpus"), str(cpus_of(login))) == ("0-5", "0-5")
