"""The keys of a workload that say what runs it, when it is ready, and how long it may take."""

import re
from collections.abc import Mapping
from typing import Any

from corelot.formats.config.latency_key import read_probe
from corelot.formats.config.supported_keys import ADOPTED, UNITS
from corelot.formats.text import fields, json_schema
from corelot.formats.text.fields import ConfigKey, FieldError, Value
from corelot.formats.text.json_schema import with_schema
from corelot.model.errors import InputError
from corelot.model.workload import MemoryPolicy, NumaPolicy, Readiness, Workload, WorkloadType

EXTERNAL_KEYS = "unit", "pid", "container", "domain"
"""Each names work that something else starts and stops."""

_HIGHEST_PID = 1 << 22
_LONGEST_DOMAIN = 247  # libvirt names files after it.
_CONTAINER_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,252}")
_AFTER_WITH_A_PROBE = 1.0  # Replicas can share a port, so another may answer for this one.
_STARTERS = "command", *EXTERNAL_KEYS
_UNIT_REFUSALS = {
    "type": "a unit is followed whenever it runs; remove this",
    "replicas": "a unit is one instance; name a slice to cover several",
    "memory_policy": "only the start of a process can set this; write NUMAPolicy= in the unit",
}
_ADOPTED_REFUSALS = {
    "type": "corelot follows it for as long as it runs; remove this",
    "replicas": "it is one instance; write a workload for each",
    "memory_policy": "only the start of a process can set this; remove it",
}


@with_schema({**json_schema.COUNT, "minimum": 2, "maximum": _HIGHEST_PID})
def _pid(value: Value) -> int:
    if not 1 < (pid := fields.count(value)) <= _HIGHEST_PID:
        raise InputError(f"{pid} cannot be a workload's process; give 2 to {_HIGHEST_PID}")
    return pid


@with_schema(fields.word)
def _container(value: Value) -> str:
    name = fields.word(value).strip().removeprefix("/")  # As `docker inspect` prints it.
    if not _CONTAINER_NAME.fullmatch(name):
        raise InputError(f"{name[:40]!r} is not a container's name; see NAMES in `docker ps`")
    return name


@with_schema(fields.text)
def _domain(value: Value) -> str:
    name = fields.text(value).strip()
    if not 0 < len(name.encode()) <= _LONGEST_DOMAIN or "/" in name or not name.isprintable():
        raise InputError(f"{name[:40]!r} is not a domain's name; see `virsh list --all`")
    return name


@with_schema(fields.seconds)
def read_timeout(value: Value) -> float:
    if not (seconds := fields.seconds(value)):
        raise InputError("a timeout must be longer than 0; write one like 30s, or leave this out")
    return seconds


_READY_KEYS = {
    "probe": ConfigKey(read_probe, "An http://, redis:// or tcp:// address that it must answer."),
    "after": ConfigKey(fields.seconds, "How long it must stay up. Default 3s, or 1s with a probe."),
    "timeout": ConfigKey(read_timeout, "How soon it must answer the probe. Default 60s."),
}


@with_schema(json_schema.either(read_probe, json_schema.table("Readiness", _READY_KEYS)))
def _ready(value: Value) -> Readiness:
    if not isinstance(value, dict):
        if "://" not in fields.text(value):
            raise InputError("write an address such as http://127.0.0.1:8080/, or {after: 5s}")
        return Readiness(probe=read_probe(value), after=_AFTER_WITH_A_PROBE)
    found = fields.fields(value, _READY_KEYS)
    if "probe" not in found:
        if "timeout" in found:
            raise FieldError("this is for a probe; add `probe`, or use `after`", "timeout")
        return Readiness(**found)
    readiness = Readiness(**{"after": _AFTER_WITH_A_PROBE, **found})
    if "after" in found and readiness.timeout < readiness.after:
        raise FieldError("its timeout would pass before the first probe; raise that", "after")
    return readiness


LIFECYCLE_KEYS = {
    "pid": ConfigKey(_pid, "A running process to manage, in place of command."),
    "container": ConfigKey(_container, "A Docker or Podman container to manage, by name."),
    "domain": ConfigKey(_domain, "A libvirt domain to manage, by name."),
    "ready": ConfigKey(_ready, "When a restarted service counts as working, such as a probe."),
    "timeout": ConfigKey(read_timeout, "How long one run of a task may take before it is stopped."),
    "retries": ConfigKey(fields.count, "How often a task that fails is run again. Default 0."),
}


def with_domain_defaults(found: Mapping[str, Any]) -> Mapping[str, Any]:
    """A running QEMU can be bound to NUMA nodes, but cannot be made to prefer them."""
    if "domain" not in found:
        return found
    is_bound = found.get("numa", NumaPolicy.ANY) is not NumaPolicy.ANY
    policy = {"memory_policy": MemoryPolicy.BIND} if is_bound and "memory" not in found else {}
    return {"type": WorkloadType.VM, **policy, **found}


def check_lifecycle(workload: Workload, found: Mapping[str, Any]) -> None:
    for key in ("timeout", "retries"):
        if key in found and workload.type is not WorkloadType.TASK:
            raise FieldError("only a task has this; add `type: task`, or remove it", key)
    if "ready" in found and workload.type is not WorkloadType.SERVICE:
        raise FieldError(f"only a service has this, and not a {workload.type}; remove it", "ready")


def check_external(workload: Workload, found: Mapping[str, Any]) -> None:
    """Check a workload that names a unit, a container, a domain or a process."""
    is_unit = bool(workload.launch.unit)
    if not is_unit and len(given := [key for key in _STARTERS if key in found]) > 1:
        raise FieldError(f"there is a `{given[1]}` too; keep only one of them", given[0])
    (UNITS if is_unit else ADOPTED).check(found)
    is_wrong = {
        "type": workload.type
        is not (WorkloadType.VM if "domain" in found else WorkloadType.SERVICE),
        "replicas": len(workload.indices) > 1,
        "memory_policy": found.get("memory_policy", "bind") != "bind",
    }
    for key, cause in (_UNIT_REFUSALS if is_unit else _ADOPTED_REFUSALS).items():
        if is_wrong[key]:
            raise FieldError(cause, key)
    if "start_timeout" in found and "domain" in found:
        raise FieldError("libvirt starts a domain; remove this", "start_timeout")
    if workload.limits.memory and not is_unit:
        cause = "the kernel would not count all that it has already; set this where it is started"
        raise FieldError(cause, "limits", "memory")
