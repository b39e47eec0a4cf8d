"""What a pod's place depends on besides nodes and pods: namespaces, claims and volumes."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from corelot.formats.config.workloads import read_label_pairs
from corelot.formats.kubernetes.fields import REMEMBERED, required
from corelot.formats.kubernetes.index import Key, Kind
from corelot.formats.kubernetes.pods.claims import VolumeClaim, read_claim
from corelot.formats.kubernetes.pods.node_constraints import read_terms
from corelot.formats.kubernetes.pods.pinning import NAMESPACE_NAME
from corelot.formats.kubernetes.pods.pod import Template
from corelot.formats.text import fields
from corelot.formats.text.fields import Value, optional
from corelot.model.node import Node
from corelot.model.node_constraints import NodeTerms, Operator, Requirement
from corelot.model.pod_constraints import NewClaim, PodIdentity
from corelot.model.selectors import Labels
from corelot.model.workload import Workload

KINDS = frozenset({Kind.NAMESPACE, Kind.CLAIM, Kind.VOLUME, Kind.CSI_NODE})

_ZONE_LABELS = tuple(
    f"{prefix}.kubernetes.io/{level}"
    for prefix in ("topology", "failure-domain.beta")
    for level in ("zone", "region")
)

_Pairs = tuple[tuple[str, str], ...]


class Volume(NamedTuple):
    """What a PersistentVolume means for the place of a pod."""

    reach: tuple[NodeTerms, ...]
    """What a node must meet to reach it."""
    driver: str
    handle: str
    new_claim: NewClaim | None = None
    """For one that is yet to be made or chosen."""


@dataclass
class VolumeIndex:
    """The labels of namespaces, and the nodes that can reach each claim's volume."""

    _namespaces: dict[Key, _Pairs] = field(default_factory=dict)
    _claims: dict[Key, VolumeClaim] = field(default_factory=dict)
    _volumes: dict[Key, Volume] = field(default_factory=dict)
    _limits: dict[Key, tuple[tuple[str, int], ...]] = field(default_factory=dict)
    _limited_drivers: set[str] = field(default_factory=set)

    def learn(self, key: Key, value: Value) -> bool:
        """Tell whether that was news."""
        before = self._of(key)
        if key.kind == Kind.NAMESPACE:
            self._namespaces[key] = _labels(value)
        elif key.kind == Kind.CLAIM:
            self._claims[key] = read_claim(value)
        elif key.kind == Kind.CSI_NODE:
            self._limits[key] = _read_limits(value)
            self._limited_drivers.update(dict(self._limits[key]))
        else:
            self._volumes[key] = read_volume(value)
        return self._of(key) != before

    def forget(self, key: Key) -> None:
        for known in (self._namespaces, self._claims, self._volumes, self._limits):
            known.pop(key, None)

    def claim(self, namespace: str, name: str) -> VolumeClaim | None:
        return self._claims.get(Key(Kind.CLAIM, namespace, name))

    def expect(
        self, namespace: str, name: str, claim: VolumeClaim, volume: Volume | None = None
    ) -> None:
        """Learn of a claim that is yet to be made or bound, and of the volume that it will get."""
        if volume:
            self._volumes[Key(Kind.VOLUME, "", volume.handle)] = volume
            claim = claim._replace(volume=volume.handle)
        self._claims[Key(Kind.CLAIM, namespace, name)] = claim

    def identity(
        self, namespace: str, template: Template, *, terminating: bool = False
    ) -> PodIdentity:
        own, labels = template.pod_constraints, tuple(sorted(template.labels.items()))
        if sole := [name for name in template.claims if self._claim(namespace, name).sole]:
            own = replace(own, sole_claims=tuple(f"{namespace}/{name}" for name in sole))
        if template.claims and (attachments := self._attachments(namespace, template.claims)):
            own = replace(own, attachments=attachments)
        if new_claims := self.new_claims(namespace, template.claims):
            own = replace(own, new_claims=new_claims)
        pod = PodIdentity(
            namespace=namespace, labels=labels, terminating=terminating, pod_constraints=own
        )
        return self.with_namespace_labels(pod)

    def new_claims(self, namespace: str, claims: tuple[str, ...]) -> tuple[NewClaim, ...]:
        volumes = (self.volume_of(namespace, name) for name in dict.fromkeys(claims))
        return tuple(each.new_claim for each in volumes if each and each.new_claim)

    def volume_of(self, namespace: str, claim: str) -> Volume | None:
        return self._volumes.get(Key(Kind.VOLUME, "", self._claim(namespace, claim).volume))

    def with_namespace_labels(self, pod: PodIdentity) -> PodIdentity:
        labels = self._namespaces.get(Key(Kind.NAMESPACE, "", pod.namespace), ())
        return _with_namespace(pod, labels)

    def namespace_labels(self, namespace: str) -> Labels:
        labels = self._namespaces.get(Key(Kind.NAMESPACE, "", namespace), ())
        return {**dict(labels), NAMESPACE_NAME: namespace}

    def with_volume_limits(self, node: Node) -> Node:
        limits = self._limits.get(Key(Kind.CSI_NODE, "", node.name))
        return (
            replace(node, attributes=replace(node.attributes, volume_limits=limits))
            if limits
            else node
        )

    def with_volumes(self, workload: Workload, namespace: str, claims: tuple[str, ...]) -> Workload:
        for name in claims:
            claim = self._claim(namespace, name)
            volume = self._volumes.get(Key(Kind.VOLUME, "", claim.volume))
            if volume and not claim.terminating:
                workload = workload.constrained(volumes=workload.constraints.volumes + volume.reach)
            else:
                why = self._why_unusable(namespace, name)
                workload = workload.barred(f"volumes.persistentVolumeClaim, since {why}")
        return workload

    def selected_nodes(self, namespace: str, claims: tuple[str, ...]) -> list[str]:
        """Return the node of each claim that is not bound yet, or nothing where it has none."""
        found = (self._claim(namespace, name) for name in claims)
        return [claim.selected_node for claim in found if not claim.volume]

    def _attachments(self, namespace: str, claims: tuple[str, ...]) -> _Pairs:
        volumes = filter(None, (self.volume_of(namespace, name) for name in claims))
        return tuple(
            sorted({(v.driver, v.handle) for v in volumes if v.driver in self._limited_drivers})
        )

    def _why_unusable(self, namespace: str, name: str) -> str:
        if (claim := self._claims.get(Key(Kind.CLAIM, namespace, name))) is None:
            return f"there is no claim {name}"
        if claim.terminating:
            return f"{name} is being deleted"
        return f"there is no volume {claim.volume}" if claim.volume else f"{name} is not bound"

    def _claim(self, namespace: str, name: str) -> VolumeClaim:
        return self._claims.get(Key(Kind.CLAIM, namespace, name), VolumeClaim())

    def _of(self, key: Key) -> object:
        return [e.get(key) for e in (self._namespaces, self._claims, self._volumes, self._limits)]


@lru_cache(maxsize=REMEMBERED)  # Replicas share one result.
def _with_namespace(pod: PodIdentity, labels: _Pairs) -> PodIdentity:
    return replace(pod, namespace_labels=(*labels, (NAMESPACE_NAME, pod.namespace)))


def _labels(value: Value) -> _Pairs:
    return optional(value, "metadata.labels", read_label_pairs, ())


def _read_limits(csi_node: Value) -> tuple[tuple[str, int], ...]:
    def read_driver(driver: Value) -> tuple[str, int | None]:
        name = required(driver, "name", fields.word, "disk.example.com")
        return name, optional(driver, "allocatable.count", fields.count, None)

    drivers = optional(csi_node, "spec.drivers", fields.list_of(read_driver), ())
    return tuple((name, count) for name, count in drivers if count is not None)


def read_volume(value: Value) -> Volume:
    reach = [
        _in_zones(key, tuple(zones.split("__")))
        for key, zones in _labels(value)
        if key in _ZONE_LABELS
    ]
    terms = optional(value, "spec.nodeAffinity.required", read_terms, None)
    driver, handle = (
        optional(value, f"spec.csi.{k}", fields.text, "") for k in ("driver", "volumeHandle")
    )
    return Volume((*reach, *([] if terms is None else [terms])), driver, handle)


def _in_zones(key: str, zones: tuple[str, ...]) -> NodeTerms:
    """A node's newer label stands in for the old one, and a node with none of them is anywhere."""
    newer = key.replace("failure-domain.beta", "topology")
    return (
        (Requirement(key, Operator.IN, zones),),
        (Requirement(key, Operator.DOES_NOT_EXIST), Requirement(newer, Operator.IN, zones)),
        tuple(Requirement(each, Operator.DOES_NOT_EXIST) for each in _ZONE_LABELS),
    )
