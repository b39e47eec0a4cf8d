"""PersistentVolumeClaims, and the templates that they are made from."""

from typing import NamedTuple

from corelot.formats.kubernetes.fields import required
from corelot.formats.kubernetes.index import is_terminating
from corelot.formats.kubernetes.resource_list import amount_reader
from corelot.formats.text import fields
from corelot.formats.text.fields import Value, optional


class VolumeClaim(NamedTuple):
    """What a claim means for the place of a pod."""

    volume: str = ""
    """Empty until it is bound."""
    sole: bool = False
    terminating: bool = False
    selected_node: str = ""
    """Where kube-scheduler has asked for its volume to be made."""
    storage_class: str | None = None
    """None stands for the default one."""
    size: int = 0
    one_node: bool = False
    named_volume: str = ""
    """The one that it asks for, whether or not it is bound yet."""


read_storage = amount_reader("storage", lenient=True)
ClaimTemplates = tuple[tuple[str, VolumeClaim], ...]


def read_claim(value: Value) -> VolumeClaim:
    """A claim can name its volume before it has it."""
    pending = optional(value, "status.phase", fields.text, "Bound") != "Bound"
    annotations = optional(value, "metadata.annotations", fields.mapping, ())
    bound = not pending or "pv.kubernetes.io/bind-completed" in annotations
    volume = optional(value, "spec.volumeName", fields.text, "")
    modes = optional(value, "spec.accessModes", fields.list_of(fields.text), ())
    return VolumeClaim(
        volume * bound,
        "ReadWriteOncePod" in modes,
        optional(value, "metadata", is_terminating, False),
        str(dict(annotations).get("volume.kubernetes.io/selected-node", "")),
        optional(value, "spec.storageClassName", fields.text, None),
        optional(value, "spec.resources.requests.storage", read_storage, 0),
        one_node=set(modes) == {"ReadWriteOnce"},
        named_volume=volume,
    )


def read_claim_template(value: Value) -> tuple[str, VolumeClaim]:
    return optional(value, "metadata.name", fields.word, "data"), read_claim(value)


def claim_name(volume: Value) -> str:
    return optional(volume, "persistentVolumeClaim.claimName", fields.word, "")


def ephemeral_claim(volume: Value) -> tuple[str, VolumeClaim] | None:
    """Return the name of a volume whose claim is made for the pod, and that claim."""
    if optional(volume, "ephemeral", fields.mapping, None) is None:
        return None
    claim = optional(volume, "ephemeral.volumeClaimTemplate", read_claim, VolumeClaim())
    return required(volume, "name", fields.word, "scratch"), claim
