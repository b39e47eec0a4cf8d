"""How the value of each reader is written, as pieces of JSON Schema. `schema.py` joins them.

Where a piece holds another, it may hold the reader instead.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

Form = dict[str, Any]
R = TypeVar("R", bound=Callable[..., Any])

# YAML reads `80` and `true` as no text, and we read them as they were written.
TEXT: Form = {"type": ["string", "number", "boolean"]}
INTEGER: Form = {"type": ["integer", "string"], "pattern": "^[+-]?[0-9]+$"}
COUNT: Form = {**INTEGER, "pattern": "^[0-9]+$", "minimum": 0}
DECIMAL = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
EXPONENT = "[eE][+-]?[0-9]+"


def with_schema(form: Form | Callable[..., Any]) -> Callable[[R], R]:
    """Mark a reader with its form, or with another reader whose form it shares."""

    def mark(read: R) -> R:
        vars(read)["form"] = form
        return read

    return mark


def form_of(read: Callable[..., Any]) -> object:
    return vars(read)["form"]


def amount(units: str, *examples: str) -> Form:
    """A number from 0 up, or text with one of the units."""
    pattern = f"^{DECIMAL} ?({units})?$"
    return {"type": ["number", "string"], "minimum": 0, "pattern": pattern, "examples": examples}


def one_of(words: Iterable[str]) -> Form:
    return {"enum": [*map(str, words)]}


def either(*forms: object) -> Form:
    return {"anyOf": forms}


def list_of(item: object) -> Form:
    return {"type": ["array"], "items": item}


def map_of(value: object) -> Form:
    return {"type": ["object"], "additionalProperties": value}


def table(title: str, keys: Mapping[str, object], *required: str) -> Form:
    """`title` is under what `meanings.py` describes the keys."""
    form = {"title": title, "type": ["object"], "properties": keys, "additionalProperties": False}
    return {**form, "required": required} if required else form
