"""The messages of ttrpc and NRI, with only the fields that corelot uses."""

from enum import IntEnum
from typing import Annotated

from msgspec import Struct

from corelot.daemon.protobuf import Codec

STOPPED = 4  # A container's state.


class Event(IntEnum):
    STOP_POD = 2
    REMOVE_POD = 3
    CREATE = 4
    POST_START = 7
    UPDATE = 8
    STOP = 10
    REMOVE = 11


class Message(Struct, frozen=True):
    pass


class Empty(Message, frozen=True):
    pass


class Call(Message, frozen=True):
    service: Annotated[str, 1] = ""
    method: Annotated[str, 2] = ""
    payload: Annotated[bytes, 3] = b""


class Status(Message, frozen=True):
    code: Annotated[int, 1] = 0
    text: Annotated[str, 2] = ""


class Answer(Message, frozen=True):
    status: Annotated[Status, 1] = Status()
    payload: Annotated[bytes, 2] = b""


class Registration(Message, frozen=True):
    name: Annotated[str, 1] = ""
    index: Annotated[str, 2] = ""


class Subscription(Message, frozen=True):
    events: Annotated[int, 2] = 0


class Number(Message, frozen=True):
    value: Annotated[int, "int64", 1] = 0


class Cpu(Message, frozen=True):
    shares: Annotated[Number | None, 1] = None
    quota: Annotated[Number | None, 2] = None
    period: Annotated[Number | None, 3] = None
    cpus: Annotated[str, 6] = ""
    mems: Annotated[str, 7] = ""


class Resources(Message, frozen=True):
    cpu: Annotated[Cpu, 2] = Cpu()


class LinuxPod(Message, frozen=True):
    cgroup_parent: Annotated[str, 3] = ""


class Pod(Message, frozen=True):
    id: Annotated[str, 1] = ""
    name: Annotated[str, 2] = ""
    uid: Annotated[str, 3] = ""
    namespace: Annotated[str, 4] = ""
    annotations: Annotated[dict[str, str], 6] = {}
    linux: Annotated[LinuxPod, 8] = LinuxPod()


class LinuxContainer(Message, frozen=True):
    resources: Annotated[Resources, 3] = Resources()
    cgroups_path: Annotated[str, 5] = ""


class Container(Message, frozen=True):
    id: Annotated[str, 1] = ""
    pod_id: Annotated[str, 2] = ""
    name: Annotated[str, 3] = ""
    state: Annotated[int, 4] = 0
    linux: Annotated[LinuxContainer, 11] = LinuxContainer()


class LinuxUpdate(Message, frozen=True):
    resources: Annotated[Resources, 1] = Resources()


class Update(Message, frozen=True):
    container_id: Annotated[str, 1] = ""
    linux: Annotated[LinuxUpdate, 2] = LinuxUpdate()
    ignore_failure: Annotated[bool, 3] = False


class LinuxAdjustment(Message, frozen=True):
    resources: Annotated[Resources, 2] = Resources()


class Adjustment(Message, frozen=True):
    linux: Annotated[LinuxAdjustment, 6] = LinuxAdjustment()


class Listing(Message, frozen=True):
    """What Synchronize brings, or a part of it."""

    pods: Annotated[list[Pod], 1] = []
    containers: Annotated[list[Container], 2] = []
    more: Annotated[bool, 3] = False


class ListingEnd(Message, frozen=True):
    """The same, for a reader who needs nothing of it."""

    more: Annotated[bool, 3] = False


class ContainerRequest(Message, frozen=True):
    pod: Annotated[Pod, 1] = Pod()
    container: Annotated[Container, 2] = Container()
    wanted: Annotated[Resources, 3] = Resources()
    """Only in UpdateContainer."""


class StateChange(Message, frozen=True):
    event: Annotated[int, 1] = 0
    pod: Annotated[Pod, 2] = Pod()
    container: Annotated[Container, 3] = Container()


class Updates(Message, frozen=True):
    updates: Annotated[list[Update], 1] = []
    more: Annotated[bool, 2] = False
    """Only in the reply to Synchronize."""


class Creation(Message, frozen=True):
    adjustment: Annotated[Adjustment | None, 1] = None
    updates: Annotated[list[Update], 2] = []


_codec = Codec(Message.__subclasses__())
encode, decode = _codec.encode, _codec.decode
