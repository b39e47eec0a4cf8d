"""QEMU under an agent, on two CPUs of this machine."""

import os
import signal
import time

import pytest

from tests.live.conftest import affinity, cgroups, each, nobody, started, two_cpus  # noqa: F401
from tests.support.live import eventually, is_alive, proc
from tests.support.qemu import OBEDIENT, own_monitor, qmp, thread_cpus, vm

RATE = 2_400_000_000


@pytest.fixture
def corelot(cgroups):  # noqa: F811
    return cgroups


@pytest.fixture
def second_host(two_cpus):  # noqa: F811
    """It stands for another machine, so the first agent's claims are nothing to it."""
    for host in started(two_cpus, "affinity"):
        host.settings["ignore_neighbours"] = True
        yield host


def share(corelot):
    [node] = corelot.status()["nodes"].values()
    return node["pools"]["share"]


def with_rate(corelot, hz):
    return {**corelot.settings, "tsc": {"hz": hz}}


def test_threads_are_pinned_and_a_new_agent_pins_them_again(each):  # noqa: F811
    entry = each.apply(vm())["placed"]["vm.0"]
    pid, [vcpu] = entry["pid"], entry["vcpus"]
    wanted = [entry["cpus"]], {share(each)}
    assert (entry["state"], thread_cpus(pid)) == ("running", wanted)
    assert {entry["cpus"], share(each)} == set(each.pair)
    assert "no room" in each("run", "--qos=dedicated", "--cpu=1", "--", "true", status=125).stderr

    each.kill_agent()
    os.sched_setaffinity(vcpu["thread"], [int(share_cpu := next(iter(wanted[1])))])
    os.sched_setaffinity(pid, [int(entry["cpus"])])
    assert each.apply(vm())["placed"]["vm.0"]["pid"] == pid
    assert thread_cpus(pid) == wanted

    os.sched_setaffinity(vcpu["thread"], [int(share_cpu)])
    eventually(lambda: thread_cpus(pid) == wanted)


@pytest.mark.parametrize("more", [(), ("-no-shutdown",)])
def test_stop_presses_the_power_button(corelot, more):
    disk, console = corelot.folder / "disk.img", corelot.folder / "console"
    disk.write_bytes(OBEDIENT)
    devices = "-drive", f"file={disk},format=raw", "-debugcon", f"file:{console}"
    pid = corelot.apply(vm(*devices, *more, stop_timeout="10m"))["placed"]["vm.0"]["pid"]
    eventually(lambda: console.read_text() == "R")
    corelot.kill_agent()  # The next one has to find the socket.
    corelot("stop", "vm")
    assert (console.read_text(), is_alive(pid)) == ("RD", False)
    assert list((corelot.home / "qmp").iterdir()) == []


def test_a_guest_that_ignores_the_button_gets_its_time_and_is_ended(corelot):
    wrapped = vm(stop_timeout="1s")
    wrapped["command"] = ["sh", "-c", '"$@"; exit', "sh", *wrapped["command"]]
    pid = corelot.apply(wrapped)["placed"]["vm.0"]["pid"]
    assert (
        "would be shut down and not start"
        in corelot("apply", corelot.write(vm(smp="2")), status=2).stderr
    )
    began = time.monotonic()
    corelot("stop", "vm")
    assert time.monotonic() - began > 1
    assert not is_alive(pid)
    assert "terminating on signal 15" in corelot("logs", "vm.0").stdout


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: vm("-device", "nonesuch"), "'nonesuch' is not a valid device model name"),
        (lambda: vm(command=["qemu-nonesuch"]), "cannot run 'qemu-nonesuch'"),
        (lambda: vm(smp="2"), "QEMU has 2 vCPUs and cpu is 1"),
        (  # It waits for a client before it does anything else.
            lambda: vm("-serial", "unix:serial,server=on", start_timeout="1s"),
            "QEMU did not answer on QMP within its start_timeout of 1 s",
        ),
    ],
)
def test_a_qemu_that_fails_says_why_and_frees_its_cpus(corelot, make, complaint):
    entry = corelot.apply(make(), status=1)["placed"]["vm.0"]
    assert (entry["state"], entry["cpus"], entry["pid"]) == ("failed", "", None)
    assert complaint in entry["message"]
    assert share(corelot) == corelot.both
    assert corelot.apply(vm())["placed"]["vm.0"]["state"] == "running"


def test_a_new_agent_finishes_a_start_that_the_last_began(corelot):
    monitor = corelot.folder / "qmp"
    late = vm(*own_monitor(monitor))
    late["command"] = ["sh", "-c", 'kill -STOP $$; exec "$@"', "sh", *late["command"]]
    with corelot.start("apply", corelot.write(late), stderr=-3):
        pid = eventually(lambda: corelot.instance("vm.0").get("pid"))
        eventually(lambda: ") T " in proc(pid, "stat"))
        corelot.kill_agent()
    os.kill(pid, signal.SIGCONT)
    eventually(monitor.exists)
    assert qmp(monitor, "query-status")["status"] == "prelaunch"
    entry = corelot.apply(late)["placed"]["vm.0"]
    assert (entry["pid"], thread_cpus(pid)[0]) == (pid, [entry["cpus"]])
    assert qmp(monitor, "query-status")["running"]


def test_it_runs_as_another_user_and_its_own_pause_is_kept(corelot):
    corelot.folder.chmod(0o777)
    monitor = corelot.folder / "qmp"
    entry = corelot.apply(vm("-S", *own_monitor(monitor), user="nobody"))["placed"]["vm.0"]
    assert os.stat(f"/proc/{entry['pid']}/task").st_uid != 0
    assert thread_cpus(entry["pid"])[0] == [entry["cpus"]]
    assert qmp(monitor, "query-status")["status"] == "prelaunch"


@pytest.mark.parametrize("at_stored_rate", [True, False])
def test_a_vm_migrates_to_a_host_with_another_rate(corelot, second_host, at_stored_rate):
    """Without its stored rate the target takes its own host's, and QEMU refuses the move."""
    source, target = corelot.folder / "source", corelot.folder / "target"
    uri, other_rate = f"unix:{corelot.folder}/migration", RATE + 120_000
    first = corelot.apply(vm(*own_monitor(source), invtsc=True), agent=with_rate(corelot, RATE))
    running = [{"instance": "vm.0", "tsc_hz": first["placed"]["vm.0"]["tsc_hz"]}]
    hosts = [
        {"name": "a", "machine": "cores=2", "tsc": {"hz": RATE}, "running": running},
        {"name": "slow", "machine": "cores=2", "tsc": {"hz": "2GHz"}},
        {"name": "b", "machine": "cores=2", "tsc": {"hz": other_rate}},
    ]
    moved = corelot.json("plan", corelot.write(vm(), nodes=hosts), "--drain", "a")["placed"]["vm.0"]
    assert (moved["node"], moved["tsc_hz"]) == ("b", RATE)

    keys = {"tsc_hz": moved["tsc_hz"]} if at_stored_rate else {"invtsc": True}
    incoming = vm(*own_monitor(target), "-incoming", uri, **keys)
    entry = second_host.apply(incoming, agent=with_rate(second_host, other_rate))["placed"]["vm.0"]
    qmp(source, "migrate", uri=uri)
    ending = "completed" if at_stored_rate else "failed"
    eventually(lambda: qmp(source, "query-migrate")["status"] == ending)
    if not at_stored_rate:
        assert "load of migration failed" in second_host.until("vm.0", state="failed")["message"]
        return
    eventually(lambda: qmp(target, "query-status")["running"])
    cpu = qmp(target, "query-cpus-fast")[0]["qom-path"]
    assert qmp(target, "qom-get", path=cpu, property="tsc-frequency") == RATE
    assert thread_cpus(entry["pid"])[0] == [entry["cpus"]]
    assert (
        second_host.apply(vm(*own_monitor(target), **keys))["placed"]["vm.0"]["pid"] == entry["pid"]
    )
    eventually(lambda: "has migrated away" in corelot.instance("vm.0")["message"])
    os.kill(first["placed"]["vm.0"]["pid"], signal.SIGTERM)
    assert corelot.until("vm.0", state="succeeded")["cpus"] == ""  # No second copy is started.
