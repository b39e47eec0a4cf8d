"""Definitions of other projects' kinds, for a cluster that does not run those projects."""

from collections.abc import Callable, Iterable

from corelot.formats.kubernetes.index import Kind, path_of
from corelot.model.errors import InputError, suggest

Json = dict[str, object]

_TEXT: Json = {"type": "string"}
_NUMBER: Json = {"type": "integer"}
_FLAG: Json = {"type": "boolean"}
_QUANTITY: Json = {"x-kubernetes-int-or-string": True}
_ANYTHING: Json = {"x-kubernetes-preserve-unknown-fields": True}


def foreign_crds(names: Iterable[str]) -> list[Json]:
    """Return the definitions of some of the sets in `FOREIGN`."""
    found = []
    for name in dict.fromkeys(names):
        if name not in FOREIGN:
            raise InputError(f"no CRDs are called {name[:60]!r}; {suggest(name, FOREIGN)}")
        found += FOREIGN[name]()
    return found


def _topology() -> list[Json]:
    attributes = _list(_fields(name=_TEXT, value=_TEXT))
    amounts = dict.fromkeys(("capacity", "allocatable", "available"), _QUANTITY)
    zone = _fields(
        name=_TEXT,
        type=_TEXT,
        parent=_TEXT,
        costs=_list(_fields(name=_TEXT, value=_NUMBER)),
        attributes=attributes,
        resources=_list(_fields(name=_TEXT, **amounts)),
    )
    schema = _fields(zones=_list(zone), attributes=attributes, topologyPolicies=_list(_TEXT))
    return [_crd(Kind.TOPOLOGY, "Cluster", schema)]


def _power() -> list[Json]:
    texts, numbers, labels, states = _list(_TEXT), _list(_NUMBER), _map(_TEXT), _map(_FLAG)
    container = _fields(
        **dict.fromkeys(("name", "id", "pod", "powerProfile", "workload"), _TEXT),
        exclusiveCpus=numbers,
    )
    cstates = _fields(
        sharedPoolCStates=states,
        exclusivePoolCStates=_map(states),
        individualCoreCStates=_map(states),
    )
    pods = _list(_fields(labels=_ANYTHING, target=_TEXT))
    entry = _fields(time=_TEXT, powerProfile=_TEXT, cState=cstates, pods=pods)
    specs = {
        Kind.POWER_CONFIG: _fields(
            powerNodeSelector=labels, powerProfiles=texts, customDevices=texts
        ),
        Kind.POWER_PROFILE: _fields(
            name=_TEXT, min=_NUMBER, max=_NUMBER, epp=_TEXT, governor=_TEXT, shared=_FLAG
        ),
        Kind.POWER_WORKLOAD: _fields(
            name=_TEXT,
            powerProfile=_TEXT,
            allCores=_FLAG,
            powerNodeSelector=labels,
            reservedCPUs=_list(_ANYTHING),  # Numbers or objects, under the same apiVersion.
            workloadNodes=_fields(name=_TEXT, cpuIds=numbers, containers=_list(container)),
        ),
        Kind.C_STATES: cstates,
        Kind.TIME_OF_DAY: _fields(timeZone=_TEXT, reservedCPUs=numbers, schedule=_list(entry)),
        Kind.UNCORE: _fields(
            sysMin=_NUMBER,
            sysMax=_NUMBER,
            dieSelector=_list(_fields(package=_NUMBER, die=_NUMBER, min=_NUMBER, max=_NUMBER)),
        ),
        Kind.POWER_NODE: _fields(
            **dict.fromkeys(("nodeName", "sharedPool", "unaffectedCores"), _TEXT),
            **dict.fromkeys(("powerProfiles", "powerWorkloads", "reservedPools"), texts),
            powerContainers=_list(container),
        ),
    }
    return [_crd(kind, "Namespaced", _fields(spec=spec)) for kind, spec in specs.items()]


def _crd(kind: Kind, scope: str, schema: Json) -> Json:
    *_, group, version, plural = path_of(kind).split("/")
    metadata: Json = {"name": f"{plural}.{group}"}
    if group.endswith(".k8s.io"):  # The server takes no definition in such a group without this.
        metadata["annotations"] = {"api-approved.kubernetes.io": "unapproved, written for corelot"}
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": metadata,
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind.value, "plural": plural},
            "versions": [served],
        },
    }


def _fields(**fields: Json) -> Json:
    return {"type": "object", "properties": fields}


def _list(item: Json) -> Json:
    return {"type": "array", "items": item}


def _map(value: Json) -> Json:
    return {"type": "object", "additionalProperties": value}


FOREIGN: dict[str, Callable[[], list[Json]]] = {"topology": _topology, "power": _power}
