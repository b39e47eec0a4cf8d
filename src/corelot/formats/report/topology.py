"""A topology as the document that `corelot topology --json` prints."""

from corelot.model.quantity import format_bytes
from corelot.model.topology import Clocks, Device, NumaNode, Topology, mhz


def topology_document(topology: Topology) -> dict[str, object]:
    return {
        "cpus": str(topology.cpus),
        "cores": [str(core) for core in topology.cores],
        "sockets": [str(socket) for socket in topology.sockets],
        "llcs": [str(cache) for cache in topology.llcs],
        "numa": {str(node.id): str(node.cpus) for node in topology.numa},
        "offline": str(topology.offline),
        "isolated": str(topology.isolated),
        "core_types": [str(kind) for kind in topology.core_types],
        "memory": topology.total_memory,
        "mhz": list(topology.mhz) if topology.mhz else None,
        "tsc": topology.tsc and {"hz": topology.tsc.hz, "scalable": topology.tsc.scalable},
        "numa_details": {str(node.id): _node_details(node, topology) for node in topology.numa},
        "devices": [_device(each) for each in topology.listed_devices],
        **({"power": _power(topology.clocks)} if topology.clocks else {}),
        **({"warnings": list(topology.guesses)} if topology.guesses else {}),
    }


def _device(device: Device) -> dict[str, object]:
    return {
        "kind": device.kind.value,
        "address": device.address or None,
        "names": list(device.names),
        "numa": device.numa_node,
    }


def _power(clocks: Clocks) -> dict[str, object]:
    def in_mhz(khz: tuple[int, int] | None) -> list[int] | None:
        return [*map(mhz, khz)] if khz else None

    return {
        "cpufreq": [
            {
                "cpus": str(each.cpus),
                "mhz": in_mhz(each.khz),
                "driver": each.driver,
                "governors": list(each.governors or ()),
                "preferences": list(each.preferences or ()),
            }
            for each in clocks.scalings
        ],
        "shared_policies": [str(policy) for policy in clocks.shared_policies],
        "idle_states": dict(clocks.idle_states or ()),
        "uncore": [
            {"package": each.package, "die": each.die, "mhz": in_mhz(each.khz)}
            for each in clocks.dies or ()
        ],
    }


def _node_details(node: NumaNode, topology: Topology) -> dict[str, object]:
    return {
        "memory": node.memory,
        "hugepages": {format_bytes(size): total for size, total in sorted(node.hugepages.items())},
        "distances": {str(other): distance for other, distance in sorted(node.distances.items())},
        **({} if node.cpus else {"gpu": node.id in topology.gpu_nodes}),
    }
