"""A strict stand-in for the parts of Windows that Wine does not have.

It knows the structures by their offsets, and fails the test on any stray byte, closed handle or
missing right. A job's name goes with its last handle, and what an elevated process makes is closed
to others unless it says otherwise. Methods have the names of the functions.
"""
# ruff: noqa: N802

import ctypes
from dataclasses import dataclass
from itertools import count

from corelot.model.quantity import GIB
from tests.support.kernel32_jobs import FailedError, FakeJob, field_of, fill
from tests.support.kernel32_processes import Process, ProcessFunctions, Thread
from tests.support.kernel32_security import SecurityFunctions, check_access
from tests.support.windows_machines import laid_out, masks_of

SELF, ALL_RIGHTS = 2**64 - 1, 0x1FFFFF


@dataclass(eq=False)
class Event:
    name: str
    elevated: bool
    is_set: bool = False


class Kernel32(ProcessFunctions, SecurityFunctions):
    def __init__(self, layout):
        self.layout, self.memory = layout, 64 * GIB
        self.free = dict.fromkeys(layout.nodes, 20 * GIB)
        self.refused, self.privileged, self.around = set(), True, None
        self.processes, self.calls, self.writes = {}, [], []
        self._ids, self._attributes, self._error = count(4, 4), {}, 0
        self.elevated = False  # Of the processes to come.
        self.caller = self.new_process()

    def invoke(self, function, arguments):
        self.calls.append(function)
        self._error = 0
        try:
            result = getattr(self, function)(*arguments)
        except FailedError as error:
            return 0, error.args[0]
        return int(not function.startswith("Nt")) if result is None else result, self._error

    def new_process(self, job=None, threads=1):
        first_group = {0: masks_of(self.layout.cpus)[0]}
        made = {next(self._ids): Thread(first_group) for _ in range(threads)}
        process = Process(pid := next(self._ids), 10**17 + pid, made, job, elevated=self.elevated)
        self.processes[pid] = process
        return process

    def end(self, process):
        process.alive = False
        process.handles.clear()

    def members(self, job):
        return [each for each in self.processes.values() if each.alive and each.job is job]

    def named(self, name):
        return self._by_name().get(name)

    def _by_name(self):
        held = (thing for each in self.processes.values() for thing, _ in each.handles.values())
        return {each.name: each for each in held if isinstance(each, FakeJob | Event) and each.name}

    def pipe_to(self, client):
        return self._handle((client,))

    def _handle(self, thing, rights=ALL_RIGHTS, holder=None):
        (holder or self.caller).handles[handle := next(self._ids)] = thing, rights
        return handle

    def _get(self, handle, kind, right=0):
        thing, rights = (self.caller, ALL_RIGHTS) if handle == SELF else self.caller.handles[handle]
        assert isinstance(thing, kind)
        assert rights & right == right
        return thing

    def CloseHandle(self, handle):
        del self.caller.handles[handle]

    def DuplicateHandle(self, source, handle, target, copy, rights, inherit, options):
        assert (source, inherit, options, len(copy)) == (SELF, False, 0, 8)
        self._handle(self._get(handle, (FakeJob, Event)), rights, self._get(target, Process, 0x40))

    def GetNamedPipeClientProcessId(self, pipe, pid):
        fill(pid, laid_out(4, (0, 4, self._get(pipe, tuple)[0].pid)))

    # Events, and the names of objects.

    def CreateEventW(self, attributes, manual, initial, name):
        return self._handle(Event(name, self.caller.elevated))

    def OpenEventW(self, rights, inherit, name):
        if not (event := self.named(name)):
            raise FailedError(2)
        return self._handle(event, rights)

    def SetEvent(self, handle):
        self._get(handle, Event, 0x2).is_set = True

    def NtOpenDirectoryObject(self, handle, rights, attributes):
        fill(handle, laid_out(8, (0, 8, self._handle([*self._by_name()], rights))))

    def NtQueryDirectoryObject(self, handle, entry, size, single, restart, position, length):
        if not (names := self._get(handle, list, 0x1)):
            return 0x8000001A
        name = names.pop().removeprefix("Global\\").encode("utf-16-le")
        fill(entry, laid_out(32, (0, 2, len(name)), (8, 8, ctypes.addressof(entry) + 32)) + name)
        return 0

    # The machine.

    def GetLogicalProcessorInformationEx(self, relation, buffer, length):
        assert relation == 0xFFFF
        data, room = b"".join(self.layout.records()), field_of(length, 0, 4)
        assert room == len(buffer or b"")
        fill(length, laid_out(4, (0, 4, len(data))))
        if room < len(data):
            raise FailedError(122)
        fill(buffer, data)

    def GetActiveProcessorCount(self, group):
        cpus = self.layout.cpus
        return len(cpus) if group == 0xFFFF else masks_of(cpus)[group].bit_count()

    def GetActiveProcessorGroupCount(self):
        return 0xDEAD0000 | len(masks_of(self.layout.cpus))  # Only the low half is defined.

    def GlobalMemoryStatusEx(self, status):
        assert status.raw == laid_out(64, (0, 4, 64))
        fill(
            status, laid_out(64, (0, 4, 64), (8, 8, self.memory), (16, 8, sum(self.free.values())))
        )

    def GetNumaAvailableMemoryNodeEx(self, node, free):
        fill(free, laid_out(8, (0, 8, self.free[node])))

    def NtQuerySystemInformationEx(self, kind, asked, asked_size, buffer, size, length):
        """CPU n has been idle for n seconds."""
        group = field_of(asked, 0, 2)
        cpus = [cpu for cpu in self.layout.cpus if cpu // 64 == group]
        assert (kind, asked_size, size) == (8, 2, 48 * len(cpus))
        fill(buffer, b"".join(laid_out(48, (0, 8, cpu * 10**7), (8, 8, 1)) for cpu in cpus))
        fill(length, laid_out(4, (0, 4, size)))

    # Jobs.

    def CreateJobObjectW(self, attributes, name):
        existing = name and self.named(name)
        self._error = 183 if existing else 0
        return self._handle(existing or FakeJob(self, name, self._descriptor_in(attributes)))

    def OpenJobObjectW(self, rights, inherit, name):
        if not (job := self.named(name)):
            raise FailedError(2)
        check_access(self.caller, job, to_change=True)
        return self._handle(job, rights)

    def SetInformationJobObject(self, handle, kind, buffer, size):
        assert size == len(buffer)
        if kind in self.refused:
            raise FailedError(87)
        (job := self._get(handle, FakeJob, 0x2)).set(kind, buffer.raw)
        self.writes.append((job, kind, buffer.raw))

    def QueryInformationJobObject(self, handle, kind, buffer, size, length):
        assert size == len(buffer)
        job = self._get(handle, FakeJob, 0x4) if handle else self.around
        if not job or kind in self.refused:
            raise FailedError(87)
        fill(buffer, data := job.query(kind, size))
        fill(length, laid_out(4, (0, 4, len(data))))

    def IsProcessInJob(self, process, job, answer):
        inside = self._get(process, Process).job is self._get(job, FakeJob, 0x4)
        fill(answer, laid_out(4, (0, 4, inside)))

    def TerminateJobObject(self, handle, status):
        for member in self.members(self._get(handle, FakeJob, 0x8)):
            self.end(member)
