"""Kubernetes' quantities (`500m`, `8Gi`) as whole millicores and bytes."""

import re

from corelot.model.errors import InputError

MILLI = 1000  # millicores in one CPU
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", start=1)}
_EXPONENTS = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = re.compile(r"\+?([0-9]{0,30})(?:\.([0-9]{0,30}))? ?([eE][+-]?[0-9]{1,2}|[A-Za-z]{0,9})")
_LARGEST = 2**63 - 1


def parse_millicores(text: str) -> int:
    """Read an amount of CPU, rounding up to a whole millicore as Kubernetes does."""
    text = text.strip()
    number, unit = _split(text, example="2, 0.5 or 500m")
    if unit.isalpha() and unit not in ("n", "u", "m"):
        raise InputError(f"{text!r} is not an amount of CPU; write one like 2, 0.5 or 500m")
    return _scale(text, number, unit, MILLI)


def parse_bytes(text: str) -> int:
    """Read an amount of memory or disk, rounding up to a whole byte."""
    text = text.strip()
    number, unit = _split(text, example="512Mi or 8Gi")
    letter = unit[:1].upper()
    if unit == "m":
        raise InputError(f"{text!r} means thousandths of a byte; write {number}Mi or {number}M")
    if unit in ("n", "u") or (unit.isalpha() and unit not in _BINARY and unit not in _EXPONENTS):
        if f"{letter}i" not in _BINARY:
            raise InputError(f"{text!r} has an unknown unit; write one like 512Mi or 8Gi")
        raise InputError(
            f"{text!r} has an unknown unit; write {number}{letter}i (powers of 1024) "
            f"or {number}{letter.replace('K', 'k')} (powers of 1000)"
        )
    return _scale(text, number, unit, 1)


def format_millicores(millicores: int) -> str:
    """Write an amount of CPU in CPUs, such as `2` or `0.5`."""
    whole, rest = divmod(millicores, MILLI)
    return f"{whole}.{rest:03}".rstrip("0").rstrip(".")


def format_bytes(size: int) -> str:
    """Write a size for people, cut to two decimals of the largest unit that fits."""
    for unit, factor in reversed(_BINARY.items()):
        if size >= factor:
            whole, rest = divmod(size * 100 // factor, 100)
            return f"{whole}.{rest:02}".rstrip("0").rstrip(".") + unit
    return str(size)


def format_seconds(seconds: float) -> str:
    """Return a latency, to three digits."""
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{float(f'{seconds / size:.3g}'):g}{unit}"


def format_resource_rate(resource: str, rate: float) -> str:
    """`rate` is in bytes a second for the disk, and otherwise in CPUs."""
    return f"{rate / MIB:,.1f} MiB/s" if resource == "disk" else f"{rate:.2f} CPUs"


def whole_cpus(millicores: int) -> int:
    """Return how many CPUs it takes to cover an amount."""
    return -(-millicores // MILLI)


def _split(text: str, *, example: str) -> tuple[str, str]:
    found = _QUANTITY.fullmatch(text)
    if not found or not (found[1] or found[2]):
        cause = "is negative" if text.startswith("-") else "is not a quantity"
        raise InputError(f"{text[:40]!r} {cause}; write one like {example}")
    return (f"{found[1]}.{found[2]}" if found[2] else found[1]), found[3]


def _scale(text: str, number: str, unit: str, per_one: int) -> int:
    # Integers throughout: as floats, 1.1 CPUs would round up to 1101 millicores.
    whole, _, decimals = number.partition(".")
    digits = int(whole + decimals) * per_one * _BINARY.get(unit, 1)
    exponent = 0 if unit in _BINARY else _EXPONENTS[unit] if unit in _EXPONENTS else int(unit[1:])
    exponent -= len(decimals)
    amount: int = digits * 10**exponent if exponent >= 0 else -(-digits // 10**-exponent)
    if amount > _LARGEST:
        raise InputError(f"{text!r} is too large; check the unit")
    return amount
