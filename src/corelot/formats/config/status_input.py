"""The document of `corelot status --json`, as a node of a plan with its running work."""

from dataclasses import replace

from corelot.formats.text import fields
from corelot.formats.text.documents import Document
from corelot.formats.text.fields import FieldError, Value, optional
from corelot.model.refusal import some_of
from corelot.model.workload import DEDICATED

_NOT_DESCRIBED = (
    "it does not describe its machine; use `corelot status --json` of a current agent, "
    "or for Kubernetes `corelot plan --cluster`"
)


def is_status(value: Value) -> bool:
    return isinstance(value, dict) and {"placed", "unplaced", "nodes"} <= value.keys()


def as_node(status: Document, taken: set[str]) -> tuple[Document, list[str]]:
    """Return a document of our own files, and notes. `taken` gains the names of the instances."""
    nodes = status.read(lambda value: [*_read_nodes(value, taken)])
    queued = list(status.read(lambda value: optional(value, "unplaced", fields.mapping, ())))
    notes = [f"{status.source}: queued work is left out: {some_of(queued)}"] if queued else []
    return replace(status, value={"nodes": nodes}, line_of=lambda _: None), notes


def _read_nodes(status: Value, taken: set[str]) -> list[Value]:
    tables = fields.map_of(fields.text, fields.mapping)
    placed: dict[str, dict[str, Value]] = optional(status, "placed", tables, {})
    nodes: list[Value] = []
    for node, entry in optional(status, "nodes", tables, dict[str, dict[str, Value]]()).items():
        if not isinstance(description := entry.get("description"), dict):
            raise FieldError(_NOT_DESCRIBED, "nodes", node)
        running: list[Value] = []
        for name, instance in placed.items():
            if instance.get("node") == node and isinstance(keys := instance.get("request"), dict):
                # Each machine numbers its own instances.
                unique = f"{node}.{name}" if name in taken else name
                taken.add(unique)
                cpus = instance.get("cpus") if keys.get("qos") == DEDICATED else None
                running.append({**keys, "instance": unique, "cpus": cpus or None})
        nodes.append({**description, "name": node, "running": running})
    return nodes
