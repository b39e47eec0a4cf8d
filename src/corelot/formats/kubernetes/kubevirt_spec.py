"""The spec of a KubeVirt VirtualMachineInstance, as a workload."""

from math import prod
from typing import Any

from msgspec.structs import replace

from corelot.formats.kubernetes.fields import one_of, optional, required
from corelot.formats.kubernetes.pods.annotations import describe, read_annotations
from corelot.formats.kubernetes.pods.node_constraints import read_node_constraints
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.resource_list import CPU, Amounts, page_size, read_amounts, summed
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value
from corelot.model.quantity import MILLI, whole_cpus
from corelot.model.workload import MEMORY, Qos, VmSpec, Workload, WorkloadType, hugepages_name

_VCPUS_PER_CPU = 10  # KubeVirt's default cpuAllocationRatio.
_LEVELS = ("sockets", "cores", "threads")
_PLACING = ("nodeSelector", "affinity", "tolerations")
_POLICIES = one_of("force", "require", "optional", "disable", "forbid")


def read_domain(value: Value, launcher: PodRequests | None) -> Workload:
    """Read an instance or a VM's template. Its launcher pod knows what it takes with overhead."""
    spec = required(value, "spec", fields.mapping, "{domain: ...}")
    domain = fields.under("spec", _read_domain, spec)
    placing: Value = {key: spec[key] for key in _PLACING if key in spec}
    constraints = fields.under("spec", read_node_constraints, placing)
    if (architecture := optional(value, "spec.architecture", fields.word, "amd64")) != "amd64":
        selector = *constraints.selector, ("kubernetes.io/arch", architecture)
        constraints = replace(constraints, selector=selector)
    requests = launcher or PodRequests(tuple(sorted(domain["amounts"].items())))
    annotations = optional(value, "metadata.annotations", read_annotations, ())
    try:
        workload = describe(
            replace(requests, guaranteed=domain["dedicated"]), constraints, 0, annotations
        )
    except FieldError as error:
        raise FieldError(error.cause, "metadata", "annotations", *error.path) from None
    request, guest = workload.request, workload.guest
    pairs = domain["threads"] > 1 and request.qos is Qos.DEDICATED
    return replace(
        workload.constrained(invtsc=workload.constraints.invtsc or domain["invtsc"]),
        type=WorkloadType.VM,
        # KubeVirt keeps QEMU's other threads inside the pod's own CPUs.
        request=replace(request, pins_vcpus=False, whole_cores=request.whole_cores or pairs),
        guest=VmSpec(
            migratable=guest.migratable and not domain["devices"],
            reenlightenment=guest.reenlightenment or domain["reenlightenment"],
            vcpus=domain["vcpus"],
            threads=domain["threads"],
        ),
    )


def _read_domain(spec: Value) -> dict[str, Any]:
    def read(domain: Value) -> dict[str, Any]:
        dedicated = optional(domain, "cpu.dedicatedCpuPlacement", fields.boolean, False)
        stated = {
            **optional(domain, "resources.limits", read_amounts, {}),
            **optional(domain, "resources.requests", read_amounts, {}),
        }
        devices = [
            name
            for kind in ("gpus", "hostDevices")
            for name in optional(domain, f"devices.{kind}", fields.list_of(_device), ())
        ]
        counts = [optional(domain, f"cpu.{key}", fields.count, 0) for key in _LEVELS]
        vcpus = prod(filter(None, counts)) if any(counts) else whole_cpus(stated.get(CPU, 0)) or 1
        isolated = optional(domain, "cpu.isolateEmulatorThread", fields.boolean, False)
        shared = stated.get(CPU) or vcpus * MILLI // _VCPUS_PER_CPU
        cpu = {CPU: (vcpus + isolated) * MILLI if dedicated else shared}
        others = {name: amount for name, amount in stated.items() if name not in (CPU, MEMORY)}
        return {
            "amounts": summed(
                cpu, _memory(domain, stated), others, *({n: 1} for n in devices if n)
            ),
            "dedicated": dedicated,
            "devices": devices,
            "vcpus": vcpus,
            "threads": optional(domain, "cpu.threads", fields.count, 1),
            "invtsc": x86 and any(optional(domain, "cpu.features", fields.list_of(_is_invtsc), ())),
            "reenlightenment": x86
            and optional(domain, "features.hyperv.reenlightenment", _is_on, False),
        }

    x86 = optional(spec, "architecture", fields.text, "amd64") == "amd64"
    return required(spec, "domain", read, "{devices: {}}")


def _memory(domain: Value, stated: Amounts) -> Amounts:
    guest = optional(domain, "memory.guest", fields.size, 0)
    page = optional(domain, "memory.hugepages.pageSize", lambda v: page_size(fields.text(v)), 0)
    if page:
        return {hugepages_name(page): guest or stated.get(MEMORY, 0)}
    return {MEMORY: stated.get(MEMORY) or guest}


def _device(value: Value) -> str:
    return optional(value, "deviceName", fields.word, "")


def _is_invtsc(feature: Value) -> bool:
    wanted = optional(feature, "policy", _POLICIES, "require") in ("require", "force")
    return wanted and optional(feature, "name", fields.text, "") == "invtsc"


def _is_on(feature: Value) -> bool:
    return optional(feature, "enabled", fields.boolean, True)
