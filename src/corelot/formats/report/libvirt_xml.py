"""A placed VM as the elements of a libvirt domain."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from corelot.allocate.placement import emulator_cpus, pin_vcpus
from corelot.auction.whatif.plan import NodeResult
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import KIB, whole_cpus
from corelot.model.workload import MemoryPolicy, Qos, Workload


def domain_xml(name: str, workload: Workload, node: NodeResult) -> str:
    """Return a domain with no devices, whose elements go into the user's own."""
    request, placement = workload.request, node.placements[name]
    vcpus = workload.guest.vcpus or whole_cpus(request.millicores) or 1
    domain = Element("domain", type="kvm")
    SubElement(domain, "name").text = name.replace("/", "_")
    if memory := sum(size for _, size in request.hugepages) or request.memory:
        SubElement(domain, "memory", unit="KiB").text = str(-(-memory // KIB))
    for page, _ in request.hugepages[-1:]:
        pages = SubElement(SubElement(domain, "memoryBacking"), "hugepages")
        SubElement(pages, "page", size=str(page // KIB), unit="KiB")
    threads = 0
    # I/O threads get this cpuset, since nothing else pins them.
    cpus = placement.cpus or node.node_state.allocatable.eligible
    vcpu = SubElement(domain, "vcpu", placement="static", cpuset=str(cpus))
    vcpu.text = str(vcpus)
    if request.qos is Qos.DEDICATED:
        cputune = SubElement(domain, "cputune")
        threads = _add_pins(cputune, vcpus, workload.guest.threads, name, node)
        vcpu.set("cpuset", cputune[-1].attrib["cpuset"])  # That of the emulator.
    mode = "strict" if placement.policy in (None, MemoryPolicy.BIND) else str(placement.policy)
    # libvirt before 9.3 prefers only one node. Without a policy, a pinned vCPU takes local memory.
    if placement.policy is not MemoryPolicy.PREFERRED or len(placement.policy_nodes) == 1:
        nodeset = str(placement.policy_nodes)
        SubElement(SubElement(domain, "numatune"), "memory", mode=mode, nodeset=nodeset)
    SubElement(SubElement(domain, "os"), "type").text = "hvm"
    if threads or workload.constraints.invtsc:
        _add_cpu(domain, vcpus, threads, invtsc=workload.constraints.invtsc)
    if rate := workload.constraints.tsc_hz:
        clock = SubElement(domain, "clock", offset="utc")
        SubElement(clock, "timer", name="tsc", frequency=str(rate))
    indent(domain)
    return tostring(domain, encoding="unicode")


def _add_cpu(domain: Element, vcpus: int, threads: int, *, invtsc: bool) -> None:
    """libvirt takes a feature only beside a model."""
    cpu = SubElement(domain, "cpu", {"mode": "host-model"} if invtsc else {})
    if threads:
        SubElement(cpu, "topology", sockets="1", cores=str(vcpus // threads), threads=str(threads))
    if invtsc:
        SubElement(cpu, "feature", policy="require", name="invtsc")


def _add_pins(cputune: Element, vcpus: int, threads: int, name: str, node: NodeResult) -> int:
    """Return the threads of each guest core.

    They follow from the request and not from its CPUs, since they must not change in a move.
    """
    node_state, allocation = node.node_state, node.node_state.allocations[name]
    topology = node_state.topology
    threads = threads or (topology.threads_per_core if allocation.request.whole_cores else 1)
    threads = 1 if vcpus % threads else threads
    cores = [range(first, first + threads) for first in range(0, vcpus, threads)]
    own = node.placements[name].cpus
    pins = pin_vcpus(cores, own, topology)
    for vcpu, cpus in sorted(pins.items()):
        SubElement(cputune, "vcpupin", vcpu=str(vcpu), cpuset=str(cpus))
    # A VM of KubeVirt's has its other threads on its own CPUs.
    others = own - CpuSet.union(pins.values()) or own
    if allocation.request.pins_vcpus:
        others = emulator_cpus(node_state, node.pools, allocation)
    SubElement(cputune, "emulatorpin", cpuset=str(others))
    return threads
