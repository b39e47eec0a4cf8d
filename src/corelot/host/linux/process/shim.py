"""The shim: one small process for each home, which outlives the agent.

It is the parent of the workloads, so it learns their exit statuses. It copies their output from
pipes to the logs. And when an agent goes that may have paused work, it runs the command that
resumes that. It ends when it has nothing left to look after.

A shim serves agents of later versions too, so its requests may only grow. A bare interpreter runs
it: import nothing that needs a package.
"""

import fcntl
import marshal
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from corelot.host.linux.process.log_writer import LogWriter

SOCKET, PIPES = "shim.sock", "pipes"
SPAWN, FLUSH, ON_AGENT_EXIT = "spawn", "flush", "on_agent_exit"
MOST_BYTES, MOST_DESCRIPTORS, BACKLOG = 1 << 16, 8, 1024

# Reading in rounds makes a talkative workload cheap, and holds floods to about 5% of a CPU.
_LEAST_PAUSE, _LONGEST_PAUSE, _PAUSE_PER_SECOND_OF_WORK = 0.02, 0.5, 19
_PIPE_BYTES, _BUSY_BYTES = 1 << 20, 32 << 10
_RETRY_SECONDS, _NEXT_AGENT_SECONDS, _LAST_RETRY_SECONDS = 1.0, 1.0, 600.0
_MOST_UNWRITTEN_LOGS = 64


class _Output:
    """The named pipes that workloads write to, each copied to the log of the same name."""

    def __init__(self, folder: str, logs: str, limit: int) -> None:
        self._folder, self._logs, self._limit = folder, logs, limit
        self.names: dict[int, str] = {}
        self.readable = select.epoll()
        self.unwritten: dict[str, LogWriter] = {}
        for name in os.listdir(folder):  # Those of a shim that was killed.
            with suppress(OSError):
                self._copy(self._open(name))

    def create(self, name: str) -> int:
        """Return the workload's end."""
        path = f"{self._folder}/{name}"
        with suppress(FileNotFoundError):
            os.unlink(path)
        os.mkfifo(path)
        os.chmod(path, 0o622)  # So that any user can open /dev/stdout. The folder keeps others out.
        # It is a reader too, so it gets no SIGPIPE if the shim is killed. It waits for the next.
        end = os.open(path, os.O_RDWR)
        pipe = self._open(name)
        LogWriter(f"{self._logs}/{name}.log", self._limit).create()
        if os.geteuid() == 0:  # For other users, large pipes count against a limit.
            _enlarge(pipe)
        return end

    def copy_all(self) -> None:
        for pipe, _ in self.readable.poll(0):
            self._copy(pipe)

    def flush(self, name: str) -> None:
        for pipe in [pipe for pipe, its in self.names.items() if its == name]:
            if self._copy(pipe):
                self._copy(pipe)  # To see its end.

    def retry(self) -> None:
        for name in list(self.unwritten):
            self._write(name, b"")

    def _open(self, name: str) -> int:
        pipe = os.open(f"{self._folder}/{name}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.flock(pipe, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A shim that was replaced keeps it.
        except OSError:
            os.close(pipe)
            raise
        self.names[pipe] = name
        self.readable.register(pipe, select.EPOLLIN)
        return pipe

    def _copy(self, pipe: int) -> bool:
        try:
            data = os.read(pipe, _PIPE_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._close(pipe)
            return False
        if len(data) >= _BUSY_BYTES:
            _enlarge(pipe)
        self._write(self.names[pipe], data)
        return True

    def _write(self, name: str, data: bytes) -> None:
        log = self.unwritten.pop(name, None) or LogWriter(f"{self._logs}/{name}.log", self._limit)
        log.write(data)
        if log.unwritten:
            self.unwritten[name] = log
            if len(self.unwritten) > _MOST_UNWRITTEN_LOGS:
                del self.unwritten[next(iter(self.unwritten))]

    def _close(self, pipe: int) -> None:
        path = f"{self._folder}/{self.names.pop(pipe)}"
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(pipe)):
                os.unlink(path)
        self.readable.unregister(pipe)
        os.close(pipe)


class _Children:
    """Each workload that ends leaves a file with its status, named after its pid and start time."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.started: dict[int, int] = {}
        self.unwritten: dict[str, int] = {}
        self.resumer: int | None = None
        """The process that resumes paused work. It is no workload."""

    def spawn(self, command: list[str], descriptors: dict[int, int]) -> tuple[int, int]:
        """`descriptors` has ours by the number that each is to have."""
        spare = max(*descriptors, *descriptors.values()) + 1
        copies = {n: fcntl.fcntl(d, fcntl.F_DUPFD_CLOEXEC, spare) for n, d in descriptors.items()}
        try:
            actions = [(os.POSIX_SPAWN_DUP2, copy, number) for number, copy in copies.items()]
            pid = os.posix_spawn(command[0], command, os.environ, file_actions=actions)
        finally:
            for copy in copies.values():
                os.close(copy)
        with open(f"/proc/{pid}/stat", "rb") as stat:
            self.started[pid] = int(stat.read().rpartition(b")")[2].split()[19])
        return pid, self.started[pid]

    def reap(self) -> None:
        """The file comes first, so the agent finds either that or the zombie."""
        self._write()
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if (started := self.started.pop(ended.si_pid, None)) is not None:
                    by_signal = ended.si_code != os.CLD_EXITED
                    self.unwritten[f"{ended.si_pid}-{started}"] = ended.si_status + 128 * by_signal
                    self._write()
                if os.waitpid(ended.si_pid, 0)[0] == self.resumer:
                    self.resumer = None

    def kill_resumer(self) -> None:
        if self.resumer:
            os.kill(self.resumer, signal.SIGKILL)
            os.waitpid(self.resumer, 0)
            self.resumer = None

    def _write(self) -> None:
        for name, status in list(self.unwritten.items()):
            with suppress(OSError):
                os.mkdir(self._folder)  # It may have been deleted.
            with suppress(OSError):
                with open(f"{self._folder}/{name}", "wb") as file:
                    file.write(b"%d\n" % status)
                del self.unwritten[name]


class _Shim:
    def __init__(self, listener: socket.socket, output: _Output, children: _Children) -> None:
        self._listener, self._output, self._children = listener, output, children
        self._connections: dict[int, socket.socket] = {}
        self._agent: socket.socket | None = None
        self._on_agent_exit: list[str] = []
        self._next_round = self._next_retry = self._agent_is_gone_at = 0.0
        self._signals, to_us = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(to_us, warn_on_full_buffer=False)
        # Not even a TERM may cut the workloads' last output short.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def run(self) -> None:
        self._step()  # The agent that started it has connected already.
        needed_at = time.monotonic()
        while True:
            if self._connections or self._children.started or self._output.names or self._is_due():
                self._step()
                needed_at = time.monotonic()
            elif self._has_unwritten() and time.monotonic() < needed_at + _LAST_RETRY_SECONDS:
                self._step()
            else:
                return

    def _has_unwritten(self) -> bool:
        return bool(self._output.unwritten or self._children.unwritten)

    def _is_due(self) -> bool:
        return bool(self._on_agent_exit) and self._agent is None

    def _step(self) -> None:
        for descriptor in self._wait():
            if descriptor == self._listener.fileno():
                connection = self._listener.accept()[0]
                self._connections[connection.fileno()] = connection
            elif descriptor == self._signals:
                os.read(self._signals, MOST_BYTES)
                self._children.reap()
            elif descriptor in self._connections:
                self._serve(self._connections[descriptor])
            else:
                began = time.process_time()
                self._output.copy_all()
                pause = (time.process_time() - began) * _PAUSE_PER_SECOND_OF_WORK
                self._next_round = time.monotonic() + min(max(pause, _LEAST_PAUSE), _LONGEST_PAUSE)
        now = time.monotonic()
        if now >= self._next_retry:
            self._next_retry = now + _RETRY_SECONDS
            self._output.retry()
            self._children.reap()
        if self._is_due() and now >= self._agent_is_gone_at:
            command, self._on_agent_exit = self._on_agent_exit, []
            with suppress(OSError):
                self._children.resumer = os.posix_spawn(command[0], command, os.environ)

    def _wait(self) -> list[int]:
        now, poll = time.monotonic(), select.poll()
        rests = now < self._next_round
        pipes = () if rests else (self._output.readable.fileno(),)
        for descriptor in (self._listener.fileno(), self._signals, *self._connections, *pipes):
            poll.register(descriptor, select.POLLIN)
        deadlines = (
            (rests, self._next_round),
            (self._has_unwritten(), self._next_retry),
            (self._is_due(), self._agent_is_gone_at),
        )
        waits = [max(when - now, 0) * 1000 for applies, when in deadlines if applies]
        return [descriptor for descriptor, _ in poll.poll(min(waits, default=None))]

    def _serve(self, connection: socket.socket) -> None:
        message, descriptors = b"", list[int]()
        with suppress(OSError):
            message, descriptors, _, _ = socket.recv_fds(connection, MOST_BYTES, MOST_DESCRIPTORS)
        try:
            if message:
                self._answer(connection, message, descriptors)
            else:
                self._hang_up(connection)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _answer(self, connection: socket.socket, message: bytes, descriptors: list[int]) -> None:
        kind, *arguments = marshal.loads(message)
        reply: tuple[int, int] | str | None = None
        if kind == ON_AGENT_EXIT:  # The agent keeps this connection open, and awaits no reply.
            self._agent, [self._on_agent_exit] = connection, arguments
            if _peer_of(connection) != self._children.resumer:
                self._children.kill_resumer()  # It came too late, and would outlast `down`.
            return
        if kind == SPAWN:
            command, name, numbers = arguments
            reply = self._spawn(command, name, dict(zip(numbers, descriptors, strict=False)))
        elif kind == FLUSH:
            self._children.reap()
            self._output.flush(*arguments)
        with suppress(OSError):
            connection.send(marshal.dumps(reply))

    def _spawn(
        self, command: list[str], name: str, passed: dict[int, int]
    ) -> tuple[int, int] | str:
        """Return the pid and start time, or else why there are none."""
        try:
            for descriptor in passed.values():
                os.set_inheritable(descriptor, False)
            output = self._output.create(name)
            try:
                return self._children.spawn(command, {1: output, 2: output, **passed})
            finally:
                os.close(output)
        except OSError as error:
            return f"{error.filename}: {error.strerror}" if error.filename else str(error)

    def _hang_up(self, connection: socket.socket) -> None:
        if connection is self._agent:  # The next one may be on its way, as after a restart.
            self._agent, self._agent_is_gone_at = None, time.monotonic() + _NEXT_AGENT_SECONDS
        del self._connections[connection.fileno()]
        connection.close()


def _peer_of(connection: socket.socket) -> int:
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # The pid comes first.


def _enlarge(pipe: int) -> None:
    with suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def main() -> None:
    """The arguments are three folders, the size limit of a log, and the listening socket."""
    os.setsid()  # Not through posix_spawn, which cannot in some builds, such as conda's.
    runtime, exits, logs, limit, descriptor = sys.argv[1:]
    for inherited in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if inherited > int(descriptor):
                os.close(inherited)
    os.umask(0o077)
    # systemd-tmpfiles spares a folder that is locked.
    fcntl.flock(os.open(runtime, os.O_RDONLY), fcntl.LOCK_SH)
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    listener.listen(BACKLOG)  # Again, so that the kernel tells later agents our pid.
    output = _Output(f"{runtime}/{PIPES}", logs, int(limit))
    _Shim(listener, output, _Children(exits)).run()
