"""The agent's own unit files: what they say, and putting them in place."""

import os
import stat
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing
from importlib.resources import files
from pathlib import Path

from corelot.host.linux.systemd import manager as systemd
from corelot.host.linux.systemd.bus import Manager
from corelot.model.errors import CorelotError, InputError

AGENT, WORKLOADS = "corelot.service", "corelot-workloads.service"
DEFAULT_FILE = Path("/etc/corelot/corelot.yaml")

_FOLDER = Path("/etc/systemd/system")
_PROGRAM = "/usr/local/bin/corelot"
_BEFORE_ANY_SERVICE = "basic.target", "dbus.service", "network-online.target", "remote-fs.target"


def check_machine() -> None:
    if not systemd.is_running():
        raise CorelotError("this machine does not run systemd; have its init run `corelot agent`")
    if os.geteuid() != 0:
        raise CorelotError("only root can change the system's services; use sudo")


def check_private(file: Path) -> None:
    """Root runs what the file says at each boot, so nobody else may be able to change it."""
    for path in (file, *file.parents):
        found = path.stat()
        if found.st_uid or (found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX):
            raise InputError(
                f"another user can change {path}, and root would run what it says; "
                f"copy it with `install -D -m 600 {file.name} {DEFAULT_FILE}`, and name that"
            )


def startable_later(units: Iterable[str]) -> list[str]:
    """Return those that can wait for the agent, since it does not wait for them."""
    earlier, due = set(_BEFORE_ANY_SERVICE), list(_BEFORE_ANY_SERVICE)
    with closing(Manager(of_user=False)) as manager:
        while due:
            after = manager.get(manager.call("LoadUnit", "s", due.pop()), "Unit", "After")
            due += set(after) - earlier
            earlier.update(after)
    return sorted(unit for unit in set(units) - earlier if not unit.endswith(".scope"))


def unit_texts(
    config: Sequence[Path], home: Path, env: Mapping[str, str], before: Collection[str]
) -> dict[str, str]:
    shipped = {
        name: files(__package__).joinpath("unit_files", name).read_text()
        for name in (AGENT, WORKLOADS)
    }
    program = " ".join(map(_argument, (sys.executable, "-P", "-m", "corelot")))
    mounts = " ".join(map(_quoted, dict.fromkeys([str(home), *(str(f.parent) for f in config)])))
    lines = []
    for line in shipped[AGENT].splitlines():
        if line.startswith("RequiresMountsFor="):
            lines.append(f"RequiresMountsFor={mounts}")
            lines += [f"Before={' '.join(before)}"] * bool(before)
        elif line.startswith("Exec"):
            command = line.removesuffix(f" {DEFAULT_FILE}").replace(_PROGRAM, program)
            if config or line.startswith("ExecStart="):
                lines.append(" ".join([command, *(_argument(str(file)) for file in config)]))
        else:
            lines.append(line)
        if line == "[Service]":
            variables = {**env, "CORELOT_HOME": str(home)}.items()
            lines += (f"Environment={_quoted(f'{name}={value}')}" for name, value in variables)
    return shipped | {AGENT: "\n".join(lines) + "\n"}


def installed() -> dict[str, str]:
    paths = (_FOLDER / name for name in (AGENT, WORKLOADS))
    return {path.name: path.read_text() for path in paths if path.exists()}


def set_unit_files(texts: Mapping[str, str]) -> None:
    """Make these the unit files, and remove the others."""
    for name in (AGENT, WORKLOADS):
        if name in texts:
            (draft := _FOLDER / f".{name}.new").write_text(texts[name])
            draft.chmod(0o644)
            draft.replace(_FOLDER / name)
        else:
            (_FOLDER / name).unlink(missing_ok=True)
    systemctl("daemon-reload")


def main_pid() -> int:
    return int(systemctl("show", "--value", "--property=MainPID", AGENT))


def systemctl(*arguments: str, check: bool = True) -> str:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if check and done.returncode:
        raise CorelotError(
            f"`systemctl {' '.join(arguments)}` failed: {' '.join(done.stderr.split())}"
        )
    return done.stdout


def _quoted(word: str) -> str:
    if not word.isprintable():
        raise InputError(f"a unit file cannot hold {word!r}; rename it")
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return escaped if escaped == word and not set(word) & set(" ';") else f'"{escaped}"'


def _argument(word: str) -> str:
    return _quoted(word).replace("$", "$$")
