"""Readers for the plain values of a document, with errors that remember the way to the value.

Scalars arrive as the text that was written, and the key decides what the text means. So `no`,
`010` and `1.10` stay themselves in a command or a label, whatever YAML would make of them.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias, TypeVar

from corelot.formats.text import json_schema
from corelot.formats.text.json_schema import with_schema
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError, suggest
from corelot.model.quantity import parse_bytes, parse_millicores

Value: TypeAlias = "str | bool | list[Value] | dict[str, Value] | None"
Step = str | int
T = TypeVar("T")
D = TypeVar("D")
E = TypeVar("E", bound=StrEnum)
Reader = Callable[[Value], T]

MAX_NAME_BYTES = 200  # With an index and `.log.1` it is still a valid file name.

_NAME = re.compile(r"[^\W_][\w.-]*")
_INTEGER = re.compile(r"([+-]?[0-9]{1,18})(?:\.0+)?")  # Some tools write every number as a float.
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m|h|)")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_IDS: json_schema.Schema = {"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9, -]*$"}


@dataclass(frozen=True, slots=True)
class ConfigKey:
    """A key of our files: the reader of its value, which has a schema, and what it means."""

    read: Reader[Any]
    description: str

    def __call__(self, value: Value) -> Any:
        return self.read(value)


class FieldError(InputError):
    """Bad input at a path within a document."""

    def __init__(self, cause: str, *path: Step) -> None:
        self.cause, self.path = cause, path
        super().__init__(f"{spell(path)}: {cause}" if path else cause)


def spell(path: tuple[Step, ...]) -> str:
    """Return a path such as `workloads[0].cpu`."""
    steps = (f"[{s}]" if isinstance(s, int) else f".{s[:60]}" for s in path)
    return "".join(steps).removeprefix(".")


def under(step: Step, read: Callable[[Any], T], value: object) -> T:
    """Read the value at one step down, adding that step to any error."""
    try:
        return read(value)
    except FieldError as error:
        raise FieldError(error.cause, step, *error.path) from None
    except InputError as error:
        raise FieldError(str(error), step) from None


def fields(value: Value, readers: Mapping[str, Reader[Any]]) -> dict[str, Any]:
    """Read a mapping whose keys are known. A key with no value counts as left out."""
    found = {}
    for key, item in mapping(value).items():
        if key not in readers:
            raise FieldError(f"unknown key; {suggest(key, readers)}", key)
        if item is not None:
            found[key] = under(key, readers[key], item)
    return found


def required(found: Mapping[str, Any], key: str, example: str) -> Any:
    if found.get(key) is None:
        raise FieldError(f"{key!r} is missing; add a line like `{key}: {example}`")
    return found[key]


def optional(value: Value, path: str, read: Reader[T], default: D) -> T | D:
    """Read the field at a path such as `spec.os.name`. A null counts as left out."""
    keys, depth = path.split("."), 0
    try:
        for key in keys:
            # The call is only for its complaint, and this runs a dozen times for every pod.
            table = value if isinstance(value, dict) else mapping(value)
            if (value := table.get(key)) is None:
                return default
            depth += 1
        return read(value)
    except FieldError as error:
        raise FieldError(error.cause, *keys[:depth], *error.path) from None
    except InputError as error:
        raise FieldError(str(error), *keys[:depth]) from None


def mapping(value: Value) -> dict[str, Value]:
    if not isinstance(value, dict):
        raise InputError(f"expected lines of `key: value`, found {_kind(value)}")
    return value


def list_of(read: Reader[T]) -> Reader[tuple[T, ...]]:
    @with_schema(json_schema.list_of(read))
    def read_list(value: Value) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise InputError(f"expected a list, found {_kind(value)}; start each item with `- `")
        return tuple([under(position, read, item) for position, item in enumerate(value)])

    return read_list


def map_of(read_key: Reader[Any], read: Reader[T]) -> Reader[dict[Any, T]]:
    @with_schema(json_schema.map_of(read))
    def read_map(value: Value) -> dict[Any, T]:
        found = {}
        for key, item in mapping(value).items():
            if (read_as := under(key, read_key, key)) in found:
                raise FieldError("means the same as an earlier key; keep one of them", key)
            found[read_as] = under(key, read, item)
        return found

    return read_map


def choice(kind: type[E], aliases: Mapping[str, E] | None = None) -> Reader[E]:
    known = {member.value: member for member in kind}
    spellings = {**known, **(aliases or {})}

    @with_schema(json_schema.one_of(spellings))
    def read_choice(value: Value) -> E:
        written = text(value)
        if (found := spellings.get(written.strip().lower())) is None:
            raise InputError(f"{written[:40]!r} is not known here; {suggest(written, known)}")
        return found

    return read_choice


@with_schema(json_schema.TEXT)
def text(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        raise InputError(f"expected a single value, found {_kind(value)}; quote it if it is text")
    if not value.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value):
        raise InputError("holds a NUL or bytes that are not UTF-8; remove them")
    return value


@with_schema({"type": [*json_schema.TEXT["type"], "null"]})
def text_or_empty(value: Value) -> str:
    return "" if value is None else text(value)


@with_schema(json_schema.TEXT)
def word(value: Value) -> str:
    """Read text that will be shown, such as a label or a zone."""
    found = text(value)
    if not found or not found.isprintable():
        raise InputError(f"{found[:40]!r} is empty or holds control characters; write plain text")
    return found


@with_schema({**json_schema.TEXT, "pattern": r"^[^\s!-/:-@\[-`{-~][^\s!-,/:-@\[-^`{-~]*$"})
def name(value: Value) -> str:
    """Read a name that is safe as a file name, a cgroup and a line on a terminal."""
    written = text(value)
    if not _NAME.fullmatch(written) and not _NAME.fullmatch(_without_marks(written)):
        raise InputError(
            f"{written[:40]!r} cannot be a name; start with a letter or digit, "
            "and go on with those or . - _"
        )
    if len(written.encode()) > MAX_NAME_BYTES:
        raise InputError(f"a name may have at most {MAX_NAME_BYTES} bytes; shorten it")
    return written


@with_schema({"type": ["boolean"]})
def boolean(value: Value) -> bool:
    written = text(value)
    if (found := _BOOLEANS.get(written.strip().lower())) is None:
        raise InputError(f"{written[:40]!r} is neither true nor false; write one of those")
    return found


@with_schema(json_schema.INTEGER)
def integer(value: Value) -> int:
    written = text(value).strip()
    if not (found := _INTEGER.fullmatch(written)):
        raise InputError(f"{written[:40]!r} is not a whole number; write one like 2")
    return int(found[1])


@with_schema(json_schema.COUNT)
def count(value: Value) -> int:
    if (number := integer(value)) < 0:
        raise InputError(f"{number} is negative; write 0 or more")
    return number


@with_schema(json_schema.amount("ms|s|m|h", "10s"))
def seconds(value: Value) -> float:
    written = text(value).strip()
    if not (found := _DURATION.fullmatch(written)):
        raise InputError(f"{written[:40]!r} is not a duration; write one like 500ms, 10s or 2m")
    return float(found[1]) * _SECONDS[found[2]]


@with_schema(json_schema.amount(f"[num]|{json_schema.EXPONENT}", "500m"))
def millicores(value: Value) -> int:
    return parse_millicores(text(value))


@with_schema(json_schema.amount(f"[KMGTPE]i|[kMGTPE]|{json_schema.EXPONENT}", "512Mi"))
def size(value: Value) -> int:
    return parse_bytes(text(value))


@with_schema(json_schema.either(_IDS, json_schema.list_of(_IDS)))
def cpu_list(value: Value) -> CpuSet:
    if isinstance(value, list):
        return CpuSet.union(list_of(cpu_list)(value))
    return CpuSet.parse(text(value))


def _without_marks(written: str) -> str:
    """Many scripts write vowels as combining marks, which `\\w` does not match."""
    return written[:1] + "".join(
        c for c in written[1:] if not unicodedata.category(c).startswith("M")
    )


def _kind(value: Value) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else repr(str(value)[:40])
