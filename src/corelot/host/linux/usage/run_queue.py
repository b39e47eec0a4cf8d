"""How long threads stand in run queues."""

from collections.abc import Sequence
from typing import NamedTuple

from corelot.host.linux import pseudofs

THREADS_PER_READING = 128  # One file each. More than these take turns.


class _Seen(NamedTuple):
    time: float
    waited: float
    rate: float = 0.0


class ThreadWaits:
    """Sums the run-queue wait of threads that come and go."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self._listed: set[int] | None = None

    def read(self, threads: Sequence[int], since: float, now: float) -> float | None:
        """Return their wait in CPUs, or None if the kernel does not count it."""
        known, self._listed = self._listed, set(threads)
        self._seen = {thread: self._seen[thread] for thread in threads if thread in self._seen}
        never = _Seen(float("-inf"), 0.0)
        for thread in sorted(threads, key=lambda t: self._seen.get(t, never))[:THREADS_PER_READING]:
            fields = pseudofs.read_or_empty(f"/proc/{thread}/schedstat").split()
            if not fields:
                continue
            waited, last = int(fields[1]) / 1e9, self._seen.get(thread)
            if last is None and known is not None and thread not in known:
                last = _Seen(since, 0.0)  # It was born since.
            rate = (waited - last.waited) / (now - last.time) if last else 0.0
            # The kernel counts a wait when it ends, so a long one comes all at once.
            self._seen[thread] = _Seen(now, waited, min(max(rate, 0.0), 1.0))
        return sum(seen.rate for seen in self._seen.values()) if self._seen else None
