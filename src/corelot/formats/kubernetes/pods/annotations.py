"""A pod as a workload: what its requests imply, then Katalyst's annotations, then ours."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from msgspec.structs import replace

from corelot.formats.config.supported_keys import PODS
from corelot.formats.config.vm_keys import VM_KEYS
from corelot.formats.config.workloads import KEYS, build_workload
from corelot.formats.kubernetes.fields import REMEMBERED
from corelot.formats.kubernetes.pods.latency_source import check_host
from corelot.formats.kubernetes.pods.requests import PodRequests, profile_in
from corelot.formats.kubernetes.resource_list import CPU, STORAGE, extended_in, hugepages_in
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value, optional
from corelot.formats.text.json_tree import parse_json_value
from corelot.formats.text.yaml_tree import parse_yaml
from corelot.model.errors import InputError, suggest
from corelot.model.node_constraints import NodeConstraints
from corelot.model.quantity import MILLI
from corelot.model.workload import MEMORY, NumaPolicy, Qos, Selection, Workload, WorkloadType

Annotations: TypeAlias = tuple[tuple[str, str], ...]

OURS, KATALYST = "corelot/", "katalyst.kubewharf.io/"

_QOS_LEVEL = f"{KATALYST}qos_level"
CLASS_KEYS = f"{OURS}qos", _QOS_LEVEL
_MEMORY_ENHANCEMENT = f"{KATALYST}memory_enhancement"
_CPU_ENHANCEMENT = f"{KATALYST}cpu_enhancement"
_RECLAIMED_NAMES = {
    f"resource.{KATALYST}reclaimed_millicpu": CPU,
    f"resource.{KATALYST}reclaimed_memory": MEMORY,
}
POD_KEYS = {OURS + key.replace("_", "-"): key for key in KEYS if key in PODS.keys}


def read_annotations(value: Value) -> Annotations:
    """Return those that say something about placement."""
    return tuple(
        (key, fields.under(key, fields.text_or_empty, each))
        for key, each in fields.mapping(value).items()
        if key.startswith((OURS, _QOS_LEVEL, _MEMORY_ENHANCEMENT, _CPU_ENHANCEMENT))
    )


@lru_cache(maxsize=REMEMBERED)
def describe(
    requests: PodRequests, constraints: NodeConstraints, priority: int, annotations: Annotations
) -> Workload:
    """Return a workload without a name. An error's path starts at the annotation to blame."""
    written = dict(annotations)
    ours = dict(_our_settings(written))
    qos = ours.get("qos") or _katalyst_qos(written)
    found = {"priority": priority, **_requests(requests, reclaimed=qos is Qos.RECLAIMED)}
    total, exclusive = found["cpu"], requests.exclusive_millicores(asked=qos is Qos.DEDICATED)
    if "cpu" in ours and not qos:
        exclusive = ours["cpu"] * (requests.guaranteed and ours["cpu"] % MILLI == 0)
    found |= {"qos": qos or (Qos.DEDICATED if exclusive else Qos.SHARED), **ours}
    if ours.keys() & VM_KEYS.keys():
        found.setdefault("type", WorkloadType.VM)
    if found["qos"] is Qos.DEDICATED:
        found["cpu"] = ours.get("cpu", exclusive or total)
        found["shared_millicores"] = max(total - found["cpu"], 0)
        found |= {} if "power" in ours else _profiles(requests, found["cpu"])
    try:
        workload = build_workload("", {**_enhancements(written, found["qos"]), **found}, None)
        if workload.latency:
            check_host(workload.latency)
    except FieldError as error:
        suspects = [name for name, key in POD_KEYS.items() if key == error.path[0]]
        suspects += [*CLASS_KEYS, *written]
        raise FieldError(error.cause, next(each for each in suspects if each in written)) from None
    request = _shared(workload.request)
    return replace(
        workload, request=request, constraints=_shared(_both(constraints, workload.constraints))
    )


@lru_cache(maxsize=REMEMBERED)
def _shared(value: Any) -> Any:
    """Return the first of all equal values, since the auction does its sums once for each."""
    return value


def _both(of_spec: NodeConstraints, annotated: NodeConstraints) -> NodeConstraints:
    """Lists add up. Of any other field, the annotation's value wins."""
    merged = {}
    for field in NodeConstraints.__struct_fields__:
        own, more = getattr(of_spec, field), getattr(annotated, field)
        merged[field] = own + more if own and isinstance(more, tuple) else more or own
    return NodeConstraints(**{**merged, "selector": tuple(sorted(set(merged["selector"])))})


def _requests(requests: PodRequests, *, reclaimed: bool) -> dict[str, Any]:
    amounts = dict(requests.amounts)
    if reclaimed:
        for theirs, name in _RECLAIMED_NAMES.items():
            amounts[name] = amounts.get(name, 0) + amounts.pop(theirs, 0)
    return {
        "cpu": amounts.get(CPU, 0),
        "memory": amounts.get(MEMORY, 0),
        "disk": amounts.get(STORAGE, 0),
        "hugepages": hugepages_in(amounts),
        "resources": extended_in(amounts),
    }


def _profiles(requests: PodRequests, millicores: int) -> dict[str, Any]:
    """A profile is for all the exclusive CPUs, or for those of the container that requests it."""
    if profile := profile_in({**dict(requests.amounts), CPU: millicores}):
        return {"power": profile}
    own = (each for each in requests.containers if each.whole_cpus and not each.init)
    parts = tuple((each.profile, each.whole_cpus) for each in own)
    first = next((profile for profile, _ in parts if profile), "")
    return {"power": first, "power_parts": parts} if first else {}


def _our_settings(written: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    for name, text in written.items():
        if not name.startswith(OURS):
            continue
        key = name.removeprefix(OURS).replace("-", "_")
        if name not in POD_KEYS and (key in PODS.keys or key not in KEYS):
            raise FieldError(f"unknown annotation; {_suggestion(name)}", name)
        if key in PODS.refusals and text == "false":
            continue
        try:
            PODS.check([key])
            entry: Value = {key: fields.under(name, _structured, text)}
            yield from fields.fields(entry, KEYS).items()
        except FieldError as error:
            raise FieldError(error.cause, name, *error.path[1:]) from None


def _suggestion(name: str) -> str:
    # With the prefix on, every name would look close to every other.
    known = [each.removeprefix(OURS) for each in POD_KEYS]
    return suggest(name.removeprefix(OURS), known).replace("mean '", f"mean '{OURS}")


def _structured(text: str) -> Value:
    """An annotation is text, so a list or a mapping is written inside it."""
    return parse_yaml(text, "its text")[0].value if text.startswith(("[", "{")) else text


def _katalyst_qos(written: Mapping[str, str]) -> Qos | None:
    level = written.get(_QOS_LEVEL)
    return fields.under(_QOS_LEVEL, KEYS["qos"], level) if level else None


def _enhancements(written: Mapping[str, str], qos: Qos) -> dict[str, Any]:
    """Katalyst passes over an enhancement that does not suit the pod's class, and so do we."""

    def read_memory(text: str) -> dict[str, Any]:
        stated = _json_object(text)
        if qos is Qos.SYSTEM or not optional(stated, "numa_binding", fields.boolean, False):
            return {}
        whole = qos is Qos.DEDICATED and optional(stated, "numa_exclusive", fields.boolean, False)
        return {"numa": NumaPolicy.EXCLUSIVE if whole else NumaPolicy.BIND}

    def read_cpu(text: str) -> dict[str, Any]:
        stated = _json_object(text)
        found: dict[str, Any] = {}
        if qos is Qos.SHARED and stated.get("cpuset_pool"):
            found["pool"] = optional(stated, "cpuset_pool", KEYS["pool"], None)
        if qos is Qos.DEDICATED:
            found["whole_cores"] = optional(stated, "full_pcpus_pairing", fields.boolean, False)
            if optional(stated, "distribute_evenly_across_numa", fields.boolean, False):
                found["selection"] = Selection.DISTRIBUTED
        return found

    memory = fields.under(_MEMORY_ENHANCEMENT, read_memory, written.get(_MEMORY_ENHANCEMENT, ""))
    return memory | fields.under(_CPU_ENHANCEMENT, read_cpu, written.get(_CPU_ENHANCEMENT, ""))


def _json_object(text: str) -> dict[str, Value]:
    try:
        return fields.mapping(parse_json_value(text or "{}"))
    except InputError as error:
        cause = f"not a JSON object ({str(error).partition(';')[0]})"
        raise InputError(f"""{cause}; write one like '{{"key": "true"}}'""") from None
