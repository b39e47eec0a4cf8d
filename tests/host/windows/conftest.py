import asyncio
import sys

import pytest

from corelot.host.enforcer import ResourceSpec
from corelot.host.environment import own_variables
from corelot.host.windows import platform, security, win32
from corelot.host.windows.job import exec_spec, spawn
from corelot.model.cpuset import CpuSet
from corelot.model.workload import Launch, Request, Workload
from tests.support.kernel32 import Kernel32
from tests.support.windows_machines import LAYOUTS


class Windows(Kernel32):
    """The stand-in, with an agent's enforcer and the shims that it would start."""

    def __init__(self, layout):
        super().__init__(layout)
        self.wanted, self.enforcer, self.inherited = {}, None, {}

    def start_agent(self):
        """Kill the last one, if there was one."""
        self.end(self.caller)
        self.caller = self.new_process()
        self.enforcer = platform.open_enforcer("corelot")
        for name, wanted in self.wanted.items():
            self.enforcer.adopt(name, wanted)
        return self.enforcer

    def run(self, name, cpus, policy="", *, request=None, launch=None, **more):
        """Return the command's process."""
        enforcer, keeper = self.enforcer or self.start_agent(), self.new_process()
        where = {"cpus": CpuSet.parse(cpus), "numa_nodes": CpuSet.parse("0")}
        self.wanted[name] = ResourceSpec(process=keeper.identity, **where, **more)
        asyncio.run(enforcer.enter(name, self.wanted[name]))
        launch = launch or Launch(command=(sys.executable,))
        workload = Workload(name=name, request=request or Request(), launch=launch)
        own = own_variables(name, cpus, "0", keeper.identity, policy)
        agent, self.caller = self.caller, keeper
        keeper.disk_and_memory = dict(self.inherited)
        security.show_to_all_our_logons()
        command = self._get(spawn.spawn(exec_spec.prepare(workload, {"PATH": "p"}, own)), object)
        self.caller, command.shim = agent, keeper
        return command


@pytest.fixture
def layout():
    return "2 x 48"


@pytest.fixture
def windows(monkeypatch, layout):
    made = Windows(LAYOUTS[layout])
    monkeypatch.setattr(win32, "invoke", made.invoke)
    return made
