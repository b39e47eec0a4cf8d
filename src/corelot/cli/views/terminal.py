"""How things look in a terminal, and the progress of a long run."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.padding import Padding
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from corelot.cli.output import complain
from corelot.cli.views import terminal
from corelot.model.errors import escape_control_chars

_PIPE_WIDTH = 160
_GAP, _LEAST_TEXT_WIDTH, _LEAST_CUT_WIDTH = "  ", 30, 8
_OF_TEXT = "NOTE", "LAST CHANGE"
_UNBROKEN = "INSTANCE", "CHANGE", "STATE", "POOL", "NUMA", "USE", "WAIT", "REMOTE", "PID"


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


def table(headings: Iterable[str], rows: Iterable[Iterable[Text | str | int | None]]) -> "_Table":
    """Lay out rows, leaving out the columns that are empty in all of them."""
    cells = [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]
    used = {n: heading for n, heading in enumerate(headings) if any(row[n] for row in cells)}
    return _Table(list(used.values()), [[row[n] for n in used] for row in cells])


@dataclass(frozen=True)
class _Table:
    """Where the last column would be too narrow to read, its text goes under each row."""

    headings: list[str]
    rows: list[list[Text]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = [[Text(each, "bold") for each in self.headings], *self.rows]
        *widths, last = [
            max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)
        ] or [0]
        room = options.max_width - sum(widths) - len(_GAP) * len(widths)
        is_text = bool(self.headings) and self.headings[-1] in _OF_TEXT
        if is_text and room < min(last, _LEAST_TEXT_WIDTH):
            yield from self._with_text_below(console, options, widths)
            return
        found = Table(box=None, pad_edge=False, header_style="bold")
        for heading in self.headings:
            found.add_column(heading, overflow="fold", no_wrap=heading in _UNBROKEN)
        for row in self.rows:
            found.add_row(*row)
        yield found

    def _with_text_below(
        self, console: Console, options: ConsoleOptions, widths: list[int]
    ) -> RenderResult:
        # Long names and lists of CPUs are cut short, where the other columns would be lost.
        while (
            sum(widths) + len(_GAP) * (len(widths) - 1) > options.max_width
            and max(widths) > _LEAST_CUT_WIDTH
        ):
            widths[widths.index(max(widths))] -= 1
        headings = [Text(each, "bold") for each in self.headings[:-1]]
        for *cells, text in ([*headings, Text()], *self.rows):
            line = Text(no_wrap=True, overflow="ellipsis")
            for cell, width in zip(map(Text.copy, cells), widths, strict=True):
                cell.truncate(width, overflow="ellipsis", pad=True)
                line.append_text(cell).append(_GAP)
            line.rstrip()
            yield line
            if text:
                yield Padding(text, (0, 0, 0, 2 * len(_GAP)), expand=False)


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
