"""Run the benchmarks that are named, or all short ones. Exit with 1 if a target is missed."""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.isolation.cases import CASES

NAMES = (
    "allocation",
    "agent",
    "watching",
    "reclaimed",
    "auction",
    "inputs",
    "growth",
    "packing",
    "sizing",
    "scheduler",
)
CHURN, ISOLATION = "churn", "isolation"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def line(figure: Figure) -> str:
    bounds = {"at most": figure.at_most, "at least": figure.at_least}
    target = ", ".join(f"{word} {bound:,g}" for word, bound in bounds.items() if bound is not None)
    spread = "({} to {}) ".format(*map(number, figure.spread)) if figure.spread else ""
    verdict = f"{'MISSED' if figure.missed else 'met'}: {target}" if target else ""
    return (
        f"  {figure.name:<76}{number(figure.value):>9} {figure.unit:<8} {spread}{verdict}".rstrip()
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--minutes", type=float, default=60, help="how long the churn lasts")
    isolation = parser.add_argument_group(ISOLATION)
    isolation.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    isolation.add_argument("--rounds", type=int, default=20)
    isolation.add_argument(
        "--results", type=Path, help="a file that keeps the runs, to go on later"
    )
    options, known = parser.parse_args(), (*NAMES, CHURN, ISOLATION)
    arguments = {
        CHURN: [options.minutes],
        ISOLATION: [options.cases, options.rounds, options.results],
    }
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark is called {unknown.pop()}; choose from {', '.join(known)}")
    missed = False
    for name in options.names:
        print(name, flush=True)
        measure = importlib.import_module(f"benchmarks.{name}").measure
        try:
            figures = measure(*arguments.get(name, ()))
        except FileNotFoundError as error:
            print(f"  skipped: needs {error.filename}; see docs/benchmarks.md")
            continue
        print(*map(line, figures), sep="\n", flush=True)
        missed |= any(figure.missed for figure in figures)
    return missed


sys.exit(main())
