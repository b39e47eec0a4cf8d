"""Crowds of clients, clients that are killed, and workloads that fork away."""

import fcntl
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.live import SLEEP, cpus_of, eventually

DB = {"name": "db", "qos": "dedicated", "cpu": "1", "command": SLEEP}

# Each process lives just long enough to fork the next, in a session of its own. All share one
# lock, which is free once the last has gone. It writes where it may run, and gives up in the end.
HOPPER = """
import fcntl, os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
trail = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
fcntl.flock(trail, fcntl.LOCK_EX)
if sys.argv[2] == "anchored" and os.fork():
    time.sleep(60)
deadline = time.monotonic() + 60
while time.monotonic() < deadline and os.fstat(trail).st_nlink and not os.fork():
    os.setsid()
    os.write(trail, b",".join(b"%d" % cpu for cpu in os.sched_getaffinity(0)) + b"\\n")
    time.sleep(0.002)
os._exit(0)
"""


@contextmanager
def crowd(corelot, count, *arguments):
    command = [sys.executable, "-m", "tests.support.crowd", str(count), *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(
        command, env=corelot.env, cwd=Path(__file__).parents[2], **options
    ) as parent:
        try:
            pids = [int(pid) for pid in parent.stdout.readline().split()]
            yield pids, (tuple(map(int, line.split())) for line in parent.stdout)
        finally:
            corelot.down()


def apply(corelot, workload):
    return corelot.client.request("POST", "/v1/apply", {"workloads": [workload]})


def test_fifty_at_once_start_one_agent_and_get_no_more_than_there_is(cgroups):
    cgroups.kill_agent()
    with crowd(cgroups, 50, "--cpu", "100m", "--", *SLEEP) as (pids, ends):
        refused = dict(next(ends) for _ in range(30))
        assert set(refused.values()) == {125}
        placed = cgroups.status()["placed"].values()
        assert sorted(each["pid"] for each in placed) == sorted(set(pids) - set(refused))
        assert {cpus_of(each["pid"]) for each in placed} == {cgroups.both}
    assert (cgroups.home / "agent.log").read_text().count("is up") == 2


def test_clients_that_are_killed_at_any_moment_leave_nothing_behind(either):
    chance, root = random.Random(0), either.status()["agent"]["cgroup_root"]
    with crowd(either, 12, "--cpu", "100m", "--", *SLEEP) as (pids, ends):
        eventually(lambda: either.status()["placed"])
        for pid in pids:
            time.sleep(chance.uniform(0, 0.01))
            os.kill(pid, signal.SIGKILL)
        assert dict(ends) == dict.fromkeys(pids, -signal.SIGKILL)
        eventually(lambda: not either.status()["placed"])
        assert apply(either, {**DB, "cpu": "2"})["placed"]["db.0"]["cpus"] == either.both
        assert not root or not list(Path(root).glob("run-*"))


class Hopper:
    def __init__(self, trail):
        self._trail = trail
        trail.touch()

    def command(self, manner):
        return [sys.executable, "-I", "-S", "-c", HOPPER, str(self._trail), manner]

    def hops(self):
        return self._trail.read_text().split()

    def has_gone(self):
        with self._trail.open() as trail, suppress(BlockingIOError):
            fcntl.flock(trail, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False


@pytest.fixture
def hopper(tmp_path):
    yield Hopper(tmp_path / "trail")
    (tmp_path / "trail").unlink()


def test_a_tree_that_forks_away_and_ignores_term_is_moved_and_stopped(either, hopper):
    apply(either, {"name": "web", "command": hopper.command("anchored"), "stop_timeout": "50ms"})
    eventually(lambda: len(hopper.hops()) > 50)
    taken = apply(either, DB)["placed"]["db.0"]["cpus"]
    [other] = set(either.pair) - {taken}
    eventually(lambda: set(hopper.hops()[-50:]) == {other})
    either.client.request("POST", "/v1/stop", {"names": ["web"]})
    assert hopper.has_gone()
    assert not either.status()["agent"]["problems"]


def test_what_forks_away_from_a_run_keeps_its_cpus_until_it_is_stopped(either, hopper):
    flags = "--name", "bg", "--qos", "dedicated", "--cpu", "1", "--stop-timeout", "50ms"
    either.start("run", *flags, "--", *hopper.command("adrift")).wait()
    eventually(lambda: len(hopper.hops()) > 150)
    assert set(hopper.hops()) == {either.instance("bg.0")["cpus"]}
    either.client.request("POST", "/v1/stop", {"names": ["bg"]})
    assert hopper.has_gone()
