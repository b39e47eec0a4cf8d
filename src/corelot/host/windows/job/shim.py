"""An instance's first process. It waits to be confined, and then stays as the command's parent.

It holds the job's name for the next agent, presses Ctrl-C or Ctrl-Break on the console that only
it and the command share, and ends with the command's status. It stays outside the job, so it
counts against no limit. A bare interpreter runs it: import nothing that needs a package.
"""

import marshal
import os
import signal
import sys
from contextlib import suppress

from corelot.host.windows import security, win32
from corelot.host.windows.job import spawn
from corelot.host.windows.job.job_object import object_name
from corelot.host.windows.job.spawn import ExecSpec, StartError

READY = b"r"
_NO_ERROR_DIALOGS = 0x1 | 0x8000  # A command that lacks a DLL would wait for a click.
_CTRL_C, _CTRL_BREAK = 0, 1
CONSOLE_EVENTS = {"INT": _CTRL_C, "TERM": _CTRL_BREAK}


def leave_keys_to_the_command() -> None:
    for name in ("SIGINT", "SIGBREAK"):
        signal.signal(signal.Signals[name], lambda *_: None)


def main(records: str, exits: str) -> int:
    """The spec comes on standard input, answers go to standard output, the log is the third."""
    security.show_to_all_our_logons()
    if (spec := _wait_for_spec()) is None:
        os.close(os.open(os.path.join(records, str(os.getpid())), os.O_CREAT | os.O_WRONLY))
        return 0
    answers = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    leave_keys_to_the_command()
    win32.call("SetConsoleCtrlHandler", None, False)  # Ignoring Ctrl-C is inherited.
    win32.invoke("SetErrorMode", [_NO_ERROR_DIALOGS])  # So is this.
    names = (object_name(spec["tree"], name) for name in CONSOLE_EVENTS)
    requests = [win32.call("CreateEventW", None, False, False, name) for name in names]
    try:
        command = spawn.spawn(spec)
    except StartError as error:
        print(f"corelot: {error}", file=sys.stderr, flush=True)
        _answer(answers, str(error))
        return _recorded(exits, spec, error.status)
    _answer(answers, "")
    while asked := win32.wait([command, *requests]):
        _press(list(CONSOLE_EVENTS.values())[asked - 1])
    return _recorded(exits, spec, spawn.exit_status(command))


def _recorded(exits: str, spec: ExecSpec, status: int) -> int:
    """Leave the status for the next agent, in case that none holds our handle now."""
    with suppress(OSError), open(os.path.join(exits, spec["tree"]), "wb") as file:
        file.write(b"%d\n" % (status & 0xFFFFFFFF))
    return status


def _press(keys: int) -> None:
    """Not every console has Ctrl-Break, and Ctrl-C is the next best."""
    if not win32.invoke("GenerateConsoleCtrlEvent", [keys, 0])[0]:
        win32.invoke("GenerateConsoleCtrlEvent", [_CTRL_C, 0])


def _answer(channel: int, problem: str) -> None:
    with suppress(OSError), open(channel, "wb") as stream:  # The agent may have died meanwhile.
        stream.write(f"{problem}\n".encode(errors="replace"))


def _wait_for_spec() -> ExecSpec | None:
    try:
        os.write(1, READY)
        spec: ExecSpec = marshal.loads(sys.stdin.buffer.read())
    except (OSError, EOFError, ValueError):
        return None
    return spec
