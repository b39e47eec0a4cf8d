"""Every JSON path that the agent stores, as lines of text. No name of a class is part of it."""

import msgspec
import msgspec.inspect as types

from corelot.agent.features.demotion import Demoted
from corelot.agent.features.domains import OriginalDomain
from corelot.agent.state.instance import Instance
from corelot.agent.store.state_store import Header
from corelot.allocate.fence.mask_plan import OriginalMasks
from corelot.allocate.node_state import Allocation
from corelot.formats.text.struct_codec import encode
from corelot.host.linux.adoption.container_cgroups import OriginalContainer
from corelot.host.linux.adoption.processes import OriginalProcess
from corelot.host.linux.cgroup.root import CgroupRoot
from corelot.host.linux.power.files import Settings
from corelot.host.linux.units.overrides import OriginalUnit

JOURNALS = {"power": Settings, "units": OriginalUnit, "isolation": OriginalMasks, "disk_caps": int}
JOURNALS |= {"demoted": Demoted, "pod_limits": str, "domains": OriginalDomain}
JOURNALS |= {"processes": OriginalProcess, "containers": OriginalContainer}
STORED = {
    "header": Header,
    "cgroups": CgroupRoot,
    **{f"{name}.originals": dict[str, kind] for name, kind in JOURNALS.items()},
    "instance": Instance,
    "granted": Allocation,
}


def stored_shape():
    """Defaults are part of it: a field that has its default is not written."""
    return [line for key, kind in STORED.items() for line in _lines(key, types.type_info(kind))]


def _lines(path, kind, default=""):
    choices = kind.types if isinstance(kind, types.UnionType) else [kind]
    yield f"{path}: {' | '.join(map(_json_type, choices))}{default}"
    for each in choices:
        if isinstance(each, types.EnumType):
            yield from (f"{path} may be {member.value!r}" for member in each.cls)
        for position, field in enumerate(getattr(each, "fields", ())):
            is_array = isinstance(each, types.NamedTupleType)
            step = f"[{position}]" if is_array else f".{field.encode_name}"
            yield from _lines(path + step, field.type, _default(field))
        for position, item in enumerate(getattr(each, "item_types", ())):
            yield from _lines(f"{path}[{position}]", item)
        if hasattr(each, "item_type"):
            yield from _lines(f"{path}[*]", each.item_type)
        if hasattr(each, "value_type"):
            yield from _lines(f"{path}.<{_json_type(each.key_type)}>", each.value_type)


def _json_type(kind):
    if isinstance(kind, types.CustomType):
        return "cpulist"
    if isinstance(kind, types.StructType | types.DictType):
        return "object"
    if isinstance(kind, types.NamedTupleType | types.TupleType | types.CollectionType):
        return "array"
    return type(kind).__name__.removesuffix("Type").lower()


def _default(field):
    if field.required:
        return ""
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return f" = {encode(value)}"
