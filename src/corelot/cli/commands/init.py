"""`corelot init`."""

import textwrap
from collections.abc import Iterator, Sequence

import yaml

from corelot.advise.starter import Proposal, propose
from corelot.cli.output import OK, JsonFlag, complain, print_json
from corelot.cli.views import terminal
from corelot.host.platform import platform
from corelot.model.errors import InputError, escape_control_chars
from corelot.model.node_constraints import OperatingSystem
from corelot.model.refusal import some_of

_WIDTH, _MOST_NAMED = 98, 30


def init(*, seconds: float = 3.0, json: JsonFlag = False) -> int:
    """Print a starter file for the units and containers that run here. It changes nothing.

    The file has `observe: true`, so applying it only shows what corelot would do.

    For example:

      sudo corelot init > server.yaml

    Parameters
    ----------
    seconds
        How long to measure their use; 3 by default. Choose a busy moment.
    """
    if platform.KIND is not OperatingSystem.LINUX:
        raise InputError("corelot adopts running work only on Linux; write a file with commands")
    if not 0.1 <= seconds <= 3600:
        raise InputError(f"--seconds: {seconds} is out of range; give 0.1 to 3600")
    from corelot.host.linux.adoption.inventory import survey

    with terminal.stage(f"measuring for {seconds:g} s", long=True):
        running, notes = survey(seconds)
    proposals = propose(running, len(platform.permitted()[0] - platform.read_live().isolated))
    if json:
        for note in notes:
            complain(note)
        print_json({"agent": {"observe": True}, "workloads": [p.keys for p in proposals if p.keys]})
    else:
        print(*_lines(proposals, notes, seconds), sep="\n")
    return OK


def _lines(proposals: Sequence[Proposal], notes: Sequence[str], seconds: float) -> Iterator[str]:
    yield from _comment(
        f"The requests are what each used over {seconds:g} s. Raise them to its peak."
    )
    for note in notes:
        yield from _comment(f"{note}.")
    yield "agent:"
    yield "  observe: true  # To enforce: `corelot down`, remove this, and apply again."
    listed = [each for each in proposals if each.keys]
    yield "workloads:" if listed else "workloads: []"
    for each in listed:
        yield from _comment(each.reason, "  ")
        line = yaml.safe_dump(each.keys, default_flow_style=True, sort_keys=False, width=1000)
        yield f"  - {line.strip()}"
    left: dict[str, list[str]] = {}
    for each in proposals:
        if not each.keys:
            left.setdefault(each.reason, []).append(each.running.name)
    for reason, names in left.items():
        yield from _comment(
            f"Left out, since {reason}: {some_of(sorted(set(names)), _MOST_NAMED)}."
        )


def _comment(text: str, indent: str = "") -> list[str]:
    start = f"{indent}# "
    return textwrap.wrap(
        escape_control_chars(text),
        _WIDTH,
        initial_indent=start,
        subsequent_indent=start,
        break_on_hyphens=False,
    )
