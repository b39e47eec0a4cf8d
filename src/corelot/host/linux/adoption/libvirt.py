"""libvirt's QEMU domains: their processes, and `virsh` to read and change their pins."""

import html
import os
import re
import shlex
import subprocess
from collections.abc import Iterator

from corelot.formats.libvirt_domain import MARK, MOVABLE, Domain, Pins, read_domain
from corelot.host.enforcer import ProcessId
from corelot.host.linux import cpu_lists, procfs, pseudofs
from corelot.model.cpuset import NumaSet
from corelot.model.errors import CorelotError, explain

_PID_FILES = "/run/libvirt/qemu"
_VCPU_THREAD = re.compile(r"CPU ([0-9]+)/(KVM|TCG)")
_UUID = re.compile("\0-uuid\0([0-9a-f-]{36})")
_TIMEOUT_SECONDS = 40  # libvirt itself waits 30 s for a domain that is busy.


def process_of(name: str) -> ProcessId | None:
    """This asks no daemon, so it is cheap, and works while libvirt restarts."""
    file = html.escape(name).replace("&#x27;", "&apos;")  # libvirt escapes it as for XML.
    pid = pseudofs.read_or_empty(f"{_PID_FILES}/{file}.pid")
    found = procfs.stat(int(pid)) if pid.isdecimal() else None
    return found.identity if found else None


def vcpu_threads(pid: int) -> dict[int, int]:
    """Return the thread of each vCPU that has one of its own."""
    names = {t: pseudofs.read_or_empty(f"/proc/{pid}/task/{t}/comm") for t in procfs.threads(pid)}
    return {int(m[1]): t for t, name in names.items() if (m := _VCPU_THREAD.fullmatch(name))}


def is_arriving(name: str) -> bool:
    """Tell whether it is still being started or migrated here. It takes no changes until then."""
    chosen = _chosen(name)
    state = _virsh(["domstate", "--reason", *chosen]).strip()
    if state != "paused (migrating)":
        return state == "paused (starting up)" or state.startswith("shut off")
    try:  # One that was restored as paused keeps that reason, so only its job tells.
        return _virsh(["domjobinfo", *chosen]).split() != ["Job", "type:", "None"]
    except CorelotError:  # libvirt refuses the question on a migration's destination.
        return True


def describe(name: str, *, as_defined: bool = False) -> Domain:
    return read_domain(_virsh(["dumpxml", *_chosen(name), *["--inactive"] * as_defined]))


def pin(name: str, pins: Pins, *, mark: bool) -> None:
    """Change only the running domain, and not its definition. Empty `memory` is left as it is."""
    live = "--live", *_chosen(name)
    marking = ["metadata", *live, "--uri", MARK]
    marking += ["--key", "corelot", "--set", "<pinned/>"] if mark else ["--remove"]
    commands = [[command, *live, *rest] for command, *rest in _commands(pins)]
    _virsh(*([marking, *commands] if mark else [*commands, marking]))


def all_nodes() -> NumaSet:
    return NumaSet.parse(pseudofs.read_or_empty("/sys/devices/system/node/has_memory") or "0")


def _chosen(name: str) -> tuple[str, str]:
    """By its UUID, since virsh would take a name like 101 for the id of another domain."""
    process = process_of(name)
    command = pseudofs.read_or_empty(f"/proc/{process.pid}/cmdline") if process else ""
    if not (found := _UUID.search(command)):
        raise CorelotError(f"no domain called {name} is running here")
    return "--domain", found[1]


def _commands(pins: Pins) -> Iterator[list[str]]:
    anywhere = cpu_lists.online()
    yield ["emulatorpin", "--cpulist", str(pins.emulator or anywhere)]
    for thread, cpus in pins.iothreads.items():
        yield ["iothreadpin", "--iothread", str(thread), "--cpulist", str(cpus or anywhere)]
    for vcpu, cpus in pins.vcpus.items():
        yield ["vcpupin", "--vcpu", str(vcpu), "--cpulist", str(cpus or anywhere)]
    if pins.memory:
        yield ["numatune", "--mode", MOVABLE, "--nodeset", str(pins.memory)]


def _virsh(*commands: list[str]) -> str:
    """Several commands share one connection. Its status tells only of the last."""
    script = "; ".join(map(shlex.join, commands))
    # Named outright, since the default connection may be to another host.
    words = "virsh", "--quiet", "--connect", "qemu:///system", script
    try:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CorelotError(f"libvirt has not answered for {_TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise CorelotError(f"cannot run virsh: {explain(error)}") from None
    errors = re.findall(r"^error: (.*)", done.stderr, re.MULTILINE)
    if errors or done.returncode:
        raise CorelotError(
            f"libvirt: {': '.join(list(dict.fromkeys(errors))[:2])[:300] or 'virsh failed'}"
        )
    return done.stdout
