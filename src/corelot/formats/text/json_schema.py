"""Pieces of JSON Schema, which say how the value of each reader is written.

Where a piece holds another, it may hold the reader instead.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

Schema = dict[str, Any]
R = TypeVar("R", bound=Callable[..., Any])

# YAML reads `80` and `true` as no text, and we read them as they were written.
TEXT: Schema = {"type": ["string", "number", "boolean"]}
INTEGER: Schema = {"type": ["integer", "string"], "pattern": "^[+-]?[0-9]+$"}
COUNT: Schema = {**INTEGER, "pattern": "^[0-9]+$", "minimum": 0}
DECIMAL = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
EXPONENT = "[eE][+-]?[0-9]+"


def with_schema(schema: Schema | Callable[..., Any]) -> Callable[[R], R]:
    """Mark a reader with its schema, or with another reader whose schema it shares."""

    def mark(read: R) -> R:
        vars(read)["schema"] = schema
        return read

    return mark


def schema_of(read: Callable[..., Any]) -> object:
    return vars(read)["schema"]


def amount(units: str, *examples: str) -> Schema:
    """A number from 0 up, or text with one of the units."""
    pattern = f"^{DECIMAL} ?({units})?$"
    return {"type": ["number", "string"], "minimum": 0, "pattern": pattern, "examples": examples}


def one_of(words: Iterable[str]) -> Schema:
    return {"enum": [*map(str, words)]}


def either(*schemas: object) -> Schema:
    return {"anyOf": schemas}


def list_of(item: object) -> Schema:
    return {"type": ["array"], "items": item}


def map_of(value: object) -> Schema:
    return {"type": ["object"], "additionalProperties": value}


def table(title: str, keys: Mapping[str, object], *required: str) -> Schema:
    schema = {"title": title, "type": ["object"], "properties": keys, "additionalProperties": False}
    return {**schema, "required": required} if required else schema
