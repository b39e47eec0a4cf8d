"""What this machine can enforce. Nothing here writes."""

import os
from collections.abc import Iterator

from corelot.host.checks import NO_DEDICATED_VMS, CheckResult
from corelot.host.linux import autogroup, cpu_lists, procfs, pseudofs
from corelot.host.linux.affinity.enforcer import permitted
from corelot.host.linux.cgroup import choose_parent
from corelot.host.linux.cgroup.choose_parent import NoCgroups, ParentChoice, ParentKind
from corelot.host.linux.cgroup.hierarchies import UNIFIED, find_hierarchies
from corelot.host.linux.fence import host_fence, irqbalance
from corelot.host.linux.systemd import logins, manager as systemd
from corelot.model.node import AgentSettings
from corelot.model.refusal import counted
from corelot.model.topology import Topology

_WITHOUT_CGROUPS = "needs cgroups"
_KUBEVIRT, _CPU_MANAGER = "/var/run/kubevirt", "/var/lib/kubelet/cpu_manager_state"
_IDLE_CGROUPS_SINCE = (5, 15)


def diagnose(topology: Topology, cgroup_root: str | None) -> list[CheckResult]:
    choice = choose_parent.choose(cgroup_root, {os.getpid()})
    enforcement = (
        _without_cgroups(choice) if isinstance(choice, NoCgroups) else _with_cgroups(choice)
    )
    return [*_machine(topology), *enforcement, *_systemd(choice), *_conflicts(), *_kubevirt()]


def _machine(topology: Topology) -> Iterator[CheckResult]:
    usable = (topology.cpus & (permitted()[0] | cpu_lists.fenced())) - topology.isolated
    nodes = counted(len(topology.nodes_of(usable)) or 1, "NUMA node")
    found = f"{usable} of {topology.cpus}, in {nodes}"
    if len(usable) < 2:
        yield CheckResult(
            "CPUs", False, found, "give it 2 CPUs or more, or nothing can be kept apart"
        )
    else:
        yield CheckResult("CPUs", True, found)
    if topology.isolated:
        found = f"{topology.isolated} are in no pool, and go to work with `isolated: true`"
        yield CheckResult("isolated CPUs", True, found)


def _with_cgroups(choice: ParentChoice) -> Iterator[CheckResult]:
    hierarchies = find_hierarchies()
    parents = choice.parents or {name: each.own for name, each in hierarchies.items()}
    if UNIFIED in hierarchies:
        version, controllers = 2, {"freezer", *choose_parent.controllers_of(choice)}
    else:
        version, controllers = 1, set(parents)
    yield CheckResult("cgroups", True, f"version {version}, under {choice.source}")
    yield CheckResult("CPU pinning", True, "by cpuset")
    yield CheckResult("NUMA memory", True, "by cpuset")
    for name, controller in (
        ("CPU weights and limits", "cpu"),
        ("memory limits", "memory"),
        ("pausing", "freezer"),
    ):
        if controller in controllers:
            yield CheckResult(name, True, f"by the {controller} controller")
        else:
            remedy = f"enable or delegate the {controller} controller"
            yield CheckResult(name, False, f"no {controller} controller", remedy)
    if "cpu" in controllers and procfs.kernel_release() >= _IDLE_CGROUPS_SINCE:
        yield CheckResult("idle priority", True, "by cpu.idle")
    else:
        found = "by SCHED_IDLE and, with the cpu controller, the lowest weight"
        yield CheckResult(
            "idle priority", False, found, "Linux 5.15 has cpu.idle, which yields sooner"
        )


def _without_cgroups(why: NoCgroups) -> Iterator[CheckResult]:
    yield CheckResult("cgroups", False, why.cause, why.remedy)
    yield CheckResult(
        "CPU pinning", True, "by affinity, which a process can undo until the next check"
    )
    yield CheckResult("NUMA memory", True, "by memory policy, which a process can undo")
    for name in ("CPU weights and limits", "memory limits"):
        yield CheckResult(name, False, "not enforced", _WITHOUT_CGROUPS)
    yield CheckResult("pausing", True, "by SIGSTOP")
    yield CheckResult(
        "idle priority", True, "by SCHED_IDLE" + " and autogroup nice" * autogroup.is_enabled()
    )


def diagnose_fence(settings: AgentSettings) -> CheckResult:
    if reason := host_fence.why_off(settings):
        return CheckResult("isolate_host", False, reason.cause, reason.remedy)
    choice = choose_parent.choose(settings.cgroup_root, {os.getpid()})
    by_cpusets = isinstance(choice, ParentChoice) and host_fence.can_use_cpusets()
    means = "cpusets and affinity" if by_cpusets else "affinity"
    return CheckResult("isolate_host", True, f"dedicated CPUs are fenced by {means}")


def _systemd(choice: ParentChoice | NoCgroups) -> Iterator[CheckResult]:
    if not systemd.is_running():
        return
    if UNIFIED in find_hierarchies():
        yield CheckResult("units", True, "by runtime properties")
    else:
        remedy = "boot with systemd.unified_cgroup_hierarchy=1"
        yield CheckResult("units", False, "systemd confines CPUs only on cgroup v2", remedy)
    takes_scope = isinstance(choice, ParentChoice) and choice.source is ParentKind.SCOPE
    if danger := logins.foreseen_danger(takes_scope=takes_scope):
        found = f"an agent started here ends with its workloads: {danger}"
        yield CheckResult("logout", False, found, "run `loginctl enable-linger` before starting it")
    else:
        yield CheckResult("logout", True, "an agent started here outlives it")


def _conflicts() -> Iterator[CheckResult]:
    running = procfs.conflicting_daemons()
    if "irqbalance" in running and irqbalance.sockets():
        running.remove("irqbalance")
        yield CheckResult(
            "neighbours", True, "irqbalance is running, and can be told what is fenced"
        )
    elif not running:
        yield CheckResult(
            "neighbours", True, f"none of {', '.join(procfs.CONFLICTING_DAEMONS)} is running"
        )
    for name in running:
        does, remedy = procfs.CONFLICTING_DAEMONS[name]
        yield CheckResult("neighbours", False, f"{name} is running, and {does}", remedy)


def _kubevirt() -> Iterator[CheckResult]:
    if os.path.isdir(_KUBEVIRT) and '"static"' not in pseudofs.read_or_empty(_CPU_MANAGER):
        yield CheckResult("KubeVirt", False, NO_DEDICATED_VMS, "keep other nodes for those VMs")
