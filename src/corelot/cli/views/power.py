"""Power settings, drawn from the documents that `--json` would print."""

from collections.abc import Iterator, Mapping

from rich.console import Group, RenderableType
from rich.text import Text

from corelot.cli.views import terminal
from corelot.cli.views.machine import refusal_lines
from corelot.formats.report.entries import Json
from corelot.model.refusal import some_of

_MOST_ROWS, _MOST_WARNINGS = 24, 8


def power_view(document: Json) -> Group:
    """Draw what `corelot power` finds."""
    nodes = document["nodes"]
    rows = [[name if len(nodes) > 1 else "", *r] for name, n in nodes.items() for r in _rows(n)]
    headings = "NODE", "POOL", "PROFILE", "CPUS", "WANTED", "ACTUAL"
    parts: list[RenderableType] = [terminal.table(headings, rows)] if rows else []
    if bare := [name for name, node in nodes.items() if not node["cpufreq"]]:
        parts.append(terminal.plain(f"no cpufreq, so no clock speed can be set: {some_of(bare)}"))
    periods: dict[str, list[str]] = {}
    for name, period in ((n, node["period"]) for n, node in nodes.items() if "period" in node):
        span = (
            f"from {period['since']} until {period['until']}, {period['time_zone'] or 'local time'}"
        )
        periods.setdefault(span, []).append(name)
    parts += (terminal.plain(f"{some_of(names)}: as scheduled {s}") for s, names in periods.items())
    if applied := document.get("objects"):
        parts.append(terminal.plain(f"applied: {some_of(applied, _MOST_ROWS)}", "dim"))
    warnings = warning_lines({name: node["warnings"] for name, node in nodes.items()})
    unplaced = document.get("unplaced", {})
    refusals = refusal_lines({n: {"reason": "power", "message": m} for n, m in unplaced.items()})
    return Group(*parts, *(terminal.plain(line, "yellow") for line in warnings), *refusals)


def profiles_view(document: Json) -> Iterator[RenderableType]:
    """Yield the part of a plan or a status that is about power, if it has one."""
    nodes = document["nodes"]
    alike: dict[tuple[str, str, str], list[str]] = {}
    for name, node in nodes.items():
        for profile, entry in node["power"].items():
            for each in entry.get("ranges", [entry]):
                alike.setdefault((profile, each["cpus"], _range(each)), []).append(name)
    if alike:
        rows = [[some_of(names) * (len(nodes) > 1), *row] for row, names in alike.items()]
        yield Text()
        yield terminal.table(["NODE", "POWER PROFILE", "CPUS", "SPEED"], rows[:_MOST_ROWS])
        if len(rows) > _MOST_ROWS:
            yield Text(f"and {len(rows) - _MOST_ROWS:,} more; see `corelot power FILE...`", "dim")


def warnings_in(document: Json) -> list[str]:
    """Return the warnings of a plan or a status: its nodes' on power, then its instances'."""
    power = {n: each.get("power_warnings", []) for n, each in document["nodes"].items()}
    own = {n: [each["warning"]] for n, each in document["placed"].items() if "warning" in each}
    return warning_lines(power) + warning_lines(own, "placement")


def warning_lines(by_node: Mapping[str, list[str]], about: str = "power") -> list[str]:
    nodes: dict[str, list[str]] = {}
    for name, warnings in by_node.items():
        for warning in warnings:
            nodes.setdefault(warning, []).append(name)
    lines = [f"{some_of(names)}: {warning}" for warning, names in nodes.items()]
    more = len(lines) - _MOST_WARNINGS
    return lines[:_MOST_WARNINGS] + [f"and {more:,} more about {about}; see --json"] * (more > 0)


def _rows(node: Json) -> Iterator[list[str]]:
    for entry in node["pools"]:
        names = [entry["pool"], entry["profile"] or "none"]
        for actual in entry.get("actual") or [{"cpus": entry["cpus"]}]:
            yield [*names, actual["cpus"], _words(entry["wanted"]) or "as found", _words(actual)]
    for entry in node["uncore"]:
        die = f"package {entry['package']} die {entry['die']}"
        wanted = _words(entry["wanted"]) or "part of a range that is not known"
        yield ["uncore", "", die, wanted, _words(entry.get("actual", {}))]


def _words(settings: Json) -> str:
    states, latency = settings.get("idle_states", {}), settings.get("max_idle_latency_us")
    on, off = ([name for name in states if states[name] is wanted] for wanted in (True, False))
    parts = [
        _range(settings),
        settings.get("governor"),
        settings.get("epp") and f"epp {settings['epp']}",
        latency is not None and f"idle up to {latency}us",
        # What is in effect lists every state, and most are on.
        on and (f"{' '.join(on)} on" if "cpus" not in settings else "all idle states" * (not off)),
        off and f"{' '.join(off)} off",
    ]
    return ", ".join(str(part) for part in parts if part)


def _range(settings: Json) -> str:
    low, high = settings.get("min_mhz"), settings.get("max_mhz")
    return f"{low or '?'}-{high or '?'} MHz" if low or high else ""
