"""The first thing that a workload's process runs: wait for the agent, then become the command.

The agent stores the pid and confines the process before it sends the command. If the agent dies
first, the command has provably not run, and a note on disk tells the next agent so.

This file is run as a script by a bare interpreter, so it imports nothing of corelot.
"""

import errno
import marshal
import os
import resource
import signal
import sys
import warnings  # noqa: F401 - execvpe imports it late, when another user may be unable to.

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable

READY = b"r"
CANNOT_RUN, NOT_FOUND = 126, 127

Account = tuple[int, int, list[int]]
Memory = tuple[str, list[int], bool]
"""A memory policy, its NUMA nodes, and whether the workload named it."""

Numbers = dict[tuple[str, ...], tuple[int, int]]
"""Those of a system call for 32-bit and 64-bit programs, by how the machine's name begins."""

_MODES = {"preferred": 1, "bind": 2, "interleave": 3}
_PREFERRED_MANY = 5  # Since Linux 5.15.
_WORD_BITS = 64 if sys.maxsize > 2**32 else 32
SET_MEMPOLICY: Numbers = {  # The C library has no function for it.
    ("x86", "i386", "i586", "i686"): (276, 238),
    ("aarch64", "arm"): (321, 237),
    ("riscv", "loongarch"): (237, 237),
    ("ppc",): (261, 261),
    ("s390",): (270, 270),
}


class StartError(Exception):
    """The command could not be run."""

    def __init__(self, doing: str, error: Exception, status: int = CANNOT_RUN) -> None:
        super().__init__(f"cannot {doing}: {getattr(error, 'strerror', None) or error}")
        self.status = status


def exec_command(
    command: list[str],
    env: dict[str, str],
    cwd: str | None,
    account: Account | None,
    rlimits: dict[str, tuple[int, int]],
    memory: Memory | None = None,
    program: str = "",
    umask: int | None = None,
    execute: "Callable[[str, list[str], dict[str, str]], object]" = os.execvpe,
) -> None:
    """Replace this process with the command, or raise `StartError`.

    That names the `program` as it was written, which shows no variable's value.
    """
    doing = "start"
    if umask is not None:
        os.umask(umask)
    try:
        if memory:
            doing = f"set the memory policy {memory[0]}"
            _place_memory(*memory)
        # Limits before the user: raising a hard one takes the privilege that is given up next.
        for name, limits in rlimits.items():
            doing = f"set the limit {name}"
            resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), limits)
        if account:
            uid, gid, groups = account
            doing = f"become user {uid}"
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)
        if cwd:
            doing = f"enter {cwd!r}"
            os.chdir(cwd)
    except (OSError, ValueError) as error:
        raise StartError(doing, error) from None
    # Python ignores these two, and an ignored signal stays ignored through exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        execute(command[0], command, env)
    except (OSError, ValueError) as error:
        status = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
        raise StartError(f"run {program or command[0]!r}", error, status) from None


def _place_memory(policy: str, nodes: list[int], named: bool) -> None:
    """Set the policy of this process, which lasts through exec and passes to its children."""
    many = policy == "preferred" and len(nodes) > 1
    failure = _set_mempolicy(_PREFERRED_MANY if many else _MODES[policy], nodes)
    if many and failure == errno.EINVAL:  # An older kernel prefers the first of them.
        failure = _set_mempolicy(_MODES[policy], nodes)
    # A kernel without NUMA has nothing to choose. Containers often forbid the call, and work
    # that is merely bound still runs there, with what its cpuset gives it.
    if failure and failure != errno.ENOSYS and named:
        raise OSError(failure, os.strerror(failure))


def _set_mempolicy(mode: int, nodes: list[int]) -> int:
    """Return the error number, or 0."""
    mask = [0] * (max(nodes) // _WORD_BITS + 1)
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    # The kernel reads one bit fewer than it is told.
    return -system_call(SET_MEMPOLICY, mode, mask, len(mask) * _WORD_BITS + 1)


def system_call(numbers: Numbers, *arguments: int | list[int]) -> int:
    """Return its result, or the negative error number. A list stands for an array of words."""
    machine = os.uname().machine
    found = [each[_WORD_BITS == 64] for names, each in numbers.items() if machine.startswith(names)]
    try:
        import ctypes  # Slow to load, and most commands have no policy.
    except ImportError:
        return -errno.ENOTSUP
    if not found:
        return -errno.ENOTSUP
    word = ctypes.c_ulong
    words = [word(a) if isinstance(a, int) else (word * len(a))(*a) for a in (found[0], *arguments)]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*words)
    return result if result >= 0 else -ctypes.get_errno()


def _wait_for_command(channel: int) -> dict[str, object] | None:
    try:
        os.write(channel, READY)
        with open(channel, "rb", closefd=False) as stream:
            return dict(marshal.loads(stream.read()))
    except (OSError, EOFError, ValueError):
        return None


def _main(channel: int, records: str) -> int:
    os.setsid()  # So that no signal for a terminal, or for another instance, reaches it.
    os.set_inheritable(channel, False)  # Its closing tells the agent that exec succeeded.
    spec = _wait_for_command(channel)
    if spec is None:
        os.close(os.open(f"{records}/{os.getpid()}", os.O_CREAT | os.O_WRONLY, 0o600))
        return 0
    # Whatever the agent inherited from its shell is not for the workload.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        exec_command(**spec)  # type: ignore[arg-type]
    except StartError as error:
        for descriptor, text in ((2, f"corelot: {error}\n"), (channel, str(error))):
            try:  # noqa: SIM105 - importing contextlib would slow every start.
                os.write(descriptor, os.fsencode(text))
            except OSError:  # The disk is full, or the agent has gone.
                pass
        return error.status
    return CANNOT_RUN


if __name__ == "__main__":
    sys.exit(_main(int(sys.argv[1]), sys.argv[2]))
