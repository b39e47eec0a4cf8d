"""Refuse the keys and values that Windows has no means for."""

import re

from corelot.formats.config.supported_keys import WINDOWS
from corelot.formats.config.workloads import keys_set_in
from corelot.formats.text.fields import FieldError
from corelot.host.windows.job.shim import CONSOLE_EVENTS
from corelot.model.node import AgentSettings
from corelot.model.node_constraints import OperatingSystem
from corelot.model.power import PoolProfiles
from corelot.model.workload import MemoryPolicy, Workload, WorkloadType

_STOP_SIGNALS = (*CONSOLE_EVENTS, "KILL")
_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[1-9¹²³])(\..*)?", re.IGNORECASE)
_NO_LOG = "Windows takes a file of this name for a device, so it could have no log; rename it"


def check_workload(workload: Workload) -> None:
    if workload.constraints.os is OperatingSystem.LINUX:
        return  # It is never placed here, and its refusal says why.
    interleaved = workload.request.memory_policy is MemoryPolicy.INTERLEAVE
    signals = f"Windows has no such signal; choose from {', '.join(_STOP_SIGNALS)}"
    for key, given, cause in (
        ("name", _DEVICE.fullmatch(workload.name), _NO_LOG),
        ("type", workload.type is WorkloadType.VM, "VMs need Linux; run this one there"),
        ("memory_policy", interleaved, "Windows cannot interleave memory; remove this"),
        ("stop_signal", workload.stop_signal not in _STOP_SIGNALS, signals),
    ):
        if given:
            raise FieldError(cause, key)
    WINDOWS.check(keys_set_in(workload))


def check_settings(settings: AgentSettings) -> None:
    cgroups = settings.cgroup_root not in (None, "none")
    for key, given, cause in (
        ("cgroup_root", cgroups, "only Linux has cgroups; remove this"),
        ("isolate_host", settings.isolate_host, "only Linux can do this; remove it"),
        ("observe", settings.observe, "only Linux can do this; remove it, and use `corelot plan`"),
        ("power", settings.node_config.power != PoolProfiles(), WINDOWS.refusals["power"]),
    ):
        if given:
            raise FieldError(cause, key)
