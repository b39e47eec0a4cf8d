"""The key `unit`: a workload that systemd runs."""

import re
from collections.abc import Mapping
from typing import Any

from corelot.formats.config.schema_fragments import with_schema
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value
from corelot.model.errors import InputError
from corelot.model.workload import Workload, WorkloadType

_NAME = re.compile(r"[A-Za-z0-9:_.\\-]+(@[A-Za-z0-9:_.\\@-]+)?")
_LONGEST_NAME = 255
_WITH_PROCESSES = ("service", "slice", "scope")
_WITHOUT = ("socket", "timer", "target", "mount", "automount", "swap", "path", "device")
_SYSTEMDS_BUSINESS = ("command", "env", "cwd", "user", "rlimits", "stop_signal", "stop_timeout")


@with_schema(fields.word)
def read_unit(value: Value) -> str:
    """As for systemctl, a name without a suffix is a service."""
    name = fields.word(value).strip()
    stem, _, kind = name.rpartition(".")
    if stem and kind in _WITHOUT:
        raise InputError(f"a {kind} runs no workload; name its service, such as {stem}.service")
    if not stem or kind not in _WITH_PROCESSES:
        stem, kind = name, "service"
    if stem.endswith("@"):
        raise InputError(f"that is a template; name an instance, such as {stem}main.service")
    if not _NAME.fullmatch(stem) or len(f"{stem}.{kind}") > _LONGEST_NAME:
        raise InputError(f"{name[:40]!r} is not a unit's name; write one like postgresql.service")
    return f"{stem}.{kind}"


def check_unit(workload: Workload, found: Mapping[str, Any]) -> None:
    for key in _SYSTEMDS_BUSINESS:
        if key in found:
            raise FieldError("systemd starts and stops a unit; remove this, or `unit`", key)
    if workload.type is not WorkloadType.SERVICE:
        raise FieldError("a unit is followed whenever it runs; remove this", "type")
    if len(workload.indices) > 1:
        raise FieldError("a unit is one instance; name a slice to cover several", "replicas")
    if found.get("memory_policy", "bind") != "bind":
        cause = "only the start of a process can set this; write NUMAPolicy= in the unit"
        raise FieldError(cause, "memory_policy")
