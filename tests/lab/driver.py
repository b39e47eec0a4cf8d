"""Drive an agent through its socket where it can be done: in the guest a command takes seconds."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.model.cpuset import CpuSet
from tests.lab.forked_agent import fork_agent
from tests.lab.kernel_view import cpus_of
from tests.lab.machine import UID
from tests.support.live import SLEEP, Corelot, eventually, is_alive

FAMILY = ["sh", "-c", "sleep 600 & wait"]


class Driver(Corelot):
    def __init__(self, folder, uid):
        exec_command = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        super().__init__(folder, exec_command if uid else ())
        self._uid, self._client = uid, Client(Home(self.home))

    @contextmanager
    def inside(self, cgroup):
        """Start commands in this cgroup."""
        outside = self.prefix
        self.prefix = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', cgroup, *outside]
        try:
            yield
        finally:
            self.prefix = outside

    def start_agent(self, *, inside=None, **settings):
        if not self.has_agent():
            fork_agent(self._client.home, {"agent": settings}, self._uid, inside)
        return self.status()["agent"]

    def restart_agent(self):
        """Start one with the settings that the last had."""
        fork_agent(self._client.home, {}, self._uid, None)

    def has_agent(self):
        with self._as_owner():
            return self._client.is_running()

    def status(self):
        return self._request("GET", "/v1/status")

    def submit(self, *workloads, **sections):
        """Apply workloads, and return the status. One with no command sleeps."""
        listed = [{"command": SLEEP, **workload} for workload in workloads]
        return self.send(workloads=listed, **sections)

    def send(self, **sections):
        return self._request("POST", "/v1/apply", sections)

    def launch(self, name, **keys):
        """Start one instance, and return its pid."""
        status = self.submit({"name": name, **keys})
        assert status["placed"].get(f"{name}.0", {}).get("state") == "running", status
        return status["placed"][f"{name}.0"]["pid"]

    def stop(self, *names):
        self._request("POST", "/v1/stop", {"names": names})

    def stop_all(self):
        status = self.status()
        if names := [*status["placed"], *status["unplaced"]]:
            self.stop(*names)

    def take_down(self):
        pid = self.status()["agent"]["pid"]
        self._request("POST", "/v1/down", {})
        eventually(lambda: not is_alive(pid))

    def cpus(self, name):
        return CpuSet.parse(self.instance(name)["cpus"])

    def until_enforced(self, name, *pids):
        """Wait until the processes have exactly the instance's CPUs, and return those."""
        seen = eventually(
            lambda: [self.cpus(name), *map(cpus_of, pids)], lambda sets: len(set(sets)) == 1
        )
        return seen[0]

    def _request(self, *arguments):
        with self._as_owner():
            return self._client.request(*arguments)

    @contextmanager
    def _as_owner(self):
        os.seteuid(self._uid)
        try:
            yield
        finally:
            os.seteuid(0)


@contextmanager
def fresh_home(*, as_user):
    """Afterwards, take down what still runs in it."""
    uid = UID if as_user else 0
    with tempfile.TemporaryDirectory(prefix="corelot-test-") as name:
        os.chown(name, uid, uid)
        driver = Driver(Path(name), uid)
        yield driver
        log = driver.home / "agent.log"
        logged = log.read_text() if log.exists() else ""
        print(logged)
        if driver.has_agent():
            driver.take_down()
        assert "Traceback" not in logged
