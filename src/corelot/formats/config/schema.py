"""The JSON Schema of our files, for editors. It is made from the readers of their keys."""

from collections.abc import Mapping
from typing import Any

from corelot.formats.config.inputs import OTHERS_KEYS
from corelot.formats.config.nodes import NODE_KEYS
from corelot.formats.config.power import PROFILE_KEYS
from corelot.formats.config.settings import AGENT_KEYS, AUCTION_KEYS
from corelot.formats.config.workloads import KEYS
from corelot.formats.text.fields import ConfigKey
from corelot.formats.text.json_schema import Schema, list_of, schema_of, table

_SECTIONS = {
    "workloads": (list_of(table("Workload", KEYS, "name")), "What to run."),
    "nodes": (list_of(table("Node", NODE_KEYS, "name", "machine")), "The machines of a plan."),
    "power_profiles": (
        list_of(table("Power profile", PROFILE_KEYS, "name")),
        "Clock speeds and idle states, by name.",
    ),
    "agent": (table("Agent", AGENT_KEYS), "This machine."),
    "auction": (table("Auction", AUCTION_KEYS), "The order and choice of nodes."),
}


def file_schema() -> Schema:
    ours = {**_resolved(table("File", _SECTIONS)), "patternProperties": {OTHERS_KEYS: {}}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # The one that all editors know.
        "title": "corelot",
        "description": "A file of corelot's own, or a Kubernetes object, which is not checked.",
        "if": {"type": "object", "required": ["apiVersion"]},
        "then": True,
        "else": _or_nothing(ours),
    }


def _resolved(piece: Any) -> Any:
    """Put its schema in place of each reader, and describe the keys of each table."""
    if callable(piece):
        return _resolved(schema_of(piece))
    if isinstance(piece, list | tuple):
        return [*map(_resolved, piece)]
    if not isinstance(piece, Mapping):
        return piece
    return {
        word: _properties(piece) if word == "properties" else _resolved(each)
        for word, each in piece.items()
    }


def _properties(parent: Mapping[str, Any]) -> Schema:
    properties = {}
    for name, key in parent["properties"].items():
        piece, description = (key.read, key.description) if isinstance(key, ConfigKey) else key
        schema = _resolved(piece)
        schema = schema if name in parent.get("required", ()) else _or_nothing(schema)
        properties[name] = {"description": description, **schema}
    return properties


def _or_nothing(schema: Schema) -> Schema:
    """A key with no value counts as left out."""
    word, nothing = next(
        pair
        for pair in (("type", "null"), ("enum", None), ("anyOf", {"type": "null"}))
        if pair[0] in schema
    )
    return {**schema, word: [*schema[word], nothing]}
