"""Trials, throttles and `why`, with real jobs under the real kernel.

How much a writer delays a disk depends on the disk. So the service's histogram is made up: its
requests are slow for as long as the guilty job really makes progress.
"""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from corelot.host.linux.cgroup.hierarchies import BLKIO, UNIFIED, parse_hierarchies
from corelot.host.linux.cgroup.writeback import unwritten_bytes
from corelot.host.linux.usage.consumers import disk_bytes
from tests.lab.machine import in_guests
from tests.lab.server import main_pid
from tests.live.conftest import affinity, cgroups, two_cpus  # noqa: F401
from tests.support.live import eventually, proc
from tests.support.needs import need

WRITE = """
import mmap, os, sys, time
file, block = os.open(sys.argv[1], os.O_CREAT | os.O_WRONLY | os.O_DIRECT), mmap.mmap(-1, 1 << 17)
while True:
    os.pwrite(file, block, 0)
    time.sleep(0.004)
"""
BUFFER = """
import itertools, os, time
file = os.open("buffered", os.O_CREAT | os.O_WRONLY)
for block in itertools.cycle(range(8192)):
    os.pwrite(file, os.urandom(1 << 17), block << 17)
    time.sleep(0.002)
"""
SERVE = "import time\nwhile True:\n    sum(range(100_000))\n    time.sleep(0.01)"
DB = {"name": "db", "command": [sys.executable, "-c", SERVE]}


def writer(name):
    return {"name": name, "qos": "reclaimed", "command": [sys.executable, "-c", WRITE, name]}


@contextmanager
def slow_while_it_writes(pid):
    began, first = time.monotonic(), disk_bytes([pid])

    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            requests, slow = (time.monotonic() - began) * 5000, (disk_bytes([pid]) - first) >> 17
            page = f't_bucket{{le="0.002"}} {requests:.0f}\n'
            page += f't_bucket{{le="+Inf"}} {requests + slow * 9:.0f}'
            with suppress(ConnectionError):
                self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{page}\n".encode())

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            yield {"target": "2ms", "metrics": url, "histogram": "t"}
        finally:
            server.shutdown()


def write_cap(pid):
    found = parse_hierarchies(proc("self", "mountinfo"), proc(pid, "cgroup"))
    if BLKIO in found:
        return Path(found[BLKIO].own, "blkio.throttle.write_bps_device").read_text()
    return Path(found[UNIFIED].own, "io.max").read_text()


@pytest.mark.idle_cpus
def test_the_guilty_writer_is_named_and_throttled_until_the_agent_dies(cgroups):  # noqa: F811
    placed = cgroups.apply(DB, writer("backup"), writer("logger"))["placed"]
    guilty, innocent = placed["backup.0"]["pid"], placed["logger.0"]["pid"]
    with slow_while_it_writes(guilty) as latency:
        changed = cgroups.apply({**DB, "latency": latency})
        assert changed["placed"]["db.0"]["pid"] == placed["db.0"]["pid"]
        eventually(lambda: cgroups.instance("backup.0").get("throttles"), patience=60)
        causes = cgroups.json("why", "db")["causes"]
        proven = [(each["culprit"], each["resource"]) for each in causes if each["proven"]]
        assert proven == [("backup.0", "disk")]
        assert "1. backup.0: disk, proven by a trial" in cgroups("why", "db.0").stdout
        assert "target 2ms" in cgroups("top").stdout
        assert (bool(write_cap(guilty)), write_cap(innocent)) == (True, "")
        cgroups.kill_agent()
        eventually(lambda: not write_cap(guilty))


@pytest.mark.idle_cpus
def test_a_throttle_does_not_pass_to_another_command_of_the_same_name(cgroups):  # noqa: F811
    guilty = cgroups.apply(DB, writer("backup"))["placed"]["backup.0"]["pid"]
    with slow_while_it_writes(guilty) as latency:
        cgroups.apply({**DB, "latency": latency})
        eventually(lambda: cgroups.instance("backup.0").get("throttles"), patience=60)
        placed = cgroups.apply({**writer("backup"), "command": ["sleep", "99"]})["placed"]
        eventually(lambda: "throttles" not in cgroups.instance("backup.0"))
        assert write_cap(placed["backup.0"]["pid"]) == ""


@pytest.mark.idle_cpus
def test_a_buffered_writer_is_slowed_and_its_pages_are_written_as_they_come(cgroups):  # noqa: F811
    pid = cgroups.apply(DB, {**writer("log"), "command": [sys.executable, "-c", BUFFER]})["placed"][
        "log.0"
    ]["pid"]
    found = parse_hierarchies(proc("self", "mountinfo"), proc(pid, "cgroup"))
    need("memory" in found, "needs cgroup v1, where no cap holds back buffered writes")
    folders = {"memory": found["memory"].own}
    eventually(lambda: unwritten_bytes(folders) > 40 << 20)
    with slow_while_it_writes(pid) as latency:
        cgroups.apply({**DB, "latency": latency})
        [throttle] = eventually(lambda: cgroups.instance("log.0").get("throttles"), patience=60)
        assert throttle["resource"] == "disk"
        assert Path(found["cpu"].own, "cpu.cfs_quota_us").read_text() != "-1\n"
        eventually(lambda: unwritten_bytes(folders) < 16 << 20)


@in_guests("systemd")
def test_a_unit_is_throttled_on_cgroup_v2_and_gets_its_own_cap_back(machine, fresh, tmp_path):
    (image := tmp_path / "disk").write_bytes(bytes(1 << 20))
    disk = subprocess.check_output(["losetup", "--find", "--show", image], text=True).strip()
    machine.callback(subprocess.run, ["losetup", "--detach", disk])
    own = "DefaultDependencies=no", "Slice=jobs.slice", f"IOWriteBandwidthMax={disk} 900M"
    start = ["systemd-run", "--quiet", "--unit=backup", *(f"--property={each}" for each in own)]
    subprocess.run([*start, sys.executable, "-Ic", WRITE, disk], check=True)
    machine.callback(machine.systemctl, "stop", "jobs.slice")
    pid = main_pid(machine, "backup.service")
    before = eventually(lambda: write_cap(pid))
    fresh.start_agent()
    with slow_while_it_writes(pid) as latency:
        job = {"name": "backup", "unit": "backup.service", "qos": "reclaimed"}
        fresh.send(workloads=[{**DB, "latency": latency}, job])
        placed = eventually(
            lambda: time.sleep(1) or fresh.status()["placed"],
            lambda each: "throttles" in each["backup.0"],
            patience=240,  # On a busy host the source times out, and trials are abandoned.
        )
        assert placed["backup.0"]["throttles"][0]["resource"] == "disk"
        assert "rbps=max" not in write_cap(pid)
        fresh.take_down()
    assert write_cap(pid) == before


def test_a_source_that_is_down_is_reported_and_stalls_stand_in(cgroups):  # noqa: F811
    pid = cgroups.apply(DB)["placed"]["db.0"]["pid"]
    with slow_while_it_writes(pid) as latency:
        cgroups.apply({**DB, "latency": latency})
        eventually(lambda: cgroups.instance("db.0").get("latency", {}).get("met"))
    eventually(lambda: cgroups.instance("db.0")["latency"]["problem"])
    why = eventually(lambda: cgroups.json("why", "db"), lambda each: each["signal"] == "stalls")
    assert "cannot read http://127.0.0.1" in why["latency"]["problem"]
    assert cgroups.status()["agent"]["problems"] == []


def test_a_process_that_corelot_does_not_manage_is_named_without_a_trial(affinity):  # noqa: F811
    spin, cpu = [sys.executable, "-c", "while True: pass"], affinity.pair[0]
    affinity.apply({"name": "db", "cpus": cpu, "command": spin}, writer("backup"))
    with subprocess.Popen(["taskset", "-c", cpu, *spin]) as stranger:
        try:
            causes = eventually(lambda: affinity.json("why", "db")["causes"])
        finally:
            stranger.kill()
    [cause] = (each for each in causes if each.get("pid") == stranger.pid)
    assert (cause["resource"], cause["proven"]) == ("cpu", False)
    assert "backup.0" not in {each["culprit"] for each in causes}
    assert "name a service" in affinity("why", "backup", status=2).stderr
    assert "did you mean" in affinity("why", "dbb", status=2).stderr
