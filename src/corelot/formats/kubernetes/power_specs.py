"""One `power.intel.com/v1` object, as a value."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from corelot.formats.config import power, schedule
from corelot.formats.config.workloads import read_label_pairs
from corelot.formats.kubernetes.fields import one_of, read_selector, required
from corelot.formats.kubernetes.index import POWER_API, Kind
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Reader, Value, optional
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.errors import InputError
from corelot.model.power import (
    BUILT_IN,
    CStates,
    IdleStates,
    Period,
    PowerConfig,
    PowerObject,
    PowerProfile,
    PowerWorkload,
    Schedule,
    Speed,
    TimeOfDay,
    Uncore,
    UncoreLimits,
    by_preference,
)
from corelot.model.selectors import Selector
from corelot.model.topology import POWERSAVE

_Keys = dict[str, Reader[Any]]


def read_power_object(value: Value) -> PowerObject:
    required(value, "apiVersion", one_of(POWER_API), POWER_API)
    read = READERS[required(value, "kind", one_of(*READERS), Kind.POWER_PROFILE)]
    metadata = required(value, "metadata", fields.mapping, "{name: eco}")
    name = fields.under("metadata", lambda v: required(v, "name", fields.word, "eco"), metadata)
    found = required(value, "spec", partial(read, name), "{...}")
    if isinstance(found, PowerWorkload):
        return replace(
            found, created=optional(value, "metadata.creationTimestamp", fields.text, "")
        )
    return found


def _profile(_: str, spec: Value) -> PowerProfile:
    keys: _Keys = {
        "name": fields.name,
        "min": partial(_speed, "mhz"),
        "max": partial(_speed, "mhz"),
        "epp": _or_empty(power.read_preference),
        "governor": _or_empty(power.read_governor),
        "shared": fields.boolean,
    }
    found = fields.fields(spec, keys)
    fields.required(found, "name", "eco")
    profile = PowerProfile(**{**found, "governor": found.get("governor") or POWERSAVE})
    if profile.epp and not profile.min and not profile.max:
        implied = by_preference(profile.name, profile.epp)
        profile = replace(profile, max=implied.max, span=implied.span)
    return power.checked(profile)


def _config(name: str, spec: Value) -> PowerConfig:
    keys: _Keys = {
        "powerNodeSelector": read_label_pairs,
        "powerProfiles": fields.list_of(one_of(*BUILT_IN)),
        "customDevices": _unused,
        "powerImage": _unused,
    }
    found = fields.fields(spec, keys)
    selector, built_in = found.get("powerNodeSelector", ()), found.get("powerProfiles", ())
    return PowerConfig(name=name, selector=selector, built_in=built_in)


def _workload(name: str, spec: Value) -> PowerWorkload:
    keys: _Keys = {
        "name": fields.word,
        "powerProfile": _or_empty(fields.name),
        "allCores": fields.boolean,
        "powerNodeSelector": read_label_pairs,
        "reservedCPUs": _reserved,
        "workloadNodes": _own_cpus,
    }
    found = fields.fields(spec, keys)
    node, cpus = found.get("workloadNodes", ("", EMPTY))
    if not found.get("allCores") and not node:
        raise FieldError("it is for no CPUs; add `allCores: true`, or name a node in workloadNodes")
    if not found.get("powerProfile") and (cpus or found.get("allCores")):
        raise FieldError("'powerProfile' is missing; add a line like `powerProfile: eco`")
    workload = PowerWorkload(name=name, profile=found.get("powerProfile", ""))
    if not found.get("allCores"):
        return replace(workload, node=node, cpus=cpus)
    selector = found.get("powerNodeSelector", ())
    return replace(workload, selector=selector, reserved=found.get("reservedCPUs", ()))


def _reserved(value: Value) -> tuple[tuple[CpuSet, str], ...]:
    """Read `[0, 1]`, or the later `[{cores: [0, 1], powerProfile: performance}]`."""

    def read_entry(entry: Value) -> tuple[CpuSet, str]:
        if not isinstance(entry, dict):
            return fields.cpu_list(entry), ""
        keys: _Keys = {"cores": fields.cpu_list, "powerProfile": _or_empty(fields.name)}
        found = fields.fields(entry, keys)
        return fields.required(found, "cores", "[0, 1]"), found.get("powerProfile", "")

    by_profile: dict[str, CpuSet] = {}
    for position, (cpus, profile) in enumerate(fields.list_of(read_entry)(value)):
        if twice := cpus & CpuSet.union(c for other, c in by_profile.items() if other != profile):
            raise FieldError(f"CPU {twice} has another profile already; keep one", position)
        by_profile[profile] = by_profile.get(profile, EMPTY) | cpus
    return tuple((cpus, profile) for profile, cpus in sorted(by_profile.items()))


def _own_cpus(value: Value) -> tuple[str, CpuSet]:
    keys: _Keys = {"name": fields.text, "cpuIds": fields.cpu_list, "containers": _unused}
    found = fields.fields(value, keys)
    # One with containers is the operator's own record of pods, and those ask for themselves.
    cpus = EMPTY if found.get("containers") else found.get("cpuIds", EMPTY)
    return found.get("name", ""), cpus


def _cstates(name: str, spec: Value) -> CStates:
    def read_idle(value: Value) -> IdleStates:
        return IdleStates(states=power.read_idle_states(value))

    keys: _Keys = {
        "sharedPoolCStates": read_idle,
        "exclusivePoolCStates": fields.map_of(fields.name, read_idle),
        "individualCoreCStates": fields.map_of(_cpu, read_idle),
    }
    found = fields.fields(spec, keys)
    return CStates(
        name=name,
        shared=found.get("sharedPoolCStates", IdleStates()),
        by_profile=tuple(sorted(found.get("exclusivePoolCStates", {}).items())),
        by_cpu=tuple(sorted(found.get("individualCoreCStates", {}).items())),
    )


def _uncore(name: str, spec: Value) -> Uncore:
    khz = partial(_speed, "khz")

    def read_die(value: Value) -> UncoreLimits:
        keys: _Keys = {"package": fields.count, "die": fields.count}
        found = fields.fields(value, {**keys, "min": khz, "max": khz})
        fields.required(found, "package", "0")
        power.check_order(found.get("min"), found.get("max"), "max")
        return UncoreLimits(**found)

    keys: _Keys = {
        "sysMin": khz,
        "sysMax": khz,
        "dieSelector": lambda value: power.check_distinct(fields.list_of(read_die)(value)),
    }
    found = fields.fields(spec, keys)
    low, high = found.get("sysMin"), found.get("sysMax")
    power.check_order(low, high, "sysMax")
    system = [UncoreLimits(min=low, max=high)] if low or high else []
    return Uncore(name=name, limits=(*system, *found.get("dieSelector", ())))


def _time_of_day(name: str, spec: Value) -> TimeOfDay:
    def read_pod(value: Value) -> tuple[Selector, str]:
        found = fields.fields(value, {"labels": read_selector, "target": fields.name})
        labels = fields.required(found, "labels", "{matchLabels: {app: db}}")
        return labels, fields.required(found, "target", "eco")

    def read_entry(value: Value) -> Period:
        keys: _Keys = {
            "time": schedule.read_time,
            "powerProfile": _or_empty(fields.name),
            "cState": partial(_cstates, name),
            "pods": fields.list_of(read_pod),
        }
        found = fields.fields(value, keys)
        return Period(
            at=fields.required(found, "time", '"08:00"'),
            share=found.get("powerProfile", ""),
            cstates=found.get("cState"),
            pods=found.get("pods", ()),
        )

    keys: _Keys = {
        "timeZone": _or_empty(schedule.read_time_zone),
        "reservedCPUs": fields.cpu_list,
        "schedule": lambda value: schedule.in_order(fields.list_of(read_entry)(value)),
    }
    found = fields.fields(spec, keys)
    periods = _carried_on(
        fields.required(found, "schedule", '[{time: "08:00", powerProfile: eco}]')
    )
    zone, reserved = found.get("timeZone") or "UTC", found.get("reservedCPUs", EMPTY)
    return TimeOfDay(
        name=name, schedule=Schedule(periods=periods, time_zone=zone), reserved=reserved
    )


def _carried_on(entries: tuple[Period, ...]) -> tuple[Period, ...]:
    """What an entry sets holds until another changes it, also past midnight."""
    periods, last = [], Period(at=0)
    for each in entries * 2:
        kept = (pair for pair in last.pods if pair[0] not in dict(each.pods))
        share, cstates = each.share or last.share, each.cstates or last.cstates
        periods.append(
            last := replace(each, share=share, cstates=cstates, pods=(*kept, *each.pods))
        )
    return tuple(periods[len(entries) :])


def _speed(unit: str, value: Value) -> Speed | None:
    return power.speed_in(number, unit) if (number := fields.count(value)) else None


def _cpu(value: Value) -> int:
    if len(cpus := fields.cpu_list(value)) != 1:
        raise InputError('name one CPU in each key, as in "5"')
    return cpus.first


def _or_empty(read: Reader[str]) -> Reader[str]:
    return lambda value: "" if value == "" else read(value)


def _unused(value: Value) -> Value:
    return value


READERS: dict[str, Callable[[str, Value], PowerObject]] = {
    Kind.POWER_CONFIG: _config,
    Kind.POWER_PROFILE: _profile,
    Kind.POWER_WORKLOAD: _workload,
    Kind.C_STATES: _cstates,
    Kind.UNCORE: _uncore,
    Kind.TIME_OF_DAY: _time_of_day,
}
