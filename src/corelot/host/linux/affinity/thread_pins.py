"""Pins of single threads, inside the CPUs that their process has."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from corelot.host.enforcer import ThreadPins
from corelot.host.linux import procfs
from corelot.model.cpuset import CpuSet

_MOST_PASSES = 4  # A thread that is born during a pass inherits its parent's old CPUs.
KERNEL_KEEPS_PINS = procfs.kernel_release() >= (6, 2)


@contextmanager
def pins_kept(pids: Callable[[], Iterable[int]], before: CpuSet, after: CpuSet) -> Iterator[None]:
    """Carry the pins that threads chose over a change of their cpuset, which would undo them."""
    needless = KERNEL_KEEPS_PINS or before == after or not before
    masks = [] if needless else [each for pid in pids() for each in procfs.thread_masks(pid)]
    try:
        yield
    finally:  # A change can fail after the cpuset was written.
        for thread, mask in masks:
            if mask != before and mask <= after:
                _pin(thread, mask)


def pin_threads(pids: Iterable[int], pins: ThreadPins) -> bool:
    """Tell whether any thread was elsewhere. Only threads of these processes are touched."""
    pids = list(pids)
    for passes in range(_MOST_PASSES):
        # The others make way first.
        threads = sorted(
            (t for pid in pids for t in procfs.threads(pid)), key=pins.vcpus.__contains__
        )
        if not sum(_pin(thread, pins.vcpus.get(thread, pins.others)) for thread in threads):
            return passes > 0
    return True


def _pin(thread: int, cpus: CpuSet) -> bool:
    with suppress(ProcessLookupError):
        if CpuSet.of(os.sched_getaffinity(thread)) != cpus:
            try:
                os.sched_setaffinity(thread, cpus)
            except OSError as error:
                # Some of KVM's own threads cannot be moved, and a CPU may just have gone offline.
                if error.errno != errno.EINVAL:
                    raise
                return False
            return True
    return False
