"""QEMU's command line: what a user's says about the guest, and what corelot adds to it."""

import os.path
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from corelot.model.errors import InputError
from corelot.model.tsc import RATES

_MONITOR = "corelot-qmp"
_ON = ("", "on", "yes", "true", "y")
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9}


class QemuArgs(NamedTuple):
    """What a QEMU command line says of its guest."""

    invtsc: bool
    reenlightenment: bool
    tsc_hz: int | None
    vcpus: int
    threads: int
    stays_paused: bool
    daemonizes: bool


def read_command(command: Sequence[str]) -> QemuArgs:
    """Only the options that are arguments themselves are seen, not those inside a script."""
    cpu, smp = (dict(_properties(command, option)) for option in ("cpu", "smp"))
    options = {_option(argument) for argument in command[1:]}
    rate = cpu.get("tsc-frequency") or cpu.get("tsc-freq")
    return QemuArgs(
        invtsc=cpu.get("invtsc", "off") in _ON,
        reenlightenment=cpu.get("hv-reenlightenment", "off") in _ON,
        tsc_hz=_rate(rate) if rate else None,
        vcpus=_vcpus(smp),
        threads=_count(smp.get("threads", "1")) if smp else 0,
        stays_paused="S" in options,
        daemonizes="daemonize" in options,
    )


def managed_command(
    command: Sequence[str], monitor: int, rate: int | None, *, invtsc: bool = False
) -> tuple[str, ...]:
    """Start it paused, at a fixed rate, with QMP on a socket that it inherits."""
    added = ["-S", "-chardev", f"socket,id={_MONITOR},fd={monitor},server=on,wait=off"]
    added += ["-mon", f"chardev={_MONITOR},mode=control"]
    # As globals they hold whatever model -cpu names, and without a -cpu.
    narrow = any(os.path.basename(each) == "qemu-system-i386" for each in command)
    cpu = f"{'i386' if narrow else 'x86_64'}-cpu"
    if invtsc and not read_command(command).invtsc:
        added += ["-global", f"{cpu}.invtsc=on"]
    if rate:
        added += ["-global", f"{cpu}.tsc-frequency={rate}"]
    return (*command, *added)


def without_incoming(command: Sequence[str]) -> tuple[str, ...]:
    flags = {n for n, argument in enumerate(command) if _option(argument) == "incoming"}
    return tuple(each for n, each in enumerate(command) if flags.isdisjoint((n, n - 1)))


def _vcpus(smp: Mapping[str, str]) -> int:
    if stated := smp.get("cpus") or next((key for key, value in smp.items() if not value), ""):
        return _count(stated)
    levels = [_count(count) for level, count in smp.items() if level != "maxcpus"]
    return _count(smp.get("maxcpus", "")) or (prod(levels) if levels else 0)


def _count(written: str) -> int:
    return int(written) if written.isascii() and written.isdigit() and len(written) < 5 else 0


def _option(argument: str) -> str:
    """QEMU takes one dash or two."""
    return argument.removeprefix("-").removeprefix("-") if argument.startswith("-") else ""


def _properties(command: Sequence[str], option: str) -> Iterator[tuple[str, str]]:
    for flag, listed in pairwise(command):
        for each in listed.split(",") if _option(flag) == option else ():
            name, _, value = each.partition("=")
            yield name.lstrip("+-").replace("_", "-"), "off" if name.startswith("-") else value


def _rate(written: str) -> int:
    unit = _UNITS.get(written[-1].lower(), 1)
    whole, _, decimals = (written[:-1] if unit > 1 else written).partition(".")
    digits = whole + decimals
    is_number = digits.isascii() and digits.isdigit() and len(digits) < 19
    rate: int = int(digits) * unit // 10 ** len(decimals) if is_number else 0
    if rate not in RATES:
        raise InputError(f"cannot read the TSC rate {written[:40]!r}; give it as tsc_hz instead")
    return rate
