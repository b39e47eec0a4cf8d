"""Draw latency against batch throughput: python -m benchmarks.isolation.plot RESULTS SVG"""

import sys
from pathlib import Path

import matplotlib
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks.isolation import Run, grouped, median_and_interval, read_runs

_IDLE_CPU = "idle_used", "Idle CPU that the neighbour gets, %"
_PANELS = {
    "postgres-direct": ("PostgreSQL beside a disk writer", "disk", "The writer's rate, MiB/s"),
    "redis-cpu": ("Redis beside CPU hogs", *_IDLE_CPU),
    "redis-runaway": ("Redis beside a runaway service", *_IDLE_CPU),
}
_STYLES = {
    "corelot": ("#1a7f37", "o"),
    "corelot with a target": ("#0969da", "o"),
    "weights": ("#cf222e", "s"),
    "idle group": ("#bf8700", "s"),
    "fixed cap": ("#6e7781", "^"),
}


def _draw(axes: Axes, by_arm: dict[str, list[Run]], field: str) -> None:
    for arm, runs in by_arm.items():
        label = "fixed cap" if arm.endswith(" cap") else "weights" if "weight" in arm else arm
        if label in _STYLES:
            x, (left, right) = median_and_interval([getattr(run, field) for run in runs])
            y, (low, high) = median_and_interval([run.times_alone for run in runs])
            colour, marker = _STYLES[label]
            errors = [[y - low], [high - y]], [[x - left], [right - x]]
            # Where it ties, corelot's mark lies on a larger one.
            look = {"zorder": 3, "markersize": 5} if marker == "o" else {"markersize": 8}
            axes.errorbar(x, y, *errors, marker, color=colour, label=label, elinewidth=1, **look)
    axes.axhline(1, color="#afb8c1", linewidth=1, zorder=0)
    axes.set(yscale="log", **({"xscale": "log"} if field == "disk" else {"xlim": (0, 105)}))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)


def main(results: Path, svg: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = pyplot.subplots(1, 3, figsize=(9, 3.2), sharey=True, layout="constrained")
    by_case = grouped(read_runs(results))
    for axes, (case, (title, field, label)) in zip(panels, _PANELS.items(), strict=True):
        _draw(axes, by_case[case], field)
        axes.set(title=title, xlabel=label)
    panels[0].set_ylabel("p99 latency, times alone")
    handles = dict(zip(*reversed(panels[0].get_legend_handles_labels()), strict=True))
    panels[-1].legend([handles[each] for each in _STYLES], _STYLES, loc="upper left", frameon=False)
    figure.savefig(svg, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
