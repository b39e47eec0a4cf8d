"""A transient service without a process, whose ExecStop= stops the workloads at host shutdown.

systemd cannot remove such a unit without running that command. So the command runs only if it can
delete the unit's file in /run, and whoever deletes that first has cancelled it.
"""

import glob
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from corelot.host.linux import systemd
from corelot.host.linux.bus import Manager, runtime_folder
from corelot.model.errors import CorelotError, explain

_UNLESS_CANCELLED = 'rm -- "$0" 2>/dev/null || exit 0; exec "$@"'
# Units stop in the reverse of the order in which they start.
_AFTER = (
    "dbus.service",
    "dbus.socket",
    "network.target",
    "network-online.target",
    "remote-fs.target",
)
_PASSED_ON = "PYTHON", "CORELOT_"


class _Definition(msgspec.Struct, frozen=True):
    """What the unit's file in /run holds. The next agent keeps the unit if it wants the same."""

    command: tuple[str, ...] = ()
    environment: tuple[str, ...] = ()
    part_of: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


def install(name: str, command: Sequence[str], *, within: str | None) -> list[str]:
    """Have systemd run `command` before it stops the workloads. Return the shortcomings.

    `within` is the cgroup that holds them, or None if they get a scope of corelot's.
    """
    if not command or not systemd.is_running():
        return []
    holder = systemd.unit_around(within) if within else None
    if os.geteuid() != 0 and within and not holder:
        return []  # The user's systemd does not run them, and may stop while they go on.
    try:
        with closing(systemd.own_manager()) as manager:
            _install(manager, name, tuple(command), holder)
    except (OSError, CorelotError) as error:
        return [f"host shutdown will not stop the workloads in good order ({explain(error)})"]
    return []


def remove(name: str) -> None:
    """Cancel the command and stop the unit. If the command runs already, do not wait for it."""
    if not systemd.is_running():
        return
    cancelled = [unit for unit in _installed(name) if _cancel(unit)]
    with suppress(CorelotError), closing(systemd.own_manager()) as manager:
        for unit in systemd.running_units(manager, _pattern(name)):
            _stop(manager, unit)
        if cancelled:
            systemd.wait_until(lambda: not systemd.running_units(manager, *cancelled))


def dependencies_of_scopes(name: str) -> systemd.Properties:
    """The scopes name the unit, since a unit that names a scope keeps it loaded after its end."""
    installed = _installed(name)
    part_of = [unit for each in installed.values() for unit in each.part_of]
    return [("Before", ("as", list(installed))), ("PartOf", ("as", part_of))]


def _install(manager: Manager, name: str, command: tuple[str, ...], holder: str | None) -> None:
    installed, own = _installed(name), systemd.unit_around(systemd.own_cgroup()) or ""
    # What an earlier agent knew still holds for the workloads that it started.
    part_of = {unit for each in installed.values() for unit in each.part_of}
    after = {unit for each in installed.values() for unit in each.after}
    if own.endswith(".service"):
        part_of.add(f"{own.removesuffix('.service')}-workloads.service")
        after.add(own)
    after |= {holder} if holder else set()
    running = systemd.running_units(manager, f"{name}-*", *part_of, *after)
    ours = {unit for unit in running if unit.startswith(f"{name}-")}
    scopes = {unit for unit in ours if unit.endswith(".scope")}
    variables = (f"{key}={value}" for key, value in os.environ.items())
    wanted = _Definition(
        command,
        tuple(sorted(each for each in variables if each.startswith(_PASSED_ON))),
        tuple(sorted(part_of & running)),
        tuple(sorted((after | part_of) & running - ours)),
    )
    if not (kept := {unit for unit in ours if installed.get(unit) == wanted}):
        # A new name each time, since the last unit may still be stopping.
        _start(manager, f"{name}-shutdown-{os.urandom(4).hex()}.service", wanted, sorted(scopes))
    for unit in installed.keys() - kept:
        _cancel(unit)
    for unit in ours - scopes - kept:
        _stop(manager, unit)


def _start(manager: Manager, unit: str, wanted: _Definition, scopes: list[str]) -> None:
    """This does not wait: the unit starts after the agent's own service, which may be starting."""
    file = _file_of(unit)
    # systemd expands variables in a transient unit's command, but no specifiers such as %i.
    words = "/bin/sh", "-c", _UNLESS_CANCELLED, str(file), *wanted.command
    mounts = {_mount_point(word) for word in wanted.command if os.path.isabs(word)} - {"/"}
    properties: systemd.Properties = [
        ("Description", ("s", "corelot's workloads, to be stopped at shutdown")),
        ("Type", ("s", "oneshot")),
        ("RemainAfterExit", ("b", True)),
        ("ExecStop", ("a(sasb)", [(words[0], [w.replace("$", "$$") for w in words], False)])),
        # Each workload has a timeout of its own.
        ("TimeoutStopUSec", ("t", systemd.INFINITY)),
        ("Environment", ("as", list(wanted.environment))),
        ("After", ("as", [*_AFTER, *wanted.after, *scopes])),
        ("PartOf", ("as", list(wanted.part_of))),
        ("RequiresMountsFor", ("as", sorted(mounts))),
    ]
    try:
        file.touch(0o600)
        file.write_bytes(msgspec.json.encode(wanted))
        systemd.start_transient(manager, unit, properties)
    except (OSError, CorelotError, UnicodeError) as error:
        _cancel(unit)
        raise CorelotError(explain(error) if isinstance(error, OSError) else str(error)) from None


def _stop(manager: Manager, unit: str) -> None:
    with suppress(CorelotError):  # It has just gone.
        manager.call("StopUnit", "ss", unit, "replace")


def _installed(name: str) -> dict[str, _Definition]:
    found = {}
    for path in map(Path, glob.glob(str(_file_of(_pattern(name))))):
        found[path.stem] = _Definition()
        with suppress(OSError, msgspec.DecodeError):
            found[path.stem] = msgspec.json.decode(path.read_bytes(), type=_Definition)
    return found


def _cancel(unit: str) -> bool:
    with suppress(FileNotFoundError):
        _file_of(unit).unlink()
        return True
    return False


def _pattern(name: str) -> str:
    return f"{name}-shutdown-*.service"


def _file_of(unit: str) -> Path:
    return Path(runtime_folder(), f"{unit}.json")


def _mount_point(path: str) -> str:
    real = Path(path).resolve()
    return str(next(folder for folder in (real, *real.parents) if os.path.ismount(folder)))
