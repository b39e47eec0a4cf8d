"""Where the volume of a new claim would be, so that a plan can place the pod that is to use it."""

from collections.abc import Iterable
from typing import NamedTuple

from corelot.formats.kubernetes.fields import Notes, required
from corelot.formats.kubernetes.index import Key, Kind, Object
from corelot.formats.kubernetes.pods.claims import VolumeClaim
from corelot.formats.kubernetes.pods.node_constraints import named
from corelot.formats.kubernetes.volumes import Volume, VolumeIndex, read_volume
from corelot.formats.text import fields
from corelot.formats.text.fields import Value, optional
from corelot.model.node_constraints import NodeTerms, Operator, Requirement

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"


class _StorageClass(NamedTuple):
    provisioner: str
    topologies: NodeTerms
    is_default: bool
    created: str


_UNKNOWN_CLASS = _StorageClass("", (), is_default=False, created="")


class Provisioner:
    """Binds claims in the index, as the cluster would once their pods are scheduled."""

    def __init__(self, objects: Iterable[Object], index: VolumeIndex, notes: Notes) -> None:
        self._index, self._notes = index, notes
        self._classes: dict[str, _StorageClass] = {}
        self._available: dict[str, list[Volume]] = {}
        for each in objects:
            if each.key.kind == Kind.STORAGE_CLASS:
                self._classes[each.key.name] = each.read(_read_storage_class)
            elif each.key.kind == Kind.VOLUME and (name := each.read(_class_if_available)):
                self._available.setdefault(name, []).append(each.read(read_volume))
        defaults = [(each.created, name) for name, each in self._classes.items() if each.is_default]
        self._default = max(defaults, default=("", ""))[1]

    def provide(self, owner: Key, name: str, template: VolumeClaim | None = None) -> None:
        """Give a claim a volume, unless it has one. `template` stands in if it is not made yet."""
        claim = self._index.claim(owner.namespace, name) or template
        if claim is None or claim.volume or claim.terminating:
            return
        class_name = self._default if claim.storage_class is None else claim.storage_class
        storage_class = self._classes.get(class_name, _UNKNOWN_CLASS)
        reach: tuple[NodeTerms, ...] = ()
        if claim.selected_node:
            reach = (((named(claim.selected_node),),),)
        elif storage_class.provisioner == _NO_PROVISIONER and class_name in self._available:
            if not self._available[class_name]:
                self._index.expect(owner.namespace, name, claim)
                return
            reach = self._available[class_name].pop(0).reach
        elif storage_class.topologies:
            reach = (storage_class.topologies,)
        else:
            self._notes.add("new disks are taken to be within reach of every node", owner.title)
        volume = Volume(reach, storage_class.provisioner, f"{owner.namespace}/{name}")
        self._index.expect(owner.namespace, name, claim, volume)


def _read_storage_class(value: Value) -> _StorageClass:
    def read_requirement(expression: Value) -> Requirement:
        values = required(expression, "values", fields.list_of(fields.text), "[zone-a]")
        key = required(expression, "key", fields.word, "topology.kubernetes.io/zone")
        return Requirement(key, Operator.IN, values)

    def read_term(term: Value) -> tuple[Requirement, ...]:
        return optional(term, "matchLabelExpressions", fields.list_of(read_requirement), ())

    annotations = dict(optional(value, "metadata.annotations", fields.mapping, ()))
    return _StorageClass(
        optional(value, "provisioner", fields.text, ""),
        optional(value, "allowedTopologies", fields.list_of(read_term), ()),
        is_default=annotations.get(_DEFAULT_CLASS) in ("true", True),
        created=optional(value, "metadata.creationTimestamp", fields.text, ""),
    )


def _class_if_available(volume: Value) -> str:
    is_claimed = optional(volume, "spec.claimRef", fields.mapping, None) is not None
    return "" if is_claimed else optional(volume, "spec.storageClassName", fields.text, "")
