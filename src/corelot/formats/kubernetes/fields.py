"""Pick fields and label selectors out of Kubernetes objects, and collect warnings about them."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

import msgspec

from corelot.formats.config.workloads import read_labels
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Reader, Value, optional
from corelot.model.errors import InputError, suggest
from corelot.model.node_constraints import Operator, Requirement
from corelot.model.refusal import some_of
from corelot.model.selectors import Labels, Selector

T = TypeVar("T")

REMEMBERED = 1 << 14
_NEAR, _LONGEST_WORD = 0.84, 100


def required(value: Value, key: str, read: Reader[T], example: str) -> T:
    found = fields.required(fields.mapping(value), key, example)
    return fields.under(key, read, found)


def one_of(*known: str) -> Reader[str]:
    """Return a reader of words that, unlike ours, must have their capitals right."""

    def read_word(value: Value) -> str:
        if (written := fields.text(value)) not in known:
            raise InputError(f"{written[:40]!r} is not known here; {suggest(written, known)}")
        return written

    return read_word


@lru_cache(maxsize=REMEMBERED)
def misspelling_of(word: str, *known: str) -> str | None:
    """Return the known word that is so near that nothing else can be meant."""
    import difflib

    by_letters = {each.lower(): each for each in known}
    close = difflib.get_close_matches(word[:_LONGEST_WORD].lower(), by_letters, 1, _NEAR)
    return by_letters[close[0]] if close else None


def memoize(shape: Any = Any) -> Callable[[Reader[T]], Reader[T]]:
    """Make a reader run once for each distinct value, so that equal objects share one result.

    A cluster has many pods and few kinds of pod. `shape` is a TypedDict of the fields that the
    reader looks at; it is shown only those, so that the others cannot tell two replicas apart.
    """

    def decorate(read: Reader[T]) -> Reader[T]:
        @lru_cache(maxsize=REMEMBERED)
        def read_json(encoded: bytes) -> T:
            return read(msgspec.json.decode(encoded))

        @wraps(read)
        def read_once(value: Value) -> T:
            try:
                return read_json(msgspec.json.encode(msgspec.convert(value, shape)))
            except (msgspec.MsgspecError, UnicodeError, RecursionError):
                return read(value)  # It can say better what is wrong.

        return read_once

    return decorate


class Notes:
    """Warnings about the input, each with the objects that it concerns."""

    def __init__(self) -> None:
        self._subjects: dict[str, dict[str, None]] = {}

    def add(self, warning: str, subject: str) -> None:
        self._subjects.setdefault(warning, {})[subject] = None

    def lines(self) -> list[str]:
        return [f"{warning}: {some_of(list(names))}" for warning, names in self._subjects.items()]


def read_requirement(value: Value) -> Requirement:
    key = required(value, "key", fields.word, "app")
    operator = Operator(required(value, "operator", one_of(*map(str, Operator)), "In"))
    listed = optional(value, "values", fields.list_of(fields.text_or_empty), ())
    if operator in (Operator.IN, Operator.NOT_IN) and not listed:
        raise FieldError(f"{operator} needs values; add a line like `values: [web]`")
    return Requirement(key, operator, listed)


def read_selector(value: Value) -> Selector:
    expressions = optional(value, "matchExpressions", fields.list_of(read_requirement), ())
    return selector_of(optional(value, "matchLabels", read_labels, {})) + expressions


def selector_of(labels: Labels) -> Selector:
    return tuple(Requirement(key, Operator.IN, (value,)) for key, value in sorted(labels.items()))
