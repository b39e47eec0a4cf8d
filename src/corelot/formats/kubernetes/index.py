"""Find the objects in documents and lists, and keep one of each."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

from msgspec import Struct

from corelot.formats.kubernetes.fields import Notes, memoize, misspelling_of, required
from corelot.formats.text import fields
from corelot.formats.text.documents import Document
from corelot.formats.text.fields import FieldError, Reader, Step, Value, optional
from corelot.model.errors import InputError
from corelot.model.power import GROUP

T = TypeVar("T")

DEFAULT_NAMESPACE = "default"
POWER_API = f"{GROUP}/v1"


class Kind(StrEnum):
    """The kinds of Kubernetes object that corelot reads."""

    NODE = "Node"
    TOPOLOGY = "NodeResourceTopology"
    POD = "Pod"
    DEPLOYMENT = "Deployment"
    REPLICA_SET = "ReplicaSet"
    STATEFUL_SET = "StatefulSet"
    DAEMON_SET = "DaemonSet"
    REPLICATION_CONTROLLER = "ReplicationController"
    JOB = "Job"
    CRON_JOB = "CronJob"
    PRIORITY_CLASS = "PriorityClass"
    RUNTIME_CLASS = "RuntimeClass"
    LIMIT_RANGE = "LimitRange"
    BUDGET = "PodDisruptionBudget"
    NAMESPACE = "Namespace"
    CLAIM = "PersistentVolumeClaim"
    VOLUME = "PersistentVolume"
    STORAGE_CLASS = "StorageClass"
    CSI_NODE = "CSINode"
    VM = "VirtualMachine"
    VM_INSTANCE = "VirtualMachineInstance"
    VM_POOL = "VirtualMachinePool"
    VM_REPLICA_SET = "VirtualMachineInstanceReplicaSet"
    KUBEVIRT = "KubeVirt"
    POWER_CONFIG = "PowerConfig"
    POWER_PROFILE = "PowerProfile"
    POWER_WORKLOAD = "PowerWorkload"
    POWER_NODE = "PowerNode"
    POWER_POD = "PowerPod"
    C_STATES = "CStates"
    UNCORE = "Uncore"
    TIME_OF_DAY = "TimeOfDay"
    TIME_OF_DAY_CRON_JOB = "TimeOfDayCronJob"


POWER_KINDS = frozenset(
    {Kind.POWER_CONFIG, Kind.POWER_PROFILE, Kind.POWER_WORKLOAD, Kind.POWER_NODE, Kind.POWER_POD}
    | {Kind.C_STATES, Kind.UNCORE, Kind.TIME_OF_DAY, Kind.TIME_OF_DAY_CRON_JOB}
)
KUBEVIRT_KINDS = frozenset(
    {Kind.VM, Kind.VM_INSTANCE, Kind.VM_POOL, Kind.VM_REPLICA_SET, Kind.KUBEVIRT}
)
_CLUSTER_SCOPED = frozenset(
    {Kind.NODE, Kind.TOPOLOGY, Kind.NAMESPACE, Kind.VOLUME, Kind.CSI_NODE}
    | {Kind.PRIORITY_CLASS, Kind.RUNTIME_CLASS, Kind.STORAGE_CLASS}
)
_API_VERSIONS = dict.fromkeys(Kind, "apps/v1") | {
    **dict.fromkeys((Kind.NODE, Kind.POD, Kind.NAMESPACE, Kind.CLAIM, Kind.VOLUME), "v1"),
    **dict.fromkeys((Kind.REPLICATION_CONTROLLER, Kind.LIMIT_RANGE), "v1"),
    **dict.fromkeys((Kind.JOB, Kind.CRON_JOB), "batch/v1"),
    **dict.fromkeys((Kind.CSI_NODE, Kind.STORAGE_CLASS), "storage.k8s.io/v1"),
    Kind.PRIORITY_CLASS: "scheduling.k8s.io/v1",
    Kind.RUNTIME_CLASS: "node.k8s.io/v1",
    Kind.BUDGET: "policy/v1",
    Kind.TOPOLOGY: "topology.node.k8s.io/v1alpha2",
    **dict.fromkeys(POWER_KINDS, POWER_API),
    **dict.fromkeys(KUBEVIRT_KINDS, "kubevirt.io/v1"),
    Kind.VM_POOL: "pool.kubevirt.io/v1alpha1",
}
_KINDS = {kind.lower(): kind for kind in Kind}


class Key(NamedTuple):
    """What tells one object from all others."""

    kind: str
    namespace: str
    name: str

    @property
    def title(self) -> str:
        """Its name in a plan."""
        plain = self.namespace in ("", DEFAULT_NAMESPACE)
        return self.name if plain else f"{self.namespace}/{self.name}"


class Object(Struct, frozen=True, eq=False, gc=False):
    """An unread Kubernetes object, and where it was written."""

    key: Key
    value: Value
    document: Document
    path: tuple[Step, ...]

    def read(self, reader: Reader[T]) -> T:
        return self.check(partial(reader, self.value))

    def check(self, step: Callable[[], T]) -> T:
        return self.document.check(step, *self.path)

    def error(self, cause: str, *below: Step) -> InputError:
        return self.document.error(cause, *self.path, *below)

    @property
    def place(self) -> str:
        return self.document.place(*self.path)


class _Type(NamedTuple):
    api_version: str
    kind: str


def list_objects(documents: Iterable[Document], notes: Notes) -> tuple[list[Object], list[Object]]:
    """Return the objects of the kinds that we read, and the others."""
    objects: dict[Key, Object] = {}
    others: dict[Key, Object] = {}
    generated: Counter[str] = Counter()
    for document in documents:
        for path, value, type_ in _entries(document):
            kind = document.check(partial(_kind_of, type_), *path)
            if not isinstance(kind, Kind):
                key = _other_key(kind, value, len(others))
                others[key] = Object(key, value, document, path)
                continue
            key = document.check(partial(_read_key, kind, generated, value), *path)
            if key in objects and objects[key].value != value:
                warning = "given more than once, with differences; the last one counts"
                notes.add(warning, f"{kind} {key.title}")
            objects[key] = Object(key, value, document, path)
    return list(objects.values()), list(others.values())


def version_of(kind: Kind) -> str:
    return _API_VERSIONS[kind]


def path_of(kind: Kind) -> str:
    """Return where the API server lists the objects of a kind, in all namespaces."""
    version, word = _API_VERSIONS[kind], kind.lower()
    irregular = {Kind.C_STATES: word, Kind.TOPOLOGY: f"{word[:-1]}ies"}
    plural = irregular.get(kind, f"{word}es" if word.endswith("s") else f"{word}s")
    return f"/{'apis' if '/' in version else 'api'}/{version}/{plural}"


def is_stored(metadata: Value) -> bool:
    """Tell whether an object comes from a cluster, so that the user cannot simply correct it."""
    found = fields.mapping(metadata)
    return "uid" in found or "resourceVersion" in found


def is_terminating(metadata: Value) -> bool:
    return fields.mapping(metadata).get("deletionTimestamp") is not None


def read_owner(metadata: Value, namespace: str) -> Key | None:
    """Return the object that controls this one."""
    owner = optional(metadata, "ownerReferences", _controlling_owner, None)
    return owner and Key(owner[0], namespace, owner[1])


@memoize()
def _controlling_owner(value: Value) -> tuple[str, str] | None:
    def read_reference(reference: Value) -> tuple[bool, str, str]:
        kind = required(reference, "kind", fields.word, "ReplicaSet")
        if api_version := optional(reference, "apiVersion", fields.word, None):
            kind = _kind_of(_Type(api_version, kind))
        controls = optional(reference, "controller", fields.boolean, False)
        return controls, kind, required(reference, "name", fields.word, "web")

    references = fields.list_of(read_reference)(value)
    # People who write a reference by hand tend to leave `controller` out.
    stated = [(kind, name) for controls, kind, name in references if controls]
    likely = [(kind, name) for _, kind, name in references if kind in _API_VERSIONS]
    return next(iter(stated + likely), None)


def _entries(document: Document) -> Iterator[tuple[tuple[Step, ...], Value, _Type]]:
    """Yield every object that is not a list, with its path."""
    todo: list[tuple[tuple[Step, ...], Value, _Type | None]] = [((), document.value, None)]
    while todo:
        path, value, implied = todo.pop()
        type_ = document.check(partial(_read_type, implied, value), *path)
        if not type_.kind.lower().endswith("list") or "items" not in fields.mapping(value):
            yield path, value, type_
            continue
        if not type_.kind.endswith("List"):
            raise document.error(
                f"capitals matter here; write {type_.kind[:-4]}List", *path, "kind"
            )
        items = document.check(partial(_read_items, value), *path)
        # The server leaves the type out of the items of a PodList; kubectl's List has it in each.
        kind = type_.kind.removesuffix("List")
        implied = _Type(type_.api_version, kind) if kind else None
        todo += reversed([((*path, "items", n), item, implied) for n, item in enumerate(items)])


def _read_items(value: Value) -> tuple[Value, ...]:
    return optional(value, "items", fields.list_of(fields.mapping), ())


def _read_type(implied: _Type | None, value: Value) -> _Type:
    if implied and "kind" not in fields.mapping(value):
        return implied
    return _Type(
        required(value, "apiVersion", fields.word, "v1"),
        required(value, "kind", fields.word, "Pod"),
    )


@lru_cache(maxsize=256)
def _kind_of(type_: _Type) -> str:
    """Return a `Kind` if we read objects of the type, and otherwise what to call them."""
    kind = _KINDS.get(type_.kind.lower())
    if kind is None:
        neighbours = [each for each in Kind if _API_VERSIONS[each] == type_.api_version]
        is_built_in = "." not in type_.api_version and not type_.kind.endswith("List")
        if is_built_in and (meant := misspelling_of(type_.kind, *neighbours)):
            raise FieldError(f"there is no such kind; did you mean {meant}?", "kind")
        return type_.kind
    group, expected = type_.api_version.rpartition("/")[0], _API_VERSIONS[kind]
    if group not in (expected.rpartition("/")[0], "extensions"):
        if "." in group:  # Several projects have a Job or a Node of their own.
            return f"{type_.kind}.{group}"
        raise FieldError(f"there is no {kind} in this API; write {expected}", "apiVersion")
    if kind != type_.kind:
        raise FieldError(f"capitals matter here; write {kind}", "kind")
    return kind


def _read_key(kind: Kind, generated: Counter[str], value: Value) -> Key:
    def read_metadata(metadata: Value) -> Key:
        prefix = None
        if fields.mapping(metadata).get("name") is None:
            prefix = optional(metadata, "generateName", fields.word, None)
        if prefix:
            generated[prefix] += 1
            name = f"{prefix}{generated[prefix]}"
        else:
            name = required(metadata, "name", fields.word, "web")
        if kind in _CLUSTER_SCOPED:
            return Key(kind, "", name)
        return Key(kind, optional(metadata, "namespace", _namespace, DEFAULT_NAMESPACE), name)

    return required(value, "metadata", read_metadata, "{name: web}")


def _namespace(value: Value) -> str:
    return fields.word(value or DEFAULT_NAMESPACE)


def _other_key(kind: str, value: Value, number: int) -> Key:
    """The faults of an object that is skipped are not our affair."""
    match value:
        case {"metadata": {"name": str(name), "namespace": str(namespace)}}:
            return Key(kind, namespace, name)
        case {"metadata": {"name": str(name)}}:
            return Key(kind, DEFAULT_NAMESPACE, name)
    return Key(kind, DEFAULT_NAMESPACE, f"{kind}-{number}")
