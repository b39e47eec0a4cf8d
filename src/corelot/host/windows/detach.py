"""Start a process that is to outlive us."""

import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from corelot.host.windows.job.job_object import NORMAL_PRIORITY

_HIDDEN_CONSOLE, _OUT_OF_OUR_JOB = 0x08000000, 0x01000000


class Started(NamedTuple):
    """A detached process, and the pipes to it."""

    pid: int
    input: IO[bytes]
    output: IO[bytes]


def start_apart(command: Sequence[str], log: int, env: Mapping[str, str]) -> Started:
    """It gets a console of its own. It leaves our job, which a terminal or sshd may end."""

    def start(flags: int) -> subprocess.Popen[bytes]:
        pipe, flags = subprocess.PIPE, flags | _HIDDEN_CONSOLE | NORMAL_PRIORITY
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=env, creationflags=flags
        )

    try:
        child = start(_OUT_OF_OUR_JOB)
    except PermissionError:  # Our job lets nothing leave.
        child = start(0)
    assert child.stdin
    assert child.stdout
    return Started(child.pid, child.stdin, child.stdout)
