"""JSON as plain values. Lines are looked for only once an error needs one."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from corelot.formats.text import sources
from corelot.formats.text.fields import Step, Value
from corelot.formats.text.limits import MAX_DEPTH, TOO_DEEP
from corelot.model.errors import InputError
from corelot.model.quantity import MIB

_SURELY_JSON = MIB  # Whatever is JSON for so long was not written as YAML.
_COMMENTS = "//", "/*"
_BETWEEN_DOCUMENTS = re.compile(r"(?:[ \t\r\n]|(?<![^\n])---(?=\s))*+")
_BETWEEN_VALUES = re.compile(r"[ \t\r\n,:]*")


class _DuplicateError(InputError):
    pass


def _table(pairs: list[tuple[str, Value]]) -> Value:
    found = dict(pairs)
    if len(found) != len(pairs):
        seen: dict[str, int] = {}
        key = next(key for n, (key, _) in enumerate(pairs) if seen.setdefault(key, n) != n)
        raise _DuplicateError(f"{key[:60]}: is given twice; keep one")
    return found


_DECODER = json.JSONDecoder(
    object_pairs_hook=_table, parse_int=str, parse_float=str, parse_constant=str
)


@dataclass(frozen=True)
class JsonTree:
    """One JSON document, and where in the text it starts."""

    value: Value
    text: str
    start: int

    def line_of(self, path: tuple[Step, ...]) -> int:
        """Return the line of the value at `path`, or of the nearest one above it."""
        shown = inside = self.start
        for wanted in path:
            members = (each for step, *each in _members(self.text, inside) if step == wanted)
            if not (found := next(members, None)):
                break
            shown, inside = found
        return _line(self.text, shown)


def parse_json_value(content: str | bytes) -> Value:
    """Read one value that comes from no file, such as a request or an annotation."""
    try:
        text = content if isinstance(content, str) else sources.decode(content)
        return _shallow(_DECODER.decode(text))
    except ValueError as error:
        raise InputError(f"not JSON: {error}") from None
    except RecursionError:
        raise InputError(TOO_DEEP) from None


def parse_json(text: str, source: str) -> list[JsonTree] | None:
    """Read one document or several, as `jq` writes them. None leaves the text to YAML."""
    trees, end, start = [], 0, _skip(_BETWEEN_DOCUMENTS, text, 0)
    while start < len(text):
        if not text.startswith(("{", "[", *_COMMENTS), start):
            return None
        try:
            value, end = _DECODER.raw_decode(text, start)
            trees.append(JsonTree(_shallow(value), text, start))
        except json.JSONDecodeError as error:
            unparted = end > 0 and "---" not in text[end:start]  # YAML has no such documents.
            if cause := _past_saving(error, unparted or error.pos - start > _SURELY_JSON):
                raise InputError(f"{source}:{error.lineno}: {cause}") from None
            return None
        except _DuplicateError:
            raise InputError(f"{source}:{_duplicate(text, start)}") from None
        except (InputError, RecursionError):
            raise InputError(f"{source}:{_line(text, start)}: {TOO_DEEP}") from None
        start = _skip(_BETWEEN_DOCUMENTS, text, end)
    return trees


def _past_saving(error: json.JSONDecodeError, surely_json: bool) -> str:
    """YAML forgives a trailing comma, but takes a comment for text, and is slow on a dump."""
    if error.doc.startswith(_COMMENTS, error.pos):
        return "JSON has no comments; remove this one, or start it with #"
    if surely_json:
        return f"the JSON is cut short or broken ({error.msg}); export it again"
    return ""


def _shallow(value: Value) -> Value:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            member
            for each in level
            if isinstance(each, (dict, list))
            for member in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return value
    raise InputError(TOO_DEEP)


def _duplicate(text: str, start: int) -> str:
    """Return the line of a repeated key within the value at `start`, and what to say of it."""
    members = _members(text, start)
    seen: dict[Step, int] = {}
    while True:
        step, shown, inside = next(members)
        if (first := seen.setdefault(step, shown)) != shown:
            lines = _line(text, shown), _line(text, first)
            return f"{lines[0]}: {step:.60}: also given on line {lines[1]}; keep one"
        try:
            _DECODER.raw_decode(text, inside)
        except _DuplicateError:
            members, seen = _members(text, inside), {}


def _members(text: str, start: int) -> Iterator[tuple[Step, int, int]]:
    """Yield the key or index of each member, where it starts, and where its value does."""
    if text[start] not in "{[":
        return
    end = start + 1
    for index in count():
        shown = inside = _skip(_BETWEEN_VALUES, text, end)
        if text[shown] in "}]":
            return
        step = index
        if text[start] == "{":
            step, end = _DECODER.raw_decode(text, shown)
            inside = _skip(_BETWEEN_VALUES, text, end)
        yield step, shown, inside
        end = _DECODER.raw_decode(text, inside)[1]


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
