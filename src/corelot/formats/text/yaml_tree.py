"""Build plain values from YAML's events, keeping each scalar as the text that was written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import yaml

from corelot.formats.text.fields import Step, Value
from corelot.formats.text.limits import (
    CHARACTERS_PER_VALUE,
    MAX_ALIASED_VALUES,
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    TOO_MANY_VALUES,
)
from corelot.formats.text.yaml_hints import remedy_for, unseen_in
from corelot.model.errors import InputError

_MERGE, _COLON = "<<", re.compile(r"\s*:")
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Mapping(dict[str, Value]):
    __slots__ = ("lines",)
    lines: dict[Step, int]


class _Sequence(list[Value]):
    __slots__ = ("lines",)
    lines: dict[Step, int]


class _Anchor(NamedTuple):
    value: Value
    size: int
    height: int


@dataclass(frozen=True)
class YamlTree:
    """One YAML document, whose mappings and lists know their lines."""

    value: Value
    line: int

    def line_of(self, path: tuple[Step, ...]) -> int:
        """Return the line of the value at `path`, or of the nearest one above it."""
        value: Any = self.value
        line = self.line
        for step in path:
            if not isinstance(value, _Mapping | _Sequence) or step not in value.lines:
                break
            line, value = value.lines[step], value[step]  # type: ignore[index]
        return line


def parse_yaml(text: str, source: str) -> list[YamlTree]:
    try:
        return _Builder(text, source).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = error.context_mark.line + 1 if error.context_mark else line
        context = f" {error.context} from line {began}" if began != line else ""
        lines = text.splitlines()
        # A line that is no key joins the value before it, and only the next one fails.
        remedy = remedy_for([lines[n - 1] for n in (line, began, line - 1) if 0 < n <= len(lines)])
        raise InputError(f"{source}:{line}: {error.problem}{context}; {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise InputError(f"{source}:{line}: {error.reason}; save it as UTF-8 text") from None


class _Builder:
    def __init__(self, text: str, source: str) -> None:
        self._text, self._source = text, source
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self._anchors: dict[str, _Anchor] = {}
        self._written = self._aliased = self._characters = self._deepest = 0

    def documents(self) -> list[YamlTree]:
        trees = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors.clear()
                first = next(self._events)
                trees.append(YamlTree(self._value(first, 0), _line(first)))
        return trees

    def _value(self, event: Any, depth: int) -> Value:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if not event.anchor:
            return self._written_value(event, depth)
        before, deepest, self._deepest = self._size, self._deepest, depth
        value = self._written_value(event, depth)
        self._anchors[event.anchor] = _Anchor(value, self._size - before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return value

    def _written_value(self, event: Any, depth: int) -> Value:
        if event.tag and event.tag != "!" and not event.tag.startswith("tag:yaml.org"):
            raise self._error(event, f"{_column(event)} reads as a YAML tag; put it in quotes")
        if depth > self._deepest:
            self._descend(event, depth)
        self._written += 1
        if self._written > MAX_VALUES:
            raise self._error(event, TOO_MANY_VALUES)
        if isinstance(event, yaml.ScalarEvent):
            self._characters += len(event.value)
            return None if event.implicit[0] and event.value in _NULLS else event.value
        if isinstance(event, yaml.SequenceStartEvent):
            return self._sequence(depth + 1)
        return self._mapping(depth + 1, braces=event.flow_style)

    def _alias(self, event: Any, depth: int) -> Value:
        if event.anchor not in self._anchors:
            cause = f"{_column(event)} is an alias with no &anchor before it; add one, or quotes"
            raise self._error(event, cause)
        value, size, height = self._anchors[event.anchor]
        self._descend(event, depth + height)
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            cause = f"aliases expand to over {MAX_ALIASED_VALUES:,} values; split the file"
            raise self._error(event, cause)
        return value

    def _descend(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(event, TOO_DEEP)
        self._deepest = max(self._deepest, depth)

    @property
    def _size(self) -> int:
        return self._written + self._aliased + self._characters // CHARACTERS_PER_VALUE

    def _sequence(self, depth: int) -> Value:
        items = _Sequence()
        items.lines = {}
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.lines[len(items)] = _line(event)
            items.append(self._value(event, depth))
        return items

    def _mapping(self, depth: int, *, braces: bool) -> Value:
        table = _Mapping()
        table.lines = {}
        bases: list[_Mapping] = []
        bare = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, value = self._key(event), self._value(next(self._events), depth)
            if value is None and braces:
                bare.append(event)
            if key in table.lines:
                first = table.lines[key]
                remedy = "list them in one, as in <<: [*a, *b]" if key == _MERGE else "keep one"
                raise self._error(event, f"{key[:60]}: also given on line {first}; {remedy}")
            table.lines[key] = _line(event)
            if key == _MERGE and event.implicit[0]:
                bases = self._bases(event, value)
            else:
                table[key] = value
        for each in bare:
            self._check_colon(each)
        for base in bases:
            for key in (key for key in base if key not in table):
                table[key], table.lines[key] = base[key], base.lines[key]
        return table

    def _key(self, event: Any) -> str:
        if not isinstance(event, yaml.ScalarEvent):
            cause = "a key must be plain text; quote values that hold { or [, or fill the template"
            raise self._error(event, cause)
        key: str = event.value
        self._characters += len(key)
        if not key.isascii() and (remedy := unseen_in(key)):
            raise self._error(event, f"the key {key[:40]!r} is not what it seems; {remedy}")
        return key

    def _check_colon(self, key: Any) -> None:
        """YAML reads `{cpus: 0,32}` and `{disk:ssd}` as having a key with no value."""
        mark = key.end_mark
        if not _COLON.match(self._lines[mark.line], mark.column):
            raise self._error(
                key,
                f"{_column(key)} reads as a key with no value; between {{ and }}, "
                "quote a value that holds a comma, and put a space after each colon",
            )

    @cached_property
    def _lines(self) -> list[str]:
        return self._text.splitlines()

    def _bases(self, event: Any, value: Value) -> list[_Mapping]:
        listed = value if isinstance(value, list) else [value]
        bases = [base for base in listed if isinstance(base, _Mapping)]
        if len(bases) != len(listed):
            raise self._error(event, "<<: only mappings can be merged; point it at one")
        return bases

    def _error(self, event: Any, cause: str) -> InputError:
        return InputError(f"{self._source}:{_line(event)}: {cause}")


def _column(event: Any) -> str:
    """The text itself may be part of a password."""
    return f"the text at column {event.start_mark.column + 1}"


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
