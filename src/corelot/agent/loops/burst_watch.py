"""Read the CPU time of narrow pools many times a second, until one of them is full.

It runs in a thread, where a wake-up costs a third of one in the event loop.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from corelot.advise.bursts import NarrowPart
from corelot.advise.pool_load import PoolPart
from corelot.host.enforcer import Meter

_LOOK_SECONDS = 0.045
_MOST_CPU = 0.01  # With many services to read, it looks less often.


async def full_parts(
    parts: Mapping[PoolPart, NarrowPart], meters: Mapping[str, Meter], until: float
) -> list[PoolPart]:
    """Return none if none is full by that time."""
    stack, names = ExitStack(), {name for part in parts.values() for name in part.members}
    clocks = {n: clock for n in names & meters.keys() if (clock := meters[n].cpu_clock(stack))}
    if not clocks:
        return []
    (running := threading.Lock()).acquire()
    try:
        return await asyncio.to_thread(_watch, parts, clocks, until, running, stack)
    finally:
        running.release()


def _watch(
    parts: Mapping[PoolPart, NarrowPart],
    clocks: Mapping[str, Callable[[], float]],
    until: float,
    running: threading.Lock,
    stack: ExitStack,
) -> list[PoolPart]:
    with stack:
        began = time.thread_time()
        since, before = time.monotonic(), _read(clocks)
        pause = max((time.thread_time() - began) / _MOST_CPU, _LOOK_SECONDS)
        while until - since > _LOOK_SECONDS / 2:
            if running.acquire(timeout=min(pause, until - since)):
                break
            now, totals = time.monotonic(), _read(clocks)
            used = {n: (each - before.get(n, each)) / (now - since) for n, each in totals.items()}
            if full := [part for part, each in parts.items() if each.is_full(used)]:
                return full
            since, before = now, totals
    return []


def _read(clocks: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    totals = {}
    for name, clock in clocks.items():
        try:  # noqa: SIM105 - `suppress` would cost more than the reading.
            totals[name] = clock()
        except OSError:  # It has ended.
            pass
    return totals
