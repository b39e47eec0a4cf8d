"""The JSON Schema of our files, for editors. It is made from the readers of their keys."""

from collections.abc import Mapping
from typing import Any

from corelot.formats.config import schema_fragments
from corelot.formats.config.inputs import OTHERS_KEYS
from corelot.formats.config.key_descriptions import MEANINGS
from corelot.formats.config.nodes import NODE_KEYS
from corelot.formats.config.power import PROFILE_KEYS
from corelot.formats.config.schema_fragments import Form
from corelot.formats.config.settings import AGENT_KEYS, RULE_KEYS
from corelot.formats.config.workloads import KEYS

_SECTIONS = {
    "workloads": schema_fragments.list_of(schema_fragments.table("Workload", KEYS, "name")),
    "nodes": schema_fragments.list_of(schema_fragments.table("Node", NODE_KEYS, "name", "machine")),
    "power_profiles": schema_fragments.list_of(
        schema_fragments.table("Power profile", PROFILE_KEYS, "name")
    ),
    "agent": schema_fragments.table("Agent", AGENT_KEYS),
    "auction": schema_fragments.table("Auction", RULE_KEYS),
}


def file_schema() -> Form:
    ours = {
        **_resolved(schema_fragments.table("File", _SECTIONS)),
        "patternProperties": {OTHERS_KEYS: {}},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # The one that all editors know.
        "title": "corelot",
        "description": "A file of corelot's own, or a Kubernetes object, which is not checked.",
        "if": {"type": "object", "required": ["apiVersion"]},
        "then": True,
        "else": _or_nothing(ours),
    }


def _resolved(piece: Any) -> Any:
    """Put its form in place of each reader, and describe the keys of each table."""
    if callable(piece):
        return _resolved(schema_fragments.form_of(piece))
    if isinstance(piece, list | tuple):
        return [*map(_resolved, piece)]
    if not isinstance(piece, Mapping):
        return piece
    return {
        word: _properties(piece) if word == "properties" else _resolved(each)
        for word, each in piece.items()
    }


def _properties(table: Mapping[str, Any]) -> Form:
    meanings, properties = MEANINGS[table["title"]], {}
    for key, piece in table["properties"].items():
        form = _resolved(piece)
        form = form if key in table.get("required", ()) else _or_nothing(form)
        properties[key] = {"description": meanings[key], **form}
    return properties


def _or_nothing(form: Form) -> Form:
    """A key with no value counts as left out."""
    word, nothing = next(
        pair
        for pair in (("type", "null"), ("enum", None), ("anyOf", {"type": "null"}))
        if pair[0] in form
    )
    return {**form, word: [*form[word], nothing]}
