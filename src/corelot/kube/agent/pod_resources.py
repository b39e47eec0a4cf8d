"""The NUMA nodes of a pod's devices, from the kubelet's pod-resources API."""

import os
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import grpc
from msgspec import Struct

from corelot.daemon.protobuf import Codec
from corelot.formats.kubernetes.pods.pod import PodRef
from corelot.model.cpuset import MAX_ID, NumaSet
from corelot.model.errors import CorelotError

LIST = "/v1.PodResourcesLister/List"

_TIMEOUT_SECONDS = 0.5  # The runtime is waiting.
_OPTIONS = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]


class NumaNode(Struct, frozen=True):
    """One NUMA node."""

    id: Annotated[int, "int64", 1] = 0


class DeviceTopology(Struct, frozen=True):
    """It has no nodes if the device's plugin names none."""

    nodes: Annotated[list[NumaNode], 1] = []


class Devices(Struct, frozen=True):
    """Some devices of one resource."""

    topology: Annotated[DeviceTopology, 3] = DeviceTopology()


class ContainerDevices(Struct, frozen=True):
    """What the kubelet has given a container."""

    devices: Annotated[list[Devices], 2] = []


class PodDevices(Struct, frozen=True):
    """What the kubelet has given a pod."""

    name: Annotated[str, 1] = ""
    namespace: Annotated[str, 2] = ""
    containers: Annotated[list[ContainerDevices], 3] = []


class Listing(Struct, frozen=True):
    """The reply to List."""

    pods: Annotated[list[PodDevices], 1] = []


CODEC = Codec([NumaNode, DeviceTopology, Devices, ContainerDevices, PodDevices, Listing])


async def device_nodes(socket: Path, pod: PodRef) -> NumaSet:
    """The kubelet chooses devices when it admits a pod, before it has any container created."""
    async with grpc.aio.insecure_channel(f"unix:{quote(os.fsencode(socket))}", _OPTIONS) as channel:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(LIST)
        try:
            listing = CODEC.decode(Listing, await call(b"", timeout=_TIMEOUT_SECONDS))
        except grpc.aio.AioRpcError as error:
            raise CorelotError(f"{socket}: {error.details()}") from None
    return NumaSet.of(
        node.id
        for each in listing.pods
        if (each.namespace, each.name) == (pod.namespace, pod.name)
        for container in each.containers
        for devices in container.devices
        for node in devices.topology.nodes
        if 0 <= node.id <= MAX_ID
    )
