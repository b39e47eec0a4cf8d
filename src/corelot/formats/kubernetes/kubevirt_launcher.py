"""What KubeVirt requests for the launcher pod of a VM, as of its version 1.6."""

from typing import NamedTuple

from corelot.formats.config.vm_keys import read_rate
from corelot.formats.kubernetes.resource_list import CPU, Amounts, page_size
from corelot.formats.text import fields
from corelot.formats.text.fields import Value, optional
from corelot.model.quantity import GIB, MIB, MILLI
from corelot.model.workload import MEMORY, hugepages_name

_EVEN_PARITY = "alpha.kubevirt.io/EmulatorThreadCompleteToEvenParity"
_PROCESSES = 228 * MIB  # The launcher and its monitor, libvirt's daemons, QEMU and an I/O thread.
_PER_VCPU, _BYTES_PER_PAGE_TABLE_BYTE = 8 * MIB, 512
_GRAPHICS, _ARM_FLASH, _VFIO, _SEV, _TPM = 32 * MIB, 128 * MIB, GIB, 256 * MIB, 53 * MIB
_PROBES, _PER_PROBE, _GUARANTEED = 100 * MIB, 10 * MIB, 100 * MIB


class KubeVirtConfig(NamedTuple):
    """The settings of the KubeVirt object that matter here."""

    tsc_hz: int | None = None
    """The rate that it gives new VMs."""
    vcpus_per_cpu: int = 10
    memory_overcommit: int = 100
    """In percent."""
    overhead_thousandths: int = MILLI
    even_parity: bool = False


def read_config(kubevirt: Value) -> KubeVirtConfig:
    developer, default = "spec.configuration.developerConfiguration", KubeVirtConfig()
    gates = optional(kubevirt, f"{developer}.featureGates", fields.list_of(fields.text), ())
    ratio = "spec.configuration.additionalGuestMemoryOverheadRatio"
    return KubeVirtConfig(
        optional(kubevirt, f"{developer}.minimumClusterTSCFrequency", read_rate, None),
        optional(kubevirt, f"{developer}.cpuAllocationRatio", fields.count, 0)
        or default.vcpus_per_cpu,
        optional(kubevirt, f"{developer}.memoryOvercommit", fields.count, 0)
        or default.memory_overcommit,
        optional(kubevirt, ratio, lambda each: fields.millicores(each or "1"), MILLI),
        "AlignCPUs" in gates and asks_for_even_parity(kubevirt),
    )


def asks_for_even_parity(value: Value) -> bool:
    return _EVEN_PARITY in optional(value, "metadata.annotations", fields.mapping, ())


def cpu_request(spec: Value, stated: Amounts, vcpus: int, config: KubeVirtConfig) -> Amounts:
    """`stated` has the VM's own requests, or else its limits."""
    cpus = vcpus
    if optional(spec, "domain.ioThreadsPolicy", fields.text, "") == "supplementalPool":
        cpus += optional(spec, "domain.ioThreads.supplementalPoolThreadCount", fields.count, 0)
    if not is_dedicated(spec):
        return {CPU: stated.get(CPU) or -(-cpus * MILLI // config.vcpus_per_cpu)}
    if optional(spec, "domain.cpu.isolateEmulatorThread", fields.boolean, False):
        cpus += 2 if config.even_parity and cpus % 2 == 0 else 1
    return {CPU: cpus * MILLI}


def memory_request(spec: Value, stated: Amounts, vcpus: int, config: KubeVirtConfig) -> Amounts:
    guest = optional(spec, "domain.memory.guest", fields.size, 0)
    page = optional(spec, "domain.memory.hugepages.pageSize", _read_page_size, 0)
    requested = stated.get(MEMORY) or (guest if page else guest * 100 // config.memory_overcommit)
    overhead = _overhead(spec, requested, vcpus) * config.overhead_thousandths // MILLI
    overhead += _GUARANTEED * is_dedicated(spec)
    if page:
        in_pages = min(requested, guest or requested)
        return {hugepages_name(page): in_pages, MEMORY: requested - in_pages + overhead}
    waived = optional(spec, "domain.resources.overcommitGuestOverhead", fields.boolean, False)
    return {MEMORY: requested + (0 if waived else overhead)}


def is_dedicated(spec: Value) -> bool:
    return optional(spec, "domain.cpu.dedicatedCpuPlacement", fields.boolean, False)


def _overhead(spec: Value, requested: int, vcpus: int) -> int:
    def has(path: str) -> bool:
        return optional(spec, path, lambda found: found != [], False)

    interfaces = optional(spec, "domain.devices.interfaces", fields.list_of(fields.mapping), ())
    passes_through = has("domain.devices.gpus") or has("domain.devices.hostDevices")
    probes = has("livenessProbe.exec") + has("readinessProbe.exec")
    return (
        _PROCESSES
        + requested // _BYTES_PER_PAGE_TABLE_BYTE
        + _PER_VCPU * vcpus
        + _GRAPHICS
        * optional(spec, "domain.devices.autoattachGraphicsDevice", fields.boolean, True)
        + _ARM_FLASH * (optional(spec, "architecture", fields.text, "") == "arm64")
        + _VFIO * (passes_through or any("sriov" in each for each in interfaces))
        + _SEV * has("domain.launchSecurity.sev")
        + _TPM * has("domain.devices.tpm")
        + _PROBES * bool(probes)
        + _PER_PROBE * probes
    )


def _read_page_size(value: Value) -> int:
    return page_size(fields.text(value))
