"""An open-loop client: it sends on schedule however late the answers are, and prints latencies.

Latency counts from when a request was due, so a stall is charged to every request behind it.
"""

import gc
import random
import select
import socket
import sys
import time
from collections import deque
from itertools import cycle

KEYS = 400_000
# Random keys of a set that is larger than the inner caches. The answer is one line.
_SCRIPT = f"""
local size = 0
for i = 1, 60 do
  size = size + redis.call('STRLEN', 'key:' .. (ARGV[1] + i * 7919) % {KEYS})
end
return size"""
_CONNECTIONS, _PRINT_SECONDS = 8, 0.02
_GIVEN_UP = 0.1  # A request that is this late counts as that slow, or the queue would never drain.


def redis_command(*words: object) -> bytes:
    parts = [f"${len(str(word))}\r\n{word}\r\n" for word in words]
    return f"*{len(parts)}\r\n{''.join(parts)}".encode()


def requests_for(protocol: str) -> tuple[list[bytes], bytes]:
    """Return some requests, and how each answer ends."""
    if protocol == "redis":
        keys = random.Random(1).sample(range(KEYS), 8192)
        return [redis_command("EVAL", _SCRIPT, 0, key) for key in keys], b"\r\n"
    return [b"GET /page HTTP/1.1\r\nHost: bench\r\nAccept-Encoding: gzip\r\n\r\n"], b"0\r\n\r\n"


def send_forever(protocol: str, port: int, rate: float) -> None:
    listed, ending = requests_for(protocol)
    requests, arrivals = cycle(listed), random.Random(1)
    free = [socket.create_connection(("127.0.0.1", port)) for _ in range(_CONNECTIONS)]
    busy: dict[socket.socket, float] = {}
    waiting: deque[float] = deque()
    taken: list[float] = []
    due = printed = time.perf_counter()
    while True:
        now = time.perf_counter()
        while due <= now:
            waiting.append(due)
            due += arrivals.expovariate(rate)
        while waiting and now - waiting[0] > _GIVEN_UP:
            taken.append(now - waiting.popleft())
        while waiting and free:
            busy[connection := free.pop()] = waiting.popleft()
            connection.sendall(next(requests))
        for connection in select.select(busy, [], [], max(due - time.perf_counter(), 0))[0]:
            if not (answer := connection.recv(1 << 16)) or answer.startswith(b"-ERR"):
                raise ConnectionError(f"the server answered {answer[:80]!r}")
            if answer.endswith(ending):
                taken.append(time.perf_counter() - busy.pop(connection))
                free.append(connection)
        if (taken and not busy and now - printed > _PRINT_SECONDS) or len(taken) > 200:
            print(*(round(each * 1e6) for each in taken), sep="\n", flush=True)
            taken, printed = [], now


if __name__ == "__main__":
    gc.disable()
    send_forever(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
