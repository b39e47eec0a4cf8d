"""The messages of ttrpc and NRI, with only the fields that corelot uses."""

from enum import IntEnum
from typing import Annotated

from msgspec import Struct

from corelot.daemon.protobuf import Codec

STOPPED = 4  # A container's state.


class Event(IntEnum):
    """The events that corelot subscribes to."""

    STOP_POD = 2
    REMOVE_POD = 3
    CREATE = 4
    POST_START = 7
    UPDATE = 8
    STOP = 10
    REMOVE = 11


class Message(Struct, frozen=True):
    """The base of this protocol's messages, by which its codec finds them."""


class Empty(Message, frozen=True):
    """A message with no fields."""


class Call(Message, frozen=True):
    """A ttrpc request."""

    service: Annotated[str, 1] = ""
    method: Annotated[str, 2] = ""
    payload: Annotated[bytes, 3] = b""


class Status(Message, frozen=True):
    """How a ttrpc request ended."""

    code: Annotated[int, 1] = 0
    text: Annotated[str, 2] = ""


class Answer(Message, frozen=True):
    """A ttrpc response."""

    status: Annotated[Status, 1] = Status()
    payload: Annotated[bytes, 2] = b""


class Registration(Message, frozen=True):
    """A plugin's name, and its place in the order of plugins."""

    name: Annotated[str, 1] = ""
    index: Annotated[str, 2] = ""


class Subscription(Message, frozen=True):
    """The reply to Configure."""

    events: Annotated[int, 2] = 0


class Number(Message, frozen=True):
    """An integer that may be left out."""

    value: Annotated[int, "int64", 1] = 0


class Cpu(Message, frozen=True):
    """A container's cpuset, weight and quota."""

    shares: Annotated[Number | None, 1] = None
    quota: Annotated[Number | None, 2] = None
    period: Annotated[Number | None, 3] = None
    cpus: Annotated[str, 6] = ""
    mems: Annotated[str, 7] = ""


class Resources(Message, frozen=True):
    """The resources of a container."""

    cpu: Annotated[Cpu, 2] = Cpu()


class LinuxPod(Message, frozen=True):
    """A sandbox's cgroup."""

    cgroup_parent: Annotated[str, 3] = ""


class Pod(Message, frozen=True):
    """A pod's sandbox."""

    id: Annotated[str, 1] = ""
    name: Annotated[str, 2] = ""
    uid: Annotated[str, 3] = ""
    namespace: Annotated[str, 4] = ""
    annotations: Annotated[dict[str, str], 6] = {}
    linux: Annotated[LinuxPod, 8] = LinuxPod()


class LinuxContainer(Message, frozen=True):
    """A container's resources and cgroup."""

    resources: Annotated[Resources, 3] = Resources()
    cgroups_path: Annotated[str, 5] = ""


class Container(Message, frozen=True):
    """A container, as the runtime lists it."""

    id: Annotated[str, 1] = ""
    pod_id: Annotated[str, 2] = ""
    name: Annotated[str, 3] = ""
    state: Annotated[int, 4] = 0
    linux: Annotated[LinuxContainer, 11] = LinuxContainer()


class LinuxUpdate(Message, frozen=True):
    """The resources to change."""

    resources: Annotated[Resources, 1] = Resources()


class Update(Message, frozen=True):
    """A change to a running container."""

    container_id: Annotated[str, 1] = ""
    linux: Annotated[LinuxUpdate, 2] = LinuxUpdate()
    ignore_failure: Annotated[bool, 3] = False


class LinuxAdjustment(Message, frozen=True):
    """The resources to start with."""

    resources: Annotated[Resources, 2] = Resources()


class Adjustment(Message, frozen=True):
    """A change to a container that is being created."""

    linux: Annotated[LinuxAdjustment, 6] = LinuxAdjustment()


class Listing(Message, frozen=True):
    """What Synchronize brings, or a part of it."""

    pods: Annotated[list[Pod], 1] = []
    containers: Annotated[list[Container], 2] = []
    more: Annotated[bool, 3] = False


class ContainerRequest(Message, frozen=True):
    """The request of CreateContainer, UpdateContainer and StopContainer."""

    pod: Annotated[Pod, 1] = Pod()
    container: Annotated[Container, 2] = Container()
    wanted: Annotated[Resources, 3] = Resources()
    """Only in UpdateContainer."""


class StateChange(Message, frozen=True):
    """An event that takes no reply."""

    event: Annotated[int, 1] = 0
    pod: Annotated[Pod, 2] = Pod()
    container: Annotated[Container, 3] = Container()


class Updates(Message, frozen=True):
    """A reply that changes other containers."""

    updates: Annotated[list[Update], 1] = []
    more: Annotated[bool, 2] = False
    """Only in the reply to Synchronize."""


class Creation(Message, frozen=True):
    """The reply to CreateContainer."""

    adjustment: Annotated[Adjustment | None, 1] = None
    updates: Annotated[list[Update], 2] = []


_codec = Codec(Message.__subclasses__())
encode, decode = _codec.encode, _codec.decode
