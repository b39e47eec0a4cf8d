"""Everything that an agent has decided, as one value."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from corelot.advise.batch_cpus import apart_from
from corelot.agent.state.instance import Instance, Phase
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.placement import Placement, emulator_cpus, housekeeping_cpus, pin_vcpus, place
from corelot.allocate.pools.advice import NO_ADVICE, Advice
from corelot.allocate.pools.layout import Pools
from corelot.allocate.pools.reclaim import ReclaimSuppression
from corelot.allocate.power.object_index import PowerObjectIndex
from corelot.allocate.power.plan import PowerPlan, plan_power
from corelot.auction.types import NodeInfo
from corelot.host.enforcer import NOBODY, ProcessId, ResourceSpec, ThreadPins
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.node import AgentSettings, NodeAttributes
from corelot.model.node_constraints import OperatingSystem
from corelot.model.power import Period
from corelot.model.quantity import MILLI
from corelot.model.refusal import Refusal
from corelot.model.topology import Topology
from corelot.model.tsc import Tsc
from corelot.model.workload import RECLAIM, MemoryPolicy, Qos, Workload, WorkloadType


class JobLimits(Struct, frozen=True, kw_only=True):
    """What holds one reclaimed instance back, for the sake of services."""

    millicores: int | None = None
    off_cores_of: tuple[str, ...] = ()
    off_caches_of: tuple[str, ...] = ()
    """Both name services."""
    paused: bool = False
    """For one window of a trial."""
    harmful: str = ""
    """Why no throttle is enough, so that it is paused in turns and then evicted."""


class State(Struct, frozen=True, kw_only=True, eq=False):
    """The settings, the instances and their allocations, and the pools that follow from them."""

    node: str
    boot: str
    os: OperatingSystem = OperatingSystem.LINUX
    settings: AgentSettings
    default_reserved: CpuSet
    """Fixed while work is placed. Hotplug could else move it onto someone's exclusive CPUs."""
    instances: Mapping[str, Instance]
    node_state: NodeState
    pools: Pools
    advice: Advice = NO_ADVICE
    suppression: ReclaimSuppression = ReclaimSuppression()
    """Not stored: a new agent measures for itself."""
    runs_trials: bool = False
    """The agent can throttle single jobs, and so try which of them harms a service. Not stored."""
    job_limits: Mapping[str, JobLimits] = {}
    """Not stored."""
    can_demote: bool = False
    runaways: frozenset[str] = frozenset()
    demoted: Mapping[str, str] = {}
    """Why each of these runaways has idle priority for now. None of the three is stored."""
    lendable: CpuSet = EMPTY
    """What `reclaim` would have without the suppression."""
    host_tsc: Tsc | None = None
    """What was discovered, once a VM made that worth asking. Not stored."""
    refusals: Mapping[str, Refusal] = {}
    """Why instances are queued, or their updates wait. Not stored."""
    expected: Mapping[str, Workload] = {}
    """Each `corelot run` for which room is being made. Not stored."""
    awaiting: frozenset[str] = frozenset()
    """The services and updates that have their room once some processes have ended. Not stored."""
    deferred: frozenset[str] = frozenset()
    """What is not admitted until then, if it is queued. Not stored."""
    period: Period | None = None
    """The one of the power schedule that is in force. Not stored."""
    unattended: bool = False
    """No agent runs that would start anything, so reclaimed work may use the CPUs kept for that."""

    @property
    def allocations(self) -> Mapping[str, Allocation]:
        return self.node_state.allocations

    @property
    def allocatable(self) -> Allocatable:
        return self.node_state.allocatable

    @property
    def topology(self) -> Topology:
        return self.node_state.topology

    def with_instance(self, instance: Instance) -> "State":
        return replace(self, instances={**self.instances, instance.name: instance})

    def placement(self, name: str) -> Placement | None:
        return self._place_now(name) if name in self.allocations else None

    def cpus_of(self, name: str) -> CpuSet:
        """Return those of its pool or its own, whatever holds it back for now."""
        return self._place(name, self.pools).cpus if name in self.allocations else EMPTY

    def memory_policy(self, name: str) -> str:
        """Return what a new process is to set, as in `bind:1`, or nothing."""
        placed = self._place(name, self.pools)
        is_set = placed.policy and not self.settings.observe
        return f"{placed.policy}:{placed.policy_nodes}" if is_set else ""

    @property
    def attributes(self) -> NodeAttributes:
        given = self.settings.attributes
        return replace(given, os=self.os, tsc=given.tsc or self.host_tsc)

    def vcpu_pins(self, name: str) -> dict[int, CpuSet]:
        """Return the CPUs of a VM's vCPUs by thread id, in the guest's order."""
        cores, cpus = self.instances[name].vcpus, self._place(name, self.pools).cpus
        pins = pin_vcpus(cores, cpus, self.topology)
        return {thread: pins[thread] for core in cores for thread in core}

    @property
    def dedicated(self) -> CpuSet:
        return CpuSet.union(
            self.node_state.kept_for(each) for each in self.allocations.values() if each.cpus
        )

    @property
    def units(self) -> dict[str, str]:
        """Those of the instances that have a place."""
        return {name: unit for name in self.allocations if (unit := self.instances[name].unit)}

    @property
    def reclaimed(self) -> list[str]:
        """The reclaimed instances that have a place."""
        allocations = self.allocations.items()
        return [name for name, each in allocations if each.request.qos is Qos.RECLAIMED]

    @property
    def ramping(self) -> frozenset[str]:
        return frozenset(name for name in self.allocations if self.instances[name].ramping)

    @property
    def unsuppressed_pools(self) -> Pools:
        return {**self.pools, RECLAIM: self.lendable}

    @property
    def power(self) -> PowerPlan:
        """Suppression comes and goes within seconds, and clocks do not follow it."""
        return plan_power(self.node_state, self.unsuppressed_pools, self.period)

    def ramps_up(self, workload: Workload) -> bool:
        return workload.request.qos is Qos.SHARED and self.settings.lending.ramp_up > 0

    def named(self, name: str) -> list[str]:
        """Return the instances of the workload with this name, or else the one instance."""
        found = [key for key, each in self.instances.items() if each.workload.name == name]
        return found or ([name] if name in self.instances else [])

    def node_info(self) -> NodeInfo:
        placed = [self.instances[name] for name in self.allocations]
        services = [each for each in placed if each.workload.type is not WorkloadType.TASK]
        return NodeInfo(
            self.node,
            self.attributes,
            self.node_state,
            instances=Counter(each.workload.name for each in services),
            tasks=len(placed) - len(services),
            starting=sum(map(self.is_starting, self.allocations)),
        )

    @property
    def admissible(self) -> dict[str, Instance]:
        """The queued instances that nothing holds back."""
        return {
            name: each
            for name, each in self.instances.items()
            if each.phase is Phase.QUEUED and not each.held and name not in self.deferred
        }

    def is_starting(self, name: str) -> bool:
        """One that has no CPU to start on may wait for long, and must hold up nobody."""
        placement = self.instances[name].phase is Phase.STARTING and self.placement(name)
        return bool(placement and placement.cpus)

    def resource_specs(self) -> dict[str, ResourceSpec]:
        """Return what should hold for each instance that has a process."""
        wanted = {}
        for name, allocation in self.allocations.items():
            instance, request = self.instances[name], allocation.request
            if not instance.has_processes:
                continue
            placed, limits = self._place_now(name), instance.workload.limits
            held = self.job_limits.get(name)
            if held and (quota := held.millicores) and not instance.ending:
                limits = replace(limits, millicores=min(quota, limits.millicores or quota))
            # A cpuset of its own nodes would keep it from spilling.
            spills = placed.policy is MemoryPolicy.PREFERRED
            nodes = self.allocatable.memory_nodes if spills else placed.numa_nodes
            nodes = self.allocatable.cpuset_mems(nodes)
            cpus = placed.cpus or self._place(name, self.unsuppressed_pools).cpus
            # What is being stopped has to run, or it could not act on the signal. With every
            # CPU dedicated it stays on those that it had last.
            if instance.ending and not cpus:
                cpus = self.node_state.unallocated or self.allocatable.reserved
            borrows = self.unattended and not cpus and request.qos is Qos.RECLAIMED
            cpus = self._vacant() if borrows else cpus
            # Its allocation may be its successor's already. A domain's pages are libvirt's to move.
            keeps_pages = instance.ending or instance.workload.launch.domain
            wanted[name] = ResourceSpec(
                process=instance.process or NOBODY,
                cpus=cpus,
                numa_nodes=EMPTY if keeps_pages else nodes,
                millicores=request.millicores,
                protected_memory=0 if request.qos is Qos.RECLAIMED else request.memory,
                exclusive=request.qos is Qos.DEDICATED,
                idle=instance.workload.request.qos is Qos.RECLAIMED,
                demoted=name in self.demoted and request.qos is Qos.SHARED and not instance.ending,
                paused=not (placed.cpus or instance.ending or (borrows and cpus)),
                # A quota throttles even a process that has its CPUs to itself.
                limits=replace(limits, millicores=None) if request.qos is Qos.DEDICATED else limits,
                unit=instance.unit,
                container=bool(instance.workload.launch.container_or_domain) and not instance.unit,
            )
            if request.pins_vcpus:
                wanted[name] = self._with_thread_pins(name, wanted[name])
        return wanted

    def own_resource_spec(self, agent: ProcessId) -> ResourceSpec:
        cpus = housekeeping_cpus(self.node_state, self.pools)
        numa_nodes = self.allocatable.any_memory
        return ResourceSpec(process=agent, cpus=cpus, numa_nodes=numa_nodes, millicores=MILLI)

    def _with_thread_pins(self, name: str, whole: ResourceSpec) -> ResourceSpec:
        """It gets all unallocated CPUs, so its cpuset need not follow each change of `share`."""
        node_state = self.node_state
        others = emulator_cpus(node_state, self.pools, node_state.allocations[name]) or whole.cpus
        threads = ThreadPins(self.vcpu_pins(name), others)
        return replace(whole, cpus=whole.cpus | node_state.unallocated | others, threads=threads)

    def _vacant(self) -> CpuSet:
        allocations = self.allocations.items()
        vacant = CpuSet.union(
            each.cpus for name, each in allocations if not self.instances[name].process
        )
        return vacant - self.topology.isolated

    def _place_now(self, name: str) -> Placement:
        placed = self._place(name, self.pools)
        if placed.pool != RECLAIM:
            return placed
        held, cpus = self.job_limits.get(name), placed.cpus
        if name in self.suppression.paused or (held and held.paused):
            return replace(placed, cpus=EMPTY)
        if not held:
            return placed
        for services, caches in ((held.off_caches_of, True), (held.off_cores_of, False)):
            if theirs := CpuSet.union(self.cpus_of(each) for each in services):
                cpus = apart_from(self.topology, cpus, theirs, caches=caches)
        return replace(placed, cpus=cpus)

    def _place(self, name: str, pools: Pools) -> Placement:
        allocation, moved_to = self.allocations[name], self.advice.members.get(name, "")
        ramping = self.instances[name].ramping and allocation.request.qos is Qos.SHARED
        return place(self.node_state, pools, allocation, moved_to=moved_to, ramping=ramping)


def allocatable_of(
    node: str,
    topology: Topology,
    settings: AgentSettings,
    default_reserved: CpuSet,
    neighbour_cpus: CpuSet = EMPTY,
) -> Allocatable:
    config = settings.node_config
    if settings.power_objects:
        here = settings.as_node(node, topology)
        config = PowerObjectIndex(settings.power_objects).config_of(here)
    if config.reserved_cpus is None:
        config = replace(config, reserved_cpus=default_reserved)
    return Allocatable.of(topology, replace(config, neighbour_cpus=neighbour_cpus))
