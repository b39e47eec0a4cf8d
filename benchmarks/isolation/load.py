"""An open-loop client for redis: it sends on schedule however late the answers are.

Latency counts from when a request was due, so a stall is charged to every request behind it.
"""

import gc
import os
import random
import select
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

RATE, KEYS, KEYS_PER_REQUEST = 1500, 400_000, 60
# Random keys of a set that is larger than the inner caches. The answer is one line.
SCRIPT = f"""
local size = 0
for i = 1, {KEYS_PER_REQUEST} do
  size = size + redis.call('STRLEN', 'key:' .. (ARGV[1] + i * 7919) % {KEYS})
end
return size"""
_TIMEOUT_SECONDS = 30


def command(*words: object) -> bytes:
    parts = [f"${len(str(word))}\r\n{word}\r\n" for word in words]
    return f"*{len(parts)}\r\n{''.join(parts)}".encode()


class Client:
    def __init__(self, port: int) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            try:
                self._socket = socket.create_connection(("127.0.0.1", port), _TIMEOUT_SECONDS)
                break
            except ConnectionRefusedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._ask("DEBUG", "POPULATE", KEYS)
        digest = self._ask("SCRIPT", "LOAD", SCRIPT).split()[1].decode()
        self._random = random.Random(1)  # Every arm gets the same arrivals.
        keys = (self._random.randrange(KEYS) for _ in range(8192))
        self._requests = [command("EVALSHA", digest, 0, key) for key in keys]
        self._socket.settimeout(None)

    def close(self) -> None:
        self._socket.close()

    def latencies(self, seconds: float) -> list[float]:
        """Send Poisson arrivals for so long, and return what each took."""
        taken: list[float] = []
        waiting: deque[float] = deque()
        due = time.perf_counter()
        end = due + seconds
        while due < end or waiting:
            while due < end and due <= time.perf_counter():
                self._socket.sendall(self._random.choice(self._requests))
                waiting.append(due)
                due += self._random.expovariate(RATE)
            pause = max(due - time.perf_counter(), 0) if due < end else _TIMEOUT_SECONDS
            if select.select([self._socket], [], [], pause)[0]:
                answers, now = self._socket.recv(65536), time.perf_counter()
                if not answers or b"-" in answers:
                    raise ConnectionError(f"redis answered {answers[:80]!r}")
                taken += [now - waiting.popleft() for _ in range(answers.count(b"\n"))]
            elif pause == _TIMEOUT_SECONDS:
                raise TimeoutError("redis does not answer")
        return taken

    def _ask(self, *words: object) -> bytes:
        self._socket.sendall(command(*words))
        if (answer := self._socket.recv(4096)).startswith(b"-"):
            raise ConnectionError(f"redis answered {answer!r}")
        return answer


@contextmanager
def as_if_remote(cpu: int) -> Iterator[None]:
    """Real clients are on other machines, where no neighbour of the service delays them."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        os.sched_setaffinity(0, cpus)
