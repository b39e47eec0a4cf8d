"""`corelot topology`."""

import os
from collections.abc import Iterator, Sized
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from rich.console import RenderableType
from rich.text import Text

from corelot.cli.output import OK, PATH_OR_DASH, JsonFlag, complain, print_json
from corelot.cli.views import terminal
from corelot.cli.views.cpu_map import CpuMap, CpuSymbol
from corelot.formats.report.topology import topology_document
from corelot.formats.topology.load import read_machine
from corelot.formats.topology.sysfs.snapshot import save_snapshot
from corelot.host.platform import platform
from corelot.library.local_machine import host_tsc
from corelot.model.errors import InputError
from corelot.model.quantity import format_bytes
from corelot.model.refusal import counted
from corelot.model.topology import Device, Topology

_SLOWER, _ISOLATED = CpuSymbol("e", "green"), CpuSymbol("!", "yellow")
_MOST_NODES_IN_TABLE = 24


def topology(
    machine: Annotated[str | None, PATH_OR_DASH] = None,
    /,
    *,
    save: Path | None = None,
    json: JsonFlag = False,
) -> int:
    """Draw this machine, or a description of one.

    Each column is a core, each row one of its threads, and | divides last-level caches.

    For example:

      corelot topology
      corelot topology --save db1.tar.gz
      corelot topology "sockets=2 numa=2 cores=16 threads=2"
      ssh db2 lscpu -p | corelot topology - --json

    Parameters
    ----------
    machine
        A sysfs folder or tar archive, hwloc XML, the output of `lscpu`, `numactl -H` or
        `virsh capabilities`, or a shape.
    save
        Capture a snapshot in this .tar.gz file.
    """
    if save and machine is not None and not os.path.isdir(machine):
        raise InputError("--save captures this machine or a sysfs folder; leave MACHINE out")
    if machine is None:
        host = host_tsc()
        found = replace(platform.read_live(), tsc=host.tsc)
        counter = f"TSC: {host.tsc}, by {host.source}" if host.tsc else ""
    else:
        found = read_machine(machine)
        counter = f"TSC: {found.tsc}" if found.tsc else ""
    for guess in found.guesses:
        complain(guess)
    if save:
        if machine is None:
            platform.save_live(save, found.tsc)
        else:
            save_snapshot(Path(machine), save, found.tsc)
        complain(f"saved {save}")
    if json:
        print_json(topology_document(found))
    else:
        terminal.show(*_picture(found), *([Text(counter)] if counter else []))
    return OK


def _picture(machine: Topology) -> Iterator[RenderableType]:
    marks = {cpu: _SLOWER for kind in machine.core_types[1:] for cpu in kind}
    marks |= dict.fromkeys(machine.isolated, _ISOLATED)
    yield Text(_summary(machine), "bold")
    yield CpuMap(machine, marks)
    if machine.core_types:
        kinds = "; ".join(map(str, machine.core_types))
        yield Text.assemble(_SLOWER.text, f" slower cores. Core types, fastest first: {kinds}")
    if machine.isolated:
        yield Text.assemble(_ISOLATED.text, f" isolated by the kernel: {machine.isolated}")
    if machine.offline:
        yield Text(f"offline: {machine.offline}")
    nodes = machine.numa
    if 1 < len(nodes) <= _MOST_NODES_IN_TABLE and any(node.distances for node in nodes):
        rows = ([f"node {a.id}", *(a.distances.get(b.id) for b in nodes)] for a in nodes)
        yield terminal.table(["distance", *(str(node.id) for node in nodes)], rows)
    if devices := machine.listed_devices:
        yield Text()
        yield terminal.table(["DEVICE", "PCI", "NUMA", "NAMES"], map(_device_row, devices))


def _device_row(device: Device) -> list[Text | str | int | None]:
    node = "unknown" if device.numa_node is None else str(device.numa_node)
    return [device.kind.value, device.address, node, " ".join(device.names)]


def _summary(machine: Topology) -> str:
    groups: dict[str, Sized] = {
        "CPU": machine.cpus,
        "core": machine.cores,
        "socket": machine.sockets,
        "last-level cache": machine.llcs,
        "NUMA node": machine.numa,
    }
    parts = [counted(len(members), noun) for noun, members in groups.items() if members]
    if machine.total_memory:
        parts.append(format_bytes(machine.total_memory))
    if machine.mhz:
        parts.append("{}-{} MHz".format(*machine.mhz))
    return ", ".join(parts)
