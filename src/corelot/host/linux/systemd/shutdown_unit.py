"""A transient service without a process, whose ExecStop= stops the workloads at host shutdown.

The command is a script in /run, for two reasons. systemd cannot remove such a unit without running
ExecStop=, so deleting the script is the way to cancel it. And a `$` in a transient unit's command
line does not survive `daemon-reload`.
"""

import glob
import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from corelot.host.linux import pseudofs
from corelot.host.linux.systemd import manager as systemd
from corelot.host.linux.systemd.bus import Manager, runtime_folder
from corelot.model.errors import CorelotError, explain

# Units stop in the reverse of the order in which they start.
_AFTER = (
    "dbus.service",
    "dbus.socket",
    "network.target",
    "network-online.target",
    "remote-fs.target",
)
_PASSED_ON = re.compile(r"(PYTHON|CORELOT_)\w*", re.ASCII)


def install(name: str, command: Sequence[str], *, within: str | None) -> list[str]:
    """Have systemd run `command` before it stops the workloads. Return the warnings.

    `within` is the cgroup that holds them, or None if they get a scope of corelot's.
    """
    if not command or not systemd.is_running():
        return []
    holder = systemd.unit_around(within) if within else None
    if os.geteuid() != 0 and within and not holder:
        return []  # The user's systemd does not run them, and may stop while they go on.
    try:
        with closing(systemd.own_manager()) as manager:
            _install(manager, name, command, holder)
    except (OSError, CorelotError) as error:
        return [f"host shutdown will not stop the workloads in good order ({explain(error)})"]
    return []


def remove(name: str) -> None:
    """Cancel the command and stop the unit. If the command runs already, do not wait for it."""
    if not systemd.is_running():
        return
    installed = _installed(name)
    cancelled = [unit for unit in installed if _cancel(unit)]
    with suppress(CorelotError), closing(systemd.own_manager()) as manager:
        for unit in systemd.running_units(manager, _pattern(name)):
            _stop(manager, unit)
        if cancelled:
            systemd.wait_until(lambda: not systemd.running_units(manager, *cancelled))
        # `corelot service uninstall` could not stop this one without stopping the workloads.
        for unit in _recorded("PartOf", installed.values()):
            if manager.get(manager.call("LoadUnit", "s", unit), "Unit", "LoadState") == "not-found":
                _stop(manager, unit)


def dependencies_of_scopes(name: str) -> systemd.Properties:
    """The scopes name the unit, since a unit that names a scope keeps it loaded after its end."""
    installed = _installed(name)
    part_of = sorted(_recorded("PartOf", installed.values()))
    return [("Before", ("as", list(installed))), ("PartOf", ("as", part_of))]


def _install(manager: Manager, name: str, command: Sequence[str], holder: str | None) -> None:
    installed, own = _installed(name), systemd.unit_around(systemd.own_cgroup()) or ""
    # What an earlier agent knew still holds for the workloads that it started.
    part_of, after = (_recorded(key, installed.values()) for key in ("PartOf", "After"))
    if own.endswith(".service"):
        part_of.add(f"{own.removesuffix('.service')}-workloads.service")
        after.add(own)
    after |= part_of | ({holder} if holder else set())
    running = systemd.running_units(manager, f"{name}-*", *after)
    ours = {unit for unit in running if unit.startswith(f"{name}-")}
    scopes = {unit for unit in ours if unit.endswith(".scope")}
    part_of, after = part_of & running, after & running - ours
    script = _script(command, part_of, after)
    if not (kept := {unit for unit in ours if installed.get(unit) == script}):
        # A new name each time, since the last unit may still be stopping.
        unit = f"{name}-shutdown-{os.urandom(4).hex()}.service"
        try:
            _file_of(unit).touch(0o600)
            _file_of(unit).write_bytes(os.fsencode(script))
            # No wait: it starts after the agent's own service, which may be starting.
            properties = _properties(unit, command, part_of, after | scopes)
            systemd.start_transient(manager, unit, properties)
        except (OSError, CorelotError):
            _cancel(unit)
            raise
    for unit in installed.keys() - kept:
        _cancel(unit)
    for unit in ours - scopes - kept:
        _stop(manager, unit)


def _script(command: Sequence[str], part_of: Collection[str], after: Collection[str]) -> str:
    """It also lists the dependencies, so the next agent can keep a unit that has the same."""
    passed_on = sorted(filter(_PASSED_ON.fullmatch, os.environ))
    lines = [
        f"# PartOf={' '.join(sorted(part_of))}",
        f"# After={' '.join(sorted(after))}",
        'rm -- "$0" 2>/dev/null || exit 0',
        *(f"export {key}={shlex.quote(os.environ[key])}" for key in passed_on),
        f"exec {shlex.join(command)}",
    ]
    return "\n".join(lines)


def _recorded(key: str, scripts: Iterable[str]) -> set[str]:
    heads = (line.partition("=") for script in scripts for line in script.split("\n")[:2])
    return {unit for name, _, units in heads if name == f"# {key}" for unit in units.split()}


def _properties(
    unit: str, command: Sequence[str], part_of: Collection[str], after: Collection[str]
) -> systemd.Properties:
    run = ["/bin/sh", "-c", f"test ! -e {_file_of(unit)} || exec /bin/sh {_file_of(unit)}"]
    mounts = {_mount_point(word) for word in command if os.path.isabs(word)} - {"/"}
    return [
        ("Description", ("s", "corelot's workloads, to be stopped at shutdown")),
        ("Type", ("s", "oneshot")),
        ("RemainAfterExit", ("b", True)),
        ("ExecStop", ("a(sasb)", [(run[0], run, False)])),
        ("TimeoutStopUSec", ("t", systemd.INFINITY)),  # Each workload has a timeout of its own.
        ("After", ("as", [*_AFTER, *sorted(after)])),
        ("PartOf", ("as", sorted(part_of))),
        ("RequiresMountsFor", ("as", sorted(mounts))),
    ]


def _stop(manager: Manager, unit: str) -> None:
    with suppress(CorelotError):  # It has just gone.
        manager.call("StopUnit", "ss", unit, "replace")


def _installed(name: str) -> dict[str, str]:
    """Return the scripts that have neither run nor been cancelled, by unit."""
    paths = glob.glob(str(_file_of(_pattern(name))))
    return {Path(path).stem: pseudofs.read_or_empty(path) for path in paths}


def _cancel(unit: str) -> bool:
    with suppress(FileNotFoundError):
        _file_of(unit).unlink()
        return True
    return False


def _pattern(name: str) -> str:
    return f"{name}-shutdown-*.service"


def _file_of(unit: str) -> Path:
    return Path(runtime_folder(), f"{unit}.sh")


def _mount_point(path: str) -> str:
    real = Path(path).resolve()
    return str(next(folder for folder in (real, *real.parents) if os.path.ismount(folder)))
