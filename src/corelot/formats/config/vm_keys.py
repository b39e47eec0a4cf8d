"""The keys of a workload that only a VM has, and a node's `tsc`."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from corelot.formats.config.lifecycle_keys import read_timeout
from corelot.formats.qemu_command import read_command
from corelot.formats.text import fields, json_schema
from corelot.formats.text.fields import ConfigKey, FieldError, Value
from corelot.formats.text.json_schema import with_schema
from corelot.model.errors import InputError
from corelot.model.tsc import KHZ, MHZ, RATES, Tsc
from corelot.model.workload import Qos, Selection, VmSpec, Workload, WorkloadType

_GUEST_STOP_SECONDS = 300.0  # As libvirt gives: a guest may have a database to shut down.
_RATE = re.compile(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?(?:e\+?([0-9]))? ?(|hz|khz|mhz|ghz)")
_UNITS = {"": 1, "hz": 1, "khz": KHZ, "mhz": MHZ, "ghz": KHZ * MHZ}


@with_schema(json_schema.amount(f"[kMG]?Hz|{json_schema.EXPONENT}", "2.4GHz"))
def read_rate(value: Value) -> int:
    written = fields.text(value).strip()
    example = "write one like 2400000000 or 2.4GHz"
    if not (found := _RATE.fullmatch(written.lower().replace("_", ""))):
        raise InputError(f"{written[:40]!r} is not a rate; {example}")
    whole, decimals, exponent, unit = found.groups("")
    scaled = int(whole + decimals) * _UNITS[unit] * 10 ** int(exponent or 0)
    rate, fraction = divmod(scaled, 10 ** len(decimals))
    if fraction or rate not in RATES:
        raise InputError(f"no TSC runs at {written}{'' if unit else ' Hz'}; {example}")
    return int(rate)


_TSC_KEYS = {
    "hz": ConfigKey(read_rate, "Its rate."),
    "scalable": ConfigKey(fields.boolean, "Whether it can show a guest a lower rate."),
}


@with_schema(json_schema.table("TSC", _TSC_KEYS, "hz"))
def read_tsc(value: Value) -> Tsc:
    found = fields.fields(value, _TSC_KEYS)
    return Tsc(fields.required(found, "hz", "2400000000"), found.get("scalable", False))


VM_KEYS = {
    "invtsc": ConfigKey(fields.boolean, "The VM needs one TSC rate for life."),
    "reenlightenment": ConfigKey(fields.boolean, "The VM needs a fixed TSC rate to migrate."),
    "tsc_hz": ConfigKey(read_rate, "The VM's TSC rate."),
    "migratable": ConfigKey(fields.boolean, "Whether a drain may move the VM. Default true."),
    "start_timeout": ConfigKey(read_timeout, "How long QEMU has to start."),
}


def with_vm_keys(workload: Workload, found: Mapping[str, Any]) -> Workload:
    """Add what the keys say, and what QEMU's command line says in their place."""
    if workload.type is not WorkloadType.VM:
        for key in VM_KEYS:
            if found.get(key):
                raise FieldError("only a VM has this; set type to vm", key)
        return workload
    qemu = fields.under("command", read_command, workload.launch.command)
    if qemu.daemonizes:
        raise FieldError("corelot has to stay QEMU's parent; remove -daemonize", "command")
    rate = found.get("tsc_hz") or qemu.tsc_hz
    if qemu.tsc_hz and rate != qemu.tsc_hz:
        raise FieldError(f"the command sets {qemu.tsc_hz}; keep one of the two", "tsc_hz")
    stated = {key: found[key] for key in VmSpec.__struct_fields__ if key in found}
    guest = VmSpec(**stated, vcpus=qemu.vcpus, threads=qemu.threads)
    request = workload.request
    if request.qos is Qos.DEDICATED:
        pairs = qemu.threads > 1 and request.selection is not Selection.SPREAD
        request = replace(request, pins_vcpus=True, whole_cores=found.get("whole_cores", pairs))
    return replace(
        workload.constrained(invtsc=workload.constraints.invtsc or qemu.invtsc, tsc_hz=rate),
        request=request,
        guest=replace(guest, reenlightenment=guest.reenlightenment or qemu.reenlightenment),
        stop_timeout=found.get("stop_timeout", _GUEST_STOP_SECONDS),
    )
