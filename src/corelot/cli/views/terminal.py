"""How things look in a terminal, and the progress of a long run."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from corelot.cli.output import complain
from corelot.cli.views import terminal
from corelot.model.errors import escape_control_chars

_PIPE_WIDTH = 160


def console(*, stderr: bool = False) -> Console:
    """Text is never read as markup, since most of it comes from users' files."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def show(*parts: RenderableType) -> None:
    """Print to standard output, without the spaces that pad a table's last column."""
    screen = console()
    with screen.capture() as captured:
        for part in parts:
            screen.print(part)
    sys.stdout.writelines(f"{line.rstrip(' ')}\n" for line in captured.get().splitlines())


def plain(value: object, style: str = "") -> Text:
    return Text("" if value is None else escape_control_chars(str(value)), style)


def table(headings: Iterable[str], rows: Iterable[Iterable[Text | str | int | None]]) -> Table:
    """Lay out rows, leaving out the columns that are empty in all of them."""
    cells = [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]
    used = {n: heading for n, heading in enumerate(headings) if any(row[n] for row in cells)}
    found = Table(box=None, pad_edge=False, header_style="bold")
    for heading in used.values():
        found.add_column(heading, overflow="fold")
    for row in cells:
        found.add_row(*(row[n] for n in used))
    return found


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
