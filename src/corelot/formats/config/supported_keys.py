"""Which keys of a workload each enforcer supports. It refuses all others, new ones too."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from corelot.formats.text.fields import FieldError


class SupportedKeys(NamedTuple):
    """The keys that one enforcer supports, and what it says of the rest."""

    keys: frozenset[str]
    refusal: str
    refusals: Mapping[str, str] = {}
    """For the keys of which there is more to say."""

    def check(self, given: Iterable[str]) -> None:
        for key in given:
            if key not in self.keys:
                raise FieldError(self.refusals.get(key, self.refusal), key)


# Admission turns these into a node, CPUs and NUMA nodes, so they ask nothing more of an enforcer.
_ADMISSION = frozenset({
    "type", "priority", "gang", "os", "selector", "tolerations", "qos", "cpu", "memory", "disk",
    "resources", "numa", "pool", "lend", "whole_cores", "selection",
})  # fmt: skip
_VM = {"invtsc", "reenlightenment", "tsc_hz", "migratable"}
_ON_A_MACHINE = {"name", "replicas", "cpus", "numa_nodes", "memory_policy", "limits"}
_PROCESS = {"command", "env", "cwd", "stop_signal", "stop_timeout", "ready", "timeout", "retries"}
_ONLY_LINUX = {"hugepages", "power", "near", "isolated", "unit", "latency", "start_timeout", *_VM}

UNITS = SupportedKeys(
    _ADMISSION | _ON_A_MACHINE | _ONLY_LINUX,
    "systemd starts and stops a unit; remove this, or `unit`",
)
ADOPTED = SupportedKeys(
    UNITS.keys | {"pid", "container", "domain"},
    "corelot neither starts nor stops a process, container or domain that it adopts; remove this",
)
LINUX = SupportedKeys(
    ADOPTED.keys | _PROCESS | {"user", "rlimits"}, "corelot cannot do this on Linux; remove it"
)
WINDOWS = SupportedKeys(
    _ADMISSION | _ON_A_MACHINE | _PROCESS,
    "corelot cannot do this on Windows; remove it",
    {
        "unit": "systemd units need Linux; give a `command` instead",
        "pid": "corelot adopts processes only on Linux; give a `command` instead",
        "container": "corelot adopts containers only on Linux; give a `command` instead",
        "domain": "libvirt needs Linux; run this VM there",
        "near": "corelot knows no devices on Windows; give `numa_nodes` instead",
        "latency": "corelot watches latency only on Linux; remove this",
        "isolated": "only Linux isolates CPUs; remove this",
        "user": "on Windows, work runs as the agent's user; remove this",
        "rlimits": "only Linux has rlimits; remove this, or use `limits`",
        "hugepages": "only Linux sets huge pages aside; remove this",
        "power": "power profiles need Linux; remove this, and choose a power plan with powercfg",
    },
)
PODS = SupportedKeys(
    _ADMISSION | _VM | {"hugepages", "power", "latency"},
    "Kubernetes has a field of its own for this; use that",
    {
        key: f"a pod cannot have this, since {why}; use corelot/numa: bind"
        for key, why in (
            ("cpus", "the scheduler knows no node's CPU ids"),
            ("numa_nodes", "the scheduler chooses the NUMA nodes"),
            ("near", "the scheduler knows no node's devices"),
            ("isolated", "the scheduler knows no node's isolated CPUs"),
            ("memory_policy", "the container runtime starts the process"),
        )
    },
)
