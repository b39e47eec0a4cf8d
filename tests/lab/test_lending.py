"""The advisor against real load on two CPUs of this machine. It samples once a second."""

import os
import pty
import signal
import sys

import pytest

from corelot.host.linux import autogroup, procfs, pseudofs
from corelot.host.linux.cgroup.hierarchies import UNIFIED, parse_hierarchies
from tests.live.conftest import affinity, cgroups, either, two_cpus  # noqa: F401 - fixtures
from tests.support.live import cpus_of, eventually, is_alive, proc, status_field
from tests.support.needs import need

pytestmark = pytest.mark.idle_cpus

SPIN = ["sh", "-c", "while :; do :; done"]
BATCH = {"name": "batch", "qos": "reclaimed", "command": SPIN}
# Busy for a tenth of the time, in short turns.
LIGHT = """
import time
while True:
    until = time.process_time() + 0.001
    while time.process_time() < until:
        pass
    time.sleep(0.009)
"""


def spinners(count):
    return ["sh", "-c", f"for _ in $(seq {count}); do while :; do :; done & done; wait"]


def advice(corelot):
    [node] = corelot.status()["nodes"].values()
    return node["advice"]


@pytest.fixture
def corelot(either):  # noqa: F811
    return either


def test_use_and_wait_are_measured_and_a_pool_grows_at_once(corelot):
    corelot.apply(
        {"name": "web", "command": spinners(4)}, BATCH, agent={**corelot.settings, "ramp_up": 0}
    )
    web = eventually(
        lambda: corelot.instance("web.0"), lambda e: e.get("usage") and e["cpus"] == corelot.both
    )
    assert 3 < web["usage"]["cpu"] + web["usage"]["wait"] < 5
    assert web["usage"]["memory"] > 0
    assert cpus_of(web["pid"]) == corelot.both
    assert (why := advice(corelot)["pools"]["share"]["why"]).startswith("from 1 to 2: ")
    assert why[:20] in corelot("top").stdout


def test_ramp_up_ends_and_the_advice_outlasts_the_agent(corelot):
    web = corelot.apply({"name": "web", "pool": "a"}, agent={**corelot.settings, "ramp_up": 2})[
        "placed"
    ]["web.0"]
    assert (web["ramping"], web["cpus"], cpus_of(web["pid"])) == (True, corelot.both, corelot.both)
    after = eventually(lambda: corelot.instance("web.0"), lambda entry: "ramping" not in entry)
    assert cpus_of(web["pid"]) == after["cpus"] in corelot.pair
    corelot.kill_agent()
    assert corelot.apply()["placed"]["web.0"]["cpus"] == after["cpus"]


def test_a_runaway_has_idle_priority_until_the_agent_dies(corelot):
    need(os.geteuid() == 0, "needs root to raise a thread's priority again")
    web = {"name": "web", "cpu": "500m", "command": [sys.executable, "-c", LIGHT]}
    corelot.apply(web, {"name": "hog", "command": spinners(24)})
    hog = eventually(lambda: corelot.instance("hog.0"), lambda entry: "demoted" in entry)

    def priorities():
        cgroup = parse_hierarchies(proc("self", "mountinfo"), proc(hog["pid"], "cgroup"))
        idle = pseudofs.read_or_empty(f"{(cgroup.get('cpu') or cgroup[UNIFIED]).own}/cpu.idle")
        is_low = idle == "1" or proc(hog["pid"], "autogroup").endswith("nice 19\n")
        return {os.sched_getscheduler(pid) for pid in procfs.descendants(hog["pid"])}, is_low

    assert (hog["pool"], hog["cpus"]) == ("share", corelot.both)
    eventually(lambda: priorities() == ({os.SCHED_IDLE}, True))
    assert "at idle priority beyond its request" in " ".join(corelot("status").stdout.split())
    causes = corelot.json("why", "hog")["causes"]
    assert [each["culprit"] for each in causes if each["resource"] == "cpu"] == ["hog.0"]
    corelot.kill_agent()
    eventually(lambda: priorities() == ({os.SCHED_OTHER}, False))


def test_a_new_agent_leaves_a_service_the_nice_value_that_it_gave_its_session(corelot):
    need(autogroup.is_enabled(), "needs autogroups")
    pid = corelot.apply({"name": "web", "command": ["sleep", "600"]})["placed"]["web.0"]["pid"]
    autogroup.set_nice(pid, autogroup.LOWEST_NICE)
    corelot.kill_agent()
    corelot.apply({"name": "other", "command": ["sleep", "600"]})
    assert autogroup.nice_of(pid) == autogroup.LOWEST_NICE


def test_a_burst_widens_its_pool_between_two_samples(corelot):
    burst = ["sh", "-c", f"kill -STOP $$; {SPIN[2]}"]
    web = {"name": "web", "cpu": "500m", "command": burst}
    pid = corelot.apply(web, BATCH, agent={**corelot.settings, "ramp_up": 0})["placed"]["web.0"][
        "pid"
    ]
    eventually(
        lambda: corelot.instance("web.0"), lambda e: "usage" in e and e["cpus"] in corelot.pair
    )
    os.kill(pid, signal.SIGCONT)
    eventually(lambda: cpus_of(pid) == corelot.both)
    assert advice(corelot)["pools"]["share"]["why"] == "from 1 to 2: a burst filled it"


def test_batch_is_paused_then_evicted_and_returns_when_there_is_room(corelot):
    status = corelot.apply(
        BATCH, {"name": "web", "command": spinners(3)}, agent={**corelot.settings, "evict_after": 2}
    )
    batch = status["placed"]["batch.0"]["pid"]
    assert proc(batch, "oom_score_adj") == "1000\n"
    why = corelot.until("batch.0", state="paused")["paused_for"]
    assert "share needs its CPUs" in why
    evicted = eventually(lambda: corelot.status()["unplaced"].get("batch.0"))
    assert (evicted["reason"], is_alive(batch)) == ("evicted", False)
    corelot("stop", "web")
    assert corelot.until("batch.0", state="running", evictions=1)["pid"] != batch


def test_batch_that_takes_the_offered_memory_is_evicted(corelot):
    hoard = "import time; held = b'x' * (200 << 20); time.sleep(600)"
    job = {**BATCH, "type": "task", "command": [sys.executable, "-c", hoard]}
    web = corelot.apply({"name": "web"}, job, agent={**corelot.settings, "memory": "200Mi"})[
        "placed"
    ]["web.0"]
    evicted = eventually(lambda: corelot.status()["unplaced"].get("batch.0"))
    assert "memory is short: 0Mi are available" in evicted["evicted_for"]
    assert is_alive(web["pid"])


def test_a_job_at_a_terminal_is_not_stopped_for_a_short_pause(affinity):  # noqa: F811
    controller, terminal = pty.openpty()
    affinity.prefix, prefix = ["setsid", "--ctty"], affinity.prefix
    job = affinity.start("run", "--name", "job", "--qos", "reclaimed", "--", *SPIN, stdin=terminal)
    affinity.prefix = prefix
    try:
        affinity.until("job.0", state="running")
        affinity.apply({"name": "web", "command": spinners(3)})
        affinity.until("job.0", state="paused")
        assert status_field(job.pid, "State").startswith("R")
    finally:
        job.kill()
        job.wait()
        os.close(controller)
        os.close(terminal)


def test_an_agent_that_is_told_to_end_leaves_nothing_paused(corelot):
    batch = corelot.apply(BATCH, {"name": "web", "command": spinners(3)})["placed"]["batch.0"][
        "pid"
    ]
    corelot.until("batch.0", state="paused")
    corelot.kill_agent(signal.SIGTERM)
    before = proc(batch, "schedstat")
    eventually(lambda: proc(batch, "schedstat") != before)


def test_work_that_waits_for_headroom_waits_through_new_settings_and_a_new_agent(corelot):
    corelot.apply({"name": "web", "command": spinners(2)})
    eventually(lambda: advice(corelot)["headroom"] < 1)
    job = {"name": "job", "qos": "reclaimed", "cpu": "1500m"}
    for restart in (False, False, True):
        if restart:
            corelot.kill_agent()
        corelot.settings["slots"] = corelot.settings.get("slots", 10) + 1
        status = corelot.apply(job, agent=corelot.settings, status=1)
        assert status["unplaced"]["job.0"]["reason"] == "headroom"
