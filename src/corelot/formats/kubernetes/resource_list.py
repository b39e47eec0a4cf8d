"""Lists of resources, such as a container's requests or what a node has."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

from corelot.formats.kubernetes.fields import REMEMBERED
from corelot.formats.text import fields
from corelot.formats.text.fields import Reader, Value
from corelot.model.errors import InputError
from corelot.model.quantity import KIB, MILLI, parse_bytes, parse_millicores
from corelot.model.workload import DISK, HUGEPAGES, MEMORY, SLOTS, hugepages_name

Amounts: TypeAlias = Mapping[str, int]
"""By Kubernetes' names: millicores of CPU, and bytes or pieces of the rest."""

CPU, STORAGE, PODS = "cpu", "ephemeral-storage", "pods"

_FRACTION = re.compile(r"\+?[0-9.]+[num]")
_BEYOND_ANY_NODE = 10**15 + 1
_MISNAMED = {DISK: STORAGE, SLOTS: PODS, HUGEPAGES: f"{HUGEPAGES}-2Mi"}


def read_amounts(value: Value, *, lenient: bool = False) -> Amounts:
    """Read a list of resources. Only if `lenient` does `memory: 512m` pass, as half a byte."""
    found = {}
    for written, quantity in fields.mapping(value).items():
        if quantity is not None:
            name = fields.under(written, resource_name, written)
            found[name] = fields.under(written, amount_reader(name, lenient), quantity)
    return found


def amount_reader(name: str, lenient: bool = False) -> Reader[int]:
    return lambda value: _parse(name, fields.text(value), lenient)


@lru_cache(maxsize=REMEMBERED)
def resource_name(written: str) -> str:
    """Check a name, and give each size of huge page one spelling."""
    name = fields.word(written)
    if name in _MISNAMED:
        raise InputError(f"Kubernetes has no such resource; write {_MISNAMED[name]}")
    return hugepages_name(page_size(name)) if is_hugepages(name) else name


@lru_cache(maxsize=REMEMBERED)
def _parse(name: str, text: str, lenient: bool) -> int:
    """The server takes `cpu: 1Gi`, and sizes past 64 bits. No node has either."""
    try:
        return _parse_strictly(name, text, lenient)
    except InputError:
        if not lenient:
            raise
        return _BEYOND_ANY_NODE


def _parse_strictly(name: str, text: str, lenient: bool) -> int:
    if name == CPU:
        # The server writes 1000 as 1k, which in our own files can only be a mistake.
        return parse_bytes(text) * MILLI if text.endswith("k") else parse_millicores(text)
    if _FRACTION.fullmatch(text):
        # The server writes 1.1Ki as 1126400m. Whoever writes less than 1Ki so means megabytes.
        amount = -(-parse_millicores(text) // MILLI)
        if amount >= KIB or lenient or not (is_memory(name) or name == STORAGE):
            return amount
    return parse_bytes(text)


def is_hugepages(name: str) -> bool:
    return name.startswith(f"{HUGEPAGES}-")


def is_memory(name: str) -> bool:
    return name == MEMORY or is_hugepages(name)


def page_size(name: str) -> int:
    size = parse_bytes(name.removeprefix(f"{HUGEPAGES}-"))
    if size.bit_count() != 1:
        raise InputError("not a size of huge page; write one like hugepages-2Mi")
    return size


def hugepages_in(amounts: Amounts) -> tuple[tuple[int, int], ...]:
    """Return pairs of page size and bytes."""
    sizes = [(page_size(name), size) for name, size in amounts.items() if is_hugepages(name)]
    return tuple(sorted(pair for pair in sizes if pair[1]))


def extended_in(amounts: Amounts) -> tuple[tuple[str, int], ...]:
    """Return pairs of name and count, such as of GPUs."""
    return tuple(
        (name, count)
        for name, count in sorted(amounts.items())
        if count and name not in (CPU, STORAGE, PODS) and not is_memory(name)
    )


def summed(*parts: Amounts) -> Amounts:
    total: dict[str, int] = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, 0) + amount
    return total


def largest(*parts: Amounts) -> Amounts:
    """Return the most of each resource that any part has."""
    most: dict[str, int] = {}
    for part in parts:
        for name, amount in part.items():
            most[name] = max(most.get(name, 0), amount)
    return most
