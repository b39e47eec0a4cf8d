"""The messages of the protocol, each field with its number.

Names never travel, so messages of one shape share a class. An `int` is a uint64 or an enum.
"""

from enum import IntEnum
from typing import Annotated, TypeAlias

from msgspec import Struct

SIGNED = "int64"
NumaKey: TypeAlias = Annotated[int, SIGNED]

ANY_NODE = -1
POOL_ENTRY = ""  # Entries are keyed by pod UID and container name, or by pool name and this.
NO_OWNER = ""


class ContainerType(IntEnum):
    """The role of a container in its pod."""

    INIT = 0
    MAIN = 1
    SIDECAR = 2
    EPHEMERAL = 3


class OverlapType(IntEnum):
    """What a block shares its CPUs with."""

    WITH_POD = 0
    WITH_POOL = 1


class Message(Struct, frozen=True):
    """The base of this protocol's messages, by which its codec finds them."""


class Empty(Message, frozen=True):
    """A message with no fields."""


class ContainerMetadata(Message, frozen=True):
    """A container, with its class and its request."""

    pod_uid: Annotated[str, 1] = ""
    pod_namespace: Annotated[str, 2] = ""
    pod_name: Annotated[str, 3] = ""
    container_name: Annotated[str, 4] = ""
    container_type: Annotated[int, 5] = 0
    container_index: Annotated[int, 6] = 0
    labels: Annotated[dict[str, str], 7] = {}
    annotations: Annotated[dict[str, str], 8] = {}
    qos_level: Annotated[str, 9] = ""
    request_cpus: Annotated[int, 10] = 0
    request_millicores: Annotated[int, 11] = 0
    use_millicores: Annotated[bool, 12] = False


class RemovePodRequest(Message, frozen=True):
    """Tells the advisor that a pod has gone."""

    pod_uid: Annotated[str, 1] = ""


class AllocationInfo(Message, frozen=True):
    """The CPUs of a container or a pool, by NUMA node."""

    ramp_up: Annotated[bool, 1] = False
    owner: Annotated[str, 2] = ""
    assignments: Annotated[dict[int, str], 3] = {}
    """A cpulist for each NUMA node."""
    original_assignments: Annotated[dict[int, str], 4] = {}


class AllocationEntries(Message, frozen=True):
    """Those of one pod, by container."""

    entries: Annotated[dict[str, AllocationInfo], 1] = {}


class Checkpoint(Message, frozen=True):
    """All allocations, by pod or pool."""

    entries: Annotated[dict[str, AllocationEntries], 1] = {}


class ContainerAllocation(Message, frozen=True):
    """A container with its CPUs."""

    metadata: Annotated[ContainerMetadata, 1] = ContainerMetadata()
    allocation: Annotated[AllocationInfo, 2] = AllocationInfo()


class ContainerAllocations(Message, frozen=True):
    """Those of one pod, by container."""

    entries: Annotated[dict[str, ContainerAllocation], 1] = {}


class FeatureGate(Message, frozen=True):
    """A feature that one side wants or supports."""

    name: Annotated[str, 1] = ""
    type: Annotated[str, 2] = ""
    mandatory: Annotated[bool, 3] = False


class AdviceRequest(Message, frozen=True):
    """The plugin's state, as GetAdvice sends it."""

    entries: Annotated[dict[str, ContainerAllocations], 1] = {}
    wanted_gates: Annotated[dict[str, FeatureGate], 2] = {}


class OverlapTarget(Message, frozen=True):
    """Another owner of a block."""

    pool: Annotated[str, 1] = ""
    pod_uid: Annotated[str, 2] = ""
    container_name: Annotated[str, 3] = ""
    type: Annotated[int, 4] = 0


class WireBlock(Message, frozen=True):
    """A number of CPUs, which owners share by its id."""

    size: Annotated[int, 1] = 0
    overlap_targets: Annotated[list[OverlapTarget], 2] = []
    id: Annotated[str, 3] = ""


class NumaBlocks(Message, frozen=True):
    """The blocks on one NUMA node."""

    blocks: Annotated[list[WireBlock], 2] = []  # There is no field 1.


class CalculationInfo(Message, frozen=True):
    """The advice for one container or pool."""

    owner: Annotated[str, 1] = ""
    by_node: Annotated[dict[NumaKey, NumaBlocks], 2] = {}


class CalculationEntries(Message, frozen=True):
    """That for one pod, by container."""

    entries: Annotated[dict[str, CalculationInfo], 1] = {}


class ExtraValues(Message, frozen=True):
    """Settings by name."""

    values: Annotated[dict[str, str], 1] = {}


class ExtraEntry(Message, frozen=True):
    """Settings for one cgroup."""

    cgroup_path: Annotated[str, 1] = ""
    result: Annotated[ExtraValues, 2] = ExtraValues()


class AdviceResponse(Message, frozen=True):
    """The reply of GetAdvice. Without its last field, it is also a message of ListAndWatch."""

    entries: Annotated[dict[str, CalculationEntries], 1] = {}
    reclaim_overlaps_shared: Annotated[bool, 2] = False
    extra_entries: Annotated[list[ExtraEntry], 3] = []
    supported_gates: Annotated[dict[str, FeatureGate], 4] = {}
