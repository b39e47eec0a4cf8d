"""A workload, as files, the flags of `run` and the agent's API all write it."""

import os.path
import signal
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from corelot.allocate.pools.advice import FALLBACK, ISOLATION
from corelot.formats.config.latency_key import read_latency
from corelot.formats.config.lifecycle_keys import (
    EXTERNAL_KEYS,
    LIFECYCLE_KEYS,
    check_external,
    check_lifecycle,
    with_domain_defaults,
)
from corelot.formats.config.placement_keys import (
    PLACEMENT_KEYS,
    read_unit,
    with_explicit_placement,
)
from corelot.formats.config.vm_keys import VM_KEYS, with_vm_keys
from corelot.formats.text import fields, json_schema
from corelot.formats.text.fields import ConfigKey, FieldError, Value
from corelot.formats.text.json_schema import with_schema
from corelot.formats.text.limits import MAX_REPLICAS, LimitCounter
from corelot.model.errors import InputError, suggest
from corelot.model.node_constraints import NodeConstraints, OperatingSystem, Toleration
from corelot.model.quantity import KIB, MILLI, format_bytes, format_millicores, whole_cpus
from corelot.model.workload import (
    DEDICATED,
    DISK,
    HUGEPAGES,
    MEMORY,
    RECLAIM,
    RESERVE,
    SHARE,
    SLOTS,
    ExplicitPlacement,
    Launch,
    Limits,
    NumaPolicy,
    Qos,
    Request,
    Selection,
    Workload,
    WorkloadType,
)

_UNIX_SIGNALS = {"HUP": "1", "QUIT": "3", "KILL": "9", "USR1": "10", "USR2": "12", "WINCH": "28"}
_LIMIT_KEYS = {
    "cpu": ConfigKey(fields.millicores, "The most CPU that it may use."),
    "memory": ConfigKey(fields.size, "The most memory."),
}
_LEAST_MEMORY_LIMIT = 1024 * KIB
_RLIMITS = (
    *("as", "core", "cpu", "data", "fsize", "memlock", "msgqueue", "nice", "nofile", "nproc"),
    *("rss", "rtprio", "rttime", "sigpending", "stack"),
)


def read_workload(value: Value, folder: str | None = None) -> Workload:
    """Read one entry. `folder` is what `cwd` is relative to, and its default."""
    found = fields.fields(value, KEYS)
    return build_workload(fields.required(found, "name", "web"), found, folder)


def read_counted(instances: LimitCounter, folder: str | None, value: Value) -> Workload:
    workload = read_workload(value, folder)
    instances.add(len(workload.indices))
    return workload


def build_workload(name: str, found: Mapping[str, Any], folder: str | None) -> Workload:
    found = with_domain_defaults(with_explicit_placement(found))
    values = {_FIELD_OF.get(key, key): value for key, value in found.items()}
    request = Request(**_fields_of(Request, values))
    _check_request(request, found)
    cwd = found.get("cwd", None if found.keys() & EXTERNAL_KEYS else folder)
    values["cwd"] = (
        os.path.normpath(os.path.join(folder, cwd)) if folder and "cwd" in found else cwd
    )
    launch = Launch(**_fields_of(Launch, values))
    if constraints := _fields_of(NodeConstraints, values):
        values["constraints"] = NodeConstraints(**constraints)
    values |= {"name": name, "request": request, "launch": launch}
    workload = Workload(**_fields_of(Workload, values))
    if launch.is_external:
        check_external(workload, {key: each for key, each in found.items() if key in KEYS})
    check_lifecycle(workload, found)
    return with_vm_keys(workload, found)


def keys_set_in(workload: Workload) -> list[str]:
    """Return the keys for which it has another value than the default."""
    return changed_keys(Workload(name=""), workload)


def changed_keys(old: Workload, new: Workload) -> list[str]:
    changed = {
        field
        for was, now in zip(_parts(old), _parts(new), strict=True)
        if was != now
        for field in now.__struct_fields__
        if getattr(was, field) != getattr(now, field)
    }
    return [key for key in KEYS if _FIELD_OF.get(key, key) in changed]


def _parts(workload: Workload) -> tuple[Struct, ...]:
    request = workload.request
    explicit = request.explicit or ExplicitPlacement()
    return workload, request, explicit, workload.launch, workload.constraints, workload.guest


def _fields_of(kind: type[Struct], values: Mapping[str, Any]) -> dict[str, Any]:
    return {field: values[field] for field in kind.__struct_fields__ if field in values}


def _check_request(request: Request, found: Mapping[str, Any]) -> None:
    if request.qos is Qos.DEDICATED:
        _check_dedicated(request, found.get("limits", Limits()))
    else:
        for key, matters in (
            ("lend", request.lend),
            ("whole_cores", request.whole_cores),
            ("power", bool(request.power)),
            ("selection", request.selection is not Selection.PACKED),
            ("numa", request.numa is NumaPolicy.EXCLUSIVE),
        ):
            if matters:
                raise FieldError("this needs exclusive CPUs; set qos to dedicated", key)
    if "latency" in found and request.qos is Qos.RECLAIMED:
        raise FieldError("reclaimed work yields to all else; set qos to shared", "latency")
    if request.pool != SHARE and request.qos is not Qos.SHARED:
        raise FieldError(f"{request.qos} work has no named pool; set qos to shared", "pool")
    if request.qos is Qos.SYSTEM and request.numa is not NumaPolicy.ANY:
        raise FieldError("system work runs wherever the reserved CPUs are; remove this", "numa")


def _check_dedicated(request: Request, limits: Limits) -> None:
    if not request.millicores:
        raise FieldError("dedicated work needs a number of CPUs; set cpu to 1 or more", "qos")
    if request.millicores % MILLI:
        asked, enough = format_millicores(request.millicores), whole_cpus(request.millicores)
        raise FieldError(
            f"dedicated work gets whole CPUs, not {asked}; ask for {enough}, or set qos to shared",
            "cpu",
        )
    if limits.millicores is not None and limits.millicores < request.millicores:
        raise FieldError("dedicated work is never throttled; lower cpu instead", "limits", "cpu")
    if request.whole_cores and request.selection is Selection.SPREAD:
        raise FieldError("spread takes one thread of a core; remove whole_cores", "selection")


@with_schema({**json_schema.COUNT, "maximum": MAX_REPLICAS})
def read_replica_count(value: Value) -> int:
    if (count := fields.count(value)) > MAX_REPLICAS:
        raise InputError(f"at most {MAX_REPLICAS:,} replicas are supported; ask for fewer")
    return count


@with_schema(json_schema.either(read_replica_count, json_schema.list_of(fields.count)))
def _replicas(value: Value) -> tuple[int, ...]:
    if isinstance(value, list):
        return tuple(sorted(set(fields.list_of(fields.count)(value))))
    return tuple(range(read_replica_count(value)))


@with_schema(fields.name)
def _pool(value: Value) -> str:
    pool = fields.name(value)
    if pool in (RESERVE, RECLAIM, DEDICATED, FALLBACK) or pool.startswith(ISOLATION):
        raise InputError(f"corelot keeps the name {pool!r} for itself; set qos, or pick another")
    return pool


def _page_size(value: Value) -> int:
    size = fields.size(value)
    if size < 16 * KIB or size.bit_count() != 1:
        raise InputError("not a size of huge page; write one like 2Mi or 1Gi")
    return size


@with_schema(json_schema.map_of(fields.size))
def read_hugepages(value: Value) -> tuple[tuple[int, int], ...]:
    sizes = fields.map_of(_page_size, fields.size)(value)
    for key, (page, size) in zip(fields.mapping(value), sizes.items(), strict=True):
        if size % page:
            example = format_bytes(size * page if size < page else size // page * page)
            raise FieldError(f"give the bytes of a whole number of pages, such as {example}", key)
    return tuple(sorted((page, size) for page, size in sizes.items() if size))


@with_schema(json_schema.map_of(fields.count))
def read_resources(value: Value) -> tuple[tuple[str, int], ...]:
    counts = fields.map_of(fields.word, fields.count)(value)
    for name in counts:
        if name in ("cpu", MEMORY, DISK, SLOTS) or name.startswith(HUGEPAGES):
            raise FieldError("this has a key of its own; move it up beside `resources`", name)
    return tuple(sorted((name, count) for name, count in counts.items() if count))


@with_schema(json_schema.map_of(fields.text_or_empty))
def read_labels(value: Value) -> dict[str, str]:
    return fields.map_of(fields.word, fields.text_or_empty)(value)


@with_schema(read_labels)
def read_label_pairs(value: Value) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(read_labels(value).items()))


@with_schema(fields.word)
def _toleration(value: Value) -> Toleration:
    return Toleration(fields.word(value))


@with_schema(json_schema.table("Limits", _LIMIT_KEYS))
def _limits(value: Value) -> Limits:
    found = fields.fields(value, _LIMIT_KEYS)
    if found.get("cpu") == 0:
        raise FieldError("nothing runs on no CPU; leave the limit out to have none", "cpu")
    if found.get("memory", _LEAST_MEMORY_LIMIT) < _LEAST_MEMORY_LIMIT:
        raise FieldError("nothing runs in under 1Mi; add a unit, as in 512Mi", "memory")
    return Limits(millicores=found.get("cpu"), memory=found.get("memory"))


@with_schema({**json_schema.list_of(fields.text), "minItems": 1})
def _command(value: Value) -> tuple[str, ...]:
    if isinstance(value, str):
        raise InputError(
            "a command is a list of arguments and passes through no shell; "
            'write [program, argument], or [sh, -c, "..."]'
        )
    command = fields.list_of(fields.text)(value)
    if not command or not command[0]:
        raise InputError("the command names no program; write [program, argument]")
    return command


@with_schema(json_schema.map_of(fields.text_or_empty))
def _environment(value: Value) -> dict[str, str]:
    # The usual complaints would show the secret in `NAME=secret`.
    if not isinstance(value, dict) or any(not name or "=" in name for name in value):
        raise InputError("write each variable as NAME: value")
    return fields.map_of(fields.text, fields.text_or_empty)(value)


def _rlimit_name(value: Value) -> str:
    name = fields.text(value).lower().removeprefix("rlimit_")
    if name not in _RLIMITS:
        raise InputError(f"unknown limit; {suggest(name, _RLIMITS)}")
    return name


@with_schema(json_schema.either(fields.text, {**json_schema.list_of(fields.text), "maxItems": 2}))
def _rlimit(value: Value) -> tuple[int, int]:
    """Read `1024`, `1024:4096` or `[1024, 4096]`: one value for both limits, or soft and hard."""
    words = fields.list_of(fields.text)(value) if isinstance(value, list) else None
    words = words or tuple(fields.text(value).split(":"))
    limits = [-1 if w in ("unlimited", "infinity", "-1") else fields.size(w) for w in words]
    soft, hard = limits[0], limits[-1]
    if len(limits) > 2 or (hard != -1 and not 0 <= soft <= hard):
        raise InputError("write one limit, or soft:hard with the soft one no higher")
    return soft, hard


@with_schema({**json_schema.TEXT, "examples": ["TERM", "INT", "QUIT"]})
def _signal(value: Value) -> str:
    here = {each.name.removeprefix("SIG"): str(each.value) for each in signal.Signals}
    known = _UNIX_SIGNALS | here  # Windows lacks those, and may be planning for Linux.
    word = fields.text(value).upper().removeprefix("SIG")
    for name, number in known.items():
        if word in (name, number):
            return name
    raise InputError(f"{word[:40]!r} is not a signal; write one like TERM, INT or QUIT")


KEYS = {
    "name": ConfigKey(fields.name, "Its instances are NAME.0, NAME.1 and so on."),
    "type": ConfigKey(
        fields.choice(WorkloadType),
        "A service (default) is kept running, a task runs once, and a vm is a QEMU.",
    ),
    "replicas": ConfigKey(_replicas, "A count, or a list of indices. Default 1."),
    "priority": ConfigKey(fields.integer, "Higher is served first. Nothing is preempted."),
    "qos": ConfigKey(
        fields.choice(Qos, {f"{qos}_cores": qos for qos in Qos}),
        "Exclusive CPUs, a shared pool (default), what others leave, or the reserved CPUs.",
    ),
    "cpu": ConfigKey(fields.millicores, "The CPU that one instance requests."),
    "memory": ConfigKey(fields.size, "The memory that one instance requests."),
    "hugepages": ConfigKey(read_hugepages, "Bytes by page size, as {2Mi: 4Gi}."),
    "disk": ConfigKey(fields.size, "The disk that one instance requests. It is only counted."),
    "resources": ConfigKey(read_resources, "Counts by name, as {gpu: 1}."),
    "gang": ConfigKey(fields.boolean, "Place all replicas or none."),
    "os": ConfigKey(fields.choice(OperatingSystem), "The system that it needs. By default either."),
    "selector": ConfigKey(read_label_pairs, "Labels that the node must have."),
    "tolerations": ConfigKey(fields.list_of(_toleration), "Taints that the node may have."),
    "numa": ConfigKey(
        fields.choice(NumaPolicy),
        "bind takes CPUs and memory from the fewest NUMA nodes, and single from only one; "
        "exclusive takes the nodes whole.",
    ),
    "pool": ConfigKey(_pool, "A named pool, for shared work."),
    "lend": ConfigKey(
        fields.boolean, "Let reclaimed work use the idle time of its dedicated CPUs."
    ),
    "whole_cores": ConfigKey(fields.boolean, "Round its dedicated CPUs up to whole cores."),
    "selection": ConfigKey(
        fields.choice(Selection), "How its dedicated CPUs are chosen. Default packed."
    ),
    "power": ConfigKey(fields.name, "The power profile of its dedicated CPUs."),
    "limits": ConfigKey(_limits, "Hard caps. None by default."),
    "latency": ConfigKey(read_latency, "A target for its requests, and where to measure them."),
    "command": ConfigKey(_command, "The program and its arguments. It passes through no shell."),
    "unit": ConfigKey(read_unit, "A systemd unit to manage, in place of command."),
    "env": ConfigKey(_environment, "Variables to add."),
    "cwd": ConfigKey(fields.text, "The working folder. By default that of this file."),
    "user": ConfigKey(fields.text, "A name or id to run as. It takes root."),
    "rlimits": ConfigKey(
        fields.map_of(_rlimit_name, _rlimit),
        "As {nofile: 65536, memlock: unlimited}. Two values are soft and hard.",
    ),
    "stop_signal": ConfigKey(_signal, "What asks it to stop. Default TERM."),
    "stop_timeout": ConfigKey(fields.seconds, "How long it has to stop before it is killed."),
    **LIFECYCLE_KEYS,
    **PLACEMENT_KEYS,
    **VM_KEYS,
}
# A key fills the field of its own name in a part of a workload, or else the one named here.
_FIELD_OF = {"cpu": "millicores", "replicas": "indices"}
