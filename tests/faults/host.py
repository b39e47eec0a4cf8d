"""A stand-in for the operating system: processes, CPUs and a disk, all of which can fail."""

import asyncio
import errno
import os
import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from unittest.mock import AsyncMock

from corelot.advise.usage import Usage
from corelot.host.enforcer import AGENT, EnforceResult, ProcessId
from corelot.host.launcher import ExitRecords
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import CorelotError
from corelot.model.quantity import GIB
from corelot.model.topology import Topology
from tests.support.machines import even, without

MACHINE = even(memory=8 * GIB)
FIRST_THREADS = CpuSet.parse("0-7")


class Crash(asyncio.CancelledError):
    """Nothing catches this, as nothing catches KILL."""


@dataclass(eq=False)
class Process:
    """A whole tree. It is a stranger's until it has a name."""

    id: ProcessId
    name: str = ""
    command: tuple = ()
    cpus: CpuSet = EMPTY
    paused: bool = False
    tampered: bool = False
    alive: bool = True
    orphans: bool = False
    """The main process has ended, and others have not."""
    status: int | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, status, *, orphans=False):
        if self.alive:
            self.alive, self.status, self.orphans = False, status, orphans
            self.ended.set()


class Host:
    """It has the functions of `corelot.host.platform` that an agent calls."""

    def __init__(self, chance, witness):
        self.chance, self.witness = chance, witness
        self.processes, self.boots, self._last_pid = {}, 0, 0
        self.topology: Topology = MACHINE
        self.failing = Counter()
        """The odds that a write to the `disk`, to the `kernel`, or a `fork` fails."""
        self.fuse, self.dead, self.on_crash = None, True, None
        self.memory_left = 8 * GIB

    def act(self):
        """Come before and after each effect of the agent's. Any of these can be its last."""
        if self.fuse is not None and not self.dead:
            self.fuse -= 1
            if self.fuse < 0:
                self.on_crash()
        if self.dead:
            raise Crash

    def fails(self, what):
        return self.chance.random() < self.failing[what]

    def spawn(self):
        self._last_pid = next(p for p in count(self._last_pid + 1) if p not in self.processes)
        process = Process(ProcessId(self._last_pid, 1))
        self.processes[process.id.pid] = process
        return process

    def living(self):
        self.processes = {p: e for p, e in self.processes.items() if e.alive or e.orphans}
        return list(self.processes.values())

    def reboot(self, *, smt):
        """Strangers get many of our pids, start times and all. Only the boot id tells."""
        reused = (each.id for each in self.living() if each.name and self.chance.random() < 0.7)
        self.processes = {each.pid: Process(each) for each in reused}
        self._last_pid, self.boots = 0, self.boots + 1
        self.set_online(MACHINE.cpus if smt else FIRST_THREADS)

    def set_online(self, cpus):
        if cpus != self.topology.cpus:
            self.topology = without(MACHINE, MACHINE.cpus - cpus)

    def boot_id(self):
        return f"boot-{self.boots}"

    def identify(self, pid):
        return ProcessId(pid, 1)

    def is_alive(self, process):
        return process.pid in self.processes and self.processes[process.pid].alive

    def pipe_readers(self, pids):
        return {}

    def watch(self, process):
        return Watch(self, process)

    def ask_to_stop(self, pid, stop_signal):
        self.act()
        process = self.ours(pid)
        if not process.paused and self.chance.random() < 0.8:  # The others ignore it.
            process.end(143)
            process.orphans = False

    def ours(self, pid):
        process = self.processes[pid]
        assert process.name, f"the agent touched {pid}, a stranger's process"
        return process

    def launcher(self, folders):
        return Launcher(self, folders)

    def open_enforcer(self, name, **_):
        return Enforcer(self)

    def live_machine(self):
        return Machine(self)

    def unused_seconds(self):
        return {}

    def on_ending_signal(self, callback):
        self.terminate = callback

    def connection_class(self):
        host = self

        class Connection(sqlite3.Connection):
            def execute(self, statement, *values):
                harmless = statement.replace("synchronous = FULL", "synchronous = OFF")
                return super().execute(harmless, *values)

            def __exit__(self, *error):
                try:
                    host.act()
                    if host.fails("disk"):
                        full = sqlite3.OperationalError("database or disk is full")
                        full.sqlite_errorcode = sqlite3.SQLITE_FULL
                        raise full
                except BaseException:
                    self.rollback()
                    raise
                super().__exit__(*error)
                host.act()

        return Connection


SYSTEM = (
    *("boot_id", "identify", "is_alive", "watch", "pipe_readers", "launcher", "open_enforcer"),
    *("live_machine", "unused_seconds", "on_ending_signal"),
)


@dataclass
class Machine:
    host: Host

    def topology(self, cpus, nodes):
        return self.host.topology


class Watch:
    def __init__(self, host, process):
        self._host, self.process = host, process
        self._found = host.processes.get(process.pid)

    @property
    def alive(self):
        return bool(self._found and self._found.alive)

    def ask_to_stop(self, stop_signal, pids):
        for pid in pids:
            self._host.ask_to_stop(pid, stop_signal)

    def kill(self):
        self._host.act()
        if self.alive:
            process = self._host.ours(self.process.pid)
            process.end(137, orphans=bool(process.command) and self._host.chance.random() < 0.3)

    async def ended(self):
        if self._found:
            await self._found.ended.wait()

    def exit_status(self):
        return self._found and self._found.status

    def close(self):
        pass


class Launcher:
    def __init__(self, host, folders):
        self._host, self.exit_records = host, ExitRecords(folders)
        self.run = self.flush = AsyncMock()
        self.on_agent_exit = self.follow_agent = self.close = lambda *_: None

    def check(self, order):
        return ""

    async def start_held(self, name, passed):
        self._host.act()
        if self._host.fails("fork"):
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        await asyncio.sleep(self._host.chance.uniform(0.01, 0.3))
        self._host.act()
        return Gate(self._host, self.exit_records)

    def prepare(self, workload, inherited, own):
        return workload, own["CORELOT_INSTANCE"]


class Gate:
    def __init__(self, host, notes):
        self._host, self._notes, self._process = host, notes, host.spawn()
        self._process.name = "a gate"
        self.handle = Watch(host, self._process.id)
        notes.discard(self._process.id)

    async def open(self, order):
        self._host.act()
        workload, name = order
        self._host.witness.starts(name, workload, self._process)
        self._process.command = workload.launch.command
        self._host.act()
        await asyncio.sleep(0.01)
        return ""

    def close(self):
        if self._process.alive and not self._process.command:
            (self._notes.held / str(self._process.id.pid)).touch()
            self._process.end(0)


class Enforcer:
    method, root, warnings = "stand-in", None, ()

    def __init__(self, host):
        self._host, self.trees = host, {}

    def usable(self):
        return self._host.topology.cpus, CpuSet.parse("0-1")

    def adopt(self, name, wanted):
        self.trees[name] = wanted.process.pid
        if self.members(name):
            self._host.ours(wanted.process.pid)

    async def enter(self, name, wanted):
        if name != AGENT:
            self.adopt(name, wanted)
            if problem := self.converge({name: wanted}).problems.get(name):
                raise CorelotError(f"cannot confine it: {problem}")
        return []

    def converge(self, wanted):
        outcome = EnforceResult()
        for name in sorted(filter(self.members, wanted)):
            process = self._host.ours(self.trees[name])
            settings = wanted[name].cpus or process.cpus, wanted[name].paused
            if settings != (process.cpus, process.paused):
                self._host.act()
                if self._host.fails("kernel"):
                    outcome.problems[name] = "Device or resource busy"
                    continue
                process.cpus, process.paused = settings
                outcome.changed.add(name)
            process.tampered = False
        outcome.routine = outcome.changed  # Nobody here fights back, so no truce is called for.
        return outcome

    def members(self, name):
        process = self._host.processes.get(self.trees.get(name))
        return [process.id.pid] if process and (process.alive or process.orphans) else []

    def unknown(self):
        return {}

    def oom_kills(self, name):
        return 0

    def kill(self, name):
        self._host.act()
        for process in map(self._host.ours, self.members(name)):
            process.end(137)
            process.orphans = False

    def release(self, name):
        self._host.act()
        if self._host.fails("kernel"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        assert not self.members(name), f"{name} was let go of while it had processes"
        self.trees.pop(name, None)

    def meter(self, name):
        return Meter(self._host.chance) if name in self.trees else None

    def protect(self, memory, *, limit_batch):
        pass

    def cgroup_folders(self, name):
        return {}

    def free_memory_and_total(self):
        return self._host.memory_left, 16 * GIB

    def close(self):
        self._host.act()


class Meter:
    def __init__(self, chance):
        self._chance, self._usage = chance, Usage()

    def read(self, now):
        if self._chance.random() < 0.1:
            cpu, wait = self._chance.choice([0, 0.2, 1, 4]), self._chance.choice([0, 0, 0, 2])
            self._usage = Usage(cpu, wait, memory=GIB // 4)
        return self._usage

    def cpu_clock(self, stack):
        return None
