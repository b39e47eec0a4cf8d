"""A plan for many nodes. Every list is cut short, so it fits a screen or two at any size."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Sized

from rich.console import Group, RenderableType
from rich.text import Text

from corelot.cli.views import terminal
from corelot.cli.views.machine import note_on, refusal_lines
from corelot.formats.report.entries import Json
from corelot.model.quantity import format_bytes
from corelot.model.refusal import counted, some_of

_MOST_INSTANCES, _MOST_ROWS = 40, 12


def cluster_view(document: Json) -> Group:
    sections: list[list[RenderableType]] = [
        [_headline(document), *_drain(document)],
        list(_places(document)),
        list(_work(document)),
        list(refusal_lines(document["unplaced"])),
    ]
    parts = [part for section in sections if section for part in (Text(), *section)]
    return Group(*parts[1:])


def explanation_view(found: Json, strategy: str) -> Group:
    name, outcome = found["instance"], found["outcome"]
    if outcome in ("running", "ended"):
        fate = "ends with it" if outcome == "ended" else "was not auctioned"
        return Group(terminal.plain(f"{name} runs on {found['node']} already, and {fate}."))
    reasons = found.get("refusing_nodes", {})
    refusals = [terminal.table(["REFUSED FOR", "NODES"], reasons.items())] if reasons else []
    if outcome == "unplaced":
        return Group(terminal.plain(f"{name} has no place: {found['message']}", "bold"), *refusals)
    why = {
        "spread": "The zone with the fewest replicas wins, then the lowest score.",
        "pack": "pack chose for the batch as a whole, to use the fewest machines.",
    }
    fitting = counted(found["fitting_nodes"], "node")
    headings = ["NODE", "ZONE", "IN ZONE", "NUMA", "RIVALS", "STARTING"]
    headings += ["CPU", "MEMORY", "DISK", "SLOTS"]
    keys = "node", "zone", "replicas_in_zone", "numa_nodes", "rivals", "starting"
    rows = (
        [
            *(each[key] for key in keys),
            *(f"{share:.0%}" for share in each["used"].values()),
            f"{each['score']:.4f}" if strategy == "spread" else "",
        ]
        for each in found["candidates"]
    )
    return Group(
        terminal.plain(f"{name} went to {found['node']}; {fitting} could take it then.", "bold"),
        Text(why[strategy]),
        terminal.table([*headings, "SCORE"], rows),
        *refusals,
    )


def _headline(document: Json) -> Text:
    placed, unplaced, stats = document["placed"], document["unplaced"], document["stats"]
    running = sum("running" in entry for entry in placed.values())
    paused = sum("state" in entry for entry in placed.values())
    return Text(
        f"placed {len(placed):,} of {counted(len(placed) + len(unplaced), 'instance')}"
        + f" ({running:,} running already)" * bool(running)
        + f" on {stats['nodes_used']:,} of {counted(len(document['nodes']), 'node')}"
        + f", by {stats['strategy']}"
        + f"; {paused:,} would be paused for want of a CPU" * bool(paused),
        "bold",
    )


def _drain(document: Json) -> Iterator[Text]:
    if not (drain := document.get("drain")):
        return
    moved, stuck = (
        sum("moved_from" in entry for entry in document[part].values())
        for part in ("placed", "unplaced")
    )
    outcomes = [f"{counted(moved, 'instance')} would move", f"{stuck:,} would have no place"]
    if drain["ended"]:
        outcomes.append(f"{len(drain['ended']):,} would end with their node")
    line = f"draining {some_of(drain['nodes'])}: {', '.join(outcomes)}"
    yield terminal.plain(line, "red" if stuck else "green")


def _places(document: Json) -> Iterator[RenderableType]:
    """Show each node if there are few, and otherwise each zone."""
    nodes = document["nodes"]
    few = len(nodes) <= _MOST_ROWS
    groups: defaultdict[str, list[Json]] = defaultdict(list)
    for name, node in nodes.items():
        groups[name if few else node["zone"]].append(node)
    shown = list(groups.items())[:_MOST_ROWS] if len(groups) > 1 else []
    rows = [
        [
            name or "(none)",
            members[0]["zone"] if few and name != "all" else "",
            "" if few else f"{sum(n['used'] for n in members):,} of {len(members):,}",
            f"{sum(node['instances'] for node in members):,}",
            *(_amount(members, kind) for kind in ("cpu", "memory")),
            _stranded(members),
        ]
        for name, members in [*shown, ("all", list(nodes.values()))]
        if members
    ]
    first = "NODE" if few else "ZONE"
    yield terminal.table([first, "ZONE", "NODES", "INSTANCES", "CPU", "MEMORY", "STRANDED"], rows)
    yield from _left_out(list(groups), _MOST_ROWS, "zone")


def _amount(nodes: Sequence[Json], kind: str) -> str:
    used = sum(node[kind]["used"] for node in nodes)
    if any(node[kind]["total"] is None for node in nodes):
        return _spell(used, kind)
    total = sum(node[kind]["total"] for node in nodes)
    percent = f" ({used / total:.0%})" if total else ""
    return f"{_spell(used, kind)} of {_spell(total, kind)}{percent}"


def _stranded(nodes: Sequence[Json]) -> str:
    cpu, memory = (sum(node[kind]["stranded"] for node in nodes) for kind in ("cpu", "memory"))
    parts = [counted(_spell(cpu, "cpu"), "CPU")] * (cpu >= 0.05)
    return ", ".join(parts + [format_bytes(memory)] * bool(memory))


def _spell(amount: float, kind: str) -> str:
    return f"{amount:,.1f}".removesuffix(".0") if kind == "cpu" else format_bytes(int(amount))


def _work(document: Json) -> Iterator[RenderableType]:
    """Show each instance if there are few, else those that move, else the largest workloads."""
    placed, unplaced = document["placed"], document["unplaced"]
    few = len(placed) <= _MOST_INSTANCES
    listed = [item for item in placed.items() if few or "moved_from" in item[1]]
    if listed:
        rows = (
            [name, entry["node"], entry["pool"], entry["cpus"], entry["numa"], _note(entry)]
            for name, entry in sorted(
                listed[:_MOST_INSTANCES], key=lambda e: (e[1]["workload"], len(e[0]), e[0])
            )
        )
        yield terminal.table(["INSTANCE", "NODE", "POOL", "CPUS", "NUMA", "NOTE"], rows)
        yield from _left_out(listed, _MOST_INSTANCES, "move")
    elif placed:
        nodes: defaultdict[str, list[str]] = defaultdict(list)
        for entry in placed.values():
            nodes[entry["workload"]].append(entry["node"])
        missing = Counter(entry["workload"] for entry in unplaced.values())
        names = sorted({*nodes, *missing}, key=lambda n: (-missing[n], -len(nodes[n]), n))
        counts = (
            [n, f"{len(nodes[n]):,}", missing[n] or "", f"{len(set(nodes[n])):,}"]
            for n in names[:_MOST_ROWS]
        )
        yield terminal.table(["WORKLOAD", "PLACED", "UNPLACED", "NODES"], counts)
        yield from _left_out(names, _MOST_ROWS, "workload")


def _note(entry: Json) -> str:
    moved = entry.get("moved_from")
    fate = f"from {moved}" if moved else "running" * ("running" in entry and "message" not in entry)
    return "; ".join(filter(None, [fate, note_on(entry)]))


def _left_out(rows: Sized, most: int, noun: str) -> Iterator[Text]:
    if len(rows) > most:
        yield Text(f"and {counted(len(rows) - most, 'more ' + noun)}; see --html or --json", "dim")
