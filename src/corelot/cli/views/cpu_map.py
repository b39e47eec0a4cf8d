"""A machine as a picture: a box for each socket, a column for each core, a row for each thread."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.panel import Panel
from rich.text import Text

from corelot.model.cpuset import CpuSet
from corelot.model.quantity import format_bytes
from corelot.model.topology import NumaNode, Topology

_FRAME = 4  # A panel's borders and padding.
_BETWEEN_CACHES = " | "


class CpuSymbol(NamedTuple):
    """How a CPU shows its use. The sign tells it without colour."""

    sign: str
    style: str

    @property
    def text(self) -> Text:
        return Text(self.sign, self.style)


_UNMARKED = CpuSymbol("", "")


@dataclass(frozen=True)
class CpuMap:
    """The picture, for Rich to draw."""

    topology: Topology
    marks: Mapping[int, CpuSymbol]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for number, socket in enumerate(self.topology.sockets):
            lines = list(self._socket(socket, options.max_width - _FRAME))
            title = Text(f"socket {number}")
            yield Panel(Group(*lines), box.ROUNDED, title=title, title_align="left", expand=False)
        for node in self.topology.numa:
            if not node.cpus:
                yield Text(f"{_describe(node)}, no CPUs", "dim")

    @property
    def _cell_width(self) -> int:
        return len(str(max(self.topology.cpus))) + bool(self.marks)

    def _socket(self, socket: CpuSet, width: int) -> Iterator[Text]:
        for node in self.topology.numa:
            if node.cpus & socket:
                yield Text(_describe(node), "dim")
                yield from self._cores(node.cpus & socket, width)
        if rest := socket - CpuSet.union(node.cpus for node in self.topology.numa):
            if self.topology.numa:
                yield Text("in no node", "dim")
            yield from self._cores(rest, width)

    def _cores(self, cpus: CpuSet, width: int) -> Iterator[Text]:
        """Put as many caches side by side as fit, and break one that is too wide by itself."""
        step = self._cell_width + 1
        per_line = max((width + 1) // step, 1)
        caches = [cache & cpus for cache in self.topology.llcs if cache & cpus]
        lines: list[list[Sequence[CpuSet]]] = []
        used = width
        for cache in (*caches, cpus - CpuSet.union(caches)):
            cores = [core for core in self.topology.cores if core & cache]
            for start in range(0, len(cores), per_line):
                run = cores[start : start + per_line]
                if (used := used + len(_BETWEEN_CACHES) + len(run) * step - 1) > width:
                    lines.append([])
                    used = len(run) * step - 1
                lines[-1].append(run)
        for number, runs in enumerate(lines):
            threads = max(len(core) for run in runs for core in run)
            if number and threads > 1:
                yield Text()
            for thread in range(threads):
                rows = (Text(" ").join(self._cell(core, thread) for core in run) for run in runs)
                yield Text(_BETWEEN_CACHES).join(rows)

    def _cell(self, core: CpuSet, thread: int) -> Text:
        if thread >= len(core):
            return Text(" " * self._cell_width)
        cpu = list(core)[thread]
        sign, style = self.marks.get(cpu, _UNMARKED)
        label = f"{cpu}{sign or ' '}" if self.marks else str(cpu)
        return Text.assemble(" " * (self._cell_width - len(label)), (label, style))


def _describe(node: NumaNode) -> str:
    parts = [f"node {node.id}"]
    if node.memory is not None:
        parts.append(format_bytes(node.memory) if node.memory else "no memory")
    for page, size in sorted(node.hugepages.items()):
        parts.append(f"{format_bytes(size)} in {format_bytes(page)} pages")
    return ", ".join(parts)
