"""Where the volume of a new claim would be, so that a plan can place the pod that is to use it."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from corelot.allocate.allocatable import UNLIMITED
from corelot.formats.kubernetes.fields import Notes, required
from corelot.formats.kubernetes.index import Key, Kind, Object
from corelot.formats.kubernetes.pods.claims import VolumeClaim, read_storage
from corelot.formats.kubernetes.pods.node_constraints import named
from corelot.formats.kubernetes.volumes import Volume, VolumeIndex, read_volume
from corelot.formats.text import fields
from corelot.formats.text.fields import Value, optional
from corelot.model.node_constraints import NodeTerms, Operator, Requirement
from corelot.model.pod_constraints import NewClaim, VolumePool

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"


class _StorageClass(NamedTuple):
    provisioner: str
    topologies: NodeTerms
    is_default: bool
    created: str


_UNKNOWN_CLASS = _StorageClass("", (), is_default=False, created="")


class _Listed(NamedTuple):
    """A PersistentVolume of the input."""

    name: str
    storage_class: str
    size: int
    claim: tuple[str, str] | None
    """The namespace and name of the claim that it is kept for."""
    volume: Volume


class Provisioner:
    """Binds claims in the index, as the cluster would once their pods are scheduled."""

    def __init__(self, objects: Sequence[Object], index: VolumeIndex, notes: Notes) -> None:
        self._index, self._notes = index, notes
        classes = (each for each in objects if each.key.kind == Kind.STORAGE_CLASS)
        self._classes = {each.key.name: each.read(_read_storage_class) for each in classes}
        defaults = [(each.created, name) for name, each in self._classes.items() if each.is_default]
        self._default = max(defaults, default=("", ""))[1]
        listed = [
            each.read(partial(_read_listed, each.key.name))
            for each in objects
            if each.key.kind == Kind.VOLUME
        ]
        self._kept_for = {each.claim: each.name for each in listed if each.claim}
        claims = (index.claim(*each.key[1:]) for each in objects if each.key.kind == Kind.CLAIM)
        self._pools = _pools(listed, {claim.named_volume for claim in claims if claim})

    def provide(self, owner: Key, name: str, template: VolumeClaim | None = None) -> None:
        """Give a claim a volume, unless it has one. `template` stands in if it is not made yet."""
        claim = self._index.claim(owner.namespace, name) or template
        if claim is None or claim.volume or claim.terminating:
            return
        if chosen := claim.named_volume or self._kept_for.get((owner.namespace, name)):
            self._index.expect(owner.namespace, name, claim._replace(volume=chosen))
            return
        class_name = self._default if claim.storage_class is None else claim.storage_class
        storage_class = self._classes.get(class_name, _UNKNOWN_CLASS)
        reach: tuple[NodeTerms, ...] = ()
        pool = self._pools.get(class_name)
        # A class that is not in the files may well have a provisioner.
        if storage_class.provisioner != _NO_PROVISIONER and (
            storage_class.provisioner or (pool and not pool.volumes)
        ):
            pool = None
        if claim.selected_node:
            reach = (((named(claim.selected_node),),),)
        elif storage_class.topologies:
            reach = (storage_class.topologies,)
        elif not pool:
            self._notes.add("new disks are taken to be within reach of every node", owner.title)
        handle, is_shared = f"{owner.namespace}/{name}", claim.one_node and template is None
        new = NewClaim(handle, claim.size, is_shared, pool) if pool or is_shared else None
        self._index.expect(
            owner.namespace, name, claim, Volume(reach, storage_class.provisioner, handle, new)
        )


def _pools(listed: Sequence[_Listed], taken: Collection[str]) -> dict[str, VolumePool]:
    free: dict[str, list[_Listed]] = {each.storage_class: [] for each in listed}
    for each in sorted(listed, key=lambda each: each.size):
        if not each.claim and each.name not in taken:
            free[each.storage_class].append(each)
    return {
        name: VolumePool(name, tuple((each.size, each.volume.reach) for each in volumes))
        for name, volumes in free.items()
    }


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


def _read_listed(name: str, volume: Value) -> _Listed:
    claim = optional(volume, "spec.claimRef.name", fields.text, "")
    namespace = optional(volume, "spec.claimRef.namespace", fields.text, "default")
    return _Listed(
        name,
        optional(volume, "spec.storageClassName", fields.text, ""),
        optional(volume, "spec.capacity.storage", read_storage, UNLIMITED),
        (namespace, claim) if claim else None,
        read_volume(volume),
    )
