"""Each pool's size and use, and why it last changed."""

from rich.console import RenderableType
from rich.text import Text

from corelot.cli.views import terminal
from corelot.formats.report.entries import Json


def advice_view(document: Json) -> list[RenderableType]:
    [advice] = (node.get("advice") for node in document["nodes"].values())
    if not advice or not document["placed"]:
        return []
    rows = (
        [
            pool,
            entry["size"],
            entry["advised"],
            f"{entry['usage']['cpu']:.2f}",
            f"{entry['usage']['wait']:.2f}",
            entry["why"] and f"{_age(entry['seconds_ago'])} ago, {entry['why']}",
        ]
        for pool, entry in advice["pools"].items()
    )
    summary = (
        f"{advice['source']} advice; in CPUs, headroom is {advice['headroom']:g} "
        f"and other processes use {advice['unmanaged']:.2f}"
    )
    withdrawn = (
        terminal.plain(f"{host} does not lend for now: {why}", "yellow")
        for host, why in advice["withdrawn"].items()
    )
    table = terminal.table(("POOL", "SIZE", "ADVISED", "USE", "WAIT", "LAST CHANGE"), rows)
    return [Text(), table, terminal.plain(summary, "dim"), *withdrawn]


def _age(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"
