"""`corelot logs`. It reads the files, so it works without an agent and after `down`."""

import codecs
import io
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from corelot.agent.home import Home
from corelot.cli.log_reader import LogReader
from corelot.cli.output import OK, JsonFlag
from corelot.model.errors import InputError, escape_control_chars, suggest

_POLL_SECONDS = 0.2
_FORMATTING = re.compile(r"(\x1b\[[0-9;]*m|\t|\r?\n)")
_LOG_NAME = re.compile(r"(.+)\.([0-9]+)\.log(?:\.1)?")
_LONGEST_LINE = 1 << 20


def logs(
    name: str,
    /,
    *,
    follow: Annotated[bool, Parameter(alias="-f")] = False,
    lines: Annotated[int | None, Parameter(alias="-n")] = None,
    json: JsonFlag = False,
) -> int:
    """Print what a workload wrote to its standard output and error.

    For example:

      corelot logs web
      corelot logs web.1 --lines 20 --follow

    Parameters
    ----------
    name
        A workload, or one instance such as web.1.
    follow
        Keep printing until Ctrl-C.
    lines
        Start with only the last so many lines of each instance.
    """
    if lines is not None and lines < 0:
        raise InputError(f"--lines: {lines} is negative; give 0 or more")
    if json and follow:
        raise InputError("--json prints one document, and --follow never ends; use one of them")
    files = _files(Home.from_environment(), name)
    readers = {instance: LogReader(path) for instance, path in files.items()}
    if json:
        _print_json({instance: reader.past(lines) for instance, reader in readers.items()})
        return OK
    for instance, reader in readers.items():
        _print(instance if len(files) > 1 else None, reader.past(lines))
    with suppress(KeyboardInterrupt):
        while follow:
            time.sleep(_POLL_SECONDS)
            for instance, reader in readers.items():
                _print(instance if len(files) > 1 else None, reader.appended())
    return OK


def _files(home: Home, name: str) -> dict[str, Path]:
    listed = os.listdir(home.logs) if home.logs.exists() else []
    known = sorted({(m[1], int(m[2])) for entry in listed if (m := _LOG_NAME.fullmatch(entry))})
    instances = [f"{workload}.{index}" for workload, index in known if workload == name]
    instances = instances or [name for workload, index in known if f"{workload}.{index}" == name]
    if not instances:
        workloads = sorted({workload for workload, _ in known})
        advice = suggest(name, workloads) if workloads else "nothing has been started here"
        raise InputError(f"there is no log of {name[:60]!r} (`corelot run` keeps none); {advice}")
    return {instance: home.log_of(instance) for instance in instances}


def _print_json(logs: Mapping[str, Iterable[bytes]]) -> None:
    sys.stdout.write('{"logs": {')
    for position, (instance, chunks) in enumerate(logs.items()):
        sys.stdout.write(f'{", " * bool(position)}{dumps(instance)}: "')
        for text in codecs.iterdecode(chunks, "utf-8", errors="replace"):
            sys.stdout.write(dumps(text)[1:-1])
        sys.stdout.write('"')
    sys.stdout.write("}}\n")


def _print(instance: str | None, chunks: Iterable[bytes]) -> None:
    rest = b""
    for chunk in chunks:
        rest += chunk
        end = rest.rfind(b"\n") + 1 or len(rest) * (len(rest) > _LONGEST_LINE)
        _print_lines(instance, rest[:end])
        rest = rest[end:]
    _print_lines(instance, rest)


def _print_lines(instance: str | None, data: bytes) -> None:
    lines = io.BytesIO(data).readlines()
    if sys.stdout.isatty():
        lines = [_escaped(line) for line in lines]
    if instance:
        lines = [b"%s | %s\n" % (instance.encode(), line.removesuffix(b"\n")) for line in lines]
    sys.stdout.buffer.writelines(lines)
    sys.stdout.buffer.flush()


def _escaped(line: bytes) -> bytes:
    """Keep colours, but let no workload drive the terminal of whoever reads its log."""
    parts = _FORMATTING.split(line.decode(errors="replace"))
    parts[::2] = map(escape_control_chars, parts[::2])
    return "".join(parts).encode()
