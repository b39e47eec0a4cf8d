"""Which of the `power.intel.com/v1` objects in some files count."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from corelot.formats.kubernetes.fields import Notes
from corelot.formats.kubernetes.index import POWER_API, POWER_KINDS, Object, is_stored
from corelot.formats.kubernetes.power_specs import READERS, read_power_object
from corelot.formats.text import fields
from corelot.formats.text.fields import Value, optional
from corelot.model.errors import InputError
from corelot.model.power import PowerObject

NAMESPACE = "intel-power"


class PowerObjectSource(NamedTuple):
    """A power object, and where it was written."""

    value: PowerObject
    source: Object
    written: Value
    """With its type, which an item of a list may leave out."""
    stored: bool


def read_power_objects(objects: Iterable[Object], notes: Notes) -> Iterator[PowerObjectSource]:
    for each in objects:
        kind, name = each.key.kind, each.key.name
        if kind not in POWER_KINDS:
            continue
        if each.read(_namespace) != NAMESPACE:
            notes.add(f"power objects count only in the namespace {NAMESPACE}", f"{kind} {name}")
        elif kind in READERS:  # The other kinds are what the operator reports.
            yield from _read(each, notes)


def _read(source: Object, notes: Notes) -> Iterator[PowerObjectSource]:
    written = {"apiVersion": POWER_API, "kind": source.key.kind, **fields.mapping(source.value)}
    stored = is_stored(written["metadata"])
    try:
        yield PowerObjectSource(
            source.read(lambda _: read_power_object(written)), source, written, stored
        )
    except InputError as error:
        if not stored:
            raise
        # The server took it, and one broken object must not stop the plan for a whole cluster.
        notes.add("broken power objects are left out", str(error))


def _namespace(value: Value) -> str:
    """With none, `kubectl apply -n` would supply it."""
    return optional(value, "metadata.namespace", fields.text, "") or NAMESPACE
