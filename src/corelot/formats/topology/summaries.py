"""Read plain `lscpu` and `numactl -H`. Neither lists the cores, so those are guessed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from corelot.formats.topology import normalise
from corelot.formats.topology.normalise import errors_at, parse_id, parse_number
from corelot.model.cpuset import MAX_ID, CpuSet
from corelot.model.errors import InputError
from corelot.model.quantity import MIB
from corelot.model.topology import NumaNode, Topology, ordered_groups

Facts = Sequence[tuple[str, str]]
"""The lines of plain `lscpu`, as pairs of label and value."""

_FOR_CERTAINTY = "`lscpu -p` tells for certain"
_COPY_AGAIN = "copy the whole output again"
_NUMA_LABEL = re.compile(r"NUMA node([0-9]+) CPU\(s\)")
_NODE_LINE = re.compile(r"^[ \t]*node ([0-9]+) (cpus|size):(.*)$", re.MULTILINE)
_DISTANCE_LINE = re.compile(r"^[ \t]*(?:node|([0-9]+):)((?:[ \t]+[0-9]+)++)[ \t]*$", re.MULTILINE)
_NUMACTL_LINE = re.compile(r"^[ \t]*(?:available:|node |[0-9]+: |No distance).*$", re.MULTILINE)
_WRAPPED_CPUS = re.compile(
    r"node [0-9]+ cpus:[0-9 \t]*+(?:\n[ \t]*+[0-9][0-9 \t]*+$)++", re.MULTILINE
)
_INSTANCES = re.compile(r"\(([0-9]{1,5}) instances?\)")


def facts_in(text: str) -> Facts:
    pairs = (line.partition(":") for line in text.splitlines())
    return [(label.strip(), value.strip()) for label, colon, value in pairs if colon]


def read_lscpu_summary(facts: Facts, name: str) -> Topology:
    with errors_at(name, "save the whole output of `LC_ALL=C lscpu`, or better of `lscpu -p`"):
        return _from_summary(facts)


def split_numactl(text: str) -> tuple[str, str]:
    """Return the text with numactl's lines blanked, and those lines."""
    if not _NODE_LINE.search(text):
        return text, ""
    text = _WRAPPED_CPUS.sub(
        lambda lines: " ".join(lines[0].split()) + "\n" * lines[0].count("\n"), text
    )
    return _NUMACTL_LINE.sub("", text), "\n".join(_NUMACTL_LINE.findall(text))


def read_numactl(text: str, name: str, machine: Topology | None) -> Topology:
    """`machine` is what the same text says of the cores, if it does."""
    with errors_at(name, _COPY_AGAIN):
        nodes = _numactl_nodes(text)
        if not (cpus := CpuSet.union(node.cpus for node in nodes)):
            raise InputError("it lists no CPU")
        if machine and machine.cpus != cpus:
            raise InputError(f"lscpu lists the CPUs {machine.cpus}, and numactl {cpus}")
    if machine:
        return replace(machine, numa=nodes)
    guess = (
        "numactl does not tell siblings or sockets, so each CPU counts as a core, and each NUMA "
        f"node as a socket; {_FOR_CERTAINTY}"
    )
    sockets = ordered_groups(node.cpus for node in nodes)
    return Topology(cpus, normalise.covering_cores((), cpus), sockets, numa=nodes, guesses=(guess,))


def _numactl_nodes(text: str) -> tuple[NumaNode, ...]:
    cpus, sizes = {}, {}
    for node, key, value in _NODE_LINE.findall(text):
        if key == "cpus":
            cpus[parse_id(node)] = CpuSet.parse(value)
        elif value.split()[1:] == ["MB"]:
            sizes[parse_id(node)] = parse_number(value.split()[0]) * MIB
    stated = re.search(r"available: [0-9]+ nodes \(([0-9,-]+)\)", text)
    if missing := (CpuSet.parse(stated[1]) if stated else CpuSet.of(sizes)) - CpuSet.of(cpus):
        raise InputError(f"it lacks the CPUs of node {missing}")
    columns, distances = list[int](), dict[int, dict[int, int]]()
    for row, words in _DISTANCE_LINE.findall(text):
        numbers = [*map(parse_number, words.split())]
        if not row:
            columns = numbers
        elif len(numbers) != len(columns):
            raise InputError(f"node {row} has {len(numbers)} distances to {len(columns)} nodes")
        else:
            distances[parse_id(row)] = dict(zip(columns, numbers, strict=True))
    return normalise.disjoint_nodes(
        NumaNode(node, own, sizes.get(node), distances=distances.get(node, {}))
        for node, own in cpus.items()
    )


def _from_summary(facts: Facts) -> Topology:
    stated = {label: value for label, value in reversed(facts) if value not in ("", "-")}
    count = _number(stated, "CPU(s)", default=0)
    if not 0 < count <= MAX_ID + 1:
        raise InputError(f"it gives no number of CPUs from 1 to {MAX_ID + 1}")
    cpus = CpuSet.parse(stated.get("On-line CPU(s) list", f"0-{count - 1}"))
    offline = CpuSet.parse(stated.get("Off-line CPU(s) list", "")) - cpus
    nodes = normalise.disjoint_nodes(
        NumaNode(parse_id(found[1]), CpuSet.parse(value) & cpus)
        for label, value in facts
        if (found := _NUMA_LABEL.fullmatch(label))
    )
    if (wanted := _number(stated, "NUMA node(s)", default=0)) > len(nodes) and wanted > 1:
        raise InputError(f"it lists the CPUs of {len(nodes)} of its {wanted} NUMA nodes")
    homes = [node.cpus for node in nodes if node.cpus] or [cpus]
    socket_count = _number(stated, "Socket(s)", "CPU socket(s)", default=1)
    cores = normalise.covering_cores(
        (core & cpus for core in _guess_cores(stated, cpus | offline, homes, socket_count)), cpus
    )
    by_node = sorted(cores, key=lambda core: [core.isdisjoint(home) for home in homes])
    caches = _INSTANCES.search(stated.get("L3 cache", stated.get("L3", "")))
    guesses = []
    if len(cores) < len(cpus):
        guesses.append(f"which CPUs are siblings, and {cores[0]} is taken as the first core")
    if socket_count > 1 and socket_count != len(homes):
        guesses.append("which socket a CPU is in, and they are taken in order")
    low, high = (re.match("[0-9]{1,6}", stated.get(f"CPU {k} MHz", "")) for k in ("min", "max"))
    return Topology(
        cpus,
        cores,
        sockets=ordered_groups(homes)
        if _covers(homes, cpus, socket_count)
        else _divided(by_node, socket_count),
        llcs=_divided(by_node, int(caches[1])) if caches else (),
        numa=nodes,
        offline=offline,
        mhz=(int(low[0]), int(high[0])) if low and high and int(high[0]) else None,
        guesses=tuple(f"plain lscpu does not tell {each}; {_FOR_CERTAINTY}" for each in guesses),
    )


def _guess_cores(
    stated: Mapping[str, str], present: CpuSet, homes: Sequence[CpuSet], sockets: int
) -> Iterable[CpuSet]:
    """x86 servers number all first threads before the second ones. Others put siblings together."""
    threads, ids = _number(stated, "Thread(s) per core", default=1), list(present)
    if not 1 < threads <= len(ids):
        return ()
    adjacent = [CpuSet.of(ids[n : n + threads]) for n in range(0, len(ids), threads)]
    cores = sockets * _number(stated, "Core(s) per socket", default=0)
    if threads == 2 and cores < len(ids) < 2 * cores:  # A hybrid chip: its large cores come first.
        return adjacent[: len(ids) - cores]
    apart = _strided(ids, threads)
    is_x86 = stated.get("Architecture", "x86").startswith(("x86", "i686"))
    is_adjacent = not is_x86 or stated.get("Hypervisor vendor") in ("Microsoft", "VMware")
    for guess in (adjacent, apart) if is_adjacent else (apart, adjacent):
        if all(sum(not core.isdisjoint(home) for home in homes) <= 1 for core in guess):
            return guess
    return [core for home in homes for core in _strided(list(home), threads)]


def _strided(ids: Sequence[int], threads: int) -> list[CpuSet]:
    cores = -(-len(ids) // threads)
    return [CpuSet.of(ids[core::cores]) for core in range(cores)]


def _covers(homes: Sequence[CpuSet], cpus: CpuSet, sockets: int) -> bool:
    return len(homes) == sockets and CpuSet.union(homes) == cpus


def _divided(cores: Sequence[CpuSet], parts: int) -> tuple[CpuSet, ...]:
    parts = min(max(parts, 1), len(cores))
    edges = [len(cores) * part // parts for part in range(parts + 1)]
    return ordered_groups(CpuSet.union(cores[a:b]) for a, b in pairwise(edges))


def _number(stated: Mapping[str, str], *labels: str, default: int) -> int:
    return next((parse_number(stated[label]) for label in labels if label in stated), default)
