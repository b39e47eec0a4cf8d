"""What only Linux has the means for."""

import re

from corelot.formats.text.fields import FieldError
from corelot.host.windows.job.shim import CONSOLE_EVENTS
from corelot.model.node import AgentSettings
from corelot.model.node_constraints import OperatingSystem
from corelot.model.power import PoolProfiles
from corelot.model.workload import ExplicitPlacement, MemoryPolicy, Workload, WorkloadType

NO_USERS = "on Windows, work runs as the agent's user; remove this"
_NO_POWER = "power profiles need Linux; remove this, and choose a power plan with powercfg"
_STOP_SIGNALS = (*CONSOLE_EVENTS, "KILL")
_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[1-9¹²³])(\..*)?", re.IGNORECASE)
_NO_LOG = "Windows takes a file of this name for a device, so it could have no log; rename it"


def check_workload(workload: Workload) -> None:
    if (
        workload.constraints.os is OperatingSystem.LINUX
    ):  # It is never placed here, and its refusal says why.
        return
    launch, request = workload.launch, workload.request
    explicit, interleaved = (
        request.explicit or ExplicitPlacement(),
        request.memory_policy is MemoryPolicy.INTERLEAVE,
    )
    signals = f"Windows has no such signal; choose from {', '.join(_STOP_SIGNALS)}"
    for key, given, cause in (
        ("name", _DEVICE.fullmatch(workload.name), _NO_LOG),
        ("type", workload.type is WorkloadType.VM, "VMs need Linux; run this one there"),
        ("unit", launch.unit, "systemd units need Linux; give a `command` instead"),
        ("near", explicit.near, "corelot knows no devices on Windows; give `numa_nodes` instead"),
        ("isolated", explicit.isolated, "only Linux isolates CPUs; remove this"),
        ("memory_policy", interleaved, "Windows cannot interleave memory; remove this"),
        ("user", launch.user, NO_USERS),
        ("rlimits", launch.rlimits, "only Linux has rlimits; remove this, or use `limits`"),
        ("hugepages", request.hugepages, "only Linux sets huge pages aside; remove this"),
        ("power", request.power, _NO_POWER),
        ("stop_signal", workload.stop_signal not in _STOP_SIGNALS, signals),
    ):
        if given:
            raise FieldError(cause, key)


def check_settings(settings: AgentSettings) -> None:
    cgroups = settings.cgroup_root not in (None, "none")
    for key, given, cause in (
        ("cgroup_root", cgroups, "only Linux has cgroups; remove this"),
        ("isolate_host", settings.isolate_host, "only Linux can do this; remove it"),
        ("observe", settings.observe, "only Linux can do this; remove it, and use `corelot plan`"),
        ("power", settings.node_config.power != PoolProfiles(), _NO_POWER),
    ):
        if given:
            raise FieldError(cause, key)
