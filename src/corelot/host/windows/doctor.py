"""What this Windows can enforce. Nothing here lasts."""

from corelot.formats.topology.windows_groups import group_masks
from corelot.host.checks import CheckResult
from corelot.host.windows import machine
from corelot.host.windows.job import probe
from corelot.model.node import AgentSettings
from corelot.model.quantity import format_bytes
from corelot.model.refusal import counted
from corelot.model.topology import Topology

_NEWER = "use Windows 10, Server 2016 or newer"


def diagnose(topology: Topology, settings: AgentSettings) -> list[CheckResult]:
    cpus = machine.LiveMachine().permitted()[0]
    lacks, groups = probe.probe(cpus), counted(len(group_masks(cpus)), "processor group")
    narrowed = "" if cpus == topology.cpus else "a job around this command keeps back the others"
    return [
        CheckResult("CPUs", not narrowed, f"{cpus}, in {groups}", narrowed),
        _finding(
            "pinning",
            lacks.affinity,
            "by the group affinity of Job Objects",
            "by process and thread affinity, which a process can leave until the next check",
            _NEWER,
        ),
        _finding(
            "CPU limits",
            lacks.rate,
            "by the CPU rate of jobs",
            "not enforced",
            f"{_NEWER}, without Remote Desktop's fair share scheduling",
        ),
        _finding(
            "memory limits", lacks.memory, "by the commit limit of jobs", "not enforced", _NEWER
        ),
        _finding(
            "idle priority",
            lacks.priority,
            "for whole jobs",
            "by process, which can raise its own until the next check",
            "run the agent as an administrator",
        ),
        CheckResult(
            "NUMA memory", True, f"best effort, since Windows cannot bind it{_free(topology)}"
        ),
    ]


def _finding(name: str, lack: str, with_it: str, without: str, remedy: str) -> CheckResult:
    return (
        CheckResult(name, False, f"{without}; {lack}", remedy)
        if lack
        else CheckResult(name, True, with_it)
    )


def _free(topology: Topology) -> str:
    free = machine.free_memory(node.id for node in topology.numa)
    return "".join(f"; node {node} has {format_bytes(size)} free" for node, size in free.items())
