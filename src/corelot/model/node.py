"""A machine as a place for work."""

from msgspec import Struct

from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.node_constraints import OperatingSystem, Taint
from corelot.model.power import PoolProfiles, PowerObjects, Schedule
from corelot.model.settings import AuctionConfig
from corelot.model.topology import Topology
from corelot.model.tsc import Tsc

DEFAULT_SLOTS = 250
HOSTNAME_LABEL = "kubernetes.io/hostname"

_NOTHING_BOUND = PoolProfiles()


class NodeConfig(
    Struct, frozen=True, kw_only=True, omit_defaults=True, rename={"neighbour_cpus": "elsewhere"}
):
    """What the operator says a machine has, or keeps back, beyond what its topology tells."""

    reserved_cpus: CpuSet | None = None
    """None stands for the default: the first core of a machine with more than 4 CPUs."""
    reserved_millicores: int = 0
    """More CPU to keep back, on no CPU in particular: Kubernetes reserves fractions."""
    reserved_memory: int | tuple[tuple[int, int], ...] = 0
    """Bytes of the whole machine, or pairs of NUMA node and bytes."""
    memory: int | None = None
    hugepages: tuple[tuple[int, int], ...] = ()
    disk: int | None = None
    slots: int = DEFAULT_SLOTS
    resources: tuple[tuple[str, int], ...] = ()
    numa_resources: tuple[tuple[int, str, int], ...] = ()
    """The NUMA node, name and free count of those resources that are known by node."""
    power: PoolProfiles = PoolProfiles()
    power_objects: PowerObjects = PowerObjects()
    """The profiles, and those of the other objects that select this node."""
    neighbour_cpus: CpuSet = EMPTY
    """CPUs that other agents on the machine have dedicated."""

    @property
    def sets_power(self) -> bool:
        return bool(self.power_objects) or self.power != _NOTHING_BOUND

    @property
    def schedule(self) -> Schedule | None:
        """The node's own outranks that of a TimeOfDay."""
        theirs = self.power_objects.times_of_day
        return self.power.schedule or (theirs[0].schedule if theirs else None)


class NodeAttributes(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What workloads choose a node by."""

    zone: str = ""
    os: OperatingSystem = OperatingSystem.LINUX
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    tsc: Tsc | None = None
    """None when it is not known."""
    agent: bool = False
    """Whether it is a Kubernetes node on which our agent enforces."""
    soft_taints: tuple[Taint, ...] = ()
    """Those with the effect PreferNoSchedule."""
    volume_limits: tuple[tuple[str, int], ...] = ()
    """How many volumes each CSI driver can attach to it."""


class Node(Struct, frozen=True):
    """A machine's topology, with its configuration and its attributes."""

    name: str
    topology: Topology
    node_config: NodeConfig = NodeConfig()
    attributes: NodeAttributes = NodeAttributes()


class LendingConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How idle CPU is lent to reclaimed work. Times are in seconds."""

    ramp_up: float = 30.0
    overlap: bool = True
    """Whether reclaimed work may run on the shared pools."""
    evict_after: float = 60.0


class AgentSettings(
    Struct,
    frozen=True,
    kw_only=True,
    omit_defaults=True,
    rename={"node_config": "offer", "attributes": "traits", "auction": "rules"},
):
    """The `agent` and `auction` sections, and the power objects that were applied."""

    node_config: NodeConfig = NodeConfig()
    attributes: NodeAttributes = NodeAttributes()
    auction: AuctionConfig = AuctionConfig()
    lending: LendingConfig = LendingConfig()
    power_objects: PowerObjects = PowerObjects()
    """All that were applied, whichever node they select."""
    cgroup_root: str | None = None
    isolate_host: bool | None = None
    """None stands for the default: on for root, on a host that runs systemd."""
    observe: bool = False
    ignore_neighbours: bool = False
    metrics: tuple[str, int] | None = None
    """The host and port at which to serve metrics and health."""

    @property
    def sets_power(self) -> bool:
        return bool(self.power_objects) or self.node_config.sets_power

    def as_node(self, name: str, topology: Topology) -> Node:
        return Node(name, topology, self.node_config, self.attributes)
