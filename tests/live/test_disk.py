"""The home is full, or its state is from before a reboot."""

import os
import signal
import sqlite3
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.model.errors import CorelotError
from tests.support.live import SLEEP, cpus_of, eventually, is_alive, until_agent_ends
from tests.support.needs import need

DB = {"name": "db", "qos": "dedicated", "cpu": 1, "command": SLEEP}
WEB = {"name": "web", "command": SLEEP}


def apply(client, *workloads):
    return client.request("POST", "/v1/apply", {"workloads": workloads})["placed"]


class SmallDisk:
    """A home on a tmpfs that only the processes of one mount namespace see."""

    def __init__(self, corelot, holder):
        self._corelot, self._enter = corelot, ["nsenter", f"--target={holder}", "--mount"]
        self.path = Path(f"/proc/{holder}/root{corelot.home}")
        self.client = Client(Home(corelot.home))
        self.client.home.socket = self.path / "agent.sock"

    def command(self, *arguments):
        command = [*self._enter, *self._corelot.argv(*arguments)]
        subprocess.run(command, env=self._corelot.env, check=True, stdout=subprocess.DEVNULL)

    def fill(self):
        with suppress(OSError), (self.path / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(1 << 20)):
                pass
        assert os.statvfs(self.path).f_bavail == 0

    def until(self, name, **wanted):
        placed = eventually(
            lambda: self.client.status()["placed"],
            lambda placed: wanted.items() <= placed.get(name, {}).items(),
        )
        return placed[name]


@pytest.fixture
def disk(cgroups):
    script = 'mount -t tmpfs -o size=20m,mode=700 tmpfs "$0" && echo mounted && read end'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    cgroups.down()
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script, cgroups.home], **pipes) as holder:
        need(holder.stdout.readline(), "needs a mount namespace")
        disk = SmallDisk(cgroups, holder.pid)
        disk.command("apply", cgroups.write(DB, agent=cgroups.settings))
        try:
            yield disk
        finally:
            disk.command("down")


def test_a_log_that_fills_the_disk_keeps_its_end_and_on_a_full_one_work_goes_on(disk):
    client, first = disk.client, disk.until("db.0", state="running")
    flood = "yes 0123456789 | head -n 3000000; echo the cause"
    apply(disk.client, {"name": "flood", "type": "task", "command": ["sh", "-c", flood]})
    disk.until("flood.0", state="succeeded")
    assert (disk.path / "logs/flood.0.log").read_text().endswith("0123456789\nthe cause\n")

    disk.fill()
    os.kill(first["pid"], signal.SIGKILL)
    db = disk.until("db.0", state="running", restarts=1)
    for size in range(1, 80):  # Enough for the journal to start over.
        web = apply(client, {**WEB, "cpu": f"{size}m"})["web.0"]
    typo = apply(client, {"name": "typo", "type": "task", "command": ["absent"]})["typo.0"]
    assert typo["message"].startswith("cannot run 'absent'")

    huge = {**WEB, "name": "huge", "env": {"A": "a" * 3_000_000}}
    with pytest.raises(CorelotError, match=r"cannot write .*state\.db: .*full"):
        apply(client, huge, {**DB, "cpu": "2"})
    status = eventually(client.status, lambda status: not status["agent"]["problems"])
    assert [*status["placed"], *status["unplaced"]] == ["db.0", "flood.0", "web.0", "typo.0"]
    assert "pending" not in status["placed"]["db.0"]

    os.kill(status["agent"]["pid"], signal.SIGKILL)
    until_agent_ends(status["agent"]["pid"], client)
    disk.fill()
    disk.command("stop", "web")
    assert not is_alive(web["pid"])
    assert cpus_of(disk.until("db.0", pid=db["pid"])["pid"]) == first["cpus"]

    os.kill(agent := client.status()["agent"]["pid"], signal.SIGTERM)
    until_agent_ends(agent, client)
    disk.fill()
    disk.command("down")
    assert not is_alive(db["pid"])


def test_after_a_reboot_strangers_with_our_pids_are_left_alone(affinity):
    """Only the stored boot id is made up. The old processes play the strangers, start times too."""
    job = {"name": "job", "type": "task", "command": SLEEP}
    before = apply(affinity.client, DB, job)
    strangers = [each["pid"] for each in before.values()]
    affinity.kill_agent()
    with ExitStack() as stack:
        for pid in strangers:
            stack.callback(os.kill, pid, signal.SIGKILL)
            os.sched_setaffinity(pid, map(int, affinity.pair))
        with closing(sqlite3.connect(affinity.home / "state.db")) as state, state:
            state.execute(
                "UPDATE machine SET value = json_set(value, '$.boot', 'last') WHERE key = 'header'"
            )
        affinity.client.start_agent()
        db = affinity.until("db.0", state="running", cpus=before["db.0"]["cpus"])
        affinity.until("job.0", state="lost", pid=None)
        affinity.down()
        assert db["pid"] not in strangers
        assert [cpus_of(pid) for pid in strangers if is_alive(pid)] == [affinity.both] * 2
