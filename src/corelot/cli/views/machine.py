"""What runs where on one machine, drawn from the document that `--json` would print."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import cycle
from string import ascii_lowercase, ascii_uppercase

from rich.console import Group, RenderableType
from rich.text import Text

from corelot.cli.views import terminal
from corelot.cli.views.cpu_map import CpuMap, CpuSymbol
from corelot.formats.report.entries import Json
from corelot.model.cpuset import CpuSet
from corelot.model.quantity import MIB
from corelot.model.refusal import counted, some_of
from corelot.model.topology import Topology
from corelot.model.tsc import format_rate
from corelot.model.workload import DEDICATED, RECLAIM, RESERVE, SHARE

_POOL_MARKS = {
    RESERVE: CpuSymbol("#", "dim"),
    SHARE: CpuSymbol(".", "green"),
    RECLAIM: CpuSymbol("", ""),
}
_MOST_REFUSALS = 8
_COLOURS = ("cyan", "magenta", "yellow", "blue", "red", "bright_cyan", "bright_magenta")
_STATE_STYLES = {
    "running": "green",
    "succeeded": "green",
    "starting": "",
    "inactive": "",
    "paused": "yellow",
    "gone": "yellow",
}
_TROUBLED_STATES = "backoff", "failed", "lost", "degraded"
_MOSTLY, _LEAST_REMOTE_BYTES = 0.5, 64 * MIB  # Below that, shared libraries decide the share.


def machine_view(
    document: Json, topology: Topology, *, with_map: bool = True, trouble_first: bool = False
) -> Group:
    """With `trouble_first`, the map comes last."""
    placed = document["placed"]
    [pools] = (node["pools"] for node in document["nodes"].values())
    pool_marks, own_marks = _marks(pools, placed)
    observing = document.get("agent", {}).get("enforcement") == "observe"
    parts: list[RenderableType] = []
    drawn: list[RenderableType] = []
    if with_map:
        owners = [(pools[pool], mark) for pool, mark in pool_marks.items() if mark.sign]
        owners += [(placed[name]["cpus"], mark) for name, mark in own_marks.items()]
        marks = {cpu: mark for cpus, mark in owners for cpu in CpuSet.parse(cpus)}
        drawn += [CpuMap(topology, marks), _legend(pools, pool_marks)]
    if trouble_first:
        placed = dict(sorted(placed.items(), key=lambda each: not is_troubled(each[1])))
    if placed:
        cpus = ("WANTED", "ACTUAL") if observing else ("CPUS", "")
        figures = "USE", "WAIT", "REMOTE"
        headings = "", "INSTANCE", "STATE", "POOL", *cpus, "NUMA", *figures, "PID", "NOTE"
        parts += [Text(), terminal.table(headings, _rows(placed, pool_marks, own_marks, observing))]
    if any("memory_affinity" in entry for entry in placed.values()):
        parts.append(Text("Memory affinity is best effort: Windows cannot bind it.", "dim"))
    refusals = list(refusal_lines(document["unplaced"]))
    if trouble_first:
        return Group(*refusals, *parts, Text(), *drawn)
    return Group(*drawn, *parts, *([Text(), *refusals] if refusals else ()))


def is_troubled(entry: Json) -> bool:
    return (
        entry.get("state") in _TROUBLED_STATES
        or bool(entry.keys() & {"problem", "pending", "rollout_error", "demoted"})
        or entry.get("latency", {}).get("met") is False
        or _is_mostly_remote(entry)
        or "crashing" in entry
    )


def _is_mostly_remote(entry: Json) -> bool:
    """Work that interleaves its memory, or that only takes what is left, has chosen so."""
    return (
        (entry.get("remote_memory") or 0) > _MOSTLY
        and entry.get("usage", {}).get("memory", 0) >= _LEAST_REMOTE_BYTES
        and entry.get("memory_policy") != "interleave"
        and entry["pool"] != RECLAIM
        and entry["type"] != "task"
    )


def note_on(entry: Json) -> str:
    return "; ".join(filter(None, [*_on_its_life(entry), *_on_its_place(entry)]))


def _on_its_life(entry: Json) -> list[str]:
    notes = [entry.get("message", ""), entry.get("warning", "")]
    if entry.get("stopping"):
        notes.append("stopping")
    if entry.get("unready"):
        notes.append("not ready yet")
    if error := entry.get("rollout_error"):
        notes.append(f"its last rollout failed: {error}")
    if _is_mostly_remote(entry):
        notes.append("most of its memory is on another NUMA node; bind it with `numa: bind`")
    if entry.get("restarts"):
        notes.append(f"restarts: {entry['restarts']}")
    if "pending" in entry:
        notes.append(f"its update {entry['pending']['message']}")
    return notes


def _on_its_place(entry: Json) -> list[str]:
    notes = []
    if entry.get("fenced") is False:
        notes.append(f"not fenced: {entry['unfenced_reason']}")
    notes += _on_vm(entry)
    if entry.get("ramping"):
        notes.append("ramping up")
    if "demoted" in entry:
        notes.append(f"at idle priority beyond its request: {entry['demoted']}")
    notes += (f"{each['action']} for {each['service']}" for each in entry.get("throttles", ()))
    if entry.get("evictions"):
        notes.append(f"evictions: {entry['evictions']}, last because {entry['evicted_for']}")
    if "paused_for" in entry:
        notes.append(entry["paused_for"])
    elif entry["pool"] == RECLAIM and not entry["cpus"] and "last_cpus" not in entry:
        notes.append("no CPU is left for it; `lend: true` on dedicated work would give it some")
    return notes


def _on_vm(entry: Json) -> Iterator[str]:
    if "tsc_hz" in entry:
        yield f"TSC {format_rate(entry['tsc_hz'])}"
    if entry.get("migratable") is False:
        yield "not migratable"
    elif "migration_targets" in entry:
        yield f"can move to {counted(entry['migration_targets'], 'other node')}"


def _marks(pools: Json, placed: Json) -> tuple[dict[str, CpuSymbol], dict[str, CpuSymbol]]:
    colours = cycle(_COLOURS)
    named = (pool for pool in pools if pool not in _POOL_MARKS)
    dedicated = (
        name for name, each in placed.items() if each["pool"] == DEDICATED and each["cpus"]
    )
    pool_marks = {pool: _POOL_MARKS[pool] for pool in pools if pool in _POOL_MARKS}
    pool_marks |= {
        p: CpuSymbol(sign, next(colours)) for p, sign in zip(named, cycle(ascii_lowercase))
    }
    signs = cycle(ascii_uppercase)
    return pool_marks, {name: CpuSymbol(next(signs), f"bold {next(colours)}") for name in dedicated}


def _legend(pools: Json, marks: Mapping[str, CpuSymbol]) -> Text:
    entries = (
        Text.assemble(mark.text, " " if mark.sign else "", terminal.plain(f"{pool} {pools[pool]}"))
        for pool, mark in marks.items()
        if pools[pool]
    )
    return Text("   ").join(entries)


def _rows(
    placed: Json,
    pool_marks: Mapping[str, CpuSymbol],
    own_marks: Mapping[str, CpuSymbol],
    observing: bool,
) -> Iterator[list[Text | str | int | None]]:
    for name, entry in placed.items():
        mark = own_marks.get(name) or pool_marks.get(entry["pool"])
        state = entry.get("state", "")
        yield [
            mark.text if mark and entry["cpus"] else None,
            name,
            Text(state, _STATE_STYLES.get(state, "red")),
            entry["pool"],
            entry["cpus"] or terminal.plain(entry.get("last_cpus") or "none", "dim"),
            entry.get("actual_cpus") if observing else None,
            entry["numa"],
            *(f"{entry['usage'][k]:.2f}" if "usage" in entry else None for k in ("cpu", "wait")),
            None if entry.get("remote_memory") is None else f"{entry['remote_memory']:.0%}",
            entry.get("pid"),
            note_on(entry),
        ]


def refusal_lines(unplaced: Json) -> Iterator[Text]:
    by_message: dict[str, list[str]] = {}
    for name, entry in unplaced.items():
        by_message.setdefault(entry["message"], []).append(name)
    commonest = sorted(by_message.items(), key=lambda group: -len(group[1]))
    for message, names in commonest[:_MOST_REFUSALS]:
        yield Text.assemble(
            ("no place for ", "red"), terminal.plain(f"{some_of(names)}: {message}")
        )
    if len(commonest) > _MOST_REFUSALS:
        reasons = Counter(entry["reason"] for entry in unplaced.values()).most_common()
        counts = ", ".join(f"{count:,} for {reason}" for reason, count in reasons)
        yield Text(f"{len(unplaced):,} unplaced in all: {counts}; see --json")
