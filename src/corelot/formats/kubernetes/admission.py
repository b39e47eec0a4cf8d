"""What the API server does to a pod that is yet to be made: it checks fields, and adds defaults.

The defaults come from PriorityClasses, RuntimeClasses and LimitRanges.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from msgspec.structs import replace

from corelot.formats.config.workloads import read_labels
from corelot.formats.kubernetes.fields import Notes, required
from corelot.formats.kubernetes.index import KUBEVIRT_KINDS, Key, Kind, Object, is_stored
from corelot.formats.kubernetes.pods.misspellings import (
    CONTROLLER_SPEC,
    POD_SPEC,
    TEMPLATE,
    VM_SPEC,
    check_fields,
)
from corelot.formats.kubernetes.resource_list import read_amounts
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value, optional

KINDS = frozenset({Kind.PRIORITY_CLASS, Kind.RUNTIME_CLASS, Kind.LIMIT_RANGE})

_Table = dict[str, Value]

_SPEC_PATHS: dict[str, str] = {
    **dict.fromkeys((Kind.POD, Kind.VM_INSTANCE), "spec"),
    **dict.fromkeys(
        (Kind.DEPLOYMENT, Kind.REPLICA_SET, Kind.STATEFUL_SET, Kind.DAEMON_SET, Kind.JOB),
        "spec.template.spec",
    ),
    **dict.fromkeys(
        (Kind.REPLICATION_CONTROLLER, Kind.VM, Kind.VM_REPLICA_SET), "spec.template.spec"
    ),
    Kind.CRON_JOB: "spec.jobTemplate.spec.template.spec",
    Kind.VM_POOL: "spec.virtualMachineTemplate.spec.template.spec",
}
_BUILT_IN_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}


class _RuntimeClass(NamedTuple):
    overhead: _Table
    selector: dict[str, str]
    tolerations: tuple[Value, ...]


class _ContainerDefaults(NamedTuple):
    requests: _Table
    limits: _Table


class Admission:
    """The classes and ranges of one input."""

    def __init__(self, objects: Sequence[Object], notes: Notes) -> None:
        self._objects, self._notes = objects, notes
        self._priorities, self._runtimes = dict(_BUILT_IN_PRIORITIES), dict[str, _RuntimeClass]()
        self._ranges: defaultdict[str, list[_ContainerDefaults]] = defaultdict(list)
        defaults = []
        for each in objects:
            if each.key.kind == Kind.PRIORITY_CLASS:
                self._priorities[each.key.name], is_default = each.read(_read_priority_class)
                defaults += [self._priorities[each.key.name]] * is_default
            elif each.key.kind == Kind.RUNTIME_CLASS:
                self._runtimes[each.key.name] = each.read(_read_runtime_class)
            elif each.key.kind == Kind.LIMIT_RANGE:
                self._ranges[each.key.namespace] += each.read(_read_limit_range)
        self._default_priority = min(defaults, default=None)

    def admitted(self, source: Object) -> Object:
        """Return the object with the spec that its pods would have."""
        if (path := _SPEC_PATHS.get(source.key.kind)) is None:
            return source
        if not _is_stored(source.value):
            source.read(partial(_check, source.key.kind, path))
        elif source.key.kind == Kind.POD:
            return source
        rewrite = partial(_rewritten, path.split("."), partial(self._with_defaults, source.key))
        return replace(source, value=source.read(rewrite))

    def _with_defaults(self, key: Key, spec: _Table) -> _Table:
        # The server fills in the priority of every pod that it admits, along with all the rest.
        was_admitted = spec.get("priority") is not None
        if not was_admitted and (priority := self._priority(key, spec)) is not None:
            spec = {**spec, "priority": str(priority)}
        if key.kind in KUBEVIRT_KINDS:
            return spec
        name = optional(spec, "runtimeClassName", fields.text, "")
        if name in self._runtimes:
            spec = _with_runtime_class(spec, name, self._runtimes[name])
        elif name and not was_admitted:
            warning = "their RuntimeClass is not in the files, so its overhead is not counted"
            self._notes.add(warning, key.title)
        for defaults in self._ranges.get(key.namespace, ()):
            with_limits = fields.list_of(partial(_with_limit_range, defaults))
            for field in ("containers", "initContainers"):
                spec = {**spec, field: [*optional(spec, field, with_limits, ())] or spec.get(field)}
        return spec

    def _priority(self, key: Key, spec: _Table) -> int | None:
        if not (name := optional(spec, "priorityClassName", fields.text, "")):
            return self._default_priority
        if name in self._priorities:
            return self._priorities[name]
        if name not in self._shown_by_pods:
            self._notes.add("their PriorityClass is not in the files, so it counts as 0", key.title)
        return self._shown_by_pods.get(name)

    @cached_property
    def _shown_by_pods(self) -> dict[str, int]:
        def read(pod: Value) -> tuple[str, int | None]:
            name = optional(pod, "spec.priorityClassName", fields.text, "")
            return name, optional(pod, "spec.priority", fields.integer, None)

        shown = (each.read(read) for each in self._objects if each.key.kind == Kind.POD)
        return {name: priority for name, priority in shown if priority is not None}


def _is_stored(value: Value) -> bool:
    return optional(value, "metadata", is_stored, False)


def _check(kind: str, path: str, value: Value) -> None:
    pod_spec = VM_SPEC if kind in KUBEVIRT_KINDS else POD_SPEC
    optional(value, path, partial(check_fields, pod_spec), None)
    if above := path.removesuffix("spec").removesuffix(".template."):
        optional(value, above, partial(check_fields, CONTROLLER_SPEC), None)
        optional(value, f"{above}.template", partial(check_fields, TEMPLATE), None)


def _rewritten(path: Sequence[str], change: Callable[[_Table], _Table], value: Value) -> Value:
    """Whatever is missing or of the wrong type is left for its reader to report."""
    if not isinstance(value, dict) or (path and path[0] not in value):
        return value
    if not path:
        return change(value)
    below = fields.under(path[0], partial(_rewritten, path[1:], change), value[path[0]])
    return {**value, path[0]: below}


def _with_runtime_class(spec: _Table, name: str, runtime: _RuntimeClass) -> _Table:
    selector: dict[str, str] = optional(spec, "nodeSelector", read_labels, {})
    for label, wanted in runtime.selector.items():
        if selector.get(label, wanted) != wanted:
            cause = f"the RuntimeClass {name} selects {wanted!r}; make them agree"
            raise FieldError(cause, "nodeSelector", label)
    tolerations = optional(spec, "tolerations", fields.list_of(fields.mapping), ())
    return {
        **spec,
        "overhead": spec.get("overhead") or runtime.overhead,
        "nodeSelector": {**selector, **runtime.selector},
        "tolerations": [*tolerations, *runtime.tolerations],
    }


def _with_limit_range(defaults: _ContainerDefaults, container: Value) -> Value:
    """A container's own limit is its request before any default is."""
    limits, requests = (_quantities(container, f"resources.{k}") for k in ("limits", "requests"))
    resources: _Table = {
        "requests": {**defaults.requests, **limits, **requests},
        "limits": {**defaults.limits, **limits},
    }
    return {**fields.mapping(container), "resources": resources}


def _read_priority_class(value: Value) -> tuple[int, bool]:
    is_default = optional(value, "globalDefault", fields.boolean, False)
    return required(value, "value", fields.integer, "1000"), is_default


def _read_runtime_class(value: Value) -> _RuntimeClass:
    return _RuntimeClass(
        _quantities(value, "overhead.podFixed", lenient=_is_stored(value)),
        optional(value, "scheduling.nodeSelector", read_labels, {}),
        optional(value, "scheduling.tolerations", fields.list_of(fields.mapping), ()),
    )


def _read_limit_range(value: Value) -> list[_ContainerDefaults]:
    def read_item(item: Value) -> _ContainerDefaults | None:
        if optional(item, "type", fields.text, "") != "Container":
            return None
        stated = partial(_quantities, item, lenient=_is_stored(value))
        limits = stated("max") | stated("default")
        requests = stated("min") | limits | stated("defaultRequest")
        return _ContainerDefaults(requests, limits)

    return [each for each in optional(value, "spec.limits", fields.list_of(read_item), ()) if each]


def _quantities(value: Value, path: str, *, lenient: bool = True) -> _Table:
    """Return them as they are written, once it is clear that they can be read."""

    def read(amounts: Value) -> _Table:
        read_amounts(amounts, lenient=lenient)
        return {name: each for name, each in fields.mapping(amounts).items() if each is not None}

    return optional(value, path, read, {})
