"""Power profiles against the kernel's own cpufreq core, over a dummy driver of 800-3000 MHz."""

import os
import signal
import socket
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import yaml

from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError
from tests.lab.machine import in_guests
from tests.support.live import eventually
from tests.support.needs import REPOSITORY

pytestmark = in_guests("cgroup2")

CPUS = Path("/sys/devices/system/cpu")
ALL = CpuSet.parse("0-11")
PROFILES = [
    {"name": "eco", "min": "1GHz", "max": "1.5GHz"},
    {"name": "fast", "min": "2.5GHz", "governor": "performance"},
    {"name": "crawl", "max": "900MHz"},
]
FULL, ECO, FAST, CRAWL = (800, 3000), (1000, 1500), (2500, 3000), (800, 900)
DB = {"qos": "dedicated", "cpu": 2, "power": "fast"}


def read(cpu, file):
    return (CPUS / f"cpu{cpu}/cpufreq/{file}").read_text().strip()


def write(cpu, file, value):
    (CPUS / f"cpu{cpu}/cpufreq/{file}").write_text(str(value))


def limits(cpus=ALL):
    """Return the CPUs that have each range, in MHz."""
    found = {}
    for cpu in cpus:
        ends = (int(read(cpu, f"scaling_{end}_freq")) // 1000 for end in ("min", "max"))
        found.setdefault(tuple(ends), []).append(cpu)
    return {ends: str(CpuSet.of(ids)) for ends, ids in found.items()}


def until_limits(wanted, cpus=ALL):
    eventually(partial(limits, cpus), {ends: str(ids) for ends, ids in wanted.items()}.__eq__)


def everything():
    files = "scaling_governor", "scaling_min_freq", "scaling_max_freq"
    return {(cpu, file): read(cpu, file) for cpu in ALL for file in files}


def configure(corelot, profiles=PROFILES, **agent):
    corelot.start_agent()
    return corelot.send(power_profiles=profiles, agent=agent)


def metrics(corelot):
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as reply:
        connection.connect(str(corelot.home / "agent.sock"))
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        pairs = [line.rpartition(" ") for line in reply if line.startswith("corelot_")]
    return {name: float(value) for name, _, value in pairs}


def writes(corelot):
    return metrics(corelot)["corelot_power_writes_total"]


def test_profiles_are_set_follow_the_cpus_and_survive_a_crash(load_driver, fresh):
    load_driver()
    write(7, "scaling_max_freq", 2_200_000)
    until_limits({FULL: "0-6,8-11", (800, 2200): "7"})
    before = everything()
    configure(fresh)
    fresh.launch("plain", qos="dedicated", cpu=2)
    assert (everything(), writes(fresh)) == (before, 0)
    fresh.stop("plain")

    configure(fresh, power={"share": "eco"})
    fresh.launch("db", **DB, type="task")
    assert fresh.cpus("db.0") == CpuSet.parse("2-3")
    until_limits({FULL: "0-1", FAST: "2-3", ECO: "4-11"})
    assert read(2, "scaling_governor") == "performance"
    scraped = metrics(fresh)
    assert scraped['corelot_cpu_frequency_min_hertz{cpu="2"}'] == 2.5e9
    time.sleep(2.5)
    assert writes(fresh) == scraped["corelot_power_writes_total"]

    fresh.kill_agent()
    fresh.restart_agent()
    assert writes(fresh) == 0
    assert metrics(fresh)['corelot_cpu_frequency_hertz{cpu="2"}'] == 3e9  # A new agent reads anew.
    write(5, "scaling_max_freq", 3_000_000)
    eventually(lambda: writes(fresh) == 1)
    os.kill(fresh.instance("db.0")["pid"], signal.SIGKILL)
    until_limits({FULL: "0-1", ECO: "2-11"})
    assert read(2, "scaling_governor") == before[2, "scaling_governor"]

    fresh.kill_agent()
    fresh("down")
    assert everything() == before


def test_a_profile_moves_with_its_pool(load_driver, fresh):
    load_driver()
    configure(fresh, power={"share": "eco", "reclaim": "crawl"}, ramp_up=0, overlap=False)
    until_limits({FULL: "0-1", ECO: "2-11"})
    fresh.submit({"name": "web", "cpu": 1}, {"name": "batch", "qos": "reclaimed"})
    eventually(lambda: fresh.cpus("web.0").isdisjoint(fresh.cpus("batch.0")))

    def matches(seen):
        web, batch, found = seen
        cores = web | CpuSet.of(cpu ^ 1 for cpu in web)
        return found == {FULL: "0-1", ECO: str(cores), CRAWL: str(batch)}

    eventually(lambda: (fresh.cpus("web.0"), fresh.cpus("batch.0"), limits()), matches)
    fresh.stop("batch")
    until_limits({FULL: "0-1", ECO: "2-11"})
    configure(fresh, power=None)
    until_limits({FULL: ALL})


def test_shared_policies_and_a_limit_between_the_drivers_steps(load_driver, fresh):
    load_driver("group=4")
    configure(
        fresh,
        [*PROFILES, {"name": "odd", "min": "1050MHz", "max": "1250MHz"}],
        power={"share": "eco"},
    )
    fresh.launch("db", **DB)
    fresh.launch("cool", **{**DB, "cpu": 4, "power": "odd"})
    assert (str(fresh.cpus("db.0")), str(fresh.cpus("cool.0"))) == ("4-5", "8-11")
    until_limits({ECO: "0-3", FAST: "4-7", (1100, 1200): "8-11"})
    time.sleep(2.5)
    settled = writes(fresh)
    time.sleep(2.5)
    [node] = fresh.status()["nodes"].values()
    said = "\n".join(node["power_warnings"])
    assert "CPU 6-7 should have the profile eco, but shares a cpufreq policy" in said
    assert "held at 1100000 by the kernel, not 1050000" in said
    assert "1250000" not in said
    assert (fresh.home / "agent.log").read_text().count("held at 1100000") == 1
    assert writes(fresh) == settled


def test_unplugged_cpus_are_restored_when_they_return(load_driver, fresh, machine):
    load_driver()
    before = everything()
    configure(fresh)
    fresh.launch("db", **DB)
    lost = CpuSet.parse("2")
    machine.unplug(lost)
    held = eventually(lambda: fresh.cpus("db.0"), lambda cpus: 2 not in cpus)
    until_limits({FAST: held, FULL: ALL - lost - held}, ALL - lost)
    machine.plug_in(lost)
    until_limits({FAST: held, FULL: ALL - held})

    machine.unplug(CpuSet.parse("3"))
    assert "cpufreq/policy3 cannot be restored" in fresh("down", status=1).stderr
    machine.plug_in(CpuSet.parse("3"))
    assert limits(CpuSet.parse("3")) == {FAST: "3"}
    fresh.start_agent()
    eventually(everything, before.__eq__)


def test_from_performance_to_a_preference_that_it_forbids_and_back(load_driver, fresh):
    load_driver("active=1")
    for cpu in ALL:
        write(cpu, "scaling_governor", "performance")
    with pytest.raises(OSError, match="busy"):
        write(2, "energy_performance_preference", "balance_power")

    def setting():
        return read(2, "scaling_governor"), read(2, "energy_performance_preference")

    status = configure(fresh, power={"share": "balance-power"})
    assert (setting(), status["agent"]["problems"]) == (("powersave", "balance_power"), [])
    until_limits({FULL: "0-1", (1700, 1900): "2-11"})
    fresh.kill_agent(signal.SIGTERM)
    assert (setting(), limits()) == (("performance", "performance"), {FULL: "0-11"})
    fresh.restart_agent()
    assert setting() == ("powersave", "balance_power")


def test_intels_objects_from_the_command_line(load_driver, fresh):
    load_driver()
    before = everything()
    example = REPOSITORY / "examples/power-two-nodes.yaml"
    fresh.start_agent(labels={"kubernetes.io/hostname": "node1"})
    objects = list(yaml.safe_load_all(example.read_text()))
    with pytest.raises(InputError, match="modprobe cpufreq_powersave"):
        fresh.send(power_objects=objects)
    assert (everything(), writes(fresh)) == (before, 0)

    load_driver(module="cpufreq_powersave")
    fresh("apply", example)
    until_limits({FULL: "0-1", (1500, 2500): "2-11"})
    settled = writes(fresh)
    objects[1]["spec"]["max"] = 2000
    fresh.send(power_objects=objects)
    [node] = fresh.json("power", "--remove", "PowerWorkload/shared-node2-workload")[
        "nodes"
    ].values()
    assert writes(fresh) == settled
    assert node["power_node"]["spec"]["sharedPool"] == "shared-node1 || 2500000 || 1500000 || 2-11"
    [share] = (pool for pool in node["pools"] if pool["profile"])
    assert share["actual"] == [{"cpus": "2-11", **share["wanted"]}]

    show = 'cat "/sys/devices/system/cpu/cpu$CORELOT_CPUS/cpufreq/scaling_min_freq"'
    flags = "--qos", "dedicated", "--cpu", 1, "--power", "performance"
    assert fresh("run", *flags, "--", "sh", "-c", show).stdout == "2800000\n"
    fresh.take_down()
    assert everything() == before


@pytest.mark.parametrize("as_user", [True])
def test_an_agent_that_may_not_write_says_so(load_driver, fresh):
    load_driver()
    configure(fresh)
    refusal = fresh.submit({"name": "db", **DB})["unplaced"]["db.0"]
    assert "run it as root" in refusal["message"]


def warnings(corelot):
    [node] = corelot.status()["nodes"].values()
    return "\n".join(node.get("power_warnings", ()))


def test_acpi_cpufreq_gets_a_step_at_or_below_the_cap(load_driver, fresh):
    load_driver("like=acpi")
    before = everything()
    assert read(2, "cpuinfo_max_freq") == "3000000"
    configure(fresh, power={"share": "balance-power"})  # That is 1900 to 2100 MHz.
    until_limits({(1800, 1800): "2-11"}, CpuSet.parse("2-11"))
    fresh.launch("db", **{**DB, "power": "performance"})
    until_limits({(2300, 2300): fresh.cpus("db.0")}, fresh.cpus("db.0"))
    assert "which share a clock" in warnings(fresh)
    assert "held at" not in warnings(fresh)
    fresh.take_down()
    assert everything() == before


def test_amd_pstate_refuses_default_and_has_a_floor(load_driver, fresh):
    load_driver("like=amd")
    write(2, "scaling_governor", "performance")
    with pytest.raises(OSError, match="Invalid"):
        write(3, "energy_performance_preference", "default")
    quiet = {"name": "quiet", "max": "2GHz", "governor": "powersave"}
    status = configure(fresh, [quiet], power={"share": "quiet"})
    until_limits({FULL: "0-1", (1400, 2000): "2-11"})
    assert read(2, "energy_performance_preference") == "balance_performance"
    assert status["agent"]["problems"] == []


def test_an_unreadable_preference_drops_nothing_else(load_driver, fresh):
    load_driver("like=amd", "unreadable=1")
    [problem] = configure(fresh, power={"share": "balance-power"})["agent"]["problems"]
    assert "energy_performance_preference cannot be read" in problem
    until_limits({FULL: "0-1", (1700, 1900): "2-11"})


def test_intels_global_floor_turbo_and_uncore_clusters(load_driver, fresh):
    def uncore():
        files = sorted((CPUS / "intel_uncore_frequency").glob("uncore*/m*_freq_khz"))
        return [int(file.read_text()) // 1000 for file in files]

    load_driver("like=intel")
    (floor := CPUS / "intel_pstate/min_perf_pct").write_text("100")
    (CPUS / "intel_pstate/no_turbo").write_text("1")
    before = everything(), uncore()
    configure(fresh, power={"share": "eco", "uncore": {"min": "1.2GHz", "max": "2.4GHz"}})
    speeds = {0: "3000000", 2: "1000000"}  # A CPU without a profile keeps the floor.
    eventually(lambda: {cpu: read(cpu, "scaling_cur_freq") for cpu in speeds}, speeds.__eq__)
    assert uncore() == [2200, 1200, 2400, 1200]
    assert "no_turbo" in warnings(fresh)
    fresh.take_down()
    assert ((everything(), uncore()), floor.read_text()) == (before, "100\n")


def test_down_leaves_no_limit_that_was_only_clamped(load_driver, fresh):
    load_driver("clamp=2000000")
    until_limits({(800, 2000): ALL})
    configure(fresh, power={"share": "eco"})
    until_limits({(800, 2000): "0-1", ECO: "2-11"})
    fresh.take_down()
    Path("/sys/module/fakefreq/parameters/clamp").write_text("0")
    until_limits({FULL: ALL})


def test_a_schedule_is_joined_midway_and_follows_a_clock_that_is_set(load_driver, fresh, machine):
    def move_clock(hours):
        time.clock_settime(time.CLOCK_REALTIME, time.time() + 3600 * hours)

    def hours_from_now(hours):
        return time.strftime("%H:%M", time.gmtime(time.time() + 3600 * hours))

    load_driver()
    periods = [
        {"at": hours_from_now(-1), "share": "crawl", "workloads": {"db": "eco"}},
        {"at": hours_from_now(1)},
    ]
    configure(fresh, power={"share": "eco", "schedule": periods, "time_zone": "UTC"})
    fresh.launch("db", **DB)
    until_limits(now := {FULL: "0-1", ECO: "2-3", CRAWL: "4-11"})
    with ExitStack() as later:
        move_clock(2)
        later.callback(move_clock, -2)
        until_limits({FULL: "0-1", FAST: "2-3", ECO: "4-11"})
    until_limits(now)
    fresh.kill_agent()
    fresh.restart_agent()
    assert (limits(), writes(fresh)) == (now, 0)
