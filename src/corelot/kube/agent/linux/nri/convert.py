"""Containers and their resources, to and from the runtime's messages."""

from collections.abc import Mapping, Sequence

from corelot.formats.kubernetes.pods.annotations import KATALYST, OURS
from corelot.formats.kubernetes.scheduler_contract import OPT_OUT
from corelot.host.linux.cgroup.files import DEFAULT_PERIOD
from corelot.kube.agent.container_resources import Container, ContainerResources
from corelot.kube.agent.linux.cgroups import cgroup_path
from corelot.kube.agent.linux.nri import messages as nri
from corelot.model.cpuset import CpuSet

_SHARES_PER_CPU = 1024
_PINNING_KEYS = frozenset(
    {
        f"{KATALYST}qos_level",
        *(OURS + key for key in ("qos", "numa", "pool", "whole-cores", "power")),
    }
)


def container_of(pod: nri.Pod, container: nri.Container) -> Container:
    resources = container.linux.resources
    return Container(
        id=container.id,
        name=container.name,
        sandbox=pod.id,
        pod=pod.uid,
        cgroup=cgroup_path(container.linux.cgroups_path),
        pod_cgroup=cgroup_path(pod.linux.cgroup_parent),
        resources=container_resources_of(resources),
        period=_value(resources.cpu.period) or DEFAULT_PERIOD,
        opts_out=pod.annotations.get(OPT_OUT) == "true",
        namespace=pod.namespace,
    )


def asks_for_pinning(pod: nri.Pod) -> bool:
    """Judge by the annotations alone, for a pod that the API server has not shown yet."""
    return not _PINNING_KEYS.isdisjoint(pod.annotations) and not is_static(pod)


def may_be_pinned(pod: nri.Pod, container: Container) -> bool:
    is_guaranteed = not any(each in container.pod_cgroup for each in ("burstable", "besteffort"))
    is_whole = container.resources.shares % _SHARES_PER_CPU == 0
    is_ours = any(key.startswith(OURS) for key in pod.annotations)
    return (is_guaranteed and is_whole) or is_ours or asks_for_pinning(pod)


def is_static(pod: nri.Pod) -> bool:
    return pod.annotations.get("kubernetes.io/config.source", "api") != "api"


def live_containers(parts: Sequence[nri.Listing]) -> list[Container]:
    """A container can come in another part than its pod."""
    pods = {pod.id: pod for part in parts for pod in part.pods}
    listed = (each for part in parts for each in part.containers if each.state != nri.STOPPED)
    return [container_of(pods[each.pod_id], each) for each in listed if each.pod_id in pods]


def container_resources_of(resources: nri.Resources) -> ContainerResources:
    cpu = resources.cpu
    cpus, mems = CpuSet.parse(cpu.cpus), CpuSet.parse(cpu.mems)
    return ContainerResources(cpus, mems, _value(cpu.shares), _value(cpu.quota))


def resources_of(resources: ContainerResources) -> nri.Resources:
    shares, quota = (
        nri.Number(each) if each else None for each in (resources.shares, resources.quota)
    )
    return nri.Resources(nri.Cpu(shares, quota, cpus=str(resources.cpus), mems=str(resources.mems)))


def updates_of(wanted_resources: Mapping[str, ContainerResources]) -> list[nri.Update]:
    """One that fails must not fail the event that it rides on. The cgroups are read back."""
    return [
        nri.Update(container, nri.LinuxUpdate(resources_of(resources)), ignore_failure=True)
        for container, resources in wanted_resources.items()
    ]


def _value(number: nri.Number | None) -> int:
    return number.value if number else 0
