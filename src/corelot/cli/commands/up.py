"""`corelot up`."""

import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live

from corelot.agent.client import Client, Json
from corelot.agent.home import Home
from corelot.cli.commands.apply import ensure_agent, submit, take_down
from corelot.cli.commands.status import status_view
from corelot.cli.load_files import read_to_run
from corelot.cli.output import FAILED, OK, File, JsonFlag, complain, print_json
from corelot.cli.views import terminal
from corelot.cli.views.machine import note_on
from corelot.host.platform import platform
from corelot.model.errors import CorelotError
from corelot.model.refusal import some_of

_POLL_SECONDS = 0.25
_FINISHED = ("succeeded", "failed", "lost", "gone")


def up(file: File, /, *more: File, json: JsonFlag = False) -> int:
    """Run workloads in the foreground, with a live view.

    It ends when only finished tasks remain, or on Ctrl-C, and stops what it started. The exit
    status is 1 if something found no place or a task failed. Output is in `corelot logs`.

    For example:

      corelot up examples/web-and-batch.yaml
    """
    inputs, client = read_to_run([file, *more]), Client(Home.from_environment())
    with _interruptions() as interrupted:
        status, own_agent = submit(client, inputs)
        changes = status.pop("changes")
        try:
            with _view(terminal.console(stderr=json)) as show:
                show(status)
                while not interrupted() and not _is_over(status, changes):
                    time.sleep(_POLL_SECONDS)
                    if not (fresh := _poll(client)):
                        break
                    show(status := fresh)
        finally:
            created = [name for name, change in changes.items() if change == "created"]
            _clean_up(client, created, own_agent)
    if json:
        for entry in status["placed"].values():
            entry["cpus"] = entry["cpus"] or entry.get("last_cpus", "")
        print_json(status)
    else:
        terminal.show(status_view(status))
        if not _is_over(status, changes):
            print(f"\nThat was the last view. {_what_is_left(status, changes)}")
    states = [status["placed"].get(name, {}).get("state") for name in changes]
    unplaced = any(name in status["unplaced"] for name in changes)
    has_failed = any("rollout_error" in status["placed"].get(name, {}) for name in changes)
    return FAILED if unplaced or has_failed or "failed" in states or "lost" in states else OK


def _is_over(status: Json, names: Collection[str]) -> bool:
    """Queued work is worth waiting for only while something runs that could make room."""
    active = {name for name, entry in status["placed"].items() if entry["state"] not in _FINISHED}
    waiting = [status["unplaced"][name] for name in names if name in status["unplaced"]]
    if any(entry["reason"] == "queued" for entry in waiting):
        return False
    return active.isdisjoint(names) and not (waiting and active)


def _what_is_left(status: Json, changes: Json) -> str:
    """What ran before `up` is not its to stop, and neither is a unit or what was adopted."""
    running = {
        n: e for n, e in status["placed"].items() if n in changes and e["state"] not in _FINISHED
    }
    left = [
        n for n, e in running.items() if changes[n] != "created" or e.keys() & {"unit", "adopted"}
    ]
    if not left:
        return "What `up` started has been stopped."
    stopped = [name for name in running if name not in left]
    done = f"It has stopped {some_of(stopped)}. " * bool(stopped)
    return f"{done}Still running, since `up` did not start it: {some_of(left)}."


def _poll(client: Client) -> Json | None:
    """Return the status, from a new agent if ours was killed, or None after `corelot down`."""
    try:
        return client.status()
    except CorelotError:
        time.sleep(_POLL_SECONDS)
        return client.status() if ensure_agent(client) else None


def _clean_up(client: Client, created: Collection[str], own_agent: bool) -> None:
    if not (status := _poll(client)):
        return
    if names := [n for n in created if n in status["placed"] or n in status["unplaced"]]:
        client.request("POST", "/v1/stop", {"names": names})
    if own_agent:
        take_down(client, only_if_empty=True)


@contextmanager
def _interruptions() -> Iterator[Callable[[], bool]]:
    """Record a signal rather than die of it, so that the clean-up runs. A second one kills."""
    received: list[int] = []

    def record(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, record) for number in platform.ENDING_SIGNALS}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _view(console: Console) -> Iterator[Callable[[Json], None]]:
    if console.is_terminal:
        with Live(console=console, transient=True, auto_refresh=False) as live:
            yield lambda status: live.update(status_view(status), refresh=True)
        return
    said: dict[str, str] = {}

    def say_changes(status: Json) -> None:
        lines = {name: f"queued: {each['message']}" for name, each in status["unplaced"].items()}
        for name, entry in status["placed"].items():
            where = f" on CPUs {entry['cpus']}" if entry["cpus"] else ""
            lines[name] = ": ".join(filter(None, [entry["state"] + where, note_on(entry)]))
        for name, line in lines.items():
            if said.get(name) != line:
                complain(f"{name} {line}")
        said.update(lines)

    yield say_changes
