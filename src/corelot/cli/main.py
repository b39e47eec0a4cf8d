"""The `corelot` command. Each subcommand is imported only when it is asked for."""

import importlib
import io
import os
import sys
from collections.abc import Mapping, Sequence

from cyclopts import App, CycloptsError, Parameter

from corelot.cli.output import BAD_INPUT, FAILED, RUN_FAILED, complain
from corelot.model.errors import CorelotError, InputError
from corelot.model.version import __version__

# The module of each, and its arguments.
_COMMANDS = {
    "topology": ("topology", "[MACHINE]"),
    "plan": ("plan", "[FILE...]"),
    "init": ("init", ""),
    "up": ("up", "FILE..."),
    "run": ("run", "-- COMMAND..."),
    "apply": ("apply", "FILE..."),
    "restart": ("apply", "NAME..."),
    "stop": ("apply", "NAME..."),
    "logs": ("logs", "NAME"),
    "events": ("events", "[NAME]"),
    "down": ("apply", ""),
    "status": ("status", "[NAME]"),
    "top": ("top", ""),
    "why": ("why", "NAME"),
    "power": ("power", "[FILE...]"),
    "agent": ("agent", "[FILE...]"),
    "advisor": ("advisor", "[SOCKET]"),
    "doctor": ("doctor", "[FILE...]"),
    "schema": ("schema", ""),
    "completion": ("completion", "bash|zsh|fish"),
}
_KUBE_COMMANDS = {
    "agent": ("kube_agent", "[FILE...]"),
    "extender": ("kube", ""),
    "scheduler": ("kube", ""),
    "manifests": ("kube", ""),
    "release": ("kube_agent", ""),
}
_SERVICE_COMMANDS = {"install": ("service", "[FILE...]"), "uninstall": ("service", "")}
_GROUPS = {
    "service": ("Run the agent as a systemd service.", _SERVICE_COMMANDS),
    "kube": ("Run on Kubernetes.", _KUBE_COMMANDS),
}
_HELP = """Run services and batch jobs side by side, each on the right CPUs.

For example:

  corelot topology
  corelot run --qos dedicated --cpu 1 -- ./server
  corelot apply workloads.yaml && corelot top

CORELOT_HOME names the folder with the agent's state, socket and logs.
Exit status: 0; 1 when something could not be placed or done; 2 for bad input.
"""
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main(arguments: Sequence[str] | None = None) -> None:
    # On Windows a pipe's code page lacks most letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    sys.exit(execute(sys.argv[1:] if arguments is None else arguments))


def execute(arguments: Sequence[str]) -> int:
    try:
        status = app_for(arguments)(list(arguments))
        sys.stdout.flush()
    except (CycloptsError, CorelotError, OSError) as error:
        return _report(error, arguments[0])
    except MemoryError:
        return _report(CorelotError("out of memory; allow more, or give less input"), arguments[0])
    except KeyboardInterrupt:
        return _INTERRUPTED
    return int(status)


def app_for(arguments: Sequence[str] | None) -> App:
    """It has the commands that these arguments can mean, or with None every one."""
    app = App(
        name="corelot",
        help=_HELP,
        version=f"corelot {__version__}",
        help_format="plaintext",
        default_parameter=Parameter(negative=(), show_default=False),
        result_action="return_int_as_exit_code_else_zero",
        exit_on_error=False,
        print_error=False,
        suppress_keyboard_interrupt=False,
    )
    first, second = [*(arguments or ()), "", ""][:2]
    if first not in _GROUPS:
        _add(app, "corelot", _COMMANDS, [first])
    for name, (text, commands) in _GROUPS.items() if first not in _COMMANDS else ():
        app.command(group := App(name=name, help=text, sort_key=len(_COMMANDS)))
        if first == name or arguments is None:
            _add(group, f"corelot {name}", commands, [second])
    return app


def _add(
    app: App, prefix: str, commands: Mapping[str, tuple[str, str]], asked: Sequence[str]
) -> None:
    # Importing them all, as the list in the help must, would double the time that `run` takes.
    for position, name in enumerate([each for each in asked if each in commands] or commands):
        module, operands = commands[name]
        command = getattr(importlib.import_module(f"corelot.cli.commands.{module}"), name)
        app.command(
            command, usage=f"Usage: {prefix} {name} [OPTIONS] {operands}", sort_key=position
        )


def _report(error: Exception, command: str) -> int:
    if isinstance(error, BrokenPipeError):  # As in `corelot plan | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    if isinstance(error, CycloptsError):
        where = f"corelot {command}" if command in (*_COMMANDS, *_GROUPS) else "corelot"
        complain(f"{str(error).strip()} See `{where} --help`.")
    else:
        complain(str(error))
    if command == "run":  # Any lower status could be the command's own.
        return RUN_FAILED
    return BAD_INPUT if isinstance(error, CycloptsError | InputError) else FAILED
