"""The recent latency of each service that has a target."""

import math

from rich.console import RenderableType
from rich.text import Text

from corelot.agent.client import Json
from corelot.cli.views import terminal
from corelot.model.quantity import format_seconds

_BARS = "▁▂▃▄▅▆▇█"
_AT_TARGET = 3  # Each bar stands for twice the latency of the one before.


def latency_view(document: Json) -> list[RenderableType]:
    entries = {name: e["latency"] for name, e in document["placed"].items() if "latency" in e}
    rows = ([name, latency_line(entry)] for name, entry in entries.items())
    return [Text(), terminal.table(("SERVICE", "LATENCY"), rows)] if entries else []


def latency_line(entry: Json) -> Text:
    line, target = Text(), entry["target"]
    for seconds in entry["history"]:
        if seconds is None:
            line.append("·", "dim")
        else:
            level = _AT_TARGET + math.ceil(math.log2(min(max(seconds / target, 1 / 8), 16)) - 0.01)
            line.append(_BARS[level], "red" if level > _AT_TARGET else "green")
    percentile = f"p{entry['quantile'] * 100:g}"
    if entry["current"] is None:
        line.append(f" {percentile} unknown")
    else:
        known = min(entry["current"], entry["last_edge"])
        now = f" {percentile} {'over ' * (known < entry['current'])}{format_seconds(known)}"
        line.append(now, "green" if entry["met"] else "red")
    line.append(f", target {format_seconds(target)}")
    if entry["problem"]:
        line.append_text(terminal.plain(f"; going by stalls, since {entry['problem']}", "yellow"))
    return line
