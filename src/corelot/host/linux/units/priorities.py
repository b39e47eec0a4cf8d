"""Give a reclaimed unit's threads SCHED_IDLE and the highest OOM score, and put back their own.

systemd sets both only when it starts a process, and cannot change them at run time.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from corelot.host.linux import procfs, pseudofs
from corelot.host.linux.cgroup import files as cgroup_files

_MOST_PASSES = 4  # A thread that is born during a pass inherits its parent's old value.
_SCHED_DEADLINE = 6  # Its parameters could not be put back.
_PRIORITY_SHIFT = 32

Values = Mapping[str, Mapping[int, int]]
"""By the cgroup of a service or scope, and then by thread or process."""


class OwnValues(Struct, frozen=True):
    """What threads or processes had. One that was born with corelot's value gets the usual one."""

    usual: dict[str, int] = {}
    exceptions: dict[int, int] = {}

    def including(self, values: Values, attribute: "Attribute") -> "OwnValues":
        """Add those that have a value of their own, and drop those that have gone."""
        usual, exceptions, ours = {}, {}, attribute.ours
        for cgroup, found in values.items():
            known = cgroup in self.usual
            usual[cgroup] = self.usual[cgroup] if known else attribute.usual(list(found.values()))
            for task, value in found.items():
                own = self.of(cgroup, task, ours) if known and value == ours else value
                if own != usual[cgroup]:
                    exceptions[task] = own
        return OwnValues(usual, exceptions)

    def of(self, cgroup: str, task: int, ours: int) -> int:
        return self.exceptions.get(task, self.usual.get(cgroup, ours))


class Attribute(NamedTuple):
    """One that each thread or process has, and passes on to those that it starts."""

    ours: int
    usual: Callable[[list[int]], int]
    """Picks the value for those that are born later. The oldest comes first."""
    tasks: Callable[[int], list[int]]
    read: Callable[[int], int]
    write: Callable[[int, int], None]

    def impose(self, unit: str, own: OwnValues, keep: Callable[[OwnValues], None]) -> None:
        """`unit` is a cgroup. `keep` stores the values before they are changed."""
        for _ in range(_MOST_PASSES):
            values = self._values(unit)
            due = [t for found in values.values() for t, n in found.items() if n != self.ours]
            if not due:
                return
            keep(own := own.including(values, self))
            if not sum(self._try_to_write(task, self.ours) for task in due):
                return

    def restore(self, unit: str, own: OwnValues) -> None:
        for _ in range(_MOST_PASSES):
            due = {
                task: value
                for cgroup, found in self._values(unit).items()
                for task, now in found.items()
                if now == self.ours != (value := own.of(cgroup, task, self.ours))
            }
            if not sum(self._try_to_write(*each) for each in due.items()):
                return

    def _values(self, unit: str) -> Values:
        values = {}
        for cgroup in _services_and_scopes(unit):
            pids, found = cgroup_files.members([cgroup]), {}
            for task in (task for pid in pids for task in self.tasks(pid)):
                with suppress(ProcessLookupError, FileNotFoundError):
                    found[task] = self.read(task)
            if found:
                values[cgroup] = found
        return values

    def _try_to_write(self, task: int, value: int) -> bool:
        # It may have gone, or be a kernel thread or another user's.
        with suppress(ProcessLookupError, FileNotFoundError, PermissionError):
            self.write(task, value)
            return True
        return False


def _services_and_scopes(unit: str) -> list[str]:
    found = []
    for cgroup, children, _ in os.walk(unit):
        if not cgroup.endswith(".slice"):
            found.append(cgroup)
            children.clear()
    return found


def _read_policy(thread: int) -> int:
    policy = os.sched_getscheduler(thread)
    if policy & ~os.SCHED_RESET_ON_FORK in (os.SCHED_IDLE, _SCHED_DEADLINE):
        return os.SCHED_IDLE
    return os.sched_getparam(thread).sched_priority << _PRIORITY_SHIFT | policy


def _write_policy(thread: int, value: int) -> None:
    priority, policy = divmod(value, 1 << _PRIORITY_SHIFT)
    os.sched_setscheduler(thread, policy, os.sched_param(priority))


POLICY, OOM_SCORE = "policy", "oom_score_adj"
ATTRIBUTES = {
    # Workers may have made themselves real-time, which no other thread should become.
    POLICY: Attribute(os.SCHED_IDLE, itemgetter(0), procfs.threads, _read_policy, _write_policy),
    OOM_SCORE: Attribute(
        1000,
        # A server often protects only its main process.
        lambda scores: max(set(scores), key=lambda score: (scores.count(score), score)),
        lambda pid: [pid],
        lambda pid: int(pseudofs.read(f"/proc/{pid}/oom_score_adj")),
        lambda pid, value: pseudofs.write(f"/proc/{pid}/oom_score_adj", value),
    ),
}
