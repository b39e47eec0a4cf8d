"""Say on standard error what a long run is doing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from corelot.cli.output import complain
from corelot.cli.views import terminal


@contextmanager
def stage(doing: str, *, long: bool) -> Iterator[None]:
    if long and sys.stderr.isatty():
        columns = SpinnerColumn(), TextColumn(doing, markup=False), TimeElapsedColumn()
        console = terminal.console(stderr=True)
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
            progress.add_task(doing)
            yield
        return
    if long:
        complain(f"{doing}...")
    yield
