"""Drive the real command against real processes, in a home of its own."""

import json
import os
import pwd
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import corelot
from corelot.model.cpuset import CpuSet
from tests.support.needs import need

PATIENCE = float(os.environ.get("CORELOT_TEST_PATIENCE", "20"))
SLEEP = ["sleep", "600"]


class Corelot:
    def __init__(self, folder, prefix=()):
        self.folder, self.home, self.prefix = folder, folder / "home", list(prefix)
        self.env = {**os.environ, "CORELOT_HOME": str(self.home)}

    def argv(self, *arguments):
        return [*self.prefix, sys.executable, "-m", "corelot", *map(str, arguments)]

    def __call__(self, *arguments, status=0, **options):
        options = {"env": self.env, "cwd": self.folder, "text": True, **options}
        done = subprocess.run(self.argv(*arguments), capture_output=True, **options)
        assert "Traceback" not in str(done.stderr), done.stderr
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def start(self, *arguments, **options):
        return subprocess.Popen(self.argv(*arguments), env=self.env, cwd=self.folder, **options)

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    def write(self, *workloads, **sections):
        """Write a file. A workload with no command sleeps."""
        path = self.folder / "workloads.json"
        listed = [
            each if {"pid", "domain"} & each.keys() else {"command": SLEEP, **each}
            for each in workloads
        ]
        path.write_text(json.dumps({"workloads": listed, **sections}))
        path.chmod(0o644)
        return path

    def apply(self, *workloads, status=0, **sections):
        return self.json("apply", self.write(*workloads, **sections), status=status)

    def send(self, *workloads, **sections):
        """Like `apply`, and quicker, since it starts no interpreter."""
        listed = [{"command": SLEEP, "cwd": str(self.folder), **each} for each in workloads]
        return self.client.request("POST", "/v1/apply", {"workloads": listed, **sections})

    def stop(self, *names):
        return self.client.request("POST", "/v1/stop", {"names": names})

    def log(self, instance):
        from corelot.cli.log_reader import LogReader

        return b"".join(LogReader(self.home / f"logs/{instance}.log").past(None)).decode()

    @property
    def client(self):
        """The way to the agent that starts no interpreter, if this user may take it."""
        from corelot.agent.client import Client
        from corelot.agent.home import Home

        client = Client(Home(Path(self.env["CORELOT_HOME"])))
        return None if self.prefix else client

    def status(self):
        client = self.client
        return client.status() if client and client.is_running() else self.json("status")

    def configure(self, settings):
        if client := self.client:
            client.start_agent({"agent": settings})
        else:
            self.apply(agent=settings)

    def down(self):
        from corelot.cli.commands.apply import take_down

        if (client := self.client) and client.is_running():
            take_down(client)
        else:
            self("down")

    def instance(self, name):
        return self.status()["placed"].get(name, {})

    def until(self, name, **wanted):
        """Wait until an instance's entry has these values, and return it."""
        return eventually(lambda: self.instance(name), lambda e: wanted.items() <= e.items())

    def kill_agent(self, number=signal.SIGKILL):
        pid = self.status()["agent"]["pid"]
        os.kill(pid, number)
        until_agent_ends(pid, self.client)


def until_agent_ends(pid, client):
    eventually(lambda: not is_alive(pid))
    if client:  # A fork of the agent holds its socket until its exec.
        eventually(lambda: not client.is_running())


@contextmanager
def corelot_as(user=None):
    """Give a fresh home, and afterwards take down all that was started in it."""
    with tempfile.TemporaryDirectory(prefix="corelot-test-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        made = Corelot(folder, _exec_command(user, folder) if user else ())
        try:
            yield made
        finally:
            made.down()
        from corelot.agent.home import Home

        assert user or not Home(Path(made.env["CORELOT_HOME"])).runtime.exists()
        log = made.home / "agent.log"
        assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()


def _exec_command(user, folder):
    need(os.geteuid() == 0 and shutil.which("setpriv"), "needs root and setpriv to change user")
    account = pwd.getpwnam(user)
    os.chown(folder, account.pw_uid, account.pw_gid)
    prefix = ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
    needed = Path(sys.executable).resolve(), Path(corelot.__file__)
    if all(parent.stat().st_mode & 0o001 for path in needed for parent in path.parents):
        return prefix
    # Python or the checkout is in root's private folder. This lets the user read, and no more.
    return [*prefix, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


def eventually(look, accept=bool, patience=0):
    deadline = time.monotonic() + max(PATIENCE, patience)
    while not accept(seen := look()):
        assert time.monotonic() < deadline, f"still {seen!r}"
        time.sleep(0.03)
    return seen


def proc(pid, name):
    return Path(f"/proc/{pid}/{name}").read_text()


def status_field(pid, key):
    [line] = (line for line in proc(pid, "status").splitlines() if line.startswith(f"{key}:"))
    return line.partition(":")[2].strip()


def cpus_of(pid):
    return str(CpuSet.parse(status_field(pid, "Cpus_allowed_list")))


def memory_policies(pid):
    """Return the policies of a process's mappings, as in `bind:1`."""
    return set(re.findall(r"^\S+ (\S+(?: \(many\)\S+)?)", proc(pid, "numa_maps"), re.MULTILINE))


def is_alive(pid):
    try:
        ended = status_field(pid, "State").startswith(("Z", "X"))
        # The state is the first thread's. Sockets and locks stay open until the last one ends.
        return not ended or int(status_field(pid, "Threads")) > 1
    except (FileNotFoundError, ProcessLookupError):
        return False


def parent_of(pid):
    return int(status_field(pid, "PPid"))


def shell(script):
    return ["sh", "-c", script]
