"""The real agent, from its start to its end, on a stand-in host and a clock that skips ahead.

Requests go to its `CommandService`, and not through a socket. Its state file is real.
"""

import asyncio
import logging
import random
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count
from unittest.mock import AsyncMock, Mock, patch

from msgspec.structs import replace

from corelot.agent import daemon
from corelot.agent.features import host as features
from corelot.agent.home import Home
from corelot.agent.store.database import StoreError
from corelot.agent.store.open_or_recover import open_store
from corelot.agent.store.state_store import read_stored
from corelot.allocate.pools.advice import Advice, BadAdviceError, Block
from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.config.workloads import read_workload
from corelot.host.platform import platform
from corelot.model.cpuset import CpuSet
from corelot.model.errors import CorelotError
from corelot.model.quantity import GIB
from tests.faults.host import MACHINE, SYSTEM, Crash, Host
from tests.faults.invariants import Witness
from tests.support.clock import SkippingLoop

NAMES = [f"w{number}" for number in range(8)]
UPTIME_SECONDS = 60
RUN_SECONDS = 8  # The user gives up on a `run` whose victims cannot be stopped.
CALM_SECONDS = 100  # The longest back-off, admission's longest pause, and a stop's timeout.

KINDS = [
    {},
    {"pool": "a"},
    {"pool": "b", "numa": "bind", "memory": "3Gi"},
    {"qos": "system"},
    {"qos": "reclaimed"},
    {"qos": "reclaimed", "gang": True, "numa": "bind"},
    {"qos": "dedicated"},
    {"qos": "dedicated", "lend": True, "gang": True},
    {"qos": "dedicated", "numa": "bind", "whole_cores": True, "memory": "3Gi"},
    {"qos": "dedicated", "numa": "exclusive"},
]
ODDS = {
    "arrival": 40,
    "resize": 20,
    "removal": 20,
    "run": 8,
    "exit": 30,
    "advice": 20,
    "hotplug": 10,
    "drift": 4,
    "failure": 10,
    "relief": 16,
    "shortage": 2,
    "settings": 2,
    "crash": 5,
    "termination": 1,
    "damage": 1,
    "reboot": 1,
    "shutdown": 1,
    "calm": 1,
}


def simulate(folder, seed, steps):
    """Return how often each thing happened, or raise at the first invariant that breaks."""
    with asyncio.Runner(loop_factory=SkippingLoop) as runner, ExitStack() as patches:
        simulation = Simulation(Home(folder), random.Random(seed))
        host, loop = simulation.host, runner.get_loop()
        loop.now = UPTIME_SECONDS
        for owner, name, stand_in in (
            *((platform, name, getattr(host, name)) for name in SYSTEM),
            (time, "monotonic", loop.time),
            (sqlite3, "connect", partial(sqlite3.connect, factory=host.connection_class())),
            (daemon, "ApiServer", simulation.meet),
            (daemon._Daemon, "_listen", AsyncMock()),
            (daemon, "_open_host", lambda _, store, boot, **__: features.Host(store, boot)),
            (logging.getLogger("corelot"), "propagate", False),
            (logging, "lastResort", logging.NullHandler()),
        ):
            patches.enter_context(patch.object(owner, name, stand_in))
        loop.set_exception_handler(lambda _, context: simulation.unhandled.append(context))
        try:
            runner.run(simulation.play(steps))
        except Exception as error:
            error.add_note(f"seed {seed}, step {simulation.step}, after {simulation.recent[-12:]}")
            raise
        finally:
            runner.close()
        return simulation.tally


class Simulation:
    def __init__(self, home, chance):
        home.prepare()
        self.home, self.chance, self.witness = home, chance, Witness(home)
        self.host = self.witness.host = Host(chance, self.witness)
        self.host.on_crash = self._kill
        self.agent = self.service = None
        self.step, self.recent, self.tally, self.unhandled = 0, [], Counter(), []
        self._versions, self._stops = count(), []

    async def play(self, steps):
        self._driver = asyncio.current_task()
        script = random.Random(self.chance.random())  # The same, however the agent behaves.
        for self.step in range(steps):
            [event] = script.choices(list(ODDS), list(ODDS.values()))
            self.recent = [*self.recent[-20:], event]
            if not self.agent and self.chance.random() < 0.7:
                await self._start()
            if self.agent or event in ("exit", "hotplug", "damage", "reboot", "relief"):
                self.tally[event] += 1
                with suppress(Crash):
                    await getattr(self, event)()
            await self._wait(self.chance.choice([0, 0.001, 0.05, 0.3, 1.1]))
        await self._down()

    def meet(self, service, monitoring, leave, end):
        self.service, self._leave = service, leave
        service.controller.listeners.append(lambda _, new: self.witness.stores(new))
        return Mock()

    # What users do.

    async def arrival(self):
        """The name may be in use, so that anything can become anything else."""
        keys = {
            "replicas": self.chance.randint(1, 3),
            "type": self.chance.choice(["task", "service"]),
        }
        self._apply(self._workload(self.chance.choice(NAMES), **keys))

    async def resize(self):
        if asked := self.witness.asked:
            old = asked[self.chance.choice(sorted(asked))]
            indices = tuple(
                i for each in asked.values() if each.name == old.name for i in each.indices
            )
            request = replace(old.request, millicores=1000 * self.chance.randint(1, 9))
            self._apply(replace(old, request=request, indices=indices))

    async def removal(self):
        instances = self.service.controller.state.instances
        if name := instances and self.chance.choice(list(instances)):
            self.witness.unanswered = {n: w for n, w in self.witness.asked.items() if n != name}
            self._stops.append(stop := asyncio.create_task(self.service.stop([name])))
            await asyncio.sleep(0)
            if not stop.done():
                self.witness.asked = self.witness.unanswered
            elif not stop.cancelled() and stop.exception():
                self.witness.unanswered = None

    async def run(self):
        workload, process = self._workload(f"run{self.step}", type="task"), self.host.spawn()
        process.name = workload.instance_name(0)
        try:
            async with asyncio.timeout(RUN_SECONDS):
                await self.service.attach(workload, process.id.pid)
            process.command = workload.launch.command
        except (CorelotError, TimeoutError):
            self.tally["refused runs"] += 1
        finally:
            if not process.command:
                process.end(125)

    async def settings(self):
        state = self.service.controller.state
        section = {
            "reserved_cpus": self.chance.choice(["", "0", "0,8"]),
            "overlap": self.chance.random() < 0.7,
            "evict_after": "5s",
        }
        rules = {"max_starting": self.chance.choice(["0", "2"])}
        apply_request = read_apply_request({"agent": section, "auction": rules})
        with suppress(StoreError):
            self.service.apply((), apply_request.settings(state.settings))
        self.witness.forget_cpus()

    # What workloads and advisors do.

    async def exit(self):
        if running := [each for each in self.host.living() if each.command]:
            process = self.chance.choice(running)
            process.orphans = False
            process.end(self.chance.choice([0, 0, 1, 139]), orphans=self.chance.random() < 0.2)

    async def advice(self):
        """Most of it is bad."""
        choose, before = self.chance.choice, self.service.controller.state
        pools = ["share", "a", "b", "reclaim", "isolation-x"] * 3 + ["reserve"]
        sizes, nodes = [-1, 0, 99, *[1, 2, 3] * 4], [None, 0, 1]
        blocks = [
            Block(size=choose(sizes), numa_node=choose(nodes), pools=(pool,))
            for pool in self.chance.sample(pools, self.chance.randint(1, 3))
        ]
        members = choose([{}, {}, {choose([*before.instances, "nobody.0"]): choose(pools)}])
        try:
            self.service.advice_loop.offer(
                Advice(blocks=tuple(blocks), members=members, partial=choose([True, True, False]))
            )
        except (BadAdviceError, StoreError):
            self.tally["refused advice"] += 1
            assert self.service.controller.state is before

    # What the machine does.

    async def hotplug(self):
        online, cpu = self.host.topology.cpus, self.chance.choice(list(MACHINE.cpus))
        one_more, one_less = online | CpuSet.of([cpu]), online - CpuSet.of([cpu])
        whole_node = online - self.chance.choice(MACHINE.numa).cpus
        after = self.chance.choices([one_more, one_less, whole_node, MACHINE.cpus], [3, 8, 1, 2])
        self.host.set_online(after[0] or online)

    async def drift(self):
        if running := [each for each in self.host.living() if each.command]:
            process = self.chance.choice(running)
            process.cpus, process.tampered = MACHINE.cpus, True

    async def failure(self):
        what = self.chance.choice(["disk", "disk", "kernel", "fork"])
        self.host.failing[what] = self.chance.choice([0.3, 1])

    async def shortage(self):
        self.host.memory_left = GIB // 100

    async def relief(self):
        self.host.failing.clear()
        self.host.memory_left = 8 * GIB

    async def crash(self):
        self.host.fuse = self.chance.randrange(12)

    async def termination(self):
        self.host.terminate()
        await asyncio.wait([self.agent])

    async def damage(self):
        """Only while there is a spare that is up to date; without one, workloads are forgotten."""
        await self._end()
        if read_stored(self.home.spare).writes == read_stored(self.home.state).writes:
            for file in self.home.path.glob("state.db*"):
                file.write_bytes(self.chance.randbytes(self.chance.choice([0, 5000])))
            await self.relief()
            self.host.fuse = None
            await self._start()
            for file in self.home.path.glob("state.db.damaged*"):
                file.unlink()

    async def reboot(self):
        await self._end()
        self.host.reboot(smt=self.chance.random() < 0.6)

    async def shutdown(self):
        await self.relief()
        self.host.fuse = None
        await asyncio.wait_for(self.service.shut_down(), CALM_SECONDS)
        assert not [each for each in self.host.living() if each.command]
        await self.reboot()

    async def calm(self):
        await self.relief()
        self.host.fuse = None
        await self._wait(CALM_SECONDS)
        self.witness.check_calm(self.service)
        assert all(stop.done() for stop in self._stops), "`stop` never returns"

    def _workload(self, name, **keys):
        command = ["program", str(next(self._versions))]
        entry = {
            "name": name,
            "cpu": self.chance.randint(1, 3),
            **self.chance.choice(KINDS),
            **keys,
        }
        as_read = {key: str(e) if type(e) is int else e for key, e in entry.items()}
        return read_workload({**as_read, "command": command, "stop_timeout": "3s"})

    def _apply(self, workload):
        witness = self.witness
        others = {n: each for n, each in witness.asked.items() if each.name != workload.name}
        ours = {
            workload.instance_name(i): replace(workload, indices=(i,)) for i in workload.indices
        }
        witness.unanswered = others | ours
        try:
            self.service.apply([workload], self.service.controller.state.settings)
            witness.asked = witness.unanswered
        except StoreError:
            self.tally["failed requests"] += 1
        witness.unanswered = None

    async def _start(self):
        async def live():
            with closing(open_store(self.home)) as store:
                agent = daemon._Daemon(self.home, None, store, daemon.AgentOptions())
                await agent.run(read_apply_request({}), lambda _: ready.set_result(None))

        ready, self.host.dead = asyncio.get_running_loop().create_future(), False
        self.agent = asyncio.create_task(live())
        await asyncio.wait([self.agent, ready], return_when=asyncio.FIRST_COMPLETED)
        self.tally["starts"] += 1
        await self._wait(0)

    async def _wait(self, seconds):
        await asyncio.sleep(seconds)
        if self.agent and (self.host.dead or self.agent.done()):
            await self._end()
        assert not self.unhandled
        for stop in [each for each in self._stops if each.done()]:
            self._stops.remove(stop)
            with suppress(StoreError, asyncio.CancelledError):
                stop.result()
        if self.agent:
            self.witness.check_agent(self.service)
        else:
            self.witness.check_always()

    def _kill(self):
        self.host.dead, self.host.fuse = True, None
        for task in asyncio.all_tasks() - {self._driver}:
            task.cancel()

    async def _end(self):
        self._kill()
        while tasks := asyncio.all_tasks() - {self._driver}:
            await asyncio.wait(tasks)
        agent, self.agent = self.agent, None
        if agent and not agent.cancelled():
            with suppress(StoreError):  # It cannot start, or tidy up, without its disk.
                agent.result()
        self.witness.forget_cpus()

    async def _down(self):
        await self.relief()
        self.host.fuse = None
        if not self.agent:
            await self._start()
        await asyncio.wait_for(self.service.stop_all(), CALM_SECONDS)
        self._leave()
        await self.agent
        assert not [each for each in self.host.living() if each.name]
        assert not read_stored(self.home.state).instances
