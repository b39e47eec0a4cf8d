"""Do all that `pre_exec` does, but in place of exec, say why that would fail.

A bare interpreter runs this: import nothing that needs a package.
"""

import errno
import marshal
import os
import struct
import sys
from typing import BinaryIO

from corelot.host.linux.process import pre_exec

_ELF, _FIRST_LINE_BYTES, _PT_INTERP = b"\x7fELF", 256, 3
_ALSO_RUNS = {62: 3, 183: 40}  # x86-64 runs i386 programs, and AArch64 those for Arm.
_OTHER_FORMATS = "/proc/sys/fs/binfmt_misc"


def check_program(program: str, command: list[str], env: dict[str, str]) -> None:
    """Raise what `os.execvpe` would."""
    folders = [""] if "/" in program else os.get_exec_path(env)
    found = [path for folder in folders if os.path.exists(path := os.path.join(folder, program))]
    runnable = [path for path in found if os.path.isfile(path) and os.access(path, os.X_OK)]
    if not runnable:
        raise _error(errno.EACCES if found else errno.ENOENT)
    if not os.access(runnable[0], os.R_OK):
        return
    with open(runnable[0], "rb") as file:
        head = file.read(_FIRST_LINE_BYTES)
        if head.startswith(b"#!"):
            interpreters = _of_script(os.fsdecode(head[2:].partition(b"\n")[0]))
        elif head.startswith(_ELF) and _is_native(head):
            interpreters = _of_binary(file, head)
        elif _has_other_formats():
            return
        else:
            raise _error(errno.ENOEXEC)
    for interpreter in interpreters:
        try:
            check_program(interpreter, [], env)
        except OSError as error:
            cause = f"its interpreter {interpreter!r}: {error.strerror}"
            raise OSError(error.errno, cause) from None


def _of_script(line: str) -> list[str]:
    """A carriage return is part of a name, for the kernel too."""
    first, *rest = [word for word in line.replace("\t", " ").split(" ") if word] or [""]
    if not first.endswith("/env") or not rest:
        return [first]
    word = "".join(rest[1:2]) if rest[0] == "-S" else " ".join(rest)
    is_plain = word and not word.startswith("-") and not set(word) & set("=$'\"\\")
    return [first, word] if is_plain else [first]


def _of_binary(file: BinaryIO, head: bytes) -> list[str]:
    """Return its dynamic loader, if it has one."""
    header, entry = ("=32xQ14xHH", "=I4xQ16xQ") if head[4] == 2 else ("=28xI10xHH", "=II8xI")
    try:
        table, size, count = struct.unpack_from(header, head)
        for index in range(count):
            row = os.pread(file.fileno(), size, table + index * size)
            kind, offset, length = struct.unpack_from(entry, row)
            if kind == _PT_INTERP:
                name = os.pread(file.fileno(), min(length, 4096), offset)
                return [os.fsdecode(name.rstrip(b"\0"))]
    except (struct.error, OverflowError):  # It was cut short.
        raise _error(errno.ENOEXEC) from None
    return []


def _is_native(head: bytes) -> bool:
    machine = int.from_bytes(head[18:20], sys.byteorder)
    return machine in (_OWN_MACHINE, _ALSO_RUNS.get(_OWN_MACHINE))


def _has_other_formats() -> bool:
    known = os.listdir(_OTHER_FORMATS) if os.path.isdir(_OTHER_FORMATS) else []
    # Debian registers Python's bytecode, which would let every file pass.
    return any(name not in ("register", "status") and "python" not in name for name in known)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _own_machine() -> int:
    with open(sys.executable, "rb") as python:
        return int.from_bytes(python.read(20)[18:], sys.byteorder)


_OWN_MACHINE = _own_machine()  # Before the user changes.


def main() -> None:
    """The spec comes on standard input, and what is wrong with it goes to standard output."""
    try:
        pre_exec.exec_command(**marshal.load(sys.stdin.buffer), execute=check_program)
    except pre_exec.StartError as error:
        os.write(1, os.fsencode(str(error)))
