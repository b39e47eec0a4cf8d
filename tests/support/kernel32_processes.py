"""The processes and threads of the stand-in for kernel32."""
# ruff: noqa: N802

import ctypes
from dataclasses import dataclass, field

from corelot.host.enforcer import ProcessId
from tests.support.kernel32_jobs import FailedError, FakeJob, field_of, fill, only_fields
from tests.support.kernel32_security import check_access
from tests.support.windows_machines import affinities, laid_out, masks_of


@dataclass(eq=False)
class Thread:
    masks: dict


@dataclass(eq=False)
class Process:
    pid: int
    started: int
    threads: dict
    job: FakeJob | None = None
    alive: bool = True
    priority: int = 0x20
    disk_and_memory: dict = field(default_factory=lambda: {33: 2, 39: 5})
    """Their priorities, by information class."""
    modules: tuple = ()
    suspensions: int = 0
    memory: int = 0
    node: int | None = None
    elevated: bool = False
    descriptor: str = ""
    handles: dict = field(default_factory=dict)

    @property
    def identity(self):
        return ProcessId(self.pid, self.started)


class ProcessFunctions:
    """A part of `Kernel32`."""

    def OpenProcess(self, rights, inherit, pid):
        if not self.processes[pid].alive:
            raise FailedError(87)
        check_access(self.caller, self.processes[pid], to_change=rights & ~0x101001)
        return self._handle(self.processes[pid], rights | 0x1000 * bool(rights & 0x400))

    def GetProcessTimes(self, process, created, *others):
        assert [len(each) for each in others] == [8, 8, 8]
        fill(created, laid_out(8, (0, 8, self._get(process, Process, 0x1000).started)))

    def WaitForMultipleObjects(self, number, handles, for_all, milliseconds):
        assert (number, milliseconds) == (1, 0)
        return 258 * self._get(field_of(handles, 0, 8), Process, 0x100000).alive

    def TerminateProcess(self, process, status):
        self.end(self._get(process, Process, 0x1))

    def NtSuspendProcess(self, handle):
        self._get(handle, Process, 0x800).suspensions += 1

    def NtResumeProcess(self, handle):
        process = self._get(handle, Process, 0x800)
        process.suspensions = max(process.suspensions - 1, 0)

    def GetPriorityClass(self, process):
        return self._get(process, Process, 0x1000).priority

    def SetPriorityClass(self, process, priority):
        self._get(process, Process, 0x200).priority = priority

    def NtSetInformationProcess(self, process, kind, value, size):
        assert size == len(value) == 4
        self._get(process, Process, 0x200).disk_and_memory[kind] = field_of(value, 0, 4)

    def K32GetProcessMemoryInfo(self, handle, counters, size):
        assert size == len(counters) == 80
        memory = self._get(handle, Process, 0x1000).memory
        fill(counters, laid_out(80, (8, 8, 9 * memory), (16, 8, memory), (72, 8, 2 * memory)))

    def GetStdHandle(self, which):
        return {-10: 101, -11: 102, -12: 103}[which]

    def SetHandleInformation(self, handle, mask, flags):
        assert (mask, flags) == (1, 1)

    def InitializeProcThreadAttributeList(self, listed, most, flags, size):
        if listed is None:
            fill(size, laid_out(8, (0, 8, 24 + 24 * most)))
            raise FailedError(122)
        assert len(listed) == 24 + 24 * most
        self._attributes[ctypes.addressof(listed)] = {}

    def UpdateProcThreadAttribute(self, listed, flags, attribute, value, size, *reserved):
        assert size == len(value) == {0x2000D: 8, 0x20004: 2}[attribute]
        self._attributes[ctypes.addressof(listed)][attribute] = field_of(value, 0, size)

    def DeleteProcThreadAttributeList(self, listed):
        del self._attributes[ctypes.addressof(listed)]

    def CreateProcessW(self, program, line, _p, _t, inherit, flags, env, cwd, startup, created):
        assert (inherit, flags & ~0x60, len(created)) == (True, 0x80400, 24)
        *fixed, listed = only_fields(
            startup.raw, 112, (0, 4), (60, 4), (80, 8), (88, 8), (96, 8), (104, 8)
        )
        assert fixed == [112, 0x100, 101, 102, 103]
        attributes, block = self._attributes[listed], env.raw.decode("utf-16-le")
        assert block.endswith("\0\0")
        if 0x20004 in attributes and "preferred node" in self.refused:
            raise FailedError(87)
        child = self.new_process(self._get(attributes[0x2000D], FakeJob, 0x1))
        child.priority, child.node = flags & 0x60, attributes.get(0x20004)
        child.disk_and_memory = dict(self.caller.disk_and_memory)
        child.line, child.variables = line, block[:-2].split("\0")
        fill(created, laid_out(24, (0, 8, self._handle(child)), (8, 8, self._handle(Thread({})))))

    # Threads.

    def CreateToolhelp32Snapshot(self, flags, pid):
        if flags == 0x18:
            return self._handle(list(self.processes[pid].modules))
        assert flags == 4
        living = (each for each in self.processes.values() if each.alive)
        return self._handle([(thread, each.pid) for each in living for thread in each.threads])

    def Thread32Next(self, snapshot, entry):
        assert len(entry) == field_of(entry, 0, 4) == 28
        if not (left := self._get(snapshot, list)):
            raise FailedError(18)
        thread, pid = left.pop(0)
        fill(entry, laid_out(28, (0, 4, 28), (8, 4, thread), (12, 4, pid)))

    Thread32First = Thread32Next

    def Module32NextW(self, snapshot, entry):
        assert len(entry) == field_of(entry, 0, 4) == 1080
        if not (left := self._get(snapshot, list)):
            raise FailedError(18)
        fill(entry, laid_out(48, (0, 4, 1080)) + f"{left.pop(0)}\0".encode("utf-16-le"))

    Module32FirstW = Module32NextW

    def OpenThread(self, rights, inherit, thread):
        [owner] = (each for each in self.processes.values() if thread in each.threads)
        return self._handle(owner.threads[thread], rights)

    def GetThreadGroupAffinity(self, thread, affinity):
        fill(affinity, affinities(self._get(thread, Thread, 0x40).masks))

    def SetThreadGroupAffinity(self, thread, affinity, previous):
        mask, group = only_fields(affinity.raw, 16, (0, 8), (8, 2))
        assert 0 != mask == mask & masks_of(self.layout.cpus)[group]
        self._get(thread, Thread, 0x20).masks = {group: mask}
