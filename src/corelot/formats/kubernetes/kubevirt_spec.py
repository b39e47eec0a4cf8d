"""The spec of a KubeVirt VirtualMachineInstance, as a workload."""

from functools import partial
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from corelot.formats.kubernetes.fields import one_of, required
from corelot.formats.kubernetes.kubevirt_launcher import (
    KubeVirtConfig,
    asks_for_even_parity,
    cpu_request,
    is_dedicated,
    memory_request,
)
from corelot.formats.kubernetes.pods.annotations import describe, read_annotations
from corelot.formats.kubernetes.pods.node_constraints import read_node_constraints
from corelot.formats.kubernetes.pods.requests import PodRequests
from corelot.formats.kubernetes.resource_list import CPU, Amounts, read_amounts, summed
from corelot.formats.text import fields
from corelot.formats.text.fields import FieldError, Value, optional
from corelot.model.quantity import whole_cpus
from corelot.model.workload import MEMORY, Qos, VmSpec, Workload, WorkloadType

_LEVELS = ("sockets", "cores", "threads")
_PLACING = ("nodeSelector", "affinity", "tolerations", "resourceClaims")
_POLICIES = one_of("force", "require", "optional", "disable", "forbid")


def read_domain(value: Value, config: KubeVirtConfig, launcher: PodRequests | None) -> Workload:
    """Read an instance or a VM's template. Its launcher pod knows best what it takes."""
    spec = required(value, "spec", fields.mapping, "{domain: ...}")
    domain = fields.under("spec", lambda v: required(v, "domain", _read_domain, "{...}"), spec)
    placing: Value = {key: spec[key] for key in _PLACING if key in spec}
    constraints = fields.under("spec", read_node_constraints, placing)
    if (architecture := optional(value, "spec.architecture", fields.word, "amd64")) != "amd64":
        selector = *constraints.selector, ("kubernetes.io/arch", architecture)
        constraints = replace(constraints, selector=selector)
    if asks_for_even_parity(value):
        config = config._replace(even_parity=True)
    requests = launcher or fields.under("spec", partial(_launcher_requests, domain, config), spec)
    requests = replace(requests, guaranteed=fields.under("spec", is_dedicated, spec))
    priority, x86 = optional(value, "spec.priority", fields.integer, 0), architecture == "amd64"
    annotations = optional(value, "metadata.annotations", read_annotations, ())
    try:
        workload = describe(requests, constraints, priority, annotations)
    except FieldError as error:
        raise FieldError(error.cause, "metadata", "annotations", *error.path) from None
    request, guest = workload.request, workload.guest
    pairs = domain.threads > 1 and request.qos is Qos.DEDICATED
    return replace(
        workload.constrained(invtsc=workload.constraints.invtsc or (x86 and domain.invtsc)),
        type=WorkloadType.VM,
        # KubeVirt keeps QEMU's other threads inside the pod's own CPUs.
        request=replace(request, pins_vcpus=False, whole_cores=request.whole_cores or pairs),
        guest=VmSpec(
            migratable=guest.migratable and not domain.devices,
            reenlightenment=guest.reenlightenment or (x86 and domain.reenlightenment),
            vcpus=domain.vcpus,
            threads=domain.threads,
        ),
    )


class _Domain(NamedTuple):
    vcpus: int
    threads: int
    stated: Amounts
    """Its requests, or else its limits."""
    devices: list[str]
    """The resource of each that is passed through; empty for one from a claim."""
    invtsc: bool
    reenlightenment: bool


def _read_domain(domain: Value) -> _Domain:
    stated = {
        **optional(domain, "resources.limits", read_amounts, {}),
        **optional(domain, "resources.requests", read_amounts, {}),
    }
    counts = [optional(domain, f"cpu.{key}", fields.count, 0) for key in _LEVELS]
    return _Domain(
        vcpus=prod(filter(None, counts)) if any(counts) else whole_cpus(stated.get(CPU, 0)) or 1,
        threads=optional(domain, "cpu.threads", fields.count, 1),
        stated=stated,
        devices=[
            name
            for kind in ("gpus", "hostDevices")
            for name in optional(domain, f"devices.{kind}", fields.list_of(_device), ())
        ],
        invtsc=any(optional(domain, "cpu.features", fields.list_of(_is_invtsc), ())),
        reenlightenment=optional(domain, "features.hyperv.reenlightenment", _is_on, False),
    )


def _launcher_requests(domain: _Domain, config: KubeVirtConfig, spec: Value) -> PodRequests:
    amounts = summed(
        cpu_request(spec, domain.stated, domain.vcpus, config),
        memory_request(spec, domain.stated, domain.vcpus, config),
        {name: amount for name, amount in domain.stated.items() if name not in (CPU, MEMORY)},
        *({name: 1} for name in domain.devices if name),
    )
    return PodRequests(tuple(sorted(amounts.items())))


def _device(value: Value) -> str:
    return optional(value, "deviceName", fields.word, "")


def _is_invtsc(feature: Value) -> bool:
    wanted = optional(feature, "policy", _POLICIES, "require") in ("require", "force")
    return wanted and optional(feature, "name", fields.text, "") == "invtsc"


def _is_on(feature: Value) -> bool:
    return optional(feature, "enabled", fields.boolean, True)
